"""The water layer of velocity models."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.seismic.survey import WATER_VELOCITY, Survey

MAX_DEPTH_FRACTION = 0.9


@dataclass(frozen=True)
class Sea:
    """The ranges of the water depth, as a fraction of the grid's, and of its velocity in m/s."""

    depth: tuple[float, float] = (0.05, 0.35)
    velocity: tuple[float, float] = (1475.0, 1525.0)

    @classmethod
    def from_depths(cls, survey: Survey, minimum: float, maximum: float) -> Self:
        """Return the sea with depths from `minimum` to `maximum`, in metres."""
        grid_depth = survey.shape[0] * survey.spacing
        if not 0 <= minimum <= maximum < grid_depth:
            raise InputError(
                f"--water-depth takes a minimum and a maximum from 0 to {grid_depth:g} m, not "
                f"{minimum:g} and {maximum:g}."
            )
        return cls((minimum / grid_depth, maximum / grid_depth))

    @classmethod
    def from_models(cls, models: Array) -> Self:
        """Return the ranges in `models` (n, depth, lateral). On land the depth is 0."""
        depths = is_water(models).mean(axis=1)
        if not depths.any():
            return cls((0.0, 0.0))
        velocities = models[:, 0][depths > 0]
        return cls(
            (float(depths.min()), min(float(depths.max()), MAX_DEPTH_FRACTION)),
            (float(velocities.min()), float(velocities.max())),
        )

    def expand_depths(self) -> Self:
        """Return a copy with a 15% margin on the depths, for an approximate sea floor."""
        low, high = self.depth
        return replace(self, depth=(0.85 * low, min(1.15 * high, MAX_DEPTH_FRACTION)))


def count_water_rows(model: Array) -> int:
    """Return how many of the top rows of `model` (depth, lateral) are water throughout."""
    return int(is_water(model).all(axis=1).sum())


def is_water(models: Array) -> Array:
    """Return the mask of the water cells in `models` (..., depth, lateral).

    They continue the top cell's velocity downward, if that is close to WATER_VELOCITY.
    """
    top = models[..., :1, :]
    matches = (np.abs(models - top) < 10) & (np.abs(top - WATER_VELOCITY) < 60)
    return np.logical_and.accumulate(matches, axis=-2)
