"""Periodic variables."""

import itertools
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from twistflow.arrays import Array
from twistflow.spaces.transforms.base import SpaceTransform, make_infinite_limits


@dataclass(frozen=True)
class Wrapping(SpaceTransform):
    """Maps a periodic variable into its bounds, in both directions.

    Attributes:
        limits: (2, D). Those of a periodic variable are one period apart.
        is_periodic: (D,).
    """

    limits: Tensor
    is_periodic: Tensor

    @property
    def periods(self) -> Tensor:
        """(D,), and 0 where a variable is not periodic."""
        return (self.limits[1] - self.limits[0]).where(self.is_periodic, 0.0)

    def wrap(self, values: Tensor) -> Tensor:
        if not self.is_periodic.any():
            return values
        low, high = self.limits
        is_outside = self.is_periodic & ((values < low) | (values >= high))
        return (low + (values - low) % self.periods).where(is_outside, values)

    def unwrap(self, rows: Array, reference: Array) -> Array:
        """Shift each periodic variable of `rows` to within half a period of `reference`."""
        if not self.is_periodic.any():
            return rows
        periods = self.periods.numpy()
        return rows - periods * np.round((rows - reference) / np.where(periods, periods, np.inf))

    def compute_mean(self, rows: Array) -> Array:
        """Return the mean (..., D) of rows (..., n, D), circular for a periodic variable."""
        means, columns = rows.mean(axis=-2, dtype=np.float64), self.is_periodic.numpy()
        low, period = self.limits[0].numpy()[columns], self.periods.numpy()[columns]
        resultant = np.exp(2j * np.pi * (rows[..., columns] - low) / period).mean(axis=-2)
        means[..., columns] = low + period * (np.angle(resultant) / (2 * np.pi) % 1)
        return means

    def apply(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.wrap(values), values.new_zeros(())

    def inverse(self, values: Tensor) -> Tensor:
        return self.wrap(values)

    def transform_limits(self, limits: Tensor) -> Tensor:
        return limits.where(~self.is_periodic, make_infinite_limits(limits.shape[1]))

    @property
    def preimage_count(self) -> int:
        return 3 ** int(self.is_periodic.sum())

    def compute_preimages(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row with every periodic variable shifted by 0, −1 and 1 periods."""
        shifts = values.new_zeros(self.preimage_count, values.shape[1])
        combinations = itertools.product((0, -1, 1), repeat=int(self.is_periodic.sum()))
        shifts[:, self.is_periodic] = shifts.new_tensor(list(combinations))
        points = self.wrap(values)[:, None] + shifts * self.periods
        return points, points.new_zeros(points.shape[:2])
