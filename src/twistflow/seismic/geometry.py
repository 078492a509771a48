"""The positions of each shot's source and receivers."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from twistflow.arrays import Array


@dataclass(frozen=True, eq=False)
class Geometry:
    """Positions are (depth, distance from the grid's left edge) in metres. A depth may be NaN.

    Attributes:
        sources: (shots, 2), from left to right.
        receivers: For each shot, (receivers, 2) from left to right.
        corner: The map coordinates (X, Y) of the grid's left edge.
        direction: The unit vector along the line, on the map.
    """

    sources: Array
    receivers: tuple[Array, ...]
    corner: tuple[float, ...] = (0.0, 0.0)
    direction: tuple[float, ...] = (1.0, 0.0)

    @property
    def origin(self) -> float:
        """The corner's X, or its Y if the line is closer to north than to east."""
        return self.corner[int(self.direction[1] > self.direction[0] + 1e-6)]

    @property
    def all_receivers(self) -> Array:
        return np.concatenate(self.receivers)

    @property
    def positions(self) -> Array:
        """All sources and receivers, shaped (n, 2)."""
        return np.concatenate([self.sources, *self.receivers])

    def fill_depths(self, source_depth: float, receiver_depth: float) -> Self:
        """Return a copy with these depths in place of NaN."""
        sources = np.nan_to_num(self.sources, nan=source_depth)
        receivers = tuple(np.nan_to_num(spread, nan=receiver_depth) for spread in self.receivers)
        return replace(self, sources=sources, receivers=receivers)

    def describe(self) -> str:
        counts = np.array(list(map(len, self.receivers)))
        offsets = self.all_receivers[:, 1] - np.repeat(self.sources[:, 1], counts)
        shots = "1 shot" if len(counts) == 1 else f"{len(counts)} shots"
        return (
            f"{shots} at {format_range(self.sources[:, 1])} m{_format_depths(self.sources)}, with "
            f"{format_range(counts)} receivers each{_format_depths(self.all_receivers)}, at "
            f"offsets of {format_range(offsets)} m"
        )


def format_range(values: Array) -> str:
    """Return "MIN to MAX", or one number if they are equal."""
    low, high = (f"{round(float(end), 1) + 0.0:,g}" for end in (values.min(), values.max()))
    return low if low == high else f"{low} to {high}"


def _format_depths(positions: Array) -> str:
    depths = positions[:, 0]
    return "" if np.isnan(depths).any() else f", {format_range(depths)} m deep"
