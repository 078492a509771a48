"""A schema together with the transforms between the user's units and the model's."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.chunks import make_chunks
from twistflow.errors import InputError
from twistflow.spaces.schema import Schema
from twistflow.spaces.transforms import (
    Asinh,
    Dequantizer,
    Polytope,
    ScalingOptions,
    SoftLogit,
    SpaceTransform,
    Standardize,
    Wrapping,
)
from twistflow.spaces.transforms.base import make_infinite_limits
from twistflow.spaces.transforms.tails import compress_tails

MAX_SAMPLE_VALUES = 2**17  # a variable's statistics come from at most this many of its values
MAX_TOTAL_SAMPLE_VALUES = 2**22
MAX_MAGNITUDE = 1e4  # in model units; keeps extreme observations finite in float32
SCALING_TRANSFORMS = (SoftLogit, Asinh, Standardize)  # `Space.fit` tries these, in this order


@dataclass(frozen=True, eq=False)
class Space(Schema):
    """The schema and transforms of one x or y. Subclasses differ mainly in their `Schema`.

    Attributes:
        limits: (2, D), the bounds.
        constant: (D,), the value of each column that never varied, and NaN elsewhere.
        transforms: From the user's units to the model's, in order. Those that follow from what kind
            of variables there are come first, and `fit` appends the rest.
        periodic, categorical: The columns of a vector that were declared so.
    """

    limits: Tensor = field(default_factory=Tensor, repr=False, kw_only=True)
    constant: Tensor = field(default_factory=Tensor, repr=False, kw_only=True)
    transforms: tuple[SpaceTransform, ...] = field(default=(), repr=False, kw_only=True)
    periodic: tuple[int, ...] = field(default=(), kw_only=True)
    categorical: tuple[int, ...] = field(default=(), kw_only=True)

    def fit(
        self,
        rows: Array,
        standardize: bool = True,
        extremes: Array | None = None,
        context: Tensor | None = None,
        truncates: bool = False,
    ) -> Self:
        """Return this space with its scaling transforms fitted to `rows` (N, D).

        `extremes` are rows that reach each column's minimum and maximum, if `rows` are a sample.
        `ScalingOptions` describes the other parameters.
        """
        space = replace(
            self,
            limits=self.limits if len(self.limits) else make_infinite_limits(self.size),
            constant=self._find_constants(rows if extremes is None else extremes),
            transforms=tuple(t for t in self.transforms if not isinstance(t, SCALING_TRANSFORMS)),
        )
        value_count = min(MAX_SAMPLE_VALUES * len(self.names), MAX_TOTAL_SAMPLE_VALUES)
        stride = math.ceil(len(rows) / max(value_count // self.size, 256))
        sample = space._transform(to_float64_tensor(rows[::stride]), np.random.default_rng(0))
        if sample.isnan().view(len(sample), len(self.names), -1).all(dim=(0, 2)).any():
            raise InputError(f"A variable of {self.label} is missing from every pair.")
        options = ScalingOptions(
            variable_count=len(self.names),
            limits=make_infinite_limits(self.size) if self.grid else space._step_limits[-1],
            context=Tensor() if context is None else context[::stride],
            truncates=truncates,
            standardize=standardize,
            is_field=bool(self.grid),
            periodic=self.periodic,
        )
        transforms = list(space.transforms)
        for transform_class in SCALING_TRANSFORMS:
            if transform := transform_class.fit(sample, options):
                sample = transform.apply(sample)[0]
                transforms.append(transform)
        if not standardize and sample.nan_to_num().abs().max() >= MAX_MAGNITUDE:
            raise InputError(
                f"{self.label} reaches {MAX_MAGNITUDE:g} or more, which needs standardize=True."
            )
        return replace(space, transforms=tuple(transforms))

    def encode(self, rows: Array) -> Tensor:
        """Return flat rows (n, D) in model units, as float32."""
        return self._encode_chunks(rows, None)

    def encode_for_training(self, rows: Array, rng: np.random.Generator) -> Tensor:
        """As `encode`, with random dequantisation, and standard normal `noise_columns`."""
        encoded = self._encode_chunks(rows, rng)
        noise = rng.standard_normal((len(rows), int(self.noise_columns.sum())), dtype=np.float32)
        encoded[:, self.noise_columns] = torch.from_numpy(noise)
        return encoded

    def encode_tensor(self, rows: Tensor) -> Tensor:
        """As `encode`, but from and to float64, and differentiably."""
        return self._transform(rows).clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE) * self.varies

    def decode(self, encoded: Tensor, clip: bool = True) -> Array:
        """Return rows (n, D) in the user's units, within the bounds if `clip`."""
        values = encoded.cpu().double()
        for index, transform in reversed(list(enumerate(self._steps))):
            values = transform.inverse(values)
            if clip and self._step_limits[index].isfinite().any():
                values = values.clamp(*self._step_limits[index])
        if not self.is_affine:
            max_value = float(np.finfo(self.dtype).max)
            values = values.clamp(-max_value, max_value)
        return values.where(self.varies, self.constant).numpy().astype(self.dtype)

    def undo_constraints(self, encoded: Tensor) -> Tensor:
        """Return `encoded` (..., D) with the `constrained` variables only standardised.

        A simulator is often linear in these, and not in their encoding. This is differentiable.
        """
        polytope = self.find_transform(Polytope)
        if polytope is None:
            return encoded
        values = encoded.reshape(-1, self.size).double()
        for transform in reversed(self.transforms):
            values = transform.inverse(values)
            if transform is polytope:
                break
        standard = (values - polytope.mean) / polytope.sd.where(self.constrained, 1.0)
        return (
            compress_tails(standard)[0]
            .to(encoded)
            .view_as(encoded)
            .where(self.constrained, encoded)
        )

    def compute_log_jacobian(self, rows: Array) -> Tensor:
        """Return log |det d encode / d rows| (n,): −inf for a row that `decode` never returns."""
        values = to_float64_tensor(rows)
        total = self._compute_base_log_weight(values)
        for transform in self._steps:
            values, log_diagonal = transform.apply(values)
            total = total + self._sum_varying(log_diagonal)
        return total.where(~total.isnan(), -math.inf)

    def compute_preimages(self, rows: Array) -> tuple[Tensor, Tensor]:
        """Return points (n, P, D) in model units that decode to each row, and log weights (n, P).

        The weighted sum of the flow's density at them is the row's density, or its probability.
        """
        points = to_float64_tensor(rows)
        total = self._compute_base_log_weight(points)
        for transform in self._steps:
            if transform.preimage_count == 1:
                points, log_diagonal = transform.apply(points)
                total = total + self._sum_varying(log_diagonal)
            else:
                points, log_weights = transform.compute_preimages(points)
                points, total = points.flatten(0, 1), (total[:, None] + log_weights).flatten()
        shape = len(rows), self.preimage_count
        total = total.where(~total.isnan(), -math.inf)
        return self._to_float32(points).view(*shape, self.size), total.view(shape)

    def require_density(self, need: str) -> None:
        """Raise `InputError`, naming the call `need`, if decoded draws have no density."""

    def is_unseen(self, rows: Array) -> Array:
        """Return whether each row differs from all training rows in a way that `encode` hides."""
        return np.zeros(len(rows), bool)

    def apply_random_mask(self, rows: Array, rng: np.random.Generator) -> Array:
        """Return `rows` with NaN for entries or trials that a later observation may lack."""
        return rows

    def list_atoms(self, column: int) -> list[float]:
        """Return a variable's point masses, or none if they are the whole numbers."""
        dequantizer = self.find_transform(Dequantizer)
        return dequantizer.list_atoms(column) if dequantizer else []

    def find_transform[T](self, transform_class: type[T]) -> T | None:
        return next((t for t in self.transforms if isinstance(t, transform_class)), None)

    # Masks (D,) of the columns

    @cached_property
    def varies(self) -> Tensor:
        return self.constant.isnan()

    @property
    def discrete(self) -> Tensor:
        """The variables that have any point mass."""
        dequantizer = self.find_transform(Dequantizer)
        return dequantizer.has_atoms if dequantizer else torch.zeros(self.size, dtype=torch.bool)

    @property
    def constrained(self) -> Tensor:
        """The variables of any constraint, which are not encoded column by column."""
        polytope = self.find_transform(Polytope)
        return polytope.is_constrained if polytope else torch.zeros(self.size, dtype=torch.bool)

    @cached_property
    def noise_columns(self) -> Tensor:
        """The columns that `decode` ignores and the flow learns as noise, not as a point mass."""
        return torch.zeros(self.size, dtype=torch.bool)

    @property
    def density_columns(self) -> Tensor:
        """The columns that the flow's density covers."""
        return self.varies | self.noise_columns

    # Properties of the transforms

    @cached_property
    def wrapping(self) -> Wrapping:
        """The circular arithmetic of the periodic variables, which leaves others as they are."""
        is_periodic = torch.zeros(self.size, dtype=torch.bool)
        is_periodic[list(self.periodic)] = True
        limits = self.limits if self.periodic else make_infinite_limits(self.size)
        return Wrapping(limits, is_periodic)

    @property
    def periods(self) -> Tensor:
        return self.wrapping.periods

    @cached_property
    def bounded(self) -> bool:
        return bool(self.limits.isfinite().any())

    @property
    def support(self) -> Tensor | None:
        """The bounds (2, D) in model units, if there are any that the flow must enforce."""
        return None

    @property
    def is_affine(self) -> bool:
        return len(self._steps) == 1

    @property
    def scale(self) -> Tensor:
        """(D,): one model unit, in the user's units if the space is affine."""
        assert isinstance(self.transforms[-1], Standardize)
        return self.transforms[-1].scale

    @property
    def offset(self) -> Tensor:
        """(D,): zero in model units, in the user's units if the space is affine."""
        assert isinstance(self.transforms[-1], Standardize)
        return self.transforms[-1].centre

    @property
    def preimage_count(self) -> int:
        return math.prod(transform.preimage_count for transform in self._steps)

    @property
    def is_masked_in_training(self) -> bool:
        """Whether `apply_random_mask` masks anything."""
        return False

    @property
    def _steps(self) -> tuple[SpaceTransform, ...]:
        return (self.wrapping, *self.transforms) if self.periodic else self.transforms

    @cached_property
    def _step_limits(self) -> list[Tensor]:
        """The bounds (2, D) of each step's input, and then those of the last one's output."""
        limits = [self.limits]
        for transform in self._steps:
            limits.append(transform.transform_limits(limits[-1]))
        return limits

    def _transform(self, values: Tensor, rng: np.random.Generator | None = None) -> Tensor:
        for step in self._steps:
            values = step.apply(values)[0] if rng is None else step.apply_for_training(values, rng)
        return values

    def _encode_chunks(self, rows: Array, rng: np.random.Generator | None) -> Tensor:
        encoded = torch.empty(rows.shape, dtype=torch.float32)
        for chunk in make_chunks(len(rows), self.size):
            encoded[chunk] = self._to_float32(self._transform(to_float64_tensor(rows[chunk]), rng))
        return encoded

    def _to_float32(self, values: Tensor) -> Tensor:
        values = values.float().clamp_(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        return values.masked_fill_(self.noise_columns, 0.0)

    def _sum_varying(self, log_diagonal: Tensor) -> Tensor:
        return log_diagonal.where(self.varies, 0.0).sum(dim=-1)

    def _compute_base_log_weight(self, values: Tensor) -> Tensor:
        """Return −inf for a row that is outside the bounds or differs from a `constant`.

        For the others, return the term that cancels the density of the `noise_columns` at 0.
        """
        values = self.wrapping.wrap(values)
        rounded_limits = to_float64_tensor(self.limits.numpy().astype(self.dtype))
        low, high = (
            self.limits[0].minimum(rounded_limits[0]),
            self.limits[1].maximum(rounded_limits[1]),
        )
        is_possible = (values >= low) & (values <= high)
        is_possible &= self.varies | torch.isclose(values, self.constant, rtol=1e-6, atol=0)
        noise_term = int(self.noise_columns.sum()) * math.log(math.tau) / 2
        return is_possible.all(dim=1).double().log() + noise_term

    def _find_constants(self, rows: Array) -> Tensor:
        minimum, maximum = to_float64_tensor(rows.min(axis=0)), to_float64_tensor(rows.max(axis=0))
        return minimum.where(minimum == maximum, math.nan)
