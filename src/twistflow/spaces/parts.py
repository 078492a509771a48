"""An x or y that is a dict of named parts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.spaces.groups import find_mismatched_groups
from twistflow.spaces.masks import sample_channel_mask
from twistflow.spaces.space import Space
from twistflow.spaces.tables import TableView
from twistflow.spaces.transforms.base import make_infinite_limits
from twistflow.spaces.vector import Vector


@dataclass(frozen=True, eq=False)
class Parts(Vector):
    """A row concatenates the rows of the `members`, and each member's label is its name.

    The variables are fitted as one vector's. For a larger set of trials, every set in the row is
    padded by the same number of trials.
    """

    members: tuple[Space, ...] = ()

    @classmethod
    def from_members(cls, label: str, members: tuple[Space, ...]) -> Self:
        names = [name for part in members for name in part.names]
        if len(set(names)) < len(names):
            names = [
                name if name == part.label else f"{part.label}.{name}"
                for part in members
                for name in part.names
            ]
        return cls(
            label=label,
            shape=(sum(part.size for part in members),),
            axes="v",
            names=tuple(names),
            units=tuple(unit for part in members for unit in part.units),
            named=True,
            dtype=np.result_type(*{part.dtype for part in members}).name,
            members=members,
        )

    @cached_property
    def parts(self) -> dict[str, Space]:
        return {part.label: part for part in self.members}

    @property
    def layout(self) -> tuple[int, ...]:
        return self.shape

    @property
    def segments(self) -> list[tuple[int, int]]:
        return [segment for part in self.members for segment in part.segments]

    @property
    def trial_width(self) -> int:
        return sum(part.trial_width for part in self.members)

    def get_padded_shape(self, extra_count: int) -> tuple[int, ...]:
        return (self.size + extra_count * self.trial_width,)

    def describe(self) -> str:
        *first, last = (
            f"'{part.label}'" + f" ({part.describe()})" * bool(part.shape) for part in self.members
        )
        return f"{', '.join(first)} and {last}" if first else last

    def describe_column(self, column: int, width: int | None = None) -> str:
        for part, span in zip(self.members, self._get_spans(width or self.size), strict=True):
            if column < span.stop:
                detail = part.describe_column(column - span.start, span.stop - span.start)
                return f"part '{part.label}', {detail}" if part.shape else f"part '{part.label}'"
        raise IndexError(column)

    def find_columns(self, name: str | int, option: str) -> list[int]:
        if name in self.parts:
            return self.split(np.arange(self.size))[str(name)].tolist()
        return super().find_columns(name, option)

    def split[Rows: (Array, Tensor)](self, rows: Rows) -> dict[str, Rows]:
        """Return each part's flat rows, by name."""
        spans = self._get_spans(rows.shape[-1])
        return {name: rows[..., span] for name, span in zip(self.parts, spans, strict=True)}

    def split_by_part(self, rows: Array) -> list[tuple[Space, Array]]:
        return list(zip(self.members, self.split(rows).values(), strict=True))

    def flatten(self, batch: Array) -> Array:
        return self.to_array(batch) if batch.dtype.names else batch

    def unflatten(self, rows: Array) -> Any:
        return {part.label: part.unflatten(values) for part, values in self.split_by_part(rows)}

    def to_array(self, values: Any) -> Array:
        """Return flat rows (..., D), from a dict of parts or a table or array of the variables."""
        table = TableView.from_values(values, self.label, self.names)
        holds_variables = table is None or (
            not table.has_columns(list(self.parts))
            and (table.has_positional_labels or table.has_columns(self.names))
        )
        if holds_variables and len(self.names) == self.size:
            return super().to_array(values)
        if table is None:
            raise InputError(f"{self.label} must be a dict of {', '.join(self.parts)}.")

        rows, batch_shapes = {}, {}
        for name, part in self.parts.items():
            column = table.read_column(name, part.units[0] if len(part.units) == 1 else "")
            rows[name], batch_shapes[name] = part.to_rows(column)
        batch_shape, *other_shapes = set(batch_shapes.values())
        if other_shapes:
            shapes = ", ".join(f"{name} {shape}" for name, shape in batch_shapes.items())
            raise InputError(
                f"The parts of {self.label} must be one of each or equal batches, but their "
                f"batches are shaped: {shapes}."
            )
        extra_count = max(
            part.count_extra_trials(rows[part.label].shape[1]) for part in self.members
        )
        joined = np.hstack(
            [part.pad_trials(rows[part.label], extra_count) for part in self.members]
        )
        return joined.reshape(*batch_shape, joined.shape[1])

    def _get_spans(self, width: int) -> list[slice]:
        """Return each part's columns in a row of `width` values."""
        extra_count = self.count_extra_trials(width)
        sizes = [part.size + extra_count * part.trial_width for part in self.members]
        ends = np.cumsum(sizes).tolist()
        return [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]


@dataclass(frozen=True, eq=False)
class SeparateParts(Parts):
    """The parts of an observation: each is a space of any kind, with transforms of its own."""

    def find_invalid(self, rows: Array) -> Array:
        """A part with missing entries may lack them all, if another part is present."""
        is_invalid = np.hstack(
            [
                part.find_invalid(values) & ~(np.isnan(values) & part.missing)
                for part, values in self.split_by_part(rows)
            ]
        )
        is_empty = np.isnan(rows).all(axis=1, keepdims=True)
        is_invalid |= find_mismatched_groups(self.split_by_part(rows))[:, None]
        return is_invalid | (is_empty & any(part.missing for part in self.members))

    def to_array(self, values: Any) -> Array:
        """Among many pairs, those whose parts disagree on the groups count as failed."""
        rows = super().to_array(values)
        if self.trial_width and rows.size:
            parts = self.split_by_part(rows.reshape(-1, rows.shape[-1]))
            if find_mismatched_groups(parts).mean() >= 0.5:
                raise InputError(
                    f"The parts of {self.label} must have the same groups, in the same order and "
                    "of the same sizes. A part with one entry for each group must have that many."
                )
        return rows

    def fit(
        self,
        rows: Array,
        standardize: bool = True,
        extremes: Array | None = None,
        context: Tensor | None = None,
        truncates: bool = False,
    ) -> Self:
        part_rows = self.split(rows)
        part_extremes = part_rows if extremes is None else self.split(extremes)
        members = tuple(
            part.fit(part_rows[name], standardize, part_extremes[name], context, truncates)
            for name, part in self.parts.items()
        )
        limits = make_infinite_limits(self.size)
        constant = torch.cat([part.constant for part in members])
        return replace(self, members=members, limits=limits, constant=constant)

    @property
    def is_masked_in_training(self) -> bool:
        return any(part.is_masked_in_training for part in self.members)

    def apply_random_mask(self, rows: Array, rng: np.random.Generator) -> Array:
        if not self.is_masked_in_training:
            return rows
        seed = rng.integers(2**63) if any(part.shares_size for part in self.members) else 0

        def mask_part(part: Space, values: Array) -> Array:
            return part.apply_random_mask(
                values, np.random.default_rng(seed) if part.shares_size else rng
            )

        masked = np.hstack(self._map_parts(rows, mask_part))
        # A part may be missing whole, unless that would change the size of a set.
        is_removed = sample_channel_mask(len(rows), len(self.members), rng)
        is_removed &= [part.missing and not part.trial_width for part in self.members]
        widths = [span.stop - span.start for span in self._get_spans(rows.shape[1])]
        mask = is_removed.repeat(widths, axis=1)
        return np.where(
            mask & ~(mask | np.isnan(masked)).all(axis=1, keepdims=True), np.nan, masked
        )

    @property
    def is_affine(self) -> bool:
        return all(part.is_affine for part in self.members)

    @property
    def scale(self) -> Tensor:
        return torch.cat([part.scale for part in self.members])

    def encode(self, rows: Array) -> Tensor:
        return torch.hstack(self._map_parts(rows, lambda part, v: part.encode(v)))

    def encode_for_training(self, rows: Array, rng: np.random.Generator) -> Tensor:
        return torch.hstack(self._map_parts(rows, lambda part, v: part.encode_for_training(v, rng)))

    def decode(self, encoded: Tensor, clip: bool = True) -> Array:
        return np.hstack(self._map_parts(encoded, lambda part, v: part.decode(v, clip)))

    def compute_log_jacobian(self, rows: Array) -> Tensor:
        terms = self._map_parts(rows, lambda part, v: part.compute_log_jacobian(v))
        return torch.stack(terms).sum(dim=0)

    def is_unseen(self, rows: Array) -> Array:
        return np.any(self._map_parts(rows, lambda part, v: part.is_unseen(v)), axis=0)

    def _map_parts(self, rows: Any, function: Callable[[Space, Any], Any]) -> list[Any]:
        return [function(part, values) for part, values in self.split_by_part(rows)]
