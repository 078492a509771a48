"""Flips, rotations and shifts of a field, and a test of which ones its prior is invariant to."""

import itertools
from dataclasses import dataclass

import numpy as np

from twistflow.arrays import Array

MAX_SHIFT = 4  # in cells; at most a sixteenth of the side
MAX_DISTANCE_RATIO = 1.05  # of transformed to original examples, measured to validation examples
MAX_SEARCHED_VALUES, MAX_PATCH_COUNT, MAX_QUERY_COUNT = 2**22, 4096, 256

Orientation = tuple[tuple[int, ...], tuple[int, ...]]  # the grid's axis order, and flipped axes


@dataclass(frozen=True)
class Symmetries:
    """Random transformations of fields shaped `layout`, which is (channels, *grid).

    Attributes:
        orientations: One of them is applied first. If there are any, the identity is among them.
        max_shifts: For each axis, in cells. A shift crops one side and reflects the other.
    """

    layout: tuple[int, ...]
    orientations: tuple[Orientation, ...] = ()
    max_shifts: tuple[int, ...] = ()

    @classmethod
    def infer(
        cls,
        training_rows: Array,
        validation_rows: Array,
        layout: tuple[int, ...],
        patch_side: int | None = None,
    ) -> "Symmetries":
        """Return the transformations that keep `training_rows` as near to `validation_rows`.

        The distance is to the nearest neighbour, among whole rows (N, D) or, if `patch_side` is
        given, among patches from any position.
        """
        training_rows = training_rows[: max(MAX_SEARCHED_VALUES // training_rows.shape[1], 16)]
        queries = validation_rows[:MAX_QUERY_COUNT]
        queries = _sample_patches(queries, layout, patch_side, MAX_PATCH_COUNT // 4)

        def measure_distance(symmetries: Symmetries) -> float:
            transformed = symmetries.apply(training_rows, np.random.default_rng(0))
            patches = _sample_patches(transformed, layout, patch_side, MAX_PATCH_COUNT)
            squares = (np.square(patches).sum(axis=1) - 2 * queries @ patches.T).min(axis=1)
            return float(np.sqrt((squares + np.square(queries).sum(axis=1)).clip(0)).mean())

        max_distance = MAX_DISTANCE_RATIO * measure_distance(cls(layout))
        identity, *candidates = _list_orientations(layout[1:])
        accepted = [
            orientation
            for orientation in candidates
            if measure_distance(cls(layout, (orientation,))) <= max_distance
        ]
        max_shifts = tuple(min(side // 16, MAX_SHIFT) for side in layout[1:])
        if not any(max_shifts) or measure_distance(cls(layout, (), max_shifts)) > max_distance:
            max_shifts = ()
        return cls(layout, (identity, *accepted) if accepted else (), max_shifts)

    def apply(self, rows: Array, rng: np.random.Generator) -> Array:
        """Return `rows` (N, D), each under its own random transformation."""
        if not (self.orientations or self.max_shifts):
            return rows
        result = np.empty_like(rows, order="C")
        for row, field in zip(result, rows.reshape(-1, *self.layout), strict=True):
            if self.orientations:
                order, flips = self.orientations[rng.integers(len(self.orientations))]
                field = np.flip(field.transpose(0, *np.add(order, 1)), tuple(a + 1 for a in flips))
            for axis, max_shift in enumerate(self.max_shifts, 1):
                last = field.shape[axis] - 1
                cells = np.abs(np.arange(last + 1) + rng.integers(-max_shift, max_shift + 1))
                field = field.take(np.minimum(cells, 2 * last - cells), axis)
            row[:] = field.ravel()
        return result

    def describe(self) -> str:
        phrases = []
        if self.orientations:
            phrases.append(f"{len(self.orientations) - 1} flips or rotations")
        if self.max_shifts:
            phrases.append("small shifts")
        return " and ".join(phrases)


def _list_orientations(grid: tuple[int, ...]) -> list[Orientation]:
    """Return all that preserve the shape `grid`, starting with the identity."""
    axes = range(len(grid))
    orders = [
        order
        for order in itertools.permutations(axes)
        if tuple(grid[axis] for axis in order) == grid
    ]
    flips = [flip for count in range(len(grid) + 1) for flip in itertools.combinations(axes, count)]
    return list(itertools.product(orders, flips))


def _sample_patches(rows: Array, layout: tuple[int, ...], side: int | None, count: int) -> Array:
    """Return `count` flat patches from random positions, or `rows` if `side` is None."""
    if side is None:
        return rows
    rng = np.random.default_rng(0)
    patch_shape = (layout[0], *(min(side, length) for length in layout[1:]))
    views = np.lib.stride_tricks.sliding_window_view(
        rows.reshape(-1, *layout), patch_shape, tuple(range(1, len(layout) + 1))
    )
    indices = [rng.integers(length, size=count) for length in views.shape[: len(layout) + 1]]
    return views[*indices].reshape(count, -1)
