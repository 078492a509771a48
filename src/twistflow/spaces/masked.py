"""Observations in which NaN marks a gap: missing entries, sets of trials, and series."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, is_ragged, stack_padded
from twistflow.errors import InputError
from twistflow.spaces.masks import MIN_KEPT_FRACTION, sample_channel_mask, sample_series_mask
from twistflow.spaces.tables import TableView, is_list_of_tables, normalize_table
from twistflow.spaces.vector import Vector

UNMASKED_PROBABILITY = 0.25  # that a training example keeps only its own gaps
MAX_TRIAL_MISSING_FRACTION = 0.7
OBSERVED_COUNT_TOLERANCE = 1.25  # a factor on the most entries that any training example has


@dataclass(frozen=True, eq=False)
class MaskedVector(Vector):
    """A vector or series in which any entries, but not all, may be NaN. Each has its own scale.

    `observed_counts` are the fewest and the most entries that training examples have, once masked.
    """

    missing: bool = True
    observed_counts: tuple[int, int] | None = field(default=None, kw_only=True)

    @property
    def channel_axis(self) -> int | None:
        return 1 if self.axes == "tc" else None

    @property
    def segments(self) -> list[tuple[int, int]]:
        length = self.shape[self.axes.index("t")] if "t" in self.axes else self.size
        return [(self.size // length, length)]

    def describe(self) -> str:
        return super().describe() + (", with missing entries" if self.missing else "")

    def find_invalid(self, rows: Array) -> Array:
        return np.isinf(rows) | np.isnan(rows).all(axis=1, keepdims=True)

    def fit(self, rows: Array, *arguments: Any, **options: Any) -> Self:
        counts = np.isfinite(rows).sum(axis=1)
        masked_count = math.ceil(MIN_KEPT_FRACTION * self.segments[0][1])
        observed_counts = (
            min(int(counts[counts > 0].min(initial=self.size)), masked_count),
            int(counts.max()),
        )
        return replace(super().fit(rows, *arguments, **options), observed_counts=observed_counts)

    def encode_for_training(self, rows: Array, rng: np.random.Generator) -> Tensor:
        return self.encode(rows)

    @property
    def is_masked_in_training(self) -> bool:
        return self.missing

    def apply_random_mask(self, rows: Array, rng: np.random.Generator) -> Array:
        if not self.is_masked_in_training:
            return rows
        mask = self._sample_mask(rows, rng) & (rng.random((len(rows), 1)) > UNMASKED_PROBABILITY)
        return np.where(mask, np.nan, rows.astype(self.dtype, copy=False))

    def is_unseen(self, rows: Array) -> Array:
        """Masks cover gaps of every shape, so only the number of entries can be new."""
        if self.observed_counts is None:
            return np.zeros(len(rows), bool)
        minimum, maximum = self.observed_counts
        counts = np.isfinite(rows).sum(axis=1)
        return (counts > 0) & ((counts < minimum) | (counts > OBSERVED_COUNT_TOLERANCE * maximum))

    def _sample_mask(self, rows: Array, rng: np.random.Generator) -> Array:
        mask = sample_series_mask((len(rows), *self.segments[0]), rng).reshape(rows.shape)
        return mask & ~(mask | np.isnan(rows)).all(axis=1, keepdims=True)

    def _find_constants(self, rows: Array) -> Tensor:
        return torch.full((self.size,), math.nan, dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class Trials(MaskedVector):
    """A set of exchangeable trials.

    A flat row holds `capacity` trials, the largest size in training. NaN pads a smaller set, and a
    larger set makes a wider row. If `sizes_vary` in training, they may depend on x: a set is then
    never subsampled, and may be empty.
    """

    sizes_vary: bool = False

    item_name: ClassVar[str] = "trial"
    max_size_ratio: ClassVar[float] = 4  # over `max_size`, beyond which `is_unseen` flags a set

    @property
    def capacity(self) -> int:
        return self.size // self.trial_width

    @property
    def max_size(self) -> int:
        """The largest result of `count_trials` in training."""
        return self.capacity

    @property
    def record_shape(self) -> tuple[int, ...]:
        return self.shape[:1] if self.axes == "vs" else self.shape[1:]

    @property
    def layout(self) -> tuple[int, ...]:
        return len(self.names), self.capacity

    @property
    def segments(self) -> list[tuple[int, int]]:
        return [(len(self.names), self.capacity)]

    @property
    def channel_axis(self) -> int | None:
        return 1 if self.record_shape and self.axes != "vs" else None

    @property
    def trial_width(self) -> int:
        return len(self.names)

    @property
    def is_masked_in_training(self) -> bool:
        return self.missing or not self.sizes_vary

    def get_padded_shape(self, extra_count: int) -> tuple[int, ...]:
        shape = self.capacity + extra_count, *self.record_shape
        return shape[::-1] if self.axes == "vs" else shape

    def pad_trials(self, rows: Array, extra_count: int) -> Array:
        sets = self.to_sets(rows)
        if padding := self.capacity + extra_count - sets.shape[2]:
            sets = sets.astype(np.result_type(sets.dtype, np.float32), copy=False)
            sets = np.pad(sets, [(0, 0), (0, 0), (0, padding)], constant_values=np.nan)
        return sets.reshape(len(rows), self.size + extra_count * self.trial_width)

    def to_sets[Rows: (Array, Tensor)](self, rows: Rows) -> Rows:
        """Return flat rows of any width as (n, variables, trials)."""
        return rows.reshape(len(rows), self.trial_width, rows.shape[1] // self.trial_width)

    def is_unseen(self, rows: Array) -> Array:
        """A likelihood's errors add up over trials, so a far larger set is out of distribution."""
        return self.count_trials(rows) > self.max_size_ratio * self.max_size

    def count_trials(self, rows: Array) -> Array:
        """Return the size (n,) of each set."""
        return (~np.isnan(self.to_sets(rows)).all(axis=1)).sum(axis=1)

    def describe(self) -> str:
        return f"a set of {self._describe_size()}, each {super().describe()}"

    def describe_column(self, column: int, width: int | None = None) -> str:
        variable, trial = divmod(column, (width or self.size) // self.trial_width)
        return f"{super().describe_column(variable)} of {self.item_name} {trial}"

    def flatten(self, batch: Array) -> Array:
        rows = super().flatten(batch)
        return self.pad_trials(rows, self.count_extra_trials(rows.shape[1]))

    def to_array(self, values: Any) -> Array:
        values = normalize_table(values)
        if is_ragged(values) or (is_list_of_tables(values) and _is_set(values[0])):
            return stack_padded([self.to_array(item) for item in values], self.label)
        array = super().to_array(values)
        if not array.size and array.shape[-1:] == (0,):  # [] has no axis for the variables
            return array.reshape(*array.shape, *self.record_shape)
        return array

    def is_valid_shape(self, shape: tuple[int, ...]) -> bool:
        record_shape = shape[:1] if self.axes == "vs" else shape[1:]
        return len(shape) == len(self.shape) and record_shape == self.record_shape

    def make_shape_error(self, shape: tuple[int, ...], suffix: str = "") -> InputError:
        return super().make_shape_error(shape, f", with any number of {self.item_name}s")

    def find_invalid(self, rows: Array) -> Array:
        is_nan = np.isnan(self.to_sets(rows))
        is_allowed = self.missing | is_nan.all(axis=1, keepdims=True)
        is_allowed &= self.sizes_vary | ~is_nan.all(axis=(1, 2), keepdims=True)
        return np.isinf(rows) | (is_nan & ~is_allowed).reshape(rows.shape)

    def with_set_sizes(self, rows: Array) -> Self:
        """Set `sizes_vary`. Among sets of otherwise equal size, an empty one is a failed run."""
        sizes = self.count_trials(rows)
        return replace(self, sizes_vary=len(np.unique(sizes[sizes > 0])) > 1)

    def fit(self, rows: Array, *arguments: Any, **options: Any) -> Self:
        return Vector.fit(self.with_set_sizes(rows), rows, *arguments, **options)

    def encode(self, rows: Array) -> Tensor:
        """A set larger than `capacity` is encoded in chunks of that size."""
        if rows.shape[1] == self.size:
            return super().encode(rows)
        chunk_size, trial_count = self.capacity, rows.shape[1] // self.trial_width
        chunk_count = math.ceil(trial_count / chunk_size)
        padded = self.pad_trials(rows, (chunk_count - 1) * chunk_size)
        chunks = padded.reshape(len(rows), -1, chunk_count, chunk_size).swapaxes(1, 2)
        encoded = super().encode(chunks.reshape(-1, self.size))
        sets = encoded.view(len(rows), chunk_count, -1, chunk_size).transpose(1, 2).flatten(2)
        return sets[..., :trial_count].flatten(1)

    def _sample_mask(self, rows: Array, rng: np.random.Generator) -> Array:
        is_nan = np.isnan(self.to_sets(rows))
        mask = self._sample_entry_mask(is_nan, rng)
        if self.sizes_vary:  # no trial may be fully masked
            mask &= ~(mask | is_nan).all(axis=1, keepdims=True)
        else:
            count, _, trial_count = is_nan.shape
            ranks = (rng.random((count, trial_count)) + is_nan.all(axis=1)).argsort().argsort()
            mask |= (ranks > rng.integers(trial_count, size=(count, 1)))[:, None]
        return mask.reshape(rows.shape)

    def _sample_entry_mask(self, is_nan: Array, rng: np.random.Generator) -> Array:
        """Return the entries to remove if any may be missing, shaped as `is_nan` (n, V, trials)."""
        if not self.missing:
            return np.zeros_like(is_nan)
        fractions = rng.uniform(0, MAX_TRIAL_MISSING_FRACTION, (len(is_nan), 1, 1))
        mask = rng.random(is_nan.shape) < fractions
        return mask | sample_channel_mask(len(is_nan), self.trial_width, rng)[..., None]

    def _describe_size(self) -> str:
        return f"{'up to ' if self.sizes_vary else ''}{self.max_size:,} {self.item_name}s"


@dataclass(frozen=True, eq=False)
class Series(Trials):
    """A series of any length: its trials are steps in order, and NaN pads its end.

    If all have one length in training, they are truncated at random.
    """

    item_name = "step"
    max_size_ratio = OBSERVED_COUNT_TOLERANCE  # a trend cannot be extrapolated

    @property
    def shares_size(self) -> bool:  # type: ignore[override]
        return not self.missing

    def count_trials(self, rows: Array) -> Array:
        """Return the length (n,) of each series, up to its last value."""
        return count_up_to_last(~np.isnan(self.to_sets(rows)).all(axis=1))

    def describe(self) -> str:
        return f"a series of {self._describe_size()}, each {MaskedVector.describe(self)}"

    def find_invalid(self, rows: Array) -> Array:
        sets = self.to_sets(rows)
        is_inside = np.arange(sets.shape[2]) < self.count_trials(rows)[:, None, None]
        is_gap = np.isnan(sets) & is_inside & (not self.missing)
        return super().find_invalid(rows) | is_gap.reshape(rows.shape)

    def _sample_mask(self, rows: Array, rng: np.random.Generator) -> Array:
        is_nan = np.isnan(self.to_sets(rows))
        if self.missing:
            mask = sample_series_mask(is_nan.shape, rng)
        else:
            lengths = self.count_trials(rows) * rng.uniform(MIN_KEPT_FRACTION, 1, len(rows))
            mask = np.zeros_like(is_nan) | (np.arange(is_nan.shape[2]) >= lengths[:, None, None])
        return (mask & ~(mask | is_nan).all(axis=(1, 2), keepdims=True)).reshape(rows.shape)


def count_up_to_last(is_present: Array) -> Array:
    """Return 1 + the index of the last true value along the last axis, or 0 if there is none."""
    return (is_present * np.arange(1, is_present.shape[-1] + 1)).max(axis=-1, initial=0)


def _is_set(values: Any) -> bool:
    """Whether a table is a whole set of trials, and not a single trial."""
    table = TableView.from_values(values)
    return table is not None and np.ndim(table.get_column(0)) > 0
