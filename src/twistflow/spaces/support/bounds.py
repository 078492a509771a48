"""Parsing and validation of the `bounds` that a user gives for x."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_real_array
from twistflow.errors import InputError
from twistflow.spaces.space import Space
from twistflow.spaces.transforms.base import make_infinite_limits


def parse_bounds(bounds: Any, space: Space, rows: Array) -> tuple[Tensor, Array]:
    """Return the user's bounds (2, D), and a mask (D,) of the columns that they were given for.

    They are checked against the flat `rows` (N, D) of x.
    `bounds` is None, (low, high), a (low, high) for each variable, a dict of those by name, or
    SciPy's `Bounds`.
    """
    given = np.ones(space.size, bool)
    if bounds is None or isinstance(bounds, Mapping):
        limits = _parse_by_name(bounds or {}, space)
        columns = [column for name in bounds or {} for column in space.find_columns(name, "bounds")]
        given = np.isin(np.arange(space.size), columns)
    elif hasattr(bounds, "lb"):
        limits = _parse_sides((bounds.lb, bounds.ub), space)
    else:
        limits = _parse_by_position(bounds, space, rows)
    for column in space.periodic:
        if not np.isfinite(limits[:, column]).all():
            name = space.names[column]
            raise InputError(
                f"'{name}' is periodic, so its bounds must span one period. Give them, such as "
                f"bounds={{'{name}': (-np.pi, np.pi)}}."
            )
    if message := _find_violation(limits, space, rows):
        raise InputError(message)
    return torch.tensor(limits), given


def _parse_by_position(bounds: Any, space: Space, rows: Array) -> Array:
    """With two variables, (low, high) and one pair for each variable have the same form."""
    candidates = [_parse_sides(bounds, space)] if _has_length(bounds, 2) else []
    if _has_length(bounds, len(space.names)) and all(_has_length(pair, 2) for pair in bounds):
        candidates.append(_parse_by_name(dict(zip(space.names, bounds, strict=True)), space))
    if not candidates:
        raise InputError(
            f"bounds must be (low, high), one such pair for each of {len(space.names)} variables, "
            f"or a dict of them by name, not {bounds!r}."
        )
    valid = [limits for limits in candidates if not _find_violation(limits, space, rows)]
    if len(valid) == 2 and not np.array_equal(valid[0], valid[1]):
        first, second = (_format_as_dict(limits, space) for limits in valid)
        raise InputError(f"bounds is ambiguous. Write {first} or {second}.")
    return (valid or candidates)[0]


def _parse_by_name(bounds: Mapping[Any, Any], space: Space) -> Array:
    limits = make_infinite_limits(space.size).numpy()
    for name, pair in bounds.items():
        columns = space.find_columns(name, "bounds")
        if not _has_length(pair, 2):
            raise InputError(f"bounds for '{name}' must be (low, high), not {pair!r}.")
        for row, side in zip(limits, pair, strict=True):
            values = _parse_numbers(side, row[columns[0]]).ravel()
            if len(values) not in (1, len(columns)):
                raise InputError(f"Each side of bounds for '{name}' has {len(values)} numbers.")
            row[columns] = values
    return limits


def _parse_sides(bounds: Any, space: Space) -> Array:
    low, high = bounds
    return np.stack([_parse_side(low, -math.inf, space), _parse_side(high, math.inf, space)])


def _parse_side(values: Any, default: float, space: Space) -> Array:
    side = _parse_numbers(values, default)
    if side.size == 1 or side.shape == (len(space.names),):
        return np.repeat(side, space.size // side.size)
    if side.shape != space.shape:
        raise InputError(
            f"Each side of bounds must be one number or {len(space.names)} of them, "
            f"not shaped {side.shape}."
        )
    return space.flatten(side[None])[0]


def _parse_numbers(values: Any, default: float) -> Array:
    """Return a float64 array, with `default` for None, alone or in a list."""
    if isinstance(values, list | tuple):
        values = [default if value is None else value for value in values]
    return to_real_array(default if values is None else values, "bounds").astype(np.float64)


def _find_violation(limits: Array, space: Space, rows: Array) -> str:
    """Return an error message if `limits` are empty or exclude any of `rows`, and else ''."""
    low, high = limits
    if not (low < high).all():
        column = int(np.argmin(low < high))
        return (
            f"bounds for {space.describe_column(column)} are ({low[column]:g}, {high[column]:g}): "
            "low must be below high."
        )
    minimum, maximum = rows.min(axis=0), rows.max(axis=0)
    # A value that was rounded onto a bound may lie just beyond it.
    is_outside = (minimum < low.astype(space.dtype)) | (maximum > high.astype(space.dtype))
    is_outside[list(space.periodic)] = False
    if not is_outside.any():
        return ""
    column = int(np.argmax(is_outside))
    return (
        f"x ranges from {minimum[column]:g} to {maximum[column]:g} in "
        f"{space.describe_column(column)}, outside its bounds ({low[column]:g}, {high[column]:g})."
    )


def _has_length(values: Any, length: int) -> bool:
    try:
        return not isinstance(values, str) and len(values) == length
    except TypeError:
        return False


def _format_as_dict(limits: Array, space: Space) -> str:
    pairs = limits.reshape(2, len(space.names), -1)[..., 0].T.tolist()
    return f"bounds={dict(zip(space.names, map(tuple, pairs), strict=True))}"
