"""Locating a table in its file: the sheet or delimiter, the header, and the first data row."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from twistflow.errors import InputError
from twistflow.io.headings import Headings
from twistflow.io.tabular.numerals import KEYWORD_VALUES, is_plain_number
from twistflow.io.tabular.row_kinds import has_unit_symbols
from twistflow.io.tabular.sheets import Row, Sheet, is_comment, read_sheets

PREVIEW_ROW_COUNT = 200


@dataclass(frozen=True)
class Layout:
    """Data start after `header_line`. Without a header, `headings` are V1, V2, ..., as in R."""

    sheet: Sheet
    header_line: int
    headings: list[str]
    has_header: bool = True


class HeaderScore(NamedTuple):
    match_count: int
    fits_rows: bool
    is_uncommented: bool


def find_layout(path: Path, expected_names: Sequence[str]) -> Layout:
    """Return the layout whose header has the most `expected_names`.

    If no row has any, the layout is inferred from which cells are numbers.
    """
    previews = [(sheet, rows) for sheet in read_sheets(path) if (rows := _read_preview(sheet))]
    if not previews:
        raise InputError(f"{path} is empty.")
    names = {part for name in expected_names for part in (name, *name.split(":")) if part}
    candidates = [
        candidate for sheet, rows in previews for candidate in _iter_headers(sheet, rows, names)
    ]
    if not candidates:
        sheet, rows = max(previews, key=lambda preview: _compute_numeric_fraction(preview[1]))
        return _infer_layout(sheet, rows)
    best_score, best = max(candidates, key=lambda candidate: candidate[0])
    for score, layout in candidates:
        if score == best_score and layout.sheet.name != best.sheet.name:
            raise InputError(
                f"{best.sheet.name} and {layout.sheet.name} both have these columns. Save one "
                "sheet as a separate file."
            )
    return best


def _read_preview(sheet: Sheet) -> list[Row]:
    """Return the first non-empty rows, with their cells stripped."""
    rows: list[Row] = []
    # An error is either due to a wrong delimiter, or is raised again when all rows are read.
    with suppress(InputError):
        stripped = ((line, [cell.strip() for cell in cells]) for line, cells in sheet.iter_rows())
        rows.extend(itertools.islice((row for row in stripped if any(row[1])), PREVIEW_ROW_COUNT))
    return rows


def _iter_headers(
    sheet: Sheet, rows: list[Row], names: set[str]
) -> Iterator[tuple[HeaderScore, Layout]]:
    """Yield a scored layout for each row that has some of `names`, until the data start."""
    data_rows, has_candidate = _drop_comments(rows), False
    for line, cells in rows if names else ():
        if all(map(is_plain_number, filter(None, cells))) and line != data_rows[0][0]:
            if has_candidate:
                return
            continue
        headings = Headings(cells, sheet.name)
        match_count = sum(name in headings for name in names)
        if not match_count:
            continue
        body = [row for number, row in data_rows if number > line]
        # NumPy writes a header as '# a b', but '#' may also head a column of row numbers.
        header = _align_header(cells[1:], body, sheet) if cells[0] == "#" else None
        header = header or _align_header(cells, body, sheet)
        if header or not is_comment(cells[0]):
            has_candidate = True
            score = HeaderScore(match_count, bool(header), not is_comment(cells[0]))
            yield score, Layout(sheet, line, header or _trim_row(cells))


def _align_header(header: list[str], body: list[list[str]], sheet: Sheet) -> list[str] | None:
    """Return `header` with one cell for each column of `body`, or None if it does not fit.

    R writes no heading above its row names, so an empty one is inserted.
    """
    header = _trim_row(header)
    if not body or len(_trim_row(body[0])) <= len(header) <= len(body[0]):
        return header
    row_names = [row[0] for row in body]
    if any(len(row) != len(header) + 1 for row in body) or len(set(row_names)) < len(body):
        return None
    # If the delimiter is a comma, an integer could also be the first half of a decimal number.
    is_comma_delimited = sheet.delimiter == ","
    if row_names == [str(number + 1) for number in range(len(body))]:
        is_index = not (is_comma_delimited and all(row[1].isdigit() for row in body))
    else:
        numeric_names = filter(is_plain_number, row_names)
        is_index = all(name.isdigit() and not is_comma_delimited for name in numeric_names)
    return ["", *header] if is_index else None


def _infer_layout(sheet: Sheet, rows: list[Row]) -> Layout:
    """Start the data at the first row that is numeric, or half numeric and of the usual width."""
    rows = _drop_comments(rows)
    usual_width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]

    def is_data(row: Row) -> bool:
        fraction = _compute_numeric_fraction([row])
        return fraction == 1 or (fraction >= 0.5 and len(row[1]) == usual_width)

    start = next((i for i, row in enumerate(rows) if is_data(row)), min(1, len(rows) - 1))
    body = [cells for _, cells in rows[start:]]
    if start > 1 and has_unit_symbols(rows[start - 1][1]):  # the names may be above the units
        line, cells = rows[start - 2]
        if len(cells) == len(body[0]) and all(cells[1:]) and len(set(cells)) == len(cells) > 1:
            return Layout(sheet, line, cells)
    if start and (header := _align_header(rows[start - 1][1], body, sheet)):
        return Layout(sheet, rows[start - 1][0], header)
    # pandas heads unnamed columns 0, 1, ..., after an empty cell for its index.
    index_heading = [] if body[0][0] else [""]
    numbers = body[0][len(index_heading) :]
    is_numbered = len(body[0]) > 1 and numbers == [str(i) for i in range(len(numbers))]
    if is_numbered and any("." in cell for row in body for cell in row):
        headings = index_heading + _make_default_headings(len(numbers))
        return Layout(sheet, rows[start][0], headings, has_header=False)
    headings = _make_default_headings(max(len(_trim_row(row)) for row in body))
    return Layout(sheet, rows[start][0] - 1, headings, has_header=False)


def _make_default_headings(count: int) -> list[str]:
    return [f"V{number + 1}" for number in range(count)]


def _drop_comments(rows: list[Row]) -> list[Row]:
    """Return the rows that are not comments, or all of them if there are no others."""
    return [row for row in rows if not is_comment(row[1][0])] or rows


def _compute_numeric_fraction(rows: list[Row]) -> float:
    """Return the mean over the first rows of the fraction of non-empty cells that are numeric."""
    fractions = []
    for _, row in _drop_comments(rows)[:20]:
        cells = [cell.casefold() for cell in row[:1000] if cell] or [""]
        fractions.append(fmean(is_plain_number(cell) or cell in KEYWORD_VALUES for cell in cells))
    return fmean(fractions)


def _trim_row(cells: list[str]) -> list[str]:
    """Return `cells` without trailing empty ones."""
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]
