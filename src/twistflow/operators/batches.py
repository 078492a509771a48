"""Differentiable conversions between flat rows and batches in the user's shapes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from twistflow.arrays import to_float_tensor, to_numeric_array
from twistflow.errors import InputError
from twistflow.operators.signature import MEASUREMENT_NAME
from twistflow.spaces.parts import Parts
from twistflow.spaces.space import Space


def to_batch(space: Space, rows: Tensor) -> Any:
    """Return `rows` (n, D) as a tensor (n, *shape) or, for several parts, as a list of them."""
    if isinstance(space, Parts):
        return [to_batch(space.parts[name], part) for name, part in space.split(rows).items()]
    if space.is_complex:
        rows = torch.complex(*rows.chunk(2, dim=1))
    if space.channel_axis is None:
        return rows.reshape(len(rows), *space.shape)
    return rows.reshape(len(rows), -1, *space.grid).movedim(1, 1 + space.channel_axis)


def to_rows(space: Space, batch: Any, row_count: int, origin: str) -> Tensor:
    """Return flat rows (row_count, D) of a batch that a user's function returned.

    `origin` names the function and its input, for error messages.
    """
    if isinstance(space, Parts):
        results = _match_parts(space, batch, origin)
        parts = [to_rows(space.parts[name], results[name], row_count, origin) for name in results]
        return torch.cat(parts, dim=1)
    measurements = name_measurements(batch)
    if len(measurements) > 1:
        raise InputError(
            f"{origin} returns {len(measurements)} measurements, so y must be a dict with a part "
            f"for each, such as {', '.join(measurements)}."
        )
    batch = to_tensor(next(iter(measurements.values()), batch))
    if batch.shape != (row_count, *space.shape):
        raise InputError(
            f"{origin} returns shape {tuple(batch.shape)}, but {space.label} would be "
            f"{(row_count, *space.shape)}."
        )
    if batch.is_complex() and not space.is_complex:
        raise InputError(f"{origin} returns complex values, but {space.label} is real.")
    if space.channel_axis is not None:
        batch = batch.movedim(1 + space.channel_axis, 1)
    rows = batch.reshape(row_count, -1)
    if space.is_complex:
        return torch.cat([rows.real, rows.imag if rows.is_complex() else 0 * rows], dim=1)
    return rows


def to_tensor(result: Any) -> Tensor:
    """Return one result of a user's function as a floating-point or complex tensor."""
    if not isinstance(result, Tensor):
        result = to_numeric_array(result, "The operator's result")
        result = result if result.dtype.kind in "fc" else result.astype(float)
    return to_float_tensor(result, "The operator's result")


def name_measurements(result: Any) -> dict[str, Any]:
    """Return the measurements in a dict, a tuple or deepinv's `TensorList`, by name.

    Any other result, a list included, is one batch, for which this returns an empty dict.
    """
    if isinstance(result, Mapping):
        return dict(result)
    if isinstance(result, tuple) or type(result).__name__ == "TensorList":
        return {f"{MEASUREMENT_NAME}{index}": part for index, part in enumerate(result)}
    return {}


def _match_parts(space: Parts, batch: Any, origin: str) -> dict[str, Any]:
    """Return the results in the order of the parts, matched by name or else by position."""
    results = name_measurements(tuple(batch) if isinstance(batch, list) else batch)
    names = list(space.parts)
    if set(results) == set(names):
        return {name: results[name] for name in names}
    if len(results) == len(names) and not isinstance(batch, Mapping):
        return dict(zip(names, results.values(), strict=True))
    raise InputError(
        f"The operator takes none of {', '.join(names)} by name, so it must return each of them. "
        f"{origin} returns {', '.join(results) or 'one measurement'}."
    )
