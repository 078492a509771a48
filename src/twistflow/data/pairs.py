"""Pairs (x, y): validating them, dropping failed ones, and splitting off a validation set."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twistflow.arrays import (
    Array,
    get_named_parts,
    is_nested,
    is_ragged,
    stack_padded,
    to_numeric_array,
    to_object_array,
    to_real_array,
)
from twistflow.data.grouping import group_equal_rows
from twistflow.errors import LIBRARY_PATH_PREFIXES, InputError
from twistflow.spaces.groups import has_groups
from twistflow.spaces.space import Space
from twistflow.spaces.tables import (
    get_column_names,
    is_list_of_tables,
    require_same_order,
    select_columns,
)

MIN_PAIR_COUNT = 20
MAX_SPLIT_ATTEMPTS = 30
# Rows are padded to the largest y. A few oversized pairs are dropped, unless the total is small.
MAX_PADDING_RATIO, MAX_OVERSIZED_FRACTION, MAX_SMALL_VALUE_COUNT = 6, 0.02, 2**21


@dataclass(frozen=True)
class Pairs:
    """Usable pairs, as flat rows in the user's units.

    Attributes:
        x, y: (N, D) and (N, M).
        groups: (N,), integer labels. No split separates pairs that have the same label.
        dropped_count: The number of unusable pairs that `build_pairs` removed.
    """

    x: Array
    y: Array
    groups: Array
    dropped_count: int = 0

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> "Pairs":
        return Pairs(self.x[rows], self.y[rows], self.groups[rows])


def as_batch(values: Any, label: str) -> Array:
    """Return the user's `values` as an array with one row for each pair.

    A dict becomes a structured array, a ragged list is padded with NaN, and nested lists become an
    array of objects. `label` names the values in error messages.
    """
    if (parts := get_named_parts(values)) is not None:
        return _build_structured_array(parts, label)
    if is_nested(values):
        return to_object_array(values)
    needs_padding = is_ragged(values)
    if is_list_of_tables(values):
        values = select_columns(values, get_column_names(values), label)
    if needs_padding:
        return stack_padded([to_real_array(one, label) for one in values], label)
    batch = to_numeric_array(values, label)
    if batch.ndim == 0:
        raise InputError(f"{label} is a single number; it must have one row per pair.")
    return batch


def _build_structured_array(raw_parts: dict[Any, Any], label: str) -> Array:
    if not raw_parts or not all(isinstance(name, str) and name for name in raw_parts):
        raise InputError(
            f"The parts of {label} need names that are strings, not {list(raw_parts)}."
        )
    parts = {name: as_batch(part, f"{label}['{name}']") for name, part in raw_parts.items()}
    if any(part.dtype.names for part in parts.values()):
        raise InputError(f"A part of {label} is itself a dict. Give all parts in one dict.")
    counts = {len(part) for part in parts.values()}
    if len(counts) > 1:
        lengths = ", ".join(f"{name} has {len(part):,}" for name, part in parts.items())
        raise InputError(f"Each part of {label} must have one row per pair, but {lengths}.")
    fields = [(name, part.dtype, part.shape[1:]) for name, part in parts.items()]
    batch = np.empty(counts.pop(), np.dtype(fields, align=True))
    for name, part in parts.items():
        batch[name] = part
    return batch


def drop_oversized_pairs(x: Any, y: Any, groups: Any) -> tuple[Any, Any, Any, list[str]]:
    """Return `fit`'s x, y and groups without the few pairs whose y is far larger than the rest, and
    a sentence for the log if there are any. A selection by y leaves p(x | y) unchanged.
    """
    parts = get_named_parts(y) or {"": y}
    sizes = [
        [sum(map(len, one)) if nested else len(one) for one in part]
        for part in parts.values()
        if (nested := is_nested(part)) or is_ragged(part)
    ]
    if len(set(map(len, sizes))) != 1:
        return x, y, groups, []
    size = np.max(sizes, axis=0)
    limit = max(
        MAX_PADDING_RATIO * size.mean(),
        np.quantile(size, 1 - MAX_OVERSIZED_FRACTION),
        MAX_SMALL_VALUE_COUNT / len(size),
    )
    kept = np.flatnonzero(size <= limit)
    if len(kept) == len(size) or len(x := as_batch(x, "x")) != len(size):
        return x, y, groups, []
    parts = {
        name: [part[i] for i in kept]
        if isinstance(part, list | tuple)
        else as_batch(part, "y")[kept]
        for name, part in parts.items()
    }
    note = (
        f"Dropped {len(size) - len(kept):,} pairs whose y has over {int(limit):,} entries, far "
        "more than the rest. That does not change the posterior of a smaller y."
    )
    groups = None if groups is None else encode_groups(groups, len(size))[kept]
    return x[kept], parts.get("", parts), groups, [note]


def build_pairs(x: Any, y: Any, spaces: tuple[Space, Space], groups: Any = None) -> Pairs:
    """Return the user's x and y as usable pairs, and warn of those with NaN or infinity.

    `spaces` are those of x and y. Without `groups`, pairs with equal x are one group, unless x is
    discrete.
    """
    require_same_order(x=x, y=y, groups=groups)
    batches = [space.to_array(values) for space, values in zip(spaces, (x, y), strict=True)]
    for space, batch in zip(spaces, batches, strict=True):
        if batch.ndim == 0 or not space.is_valid_shape(batch.shape[1:]):
            expected = ", ".join(["N", *map(str, space.shape)])
            raise InputError(f"{space.label} has shape {batch.shape}; it must be ({expected}).")
    x, y = batches
    require_same_length(x, y)
    pairs = Pairs(spaces[0].flatten(x), spaces[1].flatten(y), encode_groups(groups, len(x)))
    usable = _find_finite_rows(pairs.x) & ~spaces[1].find_invalid(pairs.y).any(axis=1)
    dropped_count = int((~usable).sum())
    report_dropped(dropped_count, len(usable))
    if dropped_count:
        pairs = replace(pairs[usable], dropped_count=dropped_count)
    return replace(pairs, groups=group_equal_rows(pairs.x)) if groups is None else pairs


def require_same_length(x: Any, y: Any) -> None:
    if x.shape[0] != y.shape[0]:
        raise InputError(
            f"x and y must have one row per pair, but x has shape {x.shape} and y has {y.shape}."
        )


def find_usable_rows(x: Array, y: Array, y_space: Space | None = None) -> Array:
    """Return (N,): which pairs are finite, apart from missing entries that `y_space` allows."""
    if y_space is None:
        return _find_finite_rows(x) & _find_finite_rows(y)
    if x.dtype.names and has_groups(y_space):  # NaN pads a part with an entry for each group
        x = as_batch(
            {name: x[name][:, :1] if x[name].ndim > 1 else x[name] for name in x.dtype.names}, "x"
        )
    return _find_finite_rows(x) & ~y_space.find_invalid(y_space.flatten(y)).any(axis=1)


def _find_finite_rows(batch: Array) -> Array:
    if batch.dtype.names:
        return np.all([_find_finite_rows(batch[name]) for name in batch.dtype.names], axis=0)
    return np.all(np.isfinite(batch), axis=tuple(range(1, batch.ndim)))


def report_dropped(dropped_count: int, total_count: int) -> None:
    """Warn if some pairs were dropped, and raise if all were."""
    if dropped_count and dropped_count == total_count:
        raise InputError(f"All {total_count:,} pairs contain NaN or infinity.")
    if dropped_count:
        warnings.warn(
            f"Dropped {dropped_count:,} of {total_count:,} pairs that failed or contain NaN or "
            "infinity.",
            skip_file_prefixes=LIBRARY_PATH_PREFIXES,
        )


def compute_validation_count(pair_count: int) -> int:
    """Return a tenth of `pair_count` or, for few pairs, a sixth up to 100."""
    return max(pair_count // 10, min(pair_count // 6, 100))


def split_pairs(pairs: Pairs, count: int, rng: np.random.Generator) -> tuple[Pairs, Pairs]:
    """Return shuffled training pairs and about `count` validation pairs, with no group in both."""
    _, group_indices, sizes = np.unique(pairs.groups, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise InputError("groups has a single label, so no pairs can be held out.")
    # With a few groups of unequal sizes, it may take several attempts to come near `count`.
    best_error = np.inf
    for _ in range(MAX_SPLIT_ATTEMPTS):
        order = rng.permutation(len(sizes))
        order = order[order != sizes.argmax()]  # the largest group is always for training
        errors = np.abs(np.cumsum(sizes[order]) - count)
        if errors.min() < best_error:
            best_error = float(errors.min())
            validation_groups = order[: 1 + errors.argmin()]
        if best_error <= count / 10:
            break
    is_validation = np.isin(group_indices, validation_groups)
    training_rows = rng.permutation(np.flatnonzero(~is_validation))
    validation_rows = rng.permutation(np.flatnonzero(is_validation))
    return pairs[training_rows], pairs[validation_rows]


def assign_folds(groups: Array, count: int, rng: np.random.Generator) -> Array:
    """Return (N,): a fold index below `count`. No group is split, unless there is only one."""
    labels, group_indices = np.unique(groups, return_inverse=True)
    if len(labels) == 1:
        return np.arange(len(groups)) % count
    return rng.permutation(len(labels))[group_indices] % count


def encode_groups(groups: Any, count: int) -> Array:
    """Return the user's `groups` as integers (count,). None gives each pair its own group."""
    if groups is None:
        return np.arange(count)
    labels = np.asarray(groups.cpu() if hasattr(groups, "cpu") else groups)
    if labels.shape != (count,):
        raise InputError(
            f"groups has shape {labels.shape}; it must hold {count} labels, one per pair."
        )
    if labels.dtype.kind in "iu":  # unchanged, so that a sample's labels match the whole file's
        return labels
    labels = labels.astype(str) if labels.dtype == object else labels
    return np.unique(labels, return_inverse=True)[1]
