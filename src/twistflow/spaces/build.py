"""Construction of the space that a batch of the user's values belongs to."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import numpy as np

from twistflow.arrays import Array, get_named_parts, is_ragged, to_real_array
from twistflow.errors import InputError
from twistflow.spaces.field import GRID_AXES, ComplexField, Field
from twistflow.spaces.groups import GROUP_AXES, Groups, GroupValues
from twistflow.spaces.masked import MaskedVector, Series, Trials, count_up_to_last
from twistflow.spaces.parts import Parts, SeparateParts
from twistflow.spaces.space import Space
from twistflow.spaces.tables import get_column_names
from twistflow.spaces.vector import Vector

MAX_VALUE_COUNT = 2**24  # in one example
MIN_PART_GRID_LENGTH = 8  # a part of x with two axes this long is a field, and not a matrix
DEFAULT_AXES = ("", "v", "hw", "chw", "cdhw")  # by the number of axes
UNDECIDED_AXIS = "?"  # from a reader: a set, unless `choose_y_axes` finds that order matters
# With a smaller fraction, series that end in NaN are failed simulations and not shorter series.
MIN_PADDED_FRACTION = 0.05

type ByPart[T] = T | Mapping[str, T] | None


def create_space(
    label: str,
    batch: Array,
    axes: ByPart[str] = None,
    names: ByPart[Sequence[str]] = None,
    units: ByPart[Sequence[str]] = None,
    missing: bool = False,
    given: Any = None,
    lists_have_any_length: bool = False,
) -> Space:
    """Return the unfitted space of `batch`.

    Args:
        label: "x" or "y".
        batch: (N, *shape), or a structured array of parts.
        axes, names, units, missing: As in `Config`.
        given: The user's values that `batch` was made from, which may have names or be ragged.
        lists_have_any_length: Whether a list of series is a `Series` even if all have one length.
    """
    options: dict[str, Any] = {"axes": axes, "names": names, "units": units}
    keys = batch.dtype.names
    for option, value in options.items():
        if value is not None and isinstance(value, Mapping) != bool(keys):
            requirement = "be a dict by part, as" if keys else "not be a dict, unless"
            raise InputError(f"{label}_{option} must {requirement} {label} is a dict.")
        if keys and (unknown := set(value or ()) - set(keys)):
            raise InputError(
                f"{label}_{option} names '{min(unknown)}', but the parts of {label} are "
                f"{', '.join(keys)}."
            )
    create_part = partial(_create_part, label, missing, lists_have_any_length)
    if not keys:
        return create_part(label, batch, given, **options)

    members, given_parts = [], get_named_parts(given) or {}
    for key in keys:
        part_options = {option: (value or {}).get(key) for option, value in options.items()}
        for option in ("names", "units"):
            if isinstance(part_options[option], str):
                part_options[option] = [part_options[option]]
        if label == "x":
            if set(part_options["axes"] or "") - {"v"} or is_field_part(
                batch[key].shape[1:], part_options["axes"]
            ):
                raise InputError(
                    f"Here the parts of x must be variables, and '{key}' is a field. Only `fit` "
                    "takes a field with parameters, and as a dict of arrays. Declare a matrix of "
                    f"variables as Config(x_axes={{{key!r}: 'vv'}})."
                )
            part_options["axes"] = "v" * (batch[key].ndim - 1)
        members.append(create_part(key, batch[key], given_parts.get(key), **part_options))
    if grouped := next((part for part in members if isinstance(part, Groups)), None):
        counts = grouped.count_trials(grouped.flatten(batch[grouped.label]))
        members = [_link_to_groups(part, batch[part.label], counts) for part in members]
    return (Parts if label == "x" else SeparateParts).from_members(label, tuple(members))


def _link_to_groups(part: Space, batch: Array, group_counts: Array) -> Space:
    """Return `part` as `GroupValues` if it is a set as large as its pair's number of groups."""
    if type(part) is not Trials or part.axes == "vs":
        return part
    linked = GroupValues(**{field.name: getattr(part, field.name) for field in fields(part)})
    rows = linked.flatten(batch)
    is_linked = np.mean(linked.count_trials(rows) == group_counts) > 0.5
    return linked.with_set_sizes(rows) if is_linked else part


def is_field_part(shape: tuple[int, ...], axes: str | None) -> bool:
    """Return whether a part of x is a field: by its `axes`, or else by its `shape`."""
    if axes is not None:
        return bool(set(axes) & set(GRID_AXES))
    return sum(length >= MIN_PART_GRID_LENGTH for length in shape) >= 2


def _create_part(
    side: str,
    missing: bool,
    lists_have_any_length: bool,
    label: str,
    batch: Array,
    given: Any,
    axes: str | None,
    names: Sequence[str] | None,
    units: Sequence[str] | None,
) -> Space:
    """Return the space of a plain array: all of `side` ("x" or "y"), or its part `label`."""
    shape, ragged, is_complex = batch.shape[1:], is_ragged(given), batch.dtype.kind == "c"
    axes = axes and axes.replace(UNDECIDED_AXIS, "s")
    if is_nested := batch.dtype == object:
        given = next(group for groups in batch for group in groups if len(group))
        shape = (1, *np.shape(given))
        if side == "y" and axes is None and isinstance(batch[0], list | tuple):
            axes = "ssv"[: len(shape)]
        if axes not in GROUP_AXES:
            raise InputError(
                f"The trials of {label} differ in shape. If one y is a list of groups, declare "
                "that with y_axes: 'ss', 'ssv', 'st' or 'stc'."
            )
    if axes is None:
        axes = "sv"[: len(shape)] if ragged else infer_axes(label, shape)
    is_series = side == "y" and axes in ("t", "tc") and len(axes) == len(shape)
    if is_series and not (ragged or (lists_have_any_length and isinstance(given, list | tuple))):
        is_series = not missing and _is_padded(batch)
    if ragged and side == "x":
        raise InputError(
            f"The rows of {label} differ in length. A named part of x with one entry for each "
            f"group of y is declared as Config(x_axes={{{label!r}: 's'}})."
        )
    if ragged and not ("s" in axes or missing or is_series):
        raise InputError(
            f"The rows of {label} differ in length. Only sets of trials and series in y may vary."
        )
    if is_complex and (side, axes) == ("y", "v"):
        axes = "t"
    space_class, count = _select_class(side, label, shape, axes, missing)
    if is_series:
        space_class = Series
    elif space_class is Groups:
        shape = (1, *shape[2:])  # until `with_set_sizes` has measured the rows
    if is_complex and space_class is not Field:
        to_real_array(batch, label)  # raises

    if names is None and len(given_names := get_column_names(given) or ()) == count:
        names = given_names
    _check_names(label, count, names, units)
    named = names is not None
    names = _make_numbered_names(label, count) if names is None else names
    units = [""] * count if units is None else units
    if space_class is MaskedVector and "t" in axes:  # each entry is a variable
        length = math.prod(shape) // count
        names = [entry for name in names for entry in _make_numbered_names(f"{name}_", length)]
        named, units = False, [unit for unit in units for _ in range(length)]
    if is_complex:
        space_class, units = ComplexField, [*units, *units]
        names = [f"{part} {name}" for part in ("Re", "Im") for name in names]

    dtype = np.result_type(float if is_nested else batch.real.dtype, np.float32).name
    space = space_class(
        label, shape, axes, tuple(map(str, names)), tuple(map(str, units)), named, dtype
    )
    if isinstance(space, Trials):
        return replace(space, missing=missing).with_set_sizes(space.flatten(batch))
    return space


def _is_padded(batch: Array) -> bool:
    """Return whether many of the series (N, T, ...) end early in NaN."""
    lengths = count_up_to_last(~np.isnan(np.atleast_3d(batch)).all(axis=2))
    return bool(np.count_nonzero(lengths % batch.shape[1]) > MIN_PADDED_FRACTION * len(batch))


def _check_names(
    label: str, count: int, names: Sequence[str] | None, units: Sequence[str] | None
) -> None:
    for option, values in (("names", names), ("units", units)):
        if values is not None and (isinstance(values, str) or len(values) != count):
            raise InputError(f"{label} needs a list of {count} {option}, not {values!r}.")
    if names is not None and len(set(names)) < count:
        raise InputError(f"The names of {label} have duplicates: {', '.join(names)}.")


def _make_numbered_names(name: str, count: int) -> list[str]:
    return [f"{name}{index + 1}" for index in range(count)] if count > 1 else [name]


def infer_axes(label: str, shape: tuple[int, ...]) -> str:
    """Return the default axes of one example with a fixed `shape`."""
    if len(shape) >= len(DEFAULT_AXES):
        raise InputError(f"One {label} has shape {shape}; fields have at most 3 grid axes.")
    axes = DEFAULT_AXES[len(shape)]
    if len(shape) >= 3 and shape[-1] <= 4 < shape[0]:
        return axes[1:] + "c"
    if axes == "hw" and min(shape) == 1 and max(shape) <= 64:
        return "vv"
    return "tc" if axes == "hw" and shape[1] <= 4 < shape[0] else axes


def _select_class(
    side: str, label: str, shape: tuple[int, ...], axes: str, missing: bool
) -> tuple[type[Space], int]:
    """Return the class that `axes` describe, and its number of variables or channels."""
    if 0 in shape:
        raise InputError(f"One {label} has shape {shape}, which holds no values.")
    if math.prod(shape) > MAX_VALUE_COUNT:
        raise InputError(
            f"One {label} has shape {shape}; it may hold at most {MAX_VALUE_COUNT:,} values."
        )
    if len(axes) == len(shape):
        grid = set(axes) - {"c"}
        if set(axes) <= {"v"}:
            return MaskedVector if missing else Vector, math.prod(shape)
        if side == "y" and axes in ("s", "sv"):
            return Trials, math.prod(shape[1:])
        if side == "y" and axes == "vs":
            return Trials, shape[0]
        if side == "y" and axes in GROUP_AXES:
            return Groups, math.prod(shape[2:])
        if 1 <= len(grid) <= 3 and grid <= set(GRID_AXES) and len(set(axes)) == len(axes):
            if missing and grid != {"t"}:
                raise InputError(
                    f"Missing entries need a vector, series or trials, but one {label} is an "
                    f"image or volume shaped {shape}."
                )
            return MaskedVector if missing else Field, shape[axes.index("c")] if "c" in axes else 1
    raise InputError(
        f"{side}_axes={axes!r} does not describe one {label} shaped {shape}. Give one letter for "
        "each axis: v for variables, or up to three of d, h, w and t with an optional c. "
        "A y that is a set of trials is 's' or 'sv', and groups are 'ss', 'ssv', 'st' or 'stc'."
    )
