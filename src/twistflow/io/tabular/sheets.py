"""Text files and workbooks as rows of cells."""

import csv
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from twistflow.errors import InputError
from twistflow.io.tabular.numerals import SPREADSHEET_ERRORS

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
DELIMITERS = (",", ";", "\t", "|", " ")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]

type Row = tuple[int, list[str]]  # the line number, from 1, and the cells


@dataclass(frozen=True)
class Sheet:
    """One candidate reading of a file: a worksheet, or text that is split at one `delimiter`."""

    name: str
    iter_rows: Callable[[], Iterator[Row]]
    delimiter: str | None = None


def read_sheets(path: Path) -> list[Sheet]:
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return _read_worksheets(path)
    from charset_normalizer import from_path

    # Its statistics of natural language misjudge tables of numbers, so they are given no sample.
    text = from_path(path, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=ENCODINGS).best()
    if text is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252.")
    lines = str(text).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return [
        Sheet(str(path), partial(_split_lines, lines, delimiter, path), delimiter)
        for delimiter in DELIMITERS
    ]


def is_comment(cell: str) -> bool:
    return cell.startswith("#") and cell.casefold() not in SPREADSHEET_ERRORS


def _split_lines(lines: list[str], delimiter: str, path: Path) -> Iterator[Row]:
    numbered_lines = enumerate(lines, 1)

    def iter_continuation(start_number: int) -> Iterator[str]:
        yield from (line for _, line in numbered_lines)
        raise InputError(f"{path}, line {start_number}: a quotation mark is never closed.")

    for number, line in numbered_lines:
        if delimiter == " ":
            line = line.replace("\t", " ").strip()
        if '"' not in line:
            is_spaced = delimiter == " "
            yield number, line.partition(" # ")[0].split() if is_spaced else line.split(delimiter)
            continue
        # A quoted cell may span several lines, but a comment may not.
        record = itertools.chain([line], () if line[0] == "#" else iter_continuation(number))
        try:
            yield number, next(csv.reader(record, delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise InputError(f"{path}, line {number}, cannot be read: {error}.") from error


def _read_worksheets(path: Path) -> list[Sheet]:
    import python_calamine

    def iter_rows(cells: list[list[Any]]) -> Iterator[Row]:
        return ((number, list(map(_format_cell, row))) for number, row in enumerate(cells, 1))

    sheets = []
    try:
        with python_calamine.CalamineWorkbook.from_path(path) as workbook:
            for name in workbook.sheet_names:
                worksheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                cells = worksheet.to_python(skip_empty_area=False)
                sheets.append(Sheet(f"{path}, sheet '{name}'", partial(iter_rows, cells)))
    except python_calamine.CalamineError as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}.") from error
    return sheets


def _format_cell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    text = repr(value).removesuffix(".0")
    # A fourth decimal shows that the point in 1.234 is not a thousands separator.
    return text + "0" if text[-4:-3] == "." and "e" not in text else text
