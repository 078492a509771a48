"""Variables that each have their own name, unit and scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_real_array
from twistflow.errors import InputError
from twistflow.spaces.names import NameIndex, require_unit
from twistflow.spaces.space import MAX_MAGNITUDE, Space
from twistflow.spaces.tables import TableView, is_list_of_tables, normalize_table
from twistflow.spaces.transforms import Polytope

MAX_PERIODIC_COUNT = 6  # for a density, which sums over three images of each periodic variable
REFLECTION_SCALE = 0.5  # in model units; a draw much further outside than this ends on the bound


@dataclass(frozen=True, eq=False)
class Vector(Space):
    """A `SoftLogit` removes a variable's bounds, or else the flow is truncated to them."""

    @property
    def record_shape(self) -> tuple[int, ...]:
        """The shape of the values in one row of a table."""
        return self.shape

    def describe(self) -> str:
        return "a scalar" if len(self.names) == 1 else f"a vector of {len(self.names)}"

    def describe_column(self, column: int, width: int | None = None) -> str:
        return f"column {column} '{self.names[column]}'"

    def to_array(self, values: Any) -> Array:
        """Match columns by name if both sides have names, and otherwise by position."""
        values = normalize_table(values)
        table = TableView.from_values(values, self.label, self.names)
        if table is None:
            if is_list_of_tables(values):
                values = [self.to_array(item) for item in values]
            return to_real_array(values, self.label)
        names = self.names
        if not table.has_columns(names):
            if table.has_positional_labels and len(table.labels) == len(names):
                names = tuple(map(str, range(len(names))))
            elif table.unlabeled is not None:
                is_scalar_batch = len(names) == 1 and getattr(table.unlabeled, "ndim", 0) == 1
                if is_scalar_batch or not self.named or table.has_positional_labels:
                    return to_real_array(table.unlabeled, self.label)
        columns = table.stack_columns(names, self.units)
        return columns.reshape((*columns.shape[:-1], *self.record_shape))

    def reorder_columns(self, table: Array, names: Any, units: Any, source: object) -> Array:
        if names is None or (table.shape[-1:] != (len(names),) and len(names) > 1):
            return table
        if table.shape[-1:] != (len(names),):
            table = table[..., None]
        order: Sequence[int] = range(len(names))
        if self.named or len(names) != len(self.names):
            order = list(map(NameIndex(names, self.label).find, self.names))
        for name, unit, index in zip(self.names, self.units, order, strict=True):
            require_unit(source, name, units[index] if units else "", unit)
        return table[..., order].reshape(*table.shape[:-1], *self.record_shape)

    @cached_property
    def noise_columns(self) -> Tensor:
        polytope = self.find_transform(Polytope)
        return ~self.varies | polytope.is_determined if polytope else ~self.varies

    @cached_property
    def support(self) -> Tensor | None:
        limits = self._step_limits[-1]
        is_bounded = limits.isfinite() & self.varies
        if not is_bounded.any():
            return None
        widest = torch.tensor([[-MAX_MAGNITUDE], [MAX_MAGNITUDE]])
        return limits.clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE).float().where(is_bounded, widest)

    def decode(self, encoded: Tensor, clip: bool = True) -> Array:
        if clip and self.support is not None:
            # Reflect the solver's small errors at a bound: clipping would make a point mass there.
            inside = encoded.cpu().clamp(*self.support)
            excess = encoded.cpu() - inside
            encoded = inside - excess / (1 + (excess / REFLECTION_SCALE).square())
        return super().decode(encoded, clip)

    def is_unseen(self, rows: Array) -> Array:
        constant = self.constant.numpy()
        return ~(np.isnan(constant) | np.isclose(rows, constant, rtol=1e-6, atol=0)).all(axis=1)

    def require_density(self, need: str) -> None:
        if len(self.periodic) > MAX_PERIODIC_COUNT:
            raise InputError(
                f"{need} takes at most {MAX_PERIODIC_COUNT} periodic variables; x has "
                f"{len(self.periodic)}."
            )
