"""The spaces of x and y for an observation on a larger grid than those in training."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from twistflow.arrays import get_named_parts
from twistflow.errors import InputError
from twistflow.operators.physics import Physics
from twistflow.spaces.build import MAX_VALUE_COUNT
from twistflow.spaces.field import GRID_AXES, Field
from twistflow.spaces.parts import SeparateParts
from twistflow.spaces.space import Space, make_infinite_limits

Grid = tuple[int, ...]


def compute_grid_ratios(x: Space, measured: Space) -> list[Fraction] | None:
    """Return x's cells per cell of the measurement, along each axis.

    Returns None unless, along every axis, one grid is a whole multiple of the other.
    """
    if len(x.grid) != len(measured.grid):
        return None
    ratios = [Fraction(*lengths) for lengths in zip(x.grid, measured.grid, strict=True)]
    if all(1 in (ratio.numerator, ratio.denominator) for ratio in ratios):
        return ratios
    return None


def infer_resized_spaces(
    physics: Physics, y: Any, tile: Grid, is_stationary: bool
) -> tuple[Field, Space] | None:
    """Return the spaces of x and y that the user's `y` implies.

    Args:
        physics: The operator, on the spaces of the training pairs.
        tile: The grid of x in training, which is the minimum.
        is_stationary: Whether the training images were stationary, which resizing needs.

    Returns:
        None if `y` is on the training grid, or if it implies no grid for x.
    """
    x, measured = physics.x, physics.measured
    parts = get_named_parts(y) or {}
    y_grid = _find_grid(measured, y if physics.is_fixed else parts.get(measured.label))
    ratios = compute_grid_ratios(x, measured)
    if y_grid is None or y_grid == measured.grid or ratios is None:
        return None
    assert isinstance(x, Field)

    mismatch = f"y has a grid of {y_grid}, and the model was trained on {measured.grid}."
    if not is_stationary:
        raise InputError(
            f"{mismatch} It takes other sizes only if it was trained on patches: stationary "
            "images, whose contents do not depend on the position in the frame."
        )
    lengths = [length * ratio for length, ratio in zip(y_grid, ratios, strict=True)]
    if any(
        length.denominator > 1 or length < minimum
        for length, minimum in zip(lengths, tile, strict=True)
    ):
        raise InputError(
            f"{mismatch} That implies an x grid of ({', '.join(map(str, lengths))}); each "
            f"dimension must be an integer of at least the tile size {tile}."
        )
    value_count = len(x.names) * math.prod(lengths)
    if value_count > MAX_VALUE_COUNT:
        raise InputError(
            f"{mismatch} x would hold {int(value_count):,} values, and the maximum is "
            f"{MAX_VALUE_COUNT:,}."
        )
    x_grid = tuple(int(length) for length in lengths)
    return x.with_grid(x_grid), _resize_y(physics.y, measured.grid, y_grid, parts)


def _resize_y(y: Space, old_grid: Grid, new_grid: Grid, parts: dict[str, Any]) -> Space:
    """A part on the measurement's grid, such as a mask, is resized if the user's `parts` were."""
    if isinstance(y, Field):
        return y.with_grid(new_grid)
    assert isinstance(y, SeparateParts)
    members = []
    for name, part in y.parts.items():
        is_resized = part.grid == old_grid and _find_grid(part, parts.get(name)) == new_grid
        members.append(part.with_grid(new_grid) if isinstance(part, Field) and is_resized else part)
    resized = SeparateParts.from_members(y.label, tuple(members))
    constant = torch.cat([part.constant for part in members])
    return replace(resized, limits=make_infinite_limits(resized.size), constant=constant)


def _find_grid(space: Space, values: Any) -> Grid | None:
    """Return the grid of one example or a batch, or None if its other axes do not match `space`."""
    try:
        shape = tuple(np.shape(values))
    except ValueError:  # a ragged list
        return None
    if not space.grid or len(shape) - len(space.shape) not in (0, 1):
        return None
    axes = list(zip(space.axes, shape[-len(space.shape) :], space.shape, strict=True))
    if any(length != expected for axis, length, expected in axes if axis not in GRID_AXES):
        return None
    return tuple(length for axis, length, _ in axes if axis in GRID_AXES)
