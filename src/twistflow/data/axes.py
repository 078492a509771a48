"""Choosing the axes of y that the user has not declared, by whether order matters along them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, get_named_parts, is_ragged, stack_padded, to_float64_tensor
from twistflow.data.batches import flatten_batch, get_parts
from twistflow.spaces.build import UNDECIDED_AXIS, ByPart, create_space, infer_axes
from twistflow.spaces.groups import GROUP_AXES
from twistflow.stats.exchangeability import MAX_ROW_COUNT, MIN_ROW_COUNT, is_exchangeable

MAX_TESTED_X_SIZE = 16
MAX_TRIAL_SIZE = 64  # a matrix with more rows and columns than this is an image


def choose_y_axes(
    x: Array, y: Array, given_y: Any, axes: ByPart[str], tests_matrices: bool
) -> tuple[ByPart[str], list[str]]:
    """Return `axes` with those that the pairs decide, and a sentence for the log on each choice.

    Args:
        x, y: Batches, as `as_batch` returns them.
        given_y: The user's values that `y` was made from.
        tests_matrices: Whether a matrix of fixed shape may be read as trials, and not as an image.
    """
    if axes is not None and isinstance(axes, Mapping) != bool(y.dtype.names):
        return axes, []  # `create_space` reports this
    declared = dict(axes) if isinstance(axes, Mapping) else {"": axes}
    given_parts = get_named_parts(given_y) or {"": given_y}
    lengths = {name: tuple(map(len, part)) for name, part in given_parts.items() if is_ragged(part)}
    part_counts = Counter(lengths.values())
    x_rows = flatten_batch(x[:MAX_ROW_COUNT]).real
    inputs = to_float64_tensor(x_rows[:, :: -(-x_rows.shape[1] // MAX_TESTED_X_SIZE)])

    group_counts = [
        max(map(len, batch))
        for name, batch in get_parts(y).items()
        if batch.dtype == object or declared.get(name) in GROUP_AXES
    ]

    chosen, notes = {}, []
    for name, batch in get_parts(y[:MAX_ROW_COUNT]).items():
        is_undecided = UNDECIDED_AXIS in (declared.get(name) or "")
        if (declared.get(name) is not None and not is_undecided) or len(batch) != len(inputs):
            continue
        if batch.dtype == object:
            chosen[name] = _choose_group_axes(inputs, batch)
        elif batch.ndim in (2, 3) and batch.shape[1] in group_counts:
            chosen[name] = "sv"[: batch.ndim - 1]
            continue
        elif (is_undecided or name in lengths) and batch.ndim <= 3:
            # Parts of equal lengths are paired entry by entry, which two sets would not be.
            is_set = part_counts[lengths.get(name, ())] <= 1 and is_exchangeable(
                inputs, _to_series(batch)
            )
            chosen[name] = ("sv" if is_set else "tc")[: batch.ndim - 1]
        elif tests_matrices and (matrix_axes := _choose_matrix_axes(inputs, batch)):
            chosen[name] = matrix_axes
        else:
            continue
        subject = f"'{name}'" if name else "y"
        finding = "matters" if "t" in chosen[name] else "does not matter"
        value = {name: chosen[name]} if name else chosen[name]
        notes.append(f"The pairs show that order {finding} in {subject}: reading y_axes={value!r}.")
    if not chosen:
        return axes, notes
    return chosen.get("") or {**(axes if isinstance(axes, Mapping) else {}), **chosen}, notes


def _choose_group_axes(x: Tensor, batch: Array) -> str:
    """Test the first group of each of the nested observations in `batch`."""
    space = create_space("y", batch[:MIN_ROW_COUNT])
    first_groups = [space.unflatten(space.flatten(one))[0, 0] for one in batch[:, None]]
    is_set = is_exchangeable(x, _to_series(stack_padded(first_groups, "y")))
    return ("ssv" if is_set else "stc")[: len(space.axes)]


def _choose_matrix_axes(x: Tensor, batch: Array) -> str | None:
    """Return the axes of a batch that would be read as images, if either axis is exchangeable."""
    shape = batch.shape[1:]
    if len(shape) != 2 or infer_axes("y", shape) != "hw" or batch.dtype.kind == "c":
        return None
    if min(shape) > MAX_TRIAL_SIZE or len(batch) < MIN_ROW_COUNT:  # the test needs power
        return None
    values = to_float64_tensor(batch[: max(2**22 // batch[0].size, MIN_ROW_COUNT)])
    x = x[: len(values)]
    has_exchangeable_rows = is_exchangeable(x, values.mT)
    if not is_exchangeable(x, values):
        return "sv" if has_exchangeable_rows else None
    has_groups = has_exchangeable_rows and is_exchangeable(x, values, shuffles_channels_apart=True)
    return "ss" if has_groups else "vs"


def _to_series(batch: Array) -> Tensor:
    """(n, T) or (n, T, C) to (n, C, T)."""
    return torch.from_numpy(np.atleast_3d(batch)).mT
