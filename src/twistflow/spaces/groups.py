"""Observations with two levels: groups, such as subjects, each with its own trials or visits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from twistflow.arrays import Array, stack_padded, to_object_array
from twistflow.errors import InputError
from twistflow.spaces.masked import MaskedVector, Trials, count_up_to_last
from twistflow.spaces.schema import Schema
from twistflow.spaces.tables import TableView
from twistflow.spaces.vector import Vector

GROUP_AXES = ("ss", "ssv", "st", "stc")


@dataclass(frozen=True, eq=False)
class Groups(Trials):
    """Exchangeable groups, each a set or a series of records.

    A flat row holds the groups end to end with one record of NaN after each, so that its width
    follows the number of records and not the largest group. `shape` is (capacity, *record_shape).
    The user has a list of arrays, or an array (groups, records, *record_shape) padded with NaN.

    The size of an observation is its number of groups, at most `max_group_count` in training.
    Unless `sizes_vary`, training removes groups at random. Unless `group_sizes_vary`, it removes
    records from their ends.
    """

    max_group_count: int = 0
    group_sizes_vary: bool = True

    item_name, shares_size = "group", True

    @property
    def is_ordered(self) -> bool:
        return "t" in self.axes

    @property
    def max_size(self) -> int:
        return self.max_group_count

    def with_set_sizes(self, rows: Array) -> Self:
        """Also set the fields of this class, and widen `shape` to that of `rows`."""
        groups, ranks = self.locate_records(rows)
        last_ranks = ranks[(groups >= 0) & (np.diff(groups, append=-1) < 0)]
        return replace(
            super().with_set_sizes(rows),
            shape=self.get_padded_shape(self.count_extra_trials(rows.shape[1])),
            max_group_count=int(groups.max()) + 1,
            group_sizes_vary=len(np.unique(last_ranks)) > 1,
        )

    @property
    def is_masked_in_training(self) -> bool:
        return super().is_masked_in_training or not self.group_sizes_vary

    def apply_random_mask(self, rows: Array, rng: np.random.Generator) -> Array:
        rows = super().apply_random_mask(rows, rng)
        if self.group_sizes_vary:
            return rows
        groups, ranks = self.locate_records(rows)
        # Each row has its own lower limit on the fraction that a group keeps. Half keep all.
        limits = rng.uniform(0, 2, (len(rows), 1)).clip(max=1)
        fractions = rng.uniform(limits, 1, groups.shape)
        sizes = (ranks[groups >= 0].max(initial=0) + 1) * np.take_along_axis(fractions, groups, 1)
        is_removed = ((groups >= 0) & (ranks >= sizes))[:, None]
        sets = np.where(is_removed, np.nan, self.to_sets(rows))
        order = is_removed.argsort(axis=2, stable=True)  # one record of NaN stays between groups
        return np.take_along_axis(sets, order, axis=2).reshape(rows.shape)

    def locate_records(self, rows: Array) -> tuple[Array, Array]:
        """Return each record's group, or −1 for NaN, and its index in the group, both (n, R)."""
        is_present = ~np.isnan(self.to_sets(rows)).all(axis=1)
        return np.where(is_present, (~is_present).cumsum(axis=1), -1), rank_records(is_present)

    def count_trials(self, rows: Array) -> Array:
        """Return the number of groups (n,)."""
        return self.locate_records(rows)[0].max(axis=1) + 1

    def describe(self) -> str:
        records = "a series whose steps" if self.is_ordered else "a set whose trials"
        return f"{self._describe_size()}, each {records} are {MaskedVector.describe(self)}"

    def describe_column(self, column: int, width: int | None = None) -> str:
        variable = column // ((width or self.size) // self.trial_width)
        return Vector.describe_column(self, variable)

    def to_array(self, values: Any) -> Array:
        """Return an array of objects, each one observation, shaped () or (N,)."""
        match _count_axes(values, len(self.record_shape)) - len(self.axes):
            case 0:
                return to_object_array([values]).reshape(())
            case 1:
                return to_object_array(values)
        raise self.make_shape_error(())

    def to_rows(self, values: Any) -> tuple[Array, tuple[int, ...]]:
        observations = self.to_array(values)
        # In a batch, such a group is padding or a failed simulation.
        if not observations.ndim and not all(map(len, observations[()])):
            raise InputError(f"A group of {self.label} has no record. Omit that group.")
        return self.flatten(observations.reshape(-1)), observations.shape

    def flatten(self, batch: Array) -> Array:
        return super().flatten(stack_padded([self._join_groups(one) for one in batch], self.label))

    def unflatten(self, rows: Array) -> Array:
        """(..., D) to (..., groups, records, *record_shape), padded with NaN."""
        flat = rows.reshape(-1, rows.shape[-1])
        groups, ranks = self.locate_records(flat)
        is_present = groups >= 0
        shape = groups.max() + 1, ranks[is_present].max(initial=0) + 1
        padded = np.full((len(flat), *shape, self.trial_width), np.nan, flat.dtype)
        indices = is_present.nonzero()[0], groups[is_present], ranks[is_present]
        padded[indices] = self.to_sets(flat).swapaxes(1, 2)[is_present]
        return padded.reshape(*rows.shape[:-1], *shape, *self.record_shape)

    def is_valid_shape(self, shape: tuple[int, ...]) -> bool:
        return not shape or (len(shape) == len(self.axes) and shape[2:] == self.record_shape)

    def make_shape_error(self, shape: tuple[int, ...], suffix: str = "") -> InputError:
        group_shape = ", ".join(["records", *map(str, self.record_shape)])
        return InputError(
            f"One {self.label} must be a list of groups, each an array or a table shaped "
            f"({group_shape}), and a batch must be a list of those lists."
        )

    def _join_groups(self, observation: Any) -> Array:
        """Return the records (R, V) of one observation, with a record of NaN between groups."""
        groups = [
            one if type(one) is np.ndarray else Vector.to_array(self, one) for one in observation
        ]
        if any(one.shape[1:] != self.record_shape or not one.ndim for one in groups if one.size):
            raise self.make_shape_error(())
        parts = [one.reshape(-1, self.trial_width) for one in groups]
        records = np.concatenate([np.empty((0, self.trial_width), np.float32), *parts])
        indices = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        is_present = ~np.isnan(records).all(axis=1)
        if self.is_ordered and (~is_present[:-1] & is_present[1:] & (np.diff(indices) == 0)).any():
            raise InputError(
                f"A series in {self.label} has a step of NaN before its end. Give the times as a "
                "channel, and omit that step."
            )
        positions = np.arange(is_present.sum()) + indices[is_present]
        joined = np.full((positions.max(initial=0) + 1, self.trial_width), np.nan, records.dtype)
        joined[positions] = records[is_present]
        return joined.reshape(len(joined), *self.record_shape)

    def _sample_mask(self, rows: Array, rng: np.random.Generator) -> Array:
        last_groups = rng.integers(self.max_size, size=(len(rows), 1))
        is_removed = (self.locate_records(rows)[0] > last_groups) & (not self.sizes_vary)
        is_nan = np.isnan(self.to_sets(rows))
        mask = self._sample_entry_mask(is_nan, np.random.default_rng(rng.integers(2**63)))
        mask &= ~(mask | is_nan).all(axis=1, keepdims=True)  # that would divide a group in two
        return (mask | is_removed[:, None]).reshape(rows.shape)


@dataclass(frozen=True, eq=False)
class GroupValues(Trials):
    """A part of y with one entry for each group of the part that is `Groups`, such as an age."""

    item_name, shares_size = "group", True

    def count_trials(self, rows: Array) -> Array:
        return count_up_to_last(~np.isnan(self.to_sets(rows)).all(axis=1))

    def describe(self) -> str:
        return f"{MaskedVector.describe(self)} for each group"

    def gather_entries(self, rows: Array, groups: Array) -> Array:
        """Return the entries (n, V, R) of the `groups` (n, R), with NaN for an index of −1."""
        padding = [(0, 0), (0, 0), (0, max(groups.max(initial=0) + 1 - self.capacity, 0) + 1)]
        sets = np.pad(self.to_sets(rows).astype(float), padding, constant_values=np.nan)
        return np.take_along_axis(sets, groups[:, None], axis=2)

    def _sample_mask(self, rows: Array, rng: np.random.Generator) -> Array:
        """`Groups` makes the same first draw, and so removes the same groups."""
        last_groups = rng.integers(self.max_size, size=(len(rows), 1, 1))
        is_nan = np.isnan(self.to_sets(rows))
        is_removed = (np.arange(is_nan.shape[2]) > last_groups) & (not self.sizes_vary)
        mask = self._sample_entry_mask(is_nan, np.random.default_rng(rng.integers(2**63)))
        mask[:, :, 0] = False  # `find_invalid` treats an all-NaN part as a failed run
        return (mask | is_removed).reshape(rows.shape)


def find_effect_parts(x_axes: Any) -> list[str]:
    """Return the parts of x that `Config.x_axes` declares to have an entry for each group."""
    axes = x_axes if isinstance(x_axes, Mapping) else {}
    return [name for name, letters in axes.items() if letters in ("s", "sv")]


def has_groups(space: Schema) -> bool:
    return any(
        isinstance(part, Groups) for part, _ in space.split_by_part(np.empty((0, space.size)))
    )


def find_mismatched_groups(parts: Sequence[tuple[Any, Array]]) -> Array:
    """Return whether the `parts` of each y, with their flat rows, disagree on its groups, (n,)."""
    is_mismatched = np.zeros(len(parts[0][1]), bool)
    layouts = [part.locate_records(rows)[0] for part, rows in parts if isinstance(part, Groups)]
    for layout in layouts[1:]:
        is_mismatched |= layout.shape != layouts[0].shape or (layout != layouts[0]).any(axis=1)
    for part, rows in parts:
        if isinstance(part, GroupValues):
            excess = part.count_trials(rows) - layouts[0].max(axis=1) - 1
            is_mismatched |= excess > 0 if part.missing else excess != 0
    return is_mismatched


def rank_records(is_present: Array) -> Array:
    """Return each record's index in its group. An absent record (..., R) ends a group."""
    positions = np.arange(is_present.shape[-1])
    follows_absent = np.roll(~is_present, 1, axis=-1)
    return positions - np.maximum.accumulate(positions * follows_absent, axis=-1)


def _count_axes(values: Any, record_axis_count: int) -> int:
    """Return the depth of nested lists, arrays and tables, along their first non-empty items."""
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.dtype(object):
        items = (item for item in values if not isinstance(item, list | tuple) or item)
        return 1 + _count_axes(next(items, 0), record_axis_count)
    if not hasattr(values, "dtype") and TableView.from_values(values) is not None:
        return 1 + record_axis_count
    return np.ndim(values)
