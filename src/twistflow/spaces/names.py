"""Matching of column names, for data frames and for files alike."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from twistflow.errors import InputError

LABEL_WITH_UNIT = re.compile(r"(.*\S)\s*(?:\[(.*)\]|\((.*)\))")
MAX_LISTED_LABELS = 30


class NameIndex:
    """Finds labels by name. 'rate [1/s]' and 'rate (1/s)' are a name and a unit.

    The first rule that matches any label decides: the exact label; the exact label without its
    unit; those two again, ignoring case, surrounding spaces and the format of a number; the alias.

    Args:
        labels: The labels of the columns, of any type.
        source: What error messages call the table.
        noun: What error messages call a column.
        aliases: An alternative name for each label.
    """

    def __init__(
        self,
        labels: Iterable[object],
        source: object,
        noun: str = "column",
        aliases: Sequence[str] | None = None,
    ) -> None:
        self.labels = [str(label) for label in labels]
        self.source, self.noun, self._aliases = source, noun, aliases or ()
        self._bare_labels = [split_unit(label)[0] for label in self.labels]
        self._exact_lookups = [_group_indices(self.labels), _group_indices(self._bare_labels)]

    def __contains__(self, name: str) -> bool:
        return bool(self.find_all(name))

    def find_all(self, name: str) -> list[int]:
        """Return the indices of the labels that match `name`."""
        for lookup in self._exact_lookups:
            if name in lookup:
                return lookup[name]
        key = normalize_name(name)
        return next((lookup[key] for lookup in self._normalized_lookups if key in lookup), [])

    def find(self, name: str) -> int:
        """Return the index of the one label that matches `name`, or raise `InputError`."""
        indices = self.find_all(name)
        if len(indices) > 1:
            raise InputError(f"{self.source} has more than one {self.noun} '{name}'.")
        if not indices:
            raise InputError(
                f"{self.source} has no {self.noun} '{name}'; it holds {self.describe()}."
            )
        return indices[0]

    def get_name_and_unit(self, name: str) -> tuple[str, str]:
        """Split the label that matches `name`. A label that matches in full has no unit."""
        label = self.labels[self.find(name)]
        return (label, "") if normalize_name(label) == normalize_name(name) else split_unit(label)

    def describe(self) -> str:
        """List the first labels, for an error message."""
        labels = [label for label in self.labels if label]
        if len(labels) > MAX_LISTED_LABELS:
            labels = [*labels[:MAX_LISTED_LABELS], "..."]
        return ", ".join(labels) or "none"

    @cached_property
    def _normalized_lookups(self) -> list[dict[str, list[int]]]:
        forms = self.labels, self._bare_labels, self._aliases
        return [_group_indices(map(normalize_name, form)) for form in forms]


def normalize_name(name: object) -> str:
    """Return a key that ignores case, surrounding spaces and the format of a number."""
    text = unicodedata.normalize("NFKC", str(name)).strip().casefold()
    try:
        return repr(float(text))
    except ValueError:
        return text


def split_unit(label: str) -> tuple[str, str]:
    """Return the name and the unit of 'rate [1/s]' or 'rate (1/s)'. The unit may be empty."""
    match = LABEL_WITH_UNIT.fullmatch(label) if label.endswith(("]", ")")) else None
    return (match[1], match[2] or match[3] or "") if match else (label, "")


def require_unit(source: object, name: str, actual: str, expected: str) -> None:
    """Raise if both units are stated and differ. The micro sign, mu and u are one prefix."""
    spellings = {
        unicodedata.normalize("NFKC", unit).replace("μ", "u") for unit in (actual, expected)
    }
    if actual and expected and len(spellings) > 1:
        raise InputError(f"{source} gives '{name}' in {actual}, but the model takes {expected}.")


def _group_indices(keys: Iterable[str]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for index, key in enumerate(keys):
        indices[key].append(index)
    return dict(indices)
