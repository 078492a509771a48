"""Tables of named columns, from text files and workbooks."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.dtypes import StringDType

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.io.headings import Headings
from twistflow.io.stored import StoredArray
from twistflow.io.tabular.layout import Layout, find_layout
from twistflow.io.tabular.numerals import (
    has_substring,
    infer_decimal_mark,
    list_decimal_marks,
    parse_number,
    parse_plain_numbers,
)
from twistflow.io.tabular.row_kinds import count_footer_rows, find_comment_rows, is_unit_row
from twistflow.io.tabular.sheets import TEXT_SUFFIXES, WORKBOOK_SUFFIXES, is_comment

TABLE_SUFFIXES = (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES)
BLOCK_CELL_COUNT = 2**14


@dataclass(frozen=True)
class Table:
    """The data rows of a table, as text.

    Attributes:
        sheet_name: The file's name, with its worksheet's, for messages.
        cells: (rows, columns) strings.
        line_numbers: (rows,), each row's line in the file.
        row_indices: (rows,), each row's index from 0 if empty rows are counted too.
        units: Each column's unit from a row of units, or "".
    """

    path: Path
    sheet_name: str
    headings: Headings
    has_header: bool
    cells: Array
    line_numbers: Array
    row_indices: Array
    units: Sequence[str]
    is_table: ClassVar[bool] = True

    def __len__(self) -> int:
        return len(self.cells)

    def list_columns(self, excluded: Sequence[str]) -> list[str]:
        return self.headings.list_names(excluded)

    def is_text(self, name: str) -> bool:
        """Return whether the column `name` has some non-empty cells, and no number among them."""
        cells = self.cells[:, self.headings.find(name)]
        return any(cells) and not any(map(list_decimal_marks, filter(None, cells)))

    def read_labels(self, name: str) -> Array:
        return np.asarray(self.cells[:, self.headings.find(name)].tolist())

    def read_columns(self, names: Sequence[str]) -> StoredArray:
        """Return the values (rows, len(names)), with NaN for empty cells."""
        columns = [self.headings.find(name) for name in names]
        stored_names, units = map(
            list, zip(*map(self.headings.get_name_and_unit, names), strict=True)
        )
        decimal_mark = self._choose_decimal_mark(columns) if self._has_commas else "."
        values = np.empty((len(self.cells), len(columns)))
        for index, column in enumerate(columns):
            unit = units[index] or self.units[column]
            values[:, index], units[index] = self._parse_column(column, decimal_mark, unit)
        return StoredArray(values, stored_names, units)

    def with_empty_rows(self) -> "Table":
        """Return the table with the file's empty rows restored."""
        row_count = self.row_indices[-1] + 1
        cells = np.full((row_count, self.cells.shape[1]), "", StringDType())
        lines = np.zeros(row_count, int)
        cells[self.row_indices], lines[self.row_indices] = self.cells, self.line_numbers
        return replace(self, cells=cells, line_numbers=lines, row_indices=np.arange(row_count))

    def make_cell_error(self, row: int, column: int, cause: str) -> InputError:
        return InputError(
            f"{self.sheet_name}, line {self.line_numbers[row]}: {self.cells[row, column]!r} in "
            f"column '{self.headings.labels[column]}' {cause}."
        )

    @cached_property
    def _has_commas(self) -> bool:
        return bool(has_substring(self.cells, ",").any())

    @cached_property
    def _column_marks(self) -> list[str | None]:
        """Each column's decimal mark, or None if its cells do not determine one."""
        has_mark = has_substring(self.cells, ",") | has_substring(self.cells, ".")
        return [
            infer_decimal_mark(cells[np.flatnonzero(mask)[:10_000]])
            for cells, mask in zip(self.cells.T, has_mark.T, strict=True)
        ]

    def _choose_decimal_mark(self, columns: list[int]) -> str:
        """Return the file's decimal mark or, if its columns disagree, that of these `columns`."""
        for marks in (set(self._column_marks), {self._column_marks[i] for i in columns}):
            if len(marks - {None}) == 1:
                return "," if "," in marks else "."
        for row, index in np.argwhere(has_substring(self.cells[:, columns], ",")).tolist():
            if list_decimal_marks(self.cells[row, columns[index]]):
                cause = (
                    "has a comma that may mark decimals or thousands. Save the table with one "
                    "decimal mark and no thousands separator"
                )
                raise self.make_cell_error(row, columns[index], cause)
        return "."

    def _parse_column(self, column: int, decimal_mark: str, unit: str) -> tuple[Array, str]:
        """Return the column's values (rows,) and unit. `unit` is the header's, or ""."""
        cells = self.cells[:, column]
        values, irregular_rows = parse_plain_numbers(cells, decimal_mark)
        cell_units = {}
        for row in irregular_rows:
            parsed = parse_number(cells[row], decimal_mark)
            if parsed is None:
                cause = "is not a number"
                if list_decimal_marks(cells[row]):
                    cause += f" with the file's decimal mark, '{decimal_mark}'"
                raise self.make_cell_error(row, column, cause)
            values[row], cell_unit = parsed
            if cell_unit:
                cell_units[row] = cell_unit
        if cell_units:
            unit = self._resolve_unit(column, cell_units, unit, int(np.isfinite(values).sum()))
        if self._has_commas and self._column_marks[column] is None:
            grouped = cells[has_substring(cells, "," if decimal_mark == "." else ".")]
            if len(grouped):
                _emit_warning(
                    f"{self.sheet_name} has the decimal mark '{decimal_mark}', so {grouped[0]} is "
                    "read with a thousands separator."
                )
        return values, unit

    def _resolve_unit(
        self, column: int, cell_units: dict[int, str], header_unit: str, number_count: int
    ) -> str:
        """Return `header_unit`, or else the unit of all the cells. `cell_units` is keyed by row."""
        first_row = next(iter(cell_units))
        unit = header_unit or cell_units[first_row]
        if not header_unit and unit == "%":
            cause = "may be a fraction of 1 or of 100. Add [%] to the heading"
            raise self.make_cell_error(first_row, column, cause)
        if not header_unit and len(cell_units) < number_count:
            raise self.make_cell_error(first_row, column, "has a unit that other cells lack")
        for row, cell_unit in cell_units.items():
            if cell_unit != unit:
                raise self.make_cell_error(row, column, f"is not in the column's unit, {unit}")
        if not header_unit:
            cell = self.cells[first_row, column]
            _emit_warning(f"{self.sheet_name}: read '{unit}' in {cell!r} as a unit.")
        return unit


def read_table(path: Path, expected_names: Sequence[str] = ()) -> Table:
    """Read a table. `expected_names` distinguish its header from a title above it."""
    layout = find_layout(path, expected_names)
    name, width = layout.sheet.name, len(layout.headings)
    cells, lines, irregular_widths = _read_cells(layout)
    is_filled = (cells != "").any(axis=1)
    is_indexed = ~find_comment_rows(cells[:, 0], is_filled)
    rows, units = np.flatnonzero(is_filled & is_indexed), [""] * width
    if len(rows) > 1 and layout.has_header and is_unit_row(cells[rows[0]].tolist()):
        _emit_warning(f"{name}, line {lines[rows[0]]}: read this row as the columns' units.")
        units = [re.sub(r"^[\[(](.*)[\])]$|^-$", r"\1", cell) for cell in cells[rows[0]]]
        is_indexed[: rows[0] + 1] = False
        rows = rows[1:]
    for _ in range(count_footer_rows(cells, rows)):
        label = next(filter(None, cells[rows[-1]]))
        if label.strip("`"):  # the end of a Markdown code block needs no warning
            _emit_warning(f"{name}, line {lines[rows[-1]]}: skipped the footer row {label!r}.")
        rows = rows[:-1]
    if not len(rows):
        raise InputError(f"{name} has a header but no rows.")
    irregular_lines = lines[rows][np.isin(lines[rows], list(irregular_widths))]
    if len(irregular_lines):
        line = irregular_lines[0]
        reference = "under a header of" if layout.has_header else "where other rows have"
        raise InputError(
            f"{name}, line {line}: {irregular_widths[line]} cells {reference} {width}. "
            "With decimal commas, separate the cells by semicolons."
        )
    row_indices = (np.cumsum(is_indexed) - 1)[rows]
    if len(rows) > 2:  # in a double-spaced file, the regular blank lines are not empty rows
        row_indices //= np.diff(row_indices).min()
    cells = cells if len(rows) == len(cells) else cells[rows]
    headings = Headings(layout.headings, name)
    return Table(path, name, headings, layout.has_header, cells, lines[rows], row_indices, units)


def _read_cells(layout: Layout) -> tuple[Array, Array, dict[int, int]]:
    """Read the rows below the header, padded or truncated to its width.

    Returns:
        The cells (rows, width), the line numbers (rows,), and the original width of each line
        that did not have the header's.
    """
    width = len(layout.headings)
    blocks, lines, pending_cells, irregular_widths = [], [], [], {}
    for line, cells in layout.sheet.iter_rows():
        if line <= layout.header_line:
            continue
        if len(cells) != width:
            excess = "".join(cells[width:]).strip()
            if len(cells) < width or (excess and not is_comment(excess)):
                irregular_widths[line] = len(cells)
            cells = (cells + [""] * width)[:width]
        lines.append(line)
        pending_cells += cells
        if len(pending_cells) >= BLOCK_CELL_COUNT:  # NumPy's strings need far less memory
            blocks.append(np.strings.strip(np.array(pending_cells, StringDType())))
            pending_cells = []
    blocks.append(np.strings.strip(np.array(pending_cells, StringDType())))
    return np.concatenate(blocks).reshape(-1, width), np.array(lines, int), irregular_widths


def _emit_warning(message: str) -> None:
    warnings.warn(message, stacklevel=3)
