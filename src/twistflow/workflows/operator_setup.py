"""How `fit` uses a known operator: to simulate y, to make fresh pairs, and in the conditioner."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, get_named_parts, to_float64_tensor
from twistflow.conditioning.resizing import compute_grid_ratios
from twistflow.conditioning.unrolled import UnrolledConditioner
from twistflow.data.pairs import Pairs, as_batch, find_usable_rows
from twistflow.data.sources import MemorySource
from twistflow.data.symmetries import Symmetries
from twistflow.errors import InputError
from twistflow.operators.batches import name_measurements, to_tensor
from twistflow.operators.known import KnownOperator, create_scan_setting
from twistflow.operators.noise import NoiseSpec, SimulatedNoise
from twistflow.operators.pair_source import OperatorPairSource
from twistflow.operators.physics import Misfit, Physics
from twistflow.operators.signature import MEASUREMENT_NAME, assign_parts
from twistflow.operators.validation import (
    is_noise_as_stated,
    simulate_residuals,
    take_first_rows,
    validate_operator,
)
from twistflow.spaces.build import create_space
from twistflow.spaces.field import Field
from twistflow.spaces.space import Space
from twistflow.spaces.tables import select_columns
from twistflow.stats.principal_axes import MAX_FULL_RANK_SIZE
from twistflow.workflows.config import Config
from twistflow.workflows.training_data import TrainingData

MIN_PLENTIFUL_IMAGE_COUNT = 1000  # with fewer, the unrolled estimator needs more augmentation
SYMMETRY_WINDOW_CELLS = 64  # of the windows in which a symmetry must then preserve the texture
MAX_SAMPLE_VALUES = 2**20
MAX_MEAN_IMAGE_FRACTION = 0.25  # of a stationary field's variance
GAUSSIAN_GEARY_RATIO = math.sqrt(2 / math.pi)  # mean absolute deviation over sd
GEARY_RATIO_TOLERANCE = 0.015


def needs_measurement(y: Any, operator: Any, noise: NoiseSpec | None) -> bool:
    """Return whether the user's `y` is absent, or holds only each scan's settings."""
    if operator is None or y is None:
        return operator is not None
    parts = get_named_parts(y)
    return parts is not None and not assign_parts(operator, list(parts), noise).measurements


def simulate_measurements(
    x: Any,
    y: Any,
    operator: Any,
    noise: NoiseSpec | None,
    device: torch.device,
    config: Config,
    rng: np.random.Generator,
) -> Any:
    """Return a whole y for each of the user's x. `y` is None, or holds each scan's settings."""
    if noise is None:
        raise InputError(
            "To make y itself, fit needs `noise` as well as `operator`: 0 if there is none."
        )
    x_space, x_rows = _read_unknowns(x, config)
    settings = _read_settings(y, len(x_rows))
    blanks = _create_blank_measurements(operator, x_space, x_rows, settings, noise, device)
    parts = blanks | settings
    batch = as_batch(parts, "y") if len(parts) > 1 else next(iter(parts.values()))
    y_space = create_space("y", batch, config.y_axes, config.y_names, config.y_units)
    y_rows = y_space.flatten(batch)
    is_valid = ~y_space.find_invalid(y_rows).any(axis=1)
    physics = Physics(operator, x_space, y_space.fit(y_rows[is_valid][:16]), device, noise)
    return y_space.unflatten(physics.simulate(x_rows, y_rows, rng))


def attach_operator(
    data: TrainingData,
    operator: Any,
    noise: NoiseSpec | None,
    is_y_simulated: bool,
    may_unroll: bool,
    device: torch.device,
) -> TrainingData:
    """Return `data` with the operator's physics, and any conditioner and fresh pairs that it gives.

    Args:
        is_y_simulated: Whether y came from `simulate_measurements`.
        may_unroll: Whether the user's options allow an `UnrolledConditioner`.
    """
    physics, misfit = _build_physics(data, operator, noise, is_y_simulated, device)
    pairs = data.training_pairs
    conditioner = None
    if may_unroll:
        conditioner = _choose_unrolled_conditioner(physics, misfit, pairs, is_y_simulated)
    is_unrolled = conditioner is not None
    if conditioner is not None:
        assert conditioner.physics is not None
        physics = conditioner.physics
        data = replace(data, x=conditioner.x, conditioner=conditioner)
    # The projection takes one operator for all scans.
    misfit = replace(misfit, linear=misfit.linear and physics.is_fixed, signature=physics.signature)
    data = replace(data, physics=physics, misfit=misfit)

    if not (is_y_simulated or is_unrolled):
        return data
    if is_y_simulated or misfit.noiseless or is_noise_as_stated(physics, pairs.x, pairs.y):
        return _add_operator_source(data, physics, is_unrolled)
    note = "The noise is not as stated, or not independent, so training keeps to the given y."
    return replace(data, notes=[*data.notes, note])


def _read_unknowns(x: Any, config: Config) -> tuple[Space, Array]:
    """Return x's fitted space and its flat rows, all finite."""
    batch = as_batch(select_columns(x, config.x_names, "x"), "x")
    space = create_space("x", batch, config.x_axes, config.x_names, config.x_units, given=x)
    is_usable = find_usable_rows(batch, batch)
    if not is_usable.any():
        raise InputError(f"All {len(batch):,} of x hold NaN or infinity.")
    rows = space.flatten(batch)
    if not is_usable.all():  # their y is simulated from another x, and they are dropped later
        rows = np.where(is_usable[:, None], rows, rows[is_usable.argmax()])
    return space.fit(rows[: max(MAX_SAMPLE_VALUES // space.size, 16)]), rows


def _read_settings(y: Any, row_count: int) -> dict[str, Array]:
    settings = {}
    for name, values in (get_named_parts(y) or {}).items():
        settings[name] = as_batch(values, f"y['{name}']")
        if len(settings[name]) != row_count:
            raise InputError(
                f"y['{name}'] must have a row for each x, but has {len(settings[name]):,} for "
                f"{row_count:,}."
            )
    return settings


def _create_blank_measurements(
    operator: Any,
    x_space: Space,
    x_rows: Array,
    settings: dict[str, Array],
    noise: NoiseSpec,
    device: torch.device,
) -> dict[str, Array]:
    """Return zeros for all rows, with the name, shape and dtype of each measurement."""
    example_rows = to_float64_tensor(x_rows[[0, 0]])
    example_settings = {
        name: create_scan_setting(create_space(name, settings[name]), settings[name][[0, 0]])
        for name in assign_parts(operator, list(settings), noise).settings
    }
    known = KnownOperator(operator, x_space, None, example_rows[:1], device, example_settings)
    with torch.no_grad():
        result = known.evaluate(example_rows, example_settings)
    blanks = {}
    for name, part in (name_measurements(result) or {MEASUREMENT_NAME: result}).items():
        values = to_tensor(part).cpu().numpy()
        if values.shape[:1] != (2,):
            raise InputError(
                f"The operator must map a batch to a batch, but maps x shaped "
                f"{(2, *x_space.shape)} to {values.shape}."
            )
        dtype = np.result_type(values, np.float32)
        blanks[name] = np.zeros((len(x_rows), *values.shape[1:]), dtype)
    return blanks


def _build_physics(
    data: TrainingData,
    operator: Any,
    noise: NoiseSpec | None,
    is_y_simulated: bool,
    device: torch.device,
) -> tuple[Physics, Misfit]:
    """Validate the operator on the user's pairs, and fit what the noise model leaves open."""
    y_space, pairs = data.conditioner.space, data.training_pairs
    if y_space.trial_width or y_space.is_masked_in_training:
        raise InputError("Trials and missing entries do not go with an operator.")
    physics = Physics(operator, data.x, y_space, device, 0.0 if noise is None else noise)
    if isinstance(noise, SimulatedNoise):
        means, residuals = simulate_residuals(physics, pairs.x, pairs.y)
        physics = physics.with_noise(noise.fit_variance(means, residuals))
    if is_y_simulated:
        misfit = physics.measure_misfit(*take_first_rows(pairs.x, pairs.y))
        if isinstance(noise, float):
            misfit = replace(misfit, rms=noise, noiseless=noise == 0)
        return physics, misfit
    misfit = validate_operator(physics, pairs.x, pairs.y, noise)
    if noise is None or isinstance(noise, float):
        physics = physics.with_noise(0.0 if misfit.noiseless else misfit.rms)
    return physics, misfit


def _choose_unrolled_conditioner(
    physics: Physics, misfit: Misfit, pairs: Pairs, is_y_simulated: bool
) -> UnrolledConditioner | None:
    """Return an untrained one, or None if the model should have the Gaussian start."""
    if not _can_unroll(physics, misfit):
        return None
    fields = _sample_fields(physics.x, pairs.x)
    is_patch_data = _is_patch_data(physics, fields)
    if _prefers_gaussian_start(physics, misfit, fields, is_patch_data, is_y_simulated):
        return None
    return UnrolledConditioner.create(
        physics, pairs, affine=misfit.linear, stationary=is_patch_data
    )


def _can_unroll(physics: Physics, misfit: Misfit) -> bool:
    """A data-consistency step needs gradients, or a linear operator's adjoint."""
    operator = physics.operator
    has_jacobian = operator.is_differentiable or (misfit.linear and operator.has_transpose)
    return isinstance(physics.x, Field) and has_jacobian


def _prefers_gaussian_start(
    physics: Physics, misfit: Misfit, fields: Tensor, is_patch_data: bool, is_y_simulated: bool
) -> bool:
    """Return whether the linear-Gaussian start does as well as an unrolled estimator.

    Validation pairs could decide this only after both were trained.
    """
    if getattr(physics.operator.function, "prefers_gaussian_start", False):
        return True
    x, y = physics.x, physics.y
    holds_matrix = misfit.linear and physics.is_fixed and max(x.size, y.size) <= MAX_FULL_RANK_SIZE
    if not holds_matrix:
        return False
    # The start is exact for a Gaussian x, but only an unrolled model takes larger images.
    if is_y_simulated:
        return _is_gaussian(fields) and not is_patch_data
    # The flow's U-Net makes good use of a y on x's grid.
    return _is_gaussian(fields) or x.grid == y.grid


def _add_operator_source(data: TrainingData, physics: Physics, is_unrolled: bool) -> TrainingData:
    x, source = data.x, MemorySource(data.training_pairs, seed=0)
    if not isinstance(x, Field):
        return replace(
            data, operator_source=OperatorPairSource(physics, Symmetries(x.layout), source)
        )
    # An unrolled estimator is local, so with few images any map that preserves texture helps it.
    is_local = is_unrolled and data.pair_count < MIN_PLENTIFUL_IMAGE_COUNT
    window = round(SYMMETRY_WINDOW_CELLS ** (1 / len(x.grid))) if is_local else None
    row_count = max(4 * MAX_SAMPLE_VALUES // x.size, 16)
    training_rows = x.encode(data.training_pairs.x[:row_count]).numpy()
    validation_rows = x.encode(data.validation_pairs.x[:row_count]).numpy()
    symmetries = Symmetries.infer(training_rows, validation_rows, x.layout, window)
    note = "y is made afresh throughout training"
    if description := symmetries.describe():
        note += f", with {description} of x"
    return replace(
        data,
        operator_source=OperatorPairSource(physics, symmetries, source),
        notes=[*data.notes, f"{note}."],
    )


def _sample_fields(x: Space, rows: Array) -> Tensor:
    """Return the first rows as (n, channels, *grid), in model units."""
    return x.encode(rows[: max(MAX_SAMPLE_VALUES // x.size, 64)]).unflatten(1, x.layout)


def _is_patch_data(physics: Physics, fields: Tensor) -> bool:
    """Return whether the fields are stationary, and a larger y would imply a grid for x."""
    if compute_grid_ratios(physics.x, physics.measured) is None:
        return False
    mean_image_variance = fields.mean(dim=0).flatten(1).var(dim=1).sum()
    total_variance = fields.transpose(0, 1).flatten(1).var(dim=1).sum()
    return bool(mean_image_variance <= (MAX_MEAN_IMAGE_FRACTION + 1 / len(fields)) * total_variance)


def _is_gaussian(fields: Tensor) -> bool:
    """Geary's test on the values, and on their differences, to which edges give heavy tails."""
    centered = (fields - fields.mean(dim=0)).transpose(0, 1)
    for values in (centered, centered.diff(dim=-1)):
        ratios = values.abs().mean(dim=1) / values.square().mean(dim=1).sqrt()
        if abs(ratios.nanmean() - GAUSSIAN_GEARY_RATIO) > GEARY_RATIO_TOLERANCE:
            return False
    return True
