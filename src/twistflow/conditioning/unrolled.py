"""The conditioner for a field with a known operator: an unrolled estimate, and its error's sd."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.conditioning.conditioner import Context, Resized, TrainingStage
from twistflow.conditioning.field_estimator import FieldEstimator, FieldStart
from twistflow.conditioning.recipes import FieldRecipe, Recipe
from twistflow.conditioning.resizing import infer_resized_spaces
from twistflow.data.pairs import Pairs
from twistflow.errors import InputError
from twistflow.nn.architecture import NetworkSize
from twistflow.nn.network import MixedPrecisionModule
from twistflow.nn.unrolled import UnrolledNetwork
from twistflow.operators.consistency import MeasurementLikelihood
from twistflow.operators.noise import FixedNoise
from twistflow.operators.physics import Physics
from twistflow.operators.validation import compute_measurement_sd, take_first_rows
from twistflow.spaces.field import Field
from twistflow.spaces.space import Space
from twistflow.spaces.transforms.standardize import Standardize

STEP_ITERATIONS = 6  # of conjugate gradients, in each of the estimator's data-consistency steps
MIN_RELATIVE_NOISE_SD = 1e-3  # relative to the measurement's sd
MIN_CONSTRAINT_TOLERANCE = 25.0  # a χ², of five sds


class UnrolledRecipe(FieldRecipe):
    """The defaults for the estimator and for the flow, which trains for as many steps."""

    learning_rate = 7e-3
    solver_steps = 8
    max_scored_pair_count = 48  # a draw takes many calls of the operator

    @property
    def stage_count(self) -> int:
        return 4 if self.device.type == "cpu" else 6

    def choose_stage_size(self) -> NetworkSize:
        """Many narrow stages do better than a few wide ones."""
        size = super().choose_size(self)
        patch_values = len(self.space.names) * size.patch ** len(self.space.grid)
        min_width = min(2 * patch_values // 16 * 16, 128)
        width = max(16 if self.device.type == "cpu" else 48, min_width)
        return replace(size, width=width, multipliers=(1, 2, 3)[: len(size.multipliers)])

    def choose_size(self, other: Recipe) -> NetworkSize:
        return replace(super().choose_size(other), multipliers=(1, 2))

    def choose_batch_size(self, y: Recipe) -> int:
        cell_count = 2**14 if self.device.type == "cpu" else 2**17
        return min(max(cell_count // math.prod(self.space.grid), 2), 32)

    def choose_step_count(self, pairs: int) -> int:
        """With fresh noise at each step, long training helps even on a few images."""
        return 2000 if self.device.type == "cpu" else 5000


@dataclass(frozen=True)
class OperatorStart(FieldStart):
    """A `FieldStart` with its fit to the observations.

    Attributes:
        misfit: (n,), the mean's rms residual in sds of the noise.
        constraint_cost: (n,), the χ² that is added by fixing the cells that were constant in
            training at their values.
        tolerance: The `constraint_cost` above which those cells are left free.
    """

    misfit: Tensor
    constraint_cost: Tensor
    tolerance: float

    def decode(self, space: Space, x: Tensor, index: Tensor) -> Array:
        assert isinstance(space, Field)
        draws = space.decode(x)
        is_free = self.constraint_cost[index] > self.tolerance
        draws[is_free.numpy()] = space.without_constants.decode(x[is_free])
        return draws


@dataclass(frozen=True)
class GaussianResidualMap:
    """y = A(x) + sd · z, where `sd` broadcasts to a flat row of y."""

    physics: Physics
    sd: Tensor

    def compute_residual(self, x: Tensor, y: Tensor) -> Tensor:
        return ((to_float64_tensor(self.physics.y.decode(y)) - self._predict(x)) / self.sd).float()

    def simulate(self, x: Tensor, z: Tensor) -> Tensor:
        return self.physics.y.encode((self._predict(x) + self.sd * z).numpy())

    def _predict(self, x: Tensor) -> Tensor:
        return self.physics.operator(to_float64_tensor(self.physics.x.decode(x)))


@dataclass(frozen=True, eq=False)
class UnrolledConditioner(FieldEstimator):
    """The estimate is an `UnrolledNetwork`'s.

    Attributes:
        tile: The grid of x in training.
        stages: The number of the network's U-Nets.
        floor: A lower limit on the noise's sd.
        affine: Whether the operator is affine.
        stationary: Whether the training images were stationary, as patches are.
        tolerance: See `OperatorStart`.
        has_slope_features: Whether the estimate's slopes are features too, as since format 3.
        physics: Not stored: `load` supplies it through `with_physics`.
    """

    tile: tuple[int, ...]
    stages: int
    floor: float
    affine: bool
    stationary: bool
    tolerance: float = math.inf
    has_slope_features: bool = True
    physics: Physics | None = field(default=None, repr=False)

    has_consistency_step = True
    time_fraction = 0.7
    max_start_values = 2**18

    @classmethod
    def create(cls, physics: Physics, pairs: Pairs, *, affine: bool, stationary: bool) -> Self:
        """Return an untrained conditioner for the training `pairs`. Its space of x is affine."""
        assert isinstance(physics.x, Field)
        x = _make_affine(physics.x, pairs.x)
        recipe = UnrolledRecipe(x, physics.device)
        return cls(
            space=physics.y,
            x=x,
            tile=x.grid,
            unet=recipe.choose_stage_size(),
            stages=recipe.stage_count,
            floor=MIN_RELATIVE_NOISE_SD * (compute_measurement_sd(physics, pairs.y) or 1.0),
            affine=affine,
            stationary=stationary,
            physics=physics.with_spaces(x, physics.y),
        )

    @torch.no_grad()
    def compute_context(self, rows: Array) -> Context:
        self._physics.require_unchanged()
        chunks = []
        for chunk in self._make_chunks(len(rows)):
            y = self._encode_y(rows[chunk])
            (mean, log_sd), likelihood = self._estimate(self.network, y), self._create_likelihood(y)
            misfit = likelihood.compute_misfit(likelihood.clamp_to_bounds(mean))
            cost = self._compute_constraint_cost(likelihood, mean)
            chunks.append([result.cpu() for result in (mean, log_sd, misfit, cost)])
        mean, log_sd, misfit, cost = map(torch.cat, zip(*chunks, strict=True))
        context = self._create_context(
            rows, OperatorStart(mean, log_sd, misfit, cost, self.tolerance)
        )
        if not self.has_slope_features:
            return context
        slopes = _compute_slopes(mean, log_sd, self.x.layout)
        return replace(context, features=torch.cat([context.features, *slopes], dim=1))

    def create_recipe(self, x: Space, device: torch.device) -> Recipe:
        return UnrolledRecipe(x, device)

    def train(self, stage: TrainingStage) -> Self:
        trained = super().train(stage)
        with stage.context.reporter.show_progress("Testing the constant cells"):
            return replace(trained, tolerance=trained._calibrate_tolerance(stage))

    def describe(self) -> list[str]:
        return [f"a start from {self.stages} U-Nets with the operator between them"]

    def with_physics(self, physics: Physics | None) -> Self:
        if physics is None:
            raise InputError(
                "This model runs your own operator, which a file cannot hold. Pass it again: "
                "load(path, operator=...), or --operator module:function."
            )
        return replace(self, physics=physics)

    @torch.no_grad()
    def apply_consistency(
        self, x: Tensor, context: Context, freedom: float, generator: torch.Generator
    ) -> Tensor:
        """Redraw the part of each draw that the operator determines, which a flow learns poorly.

        In other directions the step counts y twice, so `freedom` should be as small as possible.
        """
        start = context.start
        assert isinstance(start, FieldStart)
        log_scale = start.log_sd + math.log(freedom)
        x, mean, log_scale = (rows.to(self._device) for rows in (x, start.mean, log_scale))
        likelihood = self._create_likelihood(to_float64_tensor(context.rows))
        return likelihood.resample(x, mean, log_scale, generator).cpu()

    @torch.no_grad()
    def compute_misfit(self, x: Tensor, rows: Array) -> Tensor:
        likelihood = self._create_likelihood(to_float64_tensor(rows))
        return likelihood.compute_misfit(x.to(self._device)).cpu()

    def create_residual_map(self) -> GaussianResidualMap:
        physics = self._physics
        if not physics.is_fixed or not isinstance(physics.noise, FixedNoise):
            raise InputError(
                "The reverse direction needs Gaussian noise, and the same physics in all scans. "
                "To simulate y, call the operator."
            )
        return GaussianResidualMap(physics, physics.noise.sds.clamp(min=self.floor))

    def resize_for(self, y: Any) -> Resized | None:
        spaces = infer_resized_spaces(self._physics, y, self.tile, self.stationary)
        if spaces is None:
            return None
        self._physics.require_unchanged()
        x_space, y_space = spaces
        physics = self._physics.with_spaces(x_space, y_space)
        return Resized(replace(self, space=y_space, x=x_space, physics=physics), x_space, physics)

    @property
    def _physics(self) -> Physics:
        assert self.physics is not None
        return self.physics

    @property
    def _device(self) -> torch.device:
        return self._physics.device

    def _build_network(self) -> UnrolledNetwork:
        return UnrolledNetwork((len(self.x.names), *self.tile), self.unet, self.stages)

    def _create_likelihood(self, y: Tensor) -> MeasurementLikelihood:
        return MeasurementLikelihood(self._physics, y.to(self._device), self.floor, self.affine)

    def _encode_y(self, rows: Array) -> Tensor:
        return to_float64_tensor(rows).to(self._device)

    def _estimate(self, network: MixedPrecisionModule, y: Tensor) -> tuple[Tensor, Tensor]:
        likelihood = self._create_likelihood(y)
        step = partial(likelihood.step, iterations=STEP_ITERATIONS)
        mean, log_sd = network(step, likelihood.log_precision, self.x.grid)
        return mean, log_sd

    def _compute_y_scales(self, context: Context) -> Tensor:
        assert isinstance(context.start, OperatorStart)
        return context.start.misfit

    def _list_feature_names(self) -> tuple[str, ...]:
        axes = self.x.axes.replace("c", "") if self.has_slope_features else ""
        slopes = (f"{axis} slope of {name}" for axis in axes for name in self.x.names)
        return (*super()._list_feature_names(), *slopes)

    def _calibrate_tolerance(self, stage: TrainingStage) -> float:
        """Return a constraint cost well above any that the stage's pairs have."""
        if self.x.varies.all():
            return MIN_CONSTRAINT_TOLERANCE
        rows = np.concatenate([stage.training_pairs.y, stage.validation_pairs.y])
        start = self.compute_context(rows).start
        assert isinstance(start, OperatorStart)
        return MIN_CONSTRAINT_TOLERANCE + 2 * max(float(start.constraint_cost.max()), 0)

    def _compute_constraint_cost(self, likelihood: MeasurementLikelihood, mean: Tensor) -> Tensor:
        if self.x.varies.all():
            return mean.new_zeros(len(mean))
        constants = self.x.encode(self.x.constant.nan_to_num()[None].numpy()).to(mean.device)
        constrained = mean.where(self.x.varies.to(mean.device), constants)
        return likelihood.compute_chi_square(constrained) - likelihood.compute_chi_square(mean)


def _compute_slopes(mean: Tensor, log_sd: Tensor, layout: tuple[int, ...]) -> list[Tensor]:
    """Return the estimate's step to the next cell along each axis, in its sds, each (n, D).

    A flat draw must cancel these steps, which are too small to read from the estimate itself.
    """
    fields, slopes = mean.unflatten(1, layout), []
    for axis in range(2, fields.ndim):
        steps = fields.diff(dim=axis, append=fields.narrow(axis, -1, 1)).flatten(1)
        slopes.append((steps / log_sd.exp()).asinh())
    return slopes


def _make_affine(x: Field, rows: Array) -> Field:
    """Return `x` with standardisation as its only transform, so that an operator stays linear."""
    if x.is_affine:
        return x
    (sample,) = take_first_rows(rows)
    channels = sample.unflatten(1, (len(x.names), -1))
    sd, mean = torch.std_mean(channels, dim=(0, 2))
    cell_count = channels.shape[2]
    scale = sd.where(sd > 0, 1).repeat_interleave(cell_count)
    return replace(x, transforms=(Standardize(mean.repeat_interleave(cell_count), scale),))
