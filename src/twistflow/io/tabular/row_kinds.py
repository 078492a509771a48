"""Detection of the rows below a header that are not data: comments, units and footers."""

import re

import numpy as np

from twistflow.arrays import Array
from twistflow.io.tabular.numerals import is_plain_number, list_decimal_marks, parse_plain_numbers
from twistflow.io.tabular.sheets import is_comment

TOTAL_LABEL = re.compile(
    r"(grand |overall )?(totals?|totale|sum|summe|somme|gesamt|mean|average|avg|mittelwert|"
    r"moyenne|median|std|stdev|std dev|合计|合計|итого)[:.]?"
)
# One of these alone is not a footer, because a subject may be called Max.
STATISTIC_LABEL = re.compile(r"(min|max|minimum|maximum|sd|se|sem|var|variance|count|n)[:.]?")
REMARK = re.compile(r"^```|\S \S|:")
SI_UNIT = r"([GMkhdcmµμunp]?(m|g|s|A|K|mol|Hz|N|Pa|J|W|V|T|Ω|[lL]|M|eV|rad|bar)|min|h|deg)\^?-?\d?"
UNIT_CELL = re.compile(rf"-?|[\[(].*[\])]|.*[/%°].*|{SI_UNIT}([ *·]{SI_UNIT})*")


def find_comment_rows(first_cells: Array, is_filled: Array) -> Array:
    """Return a mask of the rows that start with '#'. If all do, '#' is part of a row number."""
    mask = np.strings.startswith(first_cells, "#")
    mask[mask] = [is_comment(cell) for cell in first_cells[mask]]
    return mask & (mask != is_filled).any()


def is_unit_row(cells: list[str]) -> bool:
    if len(cells) > 1 and not any(cells[1:]):
        return False
    return not any(
        cell and (list_decimal_marks(cell) or re.search(r"\d[.,]\d", cell)) for cell in cells
    )


def has_unit_symbols(cells: list[str]) -> bool:
    """Return whether most `cells` are recognisably units, which distinguishes them from names."""
    return sum(bool(UNIT_CELL.fullmatch(cell)) for cell in cells) > len(cells) / 2


def count_footer_rows(cells: Array, rows: Array) -> int:
    """Return how many of the last `rows`, which index `cells`, are totals or remarks."""
    footer_count = statistic_count = 0
    for count, row in enumerate(rows[:0:-1], 1):
        column = int(np.argmax(cells[row] != ""))
        label = cells[row, column]
        is_only_cell = len(cells[row]) > 1 and column == 0 and not any(cells[row, 1:])
        if (cells[rows, column] == label).sum() > 1:  # a repeated label is a category
            break
        if TOTAL_LABEL.fullmatch(label.casefold()) or (is_only_cell and REMARK.search(label)):
            footer_count = count
        elif STATISTIC_LABEL.fullmatch(label.casefold()):
            statistic_count = count
        else:
            break
    if statistic_count > 1:
        footer_count = max(footer_count, statistic_count)
    return footer_count or int(_has_sum_row(cells, rows))


def _has_sum_row(cells: Array, rows: Array) -> bool:
    """Return whether the last row has no label, and is the sum of each of two or more columns."""
    last_row = cells[rows[-1]].tolist() if len(rows) > 3 else []
    columns = [column for column, cell in enumerate(last_row) if is_plain_number(cell)]
    if len(columns) < max(sum(map(bool, last_row)), 2):
        return False
    for column in columns:
        values, _ = parse_plain_numbers(np.strings.replace(cells[rows, column], ",", "."), ".")
        terms = values[:-1][np.isfinite(values[:-1])]
        if np.count_nonzero(terms) < 3 or not np.isclose(terms.sum(), values[-1], 1e-6, 0):
            return False
    return True
