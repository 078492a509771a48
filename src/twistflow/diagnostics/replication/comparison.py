"""One part of an observation beside its replicates."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from twistflow.arrays import Array
from twistflow.diagnostics.replication.discrepancies import StatisticBatch
from twistflow.spaces.space import Space

BAND_LEVELS = (0.025, 0.25, 0.5, 0.75, 0.975)
FLOAT32_TOLERANCE = 2e-7


@dataclass(frozen=True, eq=False)
class Comparison:
    """A subclass defines the statistics for one kind of part.

    Attributes:
        values: The observation and then its R replicates, (1 + R, *columns.shape).
        columns: The index of each entry in y's flat row.
        tolerance: The error allowed in the replicates' mean, in noise sds.
    """

    space: Space
    values: Array
    columns: Array
    tolerance: float

    @property
    def is_fixed(self) -> Array:
        return find_fixed_entries(self.values)

    def compute_statistics(self) -> Iterator[StatisticBatch]:
        raise NotImplementedError


def find_fixed_entries(rows: Array) -> Array:
    """Return where no row differs from the first, as at a covariate. NaN differs from nothing."""
    return ~(np.abs(rows - rows[0]) > FLOAT32_TOLERANCE * np.abs(rows[0])).any(axis=0)


def is_integer_valued(values: Array, axis: int = 0) -> Array:
    """Return whether all values along `axis` are integers or NaN."""
    return ~(values % 1 > 0).any(axis=axis)


def compute_quantiles(values: Array, levels: tuple[float, ...]) -> Array:
    """Return quantiles along axis 0, ignoring NaN. `np.nanquantile` loops over the columns."""
    last = np.maximum((~np.isnan(values)).sum(axis=0) - 1, 0)
    indices = np.rint(np.multiply.outer(levels, last)).astype(int)
    return np.take_along_axis(np.sort(values, axis=0), indices, axis=0)
