"""Concatenating batches that differ in dtype, in the order of their parts or in a set's size.

A batch is an array with one row for each pair. Named parts are the fields of a structured array.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.spaces.groups import GROUP_AXES


@dataclass(frozen=True)
class Padding:
    """Where y may hold NaN, as declared by `Config.y_axes` and `Config.missing`."""

    axes: str | Mapping[str, str] | None = None
    missing: bool = False

    @property
    def for_x(self) -> "Padding | None":
        """If y has groups, a part of x may have one entry for each."""
        axes = self.axes.values() if isinstance(self.axes, Mapping) else [self.axes]
        return Padding("s") if set(axes) & set(GROUP_AXES) else None

    def count_free_axes(self, part: str) -> int:
        """Return the number of leading axes in which examples of `part` may differ."""
        axes = self.axes.get(part) if isinstance(self.axes, Mapping) else self.axes
        return 2 if axes in GROUP_AXES else int(self.missing or (axes or "")[:1] in ("s", "t"))

    def require_allowed(self, part: str) -> None:
        """Raise unless `part` may be padded, since a truncated curve is not a set of trials."""
        if not self.count_free_axes(part):
            value, option = ({part: "sv"}, f"{part}=sv") if part else ("sv", "sv")
            raise InputError(
                f"The simulator returned {_format_name('y', part)} in different shapes. If it is a "
                f"set of trials, declare it: Config(y_axes={value!r}) or --y-axes {option}, with "
                "'s' instead of 'sv' if a trial is one number, or 't' or 'tc' for a series."
            )


def get_parts(batch: Array) -> dict[str, Array]:
    """Return the parts by name. A plain array is one part, named ""."""
    return {name: batch[name] for name in batch.dtype.names} if batch.dtype.names else {"": batch}


def flatten_batch(batch: Array) -> Array:
    """Return (N, D): the values of all parts of each row."""
    parts = get_parts(batch).values()
    return np.hstack(
        [part.reshape(len(part), np.prod(part.shape[1:], dtype=int)) for part in parts]
    )


def stack_batches(batches: Sequence[Array], label: str, padding: Padding | None = None) -> Array:
    """Return the batches as one. See `compute_common_template` for the other arguments."""
    return concatenate_batches(batches, compute_common_template(batches, label, padding))


def compute_common_template(
    batches: Iterable[Array], label: str, padding: Padding | None = None
) -> Array:
    """Return an array with no rows, whose row shape and dtype can hold those of every batch.

    Args:
        label: "x" or "y", for error messages.
        padding: Which parts may differ in their first axis. By default, none may.
    """
    distinct = {(batch.shape[1:], batch.dtype): batch for batch in batches}
    layouts = [get_parts(batch) for batch in distinct.values()]
    for layout in layouts:
        if layout.keys() != layouts[0].keys():
            raise InputError(
                f"The simulator returned {label} with different parts: {list(layouts[0])} and "
                f"{list(layout)}."
            )
    fields = []
    for name in layouts[0]:
        shapes = {layout[name].shape[1:] for layout in layouts}
        dtype = np.result_type(*{layout[name].dtype for layout in layouts})
        if len(shapes) > 1:
            free_count = max(padding.count_free_axes(name) if padding else 0, 1)
            trial_shapes = {
                shape[free_count:] for shape in shapes if shape != (0,)
            }  # [] has one axis
            if padding is None or () in shapes or len(trial_shapes) > 1:
                raise InputError(
                    f"The simulator returned {_format_name(label, name)} in different shapes: "
                    f"{min(shapes)} and {max(shapes)}."
                )
            padding.require_allowed(name)
            dtype = np.result_type(dtype, np.float32)
        fields.append((name, dtype, tuple(map(max, zip_longest(*shapes, fillvalue=0)))))
    name, dtype, shape = fields[0]
    return np.empty(0, np.dtype(fields, align=True)) if name else np.empty((0, *shape), dtype)


def concatenate_batches(batches: Sequence[Array], template: Array) -> Array:
    """Return one batch with the row shape and dtype of `template`. NaN pads smaller sets."""
    result = np.zeros((sum(map(len, batches)), *template.shape[1:]), template.dtype)
    start = 0
    for batch in batches:
        parts = get_parts(batch)
        for name, target in get_parts(result[start : start + len(batch)]).items():
            part = parts[name]
            if part.shape != target.shape:
                target[...] = np.nan
                target = target[tuple(map(slice, part.shape))]
            target[...] = part.reshape(target.shape)
        start += len(batch)
    return result


def _format_name(label: str, part: str) -> str:
    return f"{label}['{part}']" if part else label
