"""Long-format tables: one row per trial, with one or two columns of labels."""

import numpy as np

from twistflow.arrays import Array, stack_padded, to_object_array
from twistflow.errors import InputError


class RowSets:
    """A partition of rows by label.

    Attributes:
        labels: (sets,), in order of first appearance.
        set_indices: (rows,), the index of each row's set.
    """

    def __init__(self, labels: Array, source: object) -> None:
        labels = labels.astype(str) if labels.dtype.kind in "OS" else labels
        if ((labels == "") if labels.dtype.kind == "U" else (labels != labels)).any():
            raise InputError(f"In {source}, the column given to --by has an empty cell.")
        _, first_rows, sorted_indices = np.unique(labels, return_index=True, return_inverse=True)
        self.set_indices = first_rows.argsort().argsort()[sorted_indices]
        self.first_rows, self.source = np.sort(first_rows), source
        self.labels = labels[self.first_rows]

    def stack_sets(self, rows: Array) -> Array:
        """Return `rows` (rows, ...) as (sets, largest set size, ...), padded with NaN."""
        return stack_padded(self.split_rows(rows), str(self.source))

    def split_rows(self, rows: Array) -> list[Array]:
        """Return the rows of each set, in their order."""
        self._require_row_count(rows)
        ends = np.cumsum(np.bincount(self.set_indices))[:-1]
        return np.split(rows[self.set_indices.argsort(stable=True)], ends)

    def get_shared_values(self, rows: Array, name: str) -> Array:
        """Return (sets, ...), the value that each set's rows share. Some rows may have NaN."""
        self._require_row_count(rows)
        is_present = rows == rows
        shared, indices = rows[self.first_rows], np.nonzero(is_present)
        shared[(self.set_indices[indices[0]], *indices[1:])] = rows[is_present]
        conflicts = np.nonzero(is_present & (rows != shared[self.set_indices]))[0]
        if len(conflicts):
            label = self.labels[self.set_indices[conflicts[0]]]
            owner = f"'{label}'" if len(self.labels) > 1 else "one observation"
            raise InputError(
                f"In {self.source}, {name} differs between the rows of {owner}. --by names the "
                "column that identifies each observation."
            )
        return shared

    def has_shared_values(self, rows: Array) -> bool:
        """Return whether `get_shared_values` accepts `rows`."""
        try:
            self.get_shared_values(rows, "")
        except InputError:
            return False
        return True

    def _require_row_count(self, rows: Array) -> None:
        if len(rows) != len(self.set_indices):
            raise InputError(f"--by has {len(self.set_indices):,} labels for {len(rows):,} rows.")


class NestedRowSets(RowSets):
    """A partition of rows into observations by `labels`, and of each into groups.

    Attributes:
        group_labels: (groups,), over all observations, in order of first appearance.
    """

    def __init__(self, labels: Array, group_labels: Array, source: object) -> None:
        super().__init__(labels, source)
        by_label = RowSets(group_labels, source)
        self._require_row_count(group_labels)
        self._groups = RowSets(self.set_indices * len(labels) + by_label.set_indices, source)
        self._groups.labels = by_label.labels[by_label.set_indices[self._groups.first_rows]]
        self._owners = RowSets(self.set_indices[self._groups.first_rows], source)
        self.group_labels = self._groups.labels

    def nest_groups(self, rows: Array) -> Array:
        """Return an array of objects, with each observation's list of its groups' `rows`."""
        groups = to_object_array(self._groups.split_rows(rows))
        return to_object_array([list(own) for own in self._owners.split_rows(groups)])

    def get_group_values(self, rows: Array, name: str) -> Array:
        """Return (observations, groups, ...): what each group's rows share, padded with NaN."""
        return self._owners.stack_sets(self._groups.get_shared_values(rows, name))
