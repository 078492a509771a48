"""An array in a file, with the labels that the file gives it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from twistflow.arrays import Array


class StoredArray(NamedTuple):
    """`values` is an array, or an object that has a `shape` and reads slices from disk.

    `names` and `units` have one entry for each variable, and `axes` is as in `Config.x_axes`.
    Each is None if the file does not state it.
    """

    values: Any
    names: Sequence[str] | None = None
    units: Sequence[str] | None = None
    axes: str | None = None

    @property
    def labels(self) -> dict[str, Any]:
        """Those of `names`, `units` and `axes` that the file states."""
        labels = {"names": self.names, "units": self.units, "axes": self.axes}
        return {kind: label for kind, label in labels.items() if label is not None}


@dataclass(frozen=True)
class LazyArray:
    """An array whose rows are produced on demand by `read_rows`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read_rows: Callable[[slice], Array]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Array:
        return self.read_rows(rows)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)
