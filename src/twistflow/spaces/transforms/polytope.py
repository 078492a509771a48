"""Linear equalities and inequalities between variables, enforced by stick-breaking."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.spaces.transforms.base import SpaceTransform

MAX_INEQUALITY_COUNT = 1024  # Fourier–Motzkin elimination may square their number at each step
MIN_WIDTH = 1e-150  # of an interval, so that its reciprocal is finite


@dataclass(frozen=True)
class Polytope(SpaceTransform):
    """Maps a convex polytope to a box, one variable after another.

    Given the earlier variables, x_j lies in an interval [low, high]. It becomes
    t = (x_j − low) / (high − low), or its offset from the one finite end, or 0 if an equality
    determines it. So ordered variables become gaps, and a simplex becomes the fractions of
    stick-breaking. Later transforms keep t within its bounds. The Jacobian is that of the variables
    that no equality determines.

    Attributes:
        columns: (R,), the variable that each of R bounds applies to.
        weights, intercepts: (R, D) and (R,). A bound is `weights @ x + intercepts`.
        is_lower: (R,), whether it is a lower bound.
        is_determined: (D,), whether an equality determines the variable. Then low = high.
        tolerance: (D,), how far rounding may put a variable outside its interval.
        mean, sd: (D,), those of the training values.
    """

    columns: Tensor
    weights: Tensor
    intercepts: Tensor
    is_lower: Tensor
    is_determined: Tensor
    tolerance: Tensor
    mean: Tensor
    sd: Tensor

    @classmethod
    def from_constraints(
        cls, equalities: Array, inequalities: Array, limits: Array, rows: Array
    ) -> Self | None:
        """Return None if the polytope needs more than `MAX_INEQUALITY_COUNT` inequalities.

        Args:
            equalities: (E, D + 1). A row c means c @ [x, 1] = 0, and determines its last variable,
                which no other constraint has.
            inequalities: (I, D + 1). A row c means c @ [x, 1] ≥ 0.
            limits: (2, D), the bounds of single variables.
            rows: (N, D), training values, whose rounding errors set the tolerance.
        """
        size = limits.shape[1]
        is_involved = np.vstack([equalities, inequalities])[:, :-1].any(axis=0)
        system = np.vstack([inequalities, make_box_inequalities(limits, is_involved)])
        is_determined, bounds = np.zeros(size, bool), []
        for equality in equalities:
            column = int(np.flatnonzero(equality[:-1])[-1])
            is_determined[column] = True
            system = _remove_parallel(
                system - np.outer(system[:, column], equality / equality[column])
            )
            bounds += [(column, equality), (column, -equality)]
        for column in np.flatnonzero(is_involved & ~is_determined)[::-1].tolist():
            bounds += [(column, row) for row in system if row[column]]
            system = _eliminate_variable(system, column)
            if len(system) > MAX_INEQUALITY_COUNT:
                return None

        columns = np.array([column for column, _ in bounds])
        pivots = np.array([row[column] for column, row in bounds])
        solved = -np.stack([row for _, row in bounds]) / pivots[:, None]
        solved[np.arange(len(bounds)), columns] = 0
        weights, intercepts = solved[:, :-1], solved[:, -1]

        values = rows.astype(np.float64)
        violations = (values @ weights.T + intercepts - values[:, columns]) * np.sign(pivots)
        maximums = np.abs(values).max(axis=0)
        magnitudes = np.abs(weights) @ maximums + maximums[columns]
        rounding = 4 * np.finfo(np.result_type(rows, np.float32)).eps * magnitudes
        mean, sd = values.mean(axis=0), values.std(axis=0)
        tolerance = 1e-5 * sd
        np.maximum.at(tolerance, columns, 2 * violations.max(axis=0).clip(min=0) + rounding)
        arrays = columns, weights, intercepts, pivots > 0, is_determined, tolerance, mean, sd
        return cls(*map(torch.tensor, arrays))

    @property
    def is_constrained(self) -> Tensor:
        """(D,): the variables that have a bound, or that another's bound depends on."""
        return self.weights.any(dim=0).index_fill(0, self.columns, True)

    def apply(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """A value outside its interval is taken to be at the nearer end."""
        bounds = values.where(self.is_constrained, 0.0) @ self.weights.T + self.intercepts
        columns, infinite = self.columns.expand_as(bounds), torch.full_like(values, torch.inf)
        lows, highs = _split_bounds(bounds, self.is_lower)
        low = (-infinite).scatter_reduce(1, columns, lows, "amax")
        high = infinite.scatter_reduce(1, columns, highs, "amin")
        origin, width = _compute_scaling(low, high, self.is_determined)
        result = ((values - origin) / width).clamp(*self._box).masked_fill(self.is_determined, 0.0)
        is_outside = (values < low - self.tolerance) | (values > high + self.tolerance)
        return result, (-width.log()).masked_fill(is_outside, -torch.inf)

    def inverse(self, values: Tensor) -> Tensor:
        result = values.where(self.is_constrained & ~self.is_determined, 0.0)
        for column in self.columns.unique():
            is_selected = self.columns == column
            bounds = result @ self.weights[is_selected].T + self.intercepts[is_selected]
            lows, highs = _split_bounds(bounds, self.is_lower[is_selected])
            origin, width = _compute_scaling(
                lows.amax(1), highs.amin(1), self.is_determined[column]
            )
            result = result.select_scatter(origin + width * result[:, column], 1, int(column))
        return result.where(self.is_constrained, values)

    def transform_limits(self, limits: Tensor) -> Tensor:
        return self._box.where(self.is_constrained, limits)

    @property
    def _box(self) -> Tensor:
        """(2, D): the bounds of t, which are infinite for other and for determined variables."""
        size = len(self.is_determined)
        has_low, has_high = (
            (self.columns[is_side].bincount(minlength=size) > 0) & ~self.is_determined
            for is_side in (self.is_lower, ~self.is_lower)
        )
        low = torch.where(has_low, 0.0, -torch.inf)
        return torch.stack([low, has_low.float().where(has_high, torch.inf)]).double()


def make_box_inequalities(limits: Array, is_included: Array) -> Array:
    """Return the finite `limits` (2, D) of the included variables as inequalities (I, D + 1)."""
    identity = np.eye(limits.shape[1])
    lower, upper = np.column_stack([identity, -limits[0]]), np.column_stack([-identity, limits[1]])
    inequalities = np.vstack([lower[is_included], upper[is_included]])
    return inequalities[np.isfinite(inequalities[:, -1])]


def _split_bounds(bounds: Tensor, is_lower: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lower and the upper bounds, each with infinities in place of the others."""
    return bounds.where(is_lower, -torch.inf), bounds.where(~is_lower, torch.inf)


def _compute_scaling(low: Tensor, high: Tensor, is_determined: Tensor) -> tuple[Tensor, Tensor]:
    """Return the origin and the unit of t for the intervals [low, high]."""
    origin = low.where(low.isfinite(), high.where(high.isfinite(), 0.0))
    is_closed = low.isfinite() & high.isfinite() & ~is_determined
    return origin, (high - low).where(is_closed, 1.0).clamp(min=MIN_WIDTH)


def _eliminate_variable(system: Array, column: int) -> Array:
    """Return the inequalities that `system` implies for the other variables (Fourier–Motzkin)."""
    pivots = system[:, column]
    lower, upper = (system[side] / np.abs(pivots[side, None]) for side in (pivots > 0, pivots < 0))
    sums = (lower[:, None] + upper).reshape(-1, system.shape[1])
    magnitudes = (np.abs(lower[:, None]) + np.abs(upper)).reshape(sums.shape)
    sums[:, :-1] *= np.abs(sums[:, :-1]) > 1e-12 * magnitudes[:, :-1]  # cancellation
    return _remove_parallel(np.vstack([system[pivots == 0], sums]))


def _remove_parallel(system: Array) -> Array:
    """Drop the inequalities that have no variable, and all but the tightest of parallel ones."""
    system = system[system[:, :-1].any(axis=1)]
    system = system / np.abs(system[:, :-1]).max(axis=1, keepdims=True, initial=0)
    system = system[np.argsort(system[:, -1])]
    return system[np.unique(system[:, :-1], axis=0, return_index=True)[1]]
