"""The names of the columns or arrays in one file."""

import unicodedata
from collections.abc import Sequence

from twistflow.errors import InputError
from twistflow.spaces.names import NameIndex, split_unit


class Headings(NameIndex):
    """A `NameIndex` that also expands ranges, and finds the array 'runs/x' by the name 'x'."""

    def __init__(self, cells: Sequence[str], source: object, noun: str = "column") -> None:
        labels = [unicodedata.normalize("NFC", cell.strip().lstrip("#'").strip()) for cell in cells]
        aliases = [label.rpartition("/")[2] for label in labels] if noun == "array" else None
        super().__init__(labels, source, noun, aliases)

    def expand_ranges(self, names: Sequence[str]) -> list[str]:
        """Return `names` with each range, first:last, replaced by the names that it spans."""
        expanded = []
        for name in names:
            first, colon, last = name.partition(":")
            if name in self or not colon:
                expanded.append(name)
                continue
            labels = self.labels[self.find(first) : self.find(last) + 1]
            if not labels:
                raise InputError(f"In {self.source}, '{last}' comes before '{first}'.")
            expanded += [self._strip_unit(label) for label in labels if label]
        return expanded

    def list_names(self, excluded: Sequence[str]) -> list[str]:
        """Return all names but `excluded`. An unnamed column, such as an index, is skipped."""
        skipped = {self.find(name) for name in excluded if name in self}
        labels = (label for index, label in enumerate(self.labels) if index not in skipped)
        names = [self._strip_unit(label) for label in labels if label]
        if not names:
            raise InputError(f"{self.source} has no column of values; it holds {self.describe()}.")
        return names

    def _strip_unit(self, label: str) -> str:
        """Return `label` without its unit, unless that is ambiguous."""
        name = split_unit(label)[0]
        return name if len(self.find_all(name)) == 1 else label
