"""Parsing of numbers in the formats that people and spreadsheets write."""

import math
import re
from collections.abc import Iterable

import numpy as np

from twistflow.arrays import Array

SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!")
MISSING_VALUES = ("", "na", "n/a", "<na>", "null", "none", "missing", *SPREADSHEET_ERRORS)
KEYWORD_VALUES = dict.fromkeys(MISSING_VALUES, math.nan) | {"true": 1.0, "false": 0.0}
ASCII_PUNCTUATION = str.maketrans("−–－．，’\u00a0\u202f\u2009", "---.,'   ")
NON_FINITE_PATTERN = re.compile(r"[+-]?(nan|inf|infinity)")
NUMBER_PATTERN = re.compile(
    r"(?P<sign>[+-]?)(?P<currency>[$€£¥]?) ?(?P<inner_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.,])?)"
    r"(?:[eEdD](?P<exponent>[+-]?\d+))?(?P<trailing_sign>-?)"
    r"(?P<unit> ?[A-Za-zµμΩÅ°%$€£¥][^\d]*| [A-Za-zµμΩÅ°].*)?"
)
# For each decimal mark, the digits of a number, with or without thousands separators.
DIGIT_PATTERNS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+)(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d*)?"),
}


def parse_number(cell: str, decimal_mark: str) -> tuple[float, str] | None:
    """Return (value, unit), or None if `cell` is not a number with this `decimal_mark`."""
    text = cell.partition(" #")[0].translate(ASCII_PUNCTUATION).strip()
    keyword = text.casefold()
    if keyword in KEYWORD_VALUES:
        return KEYWORD_VALUES[keyword], ""
    if NON_FINITE_PATTERN.fullmatch(keyword):
        return float(keyword), ""
    is_bracketed = text.startswith("(") and text.endswith(")")  # an accounting negative
    match = NUMBER_PATTERN.fullmatch(text[1:-1] if is_bracketed else text)
    if not match or not DIGIT_PATTERNS[decimal_mark].fullmatch(match["digits"]):
        return None
    minus_count = is_bracketed + match.group("sign", "inner_sign", "trailing_sign").count("-")
    if minus_count > 1:
        return None
    digits = re.sub(rf"[^\d{decimal_mark}]", "", match["digits"]).replace(",", ".")
    value = float(f"{digits}e{match['exponent'] or 0}")
    return -value if minus_count else value, match["currency"] + (match["unit"] or "").strip()


def list_decimal_marks(cell: str) -> list[str]:
    """Return the decimal marks with which `cell` is a number. '1,500' has both."""
    return [mark for mark in DIGIT_PATTERNS if parse_number(cell, mark)]


def infer_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the first cell that allows only one."""
    return next((marks[0] for marks in map(list_decimal_marks, cells) if len(marks) == 1), None)


def is_plain_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def parse_plain_numbers(cells: Array, decimal_mark: str) -> tuple[Array, list[int]]:
    """Convert a column of `cells` (N,) at once. This is the fast path of `parse_number`.

    Returns:
        The values (N,), and the indices of the cells that were left as NaN for `parse_number`.
    """
    is_irregular = has_substring(cells, "_") | (cells == "") | (cells == "NA")
    if decimal_mark == ",":
        is_irregular |= has_substring(cells, ".")
        cells = np.strings.replace(cells, ",", ".")
    values = np.full(len(cells), np.nan)
    try:
        values[~is_irregular] = cells[~is_irregular].astype(np.float64)
    except ValueError:
        is_irregular |= [not is_plain_number(cell) or "," in cell for cell in cells.tolist()]
        values[~is_irregular] = cells[~is_irregular].astype(np.float64)
    return values, np.flatnonzero(is_irregular).tolist()


def has_substring(cells: Array, text: str) -> Array:
    return np.strings.find(cells, text) >= 0
