"""Splits an observation and its replicates into a comparison for each part."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from twistflow.arrays import Array
from twistflow.diagnostics.replication.comparison import Comparison
from twistflow.diagnostics.replication.entries import (
    MIN_CURVE_LENGTH,
    CurveComparison,
    ImageComparison,
    VariableComparison,
)
from twistflow.diagnostics.replication.trials import TrialComparison
from twistflow.spaces.groups import Groups, GroupValues
from twistflow.spaces.masked import Series, Trials
from twistflow.spaces.space import Space

MAX_NAMED_VARIABLE_COUNT = 12  # a longer vector of named variables is compared as a curve


def create_comparisons(
    space: Space, observed: Array, replicates: Array, x: Tensor, tolerance: float = 0.0
) -> list[Comparison]:
    """Return a comparison for each part of y.

    Args:
        observed, replicates: One flat row of `space`, and R more.
        x: The draw (R, D) that each replicate was simulated from, in model units.
        tolerance: The error allowed in the replicates' mean, in noise sds.
    """
    batches = observed[None], replicates
    extra_count = max(space.count_extra_trials(rows.shape[1]) for rows in batches)
    rows = np.concatenate([space.pad_trials(rows, extra_count) for rows in batches])
    # The indices are those of the observation's own row, which a larger replicate must not shift.
    indices = space.pad_trials(np.arange(len(observed), dtype=float)[None], extra_count)
    return list(_compare_parts(space, rows, np.nan_to_num(indices).astype(int), x, tolerance))


def _compare_parts(
    space: Space, rows: Array, indices: Array, x: Tensor, tolerance: float
) -> Iterator[Comparison]:
    parts = zip(space.split_by_part(rows), space.split_by_part(indices), strict=True)
    for (part, values), (_, (columns,)) in parts:
        if isinstance(part, Series):
            steps = np.s_[..., : part.count_trials(values[:1])[0]]
            curves, own_columns = part.to_sets(values)[steps], part.to_sets(columns[None])[0]
            yield CurveComparison(part, curves, own_columns[steps], tolerance, x)
            continue
        if isinstance(part, Trials):
            yield TrialComparison.from_rows(part, values, columns, tolerance)
            if isinstance(part, Groups):
                yield _compare_groups(part, values, columns, tolerance)
            continue
        layout = np.arange(part.size).reshape(part.layout if part.grid else (1, -1))
        if not part.grid and "c" in part.axes:  # series with missing entries
            layout = np.moveaxis(layout.reshape(part.shape), part.axes.index("c"), 0)
        max_size = MAX_NAMED_VARIABLE_COUNT if part.named else MIN_CURVE_LENGTH - 1
        kind: type[VariableComparison] = CurveComparison if layout.ndim == 2 else ImageComparison
        if not part.grid and part.size <= max_size:
            kind = VariableComparison
        values = values[:, layout].astype(np.result_type(part.dtype, np.float32))
        yield kind(part, values, columns[layout], tolerance, x)


def _compare_groups(space: Groups, rows: Array, columns: Array, tolerance: float) -> Comparison:
    """Compare the groups' means and sds. Every replicate has the observation's groups."""
    groups = space.locate_records(rows[:1])[0][0]
    indices = np.flatnonzero(groups >= 0)
    _, starts, owners = np.unique(groups[indices], return_index=True, return_inverse=True)
    records = space.to_sets(rows)[..., indices].astype(np.float64)

    def average_by_group(values: Array) -> Array:
        counts = np.add.reduceat(np.isfinite(values), starts, axis=2, dtype=int)
        return np.add.reduceat(np.nan_to_num(values), starts, axis=2) / np.where(
            counts, counts, np.nan
        )

    means = average_by_group(records)
    moments = np.hstack([means, np.sqrt(average_by_group((records - means[..., owners]) ** 2))])
    names = tuple(f"a group's {kind} of {name}" for kind in ("mean", "sd") for name in space.names)
    shape = len(starts), len(names)
    moment_space = GroupValues(space.label, shape, "sv", names, space.units * 2, True, "float64")
    first_columns = space.to_sets(columns[None])[0][:, indices[starts]]
    return TrialComparison(moment_space, moments, np.tile(first_columns, (2, 1)), tolerance)
