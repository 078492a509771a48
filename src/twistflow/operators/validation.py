"""Testing whether an operator and a noise model are those that made the pairs."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.errors import InputError
from twistflow.operators.noise import NoiseSpec, get_members
from twistflow.operators.physics import Misfit, Physics
from twistflow.spaces.space import Space

MAX_SAMPLE_VALUES = 2**22
MAX_REGRESSED_PAIRS, MIN_REGRESSED_PAIRS = 600, 10
ROUNDING_TOLERANCE = 0.02  # relative to y's sd: rounding y, to 8 bits say, is not a mismatch
MAX_PREDICTABLE_FRACTION = 0.1  # of the residual's mean square
CRITICAL_VALUE = 5.0  # in standard errors, for that fraction to count
MOMENT_TOLERANCE = 0.04  # in the moments of noise whose sd is 1
KERNEL_RIDGES = (0.03, 1.0)
ADVICE = "Check that it is the operator that made y, and in its units."


def validate_operator(
    physics: Physics, x_rows: Array, y_rows: Array, noise: NoiseSpec | None
) -> Misfit:
    """Return the misfit of pairs in the user's units, and raise if it is not noise.

    `noise` is what the user stated, if anything.
    """
    x, y = take_first_rows(x_rows, y_rows)
    misfit, y_sd = physics.measure_misfit(x, y), compute_measurement_sd(physics, y_rows)
    noise_rms = 0.0
    if noise is not None:
        noise_rms = noise if isinstance(noise, float) else _simulate_noise_rms(physics, x, y)
        if not 0.7 * noise_rms <= misfit.rms <= 1.3 * noise_rms + ROUNDING_TOLERANCE * y_sd:
            raise InputError(
                f"The noise is {noise_rms:g} (rms), but y differs from operator(x) by "
                f"{misfit.rms:g}. Check that the operator and the noise are those that made y, "
                "and in its units."
            )
    if not misfit.rms <= 1.5 * max(y_sd, noise_rms):
        raise InputError(
            f"The operator does not explain y: they differ by {misfit.rms:g} (rms), while y "
            f"varies by {y_sd:g}. {ADVICE}"
        )
    if misfit.rms > 1.05 * noise_rms:
        _require_unpredictable_residuals(physics, x[:MAX_REGRESSED_PAIRS], y[:MAX_REGRESSED_PAIRS])
    return misfit


def compute_measurement_sd(physics: Physics, y_rows: Array) -> float:
    """Return the rms, over the entries, of the measurement's sd from scan to scan."""
    (y,) = take_first_rows(y_rows)
    return float(physics.get_measurement(y).var(dim=0).mean().sqrt())


def is_noise_as_stated(physics: Physics, x_rows: Array, y_rows: Array) -> bool:
    """Return whether the pairs' residuals are distributed as simulated ones are.

    It compares their size, their tails, their dependence on the signal and on the scan, and the
    correlation of neighbours.
    """
    x, y = take_first_rows(x_rows, y_rows)
    predicted, is_sampled = physics.predict(x, y), physics.compute_sampling_mask(y)
    signal = (predicted - predicted.mean()).abs()
    signal = (signal / signal.mean()).clamp(max=3)
    sampled_counts = is_sampled.sum(dim=1, keepdim=True).clamp(min=1)

    def compute_moments(scans: Tensor) -> Tensor:
        z = (physics.get_measurement(scans) - predicted) / physics.noise.compute_sd(predicted, y)
        z = (z * is_sampled).nan_to_num(0, 0, 0)
        terms = [z.square(), z, z.abs(), z.square() * signal, z * z.roll(1, dims=0)]
        sums = [term.sum(dim=1) for term in terms]
        for field in _split_measurements(physics, z):
            neighbours = (field * field.roll(1, axis) for axis in range(1, field.ndim))
            sums += [products.flatten(1).sum(dim=1) for products in neighbours]
        moments = torch.stack(sums, dim=1) / sampled_counts
        return torch.column_stack([moments, moments[:, 0].square()])

    differences = compute_moments(y) - compute_moments(_simulate_again(physics, x, y))
    standard_errors = differences.std(dim=0) / len(differences) ** 0.5
    tolerances = (4 * standard_errors).clamp(min=MOMENT_TOLERANCE)
    return bool((differences.mean(dim=0).abs() <= tolerances).all())


def simulate_residuals(
    physics: Physics, x_rows: Array, y_rows: Array
) -> tuple[list[Array], list[Array]]:
    """Return A(x) and simulated noise, at the sampled entries of each measurement."""
    x, y = take_first_rows(x_rows, y_rows)
    predicted = physics.predict(x, y)
    residual = physics.get_measurement(_simulate_again(physics, x, y)) - predicted
    masks = _split_measurements(physics, physics.compute_sampling_mask(y))

    def select_sampled(rows: Tensor) -> list[Array]:
        fields = _split_measurements(physics, rows)
        return [field[mask].numpy() for field, mask in zip(fields, masks, strict=True)]

    return select_sampled(predicted), select_sampled(residual)


def take_first_rows(*arrays: Array) -> list[Tensor]:
    """Return, in float64, as many rows of each array as a test needs."""
    row_count = max(MAX_SAMPLE_VALUES // max(array.shape[1] for array in arrays), 64)
    return [to_float64_tensor(array[:row_count]) for array in arrays]


def _simulate_again(physics: Physics, x: Tensor, y: Tensor) -> Tensor:
    return to_float64_tensor(physics.simulate(x.numpy(), y.numpy(), np.random.default_rng(0)))


def _simulate_noise_rms(physics: Physics, x: Tensor, y: Tensor) -> float:
    return physics.measure_misfit(x, _simulate_again(physics, x, y)).rms


def _split_measurements(physics: Physics, rows: Tensor) -> list[Tensor]:
    """Return `rows` (n, M) as one tensor (n, channels, *grid) for each measurement."""
    spaces = get_members(physics.measured)
    parts = rows.split([space.size for space in spaces], dim=1)
    return [part.unflatten(1, space.layout) for part, space in zip(parts, spaces, strict=True)]


def _require_unpredictable_residuals(physics: Physics, x: Tensor, y: Tensor) -> None:
    """Raise if x predicts the residual of any variable or channel of y."""
    # A duplicated pair would predict its own noise.
    distinct = list({row.tobytes(): index for index, row in enumerate(x.numpy())}.values())
    if len(distinct) < MIN_REGRESSED_PAIRS:
        return
    x, y = x[distinct], y[distinct]
    measurements = _split_measurements(physics, physics.get_measurement(y))
    predictions = _split_measurements(physics, physics.predict(x, y))
    spaces = get_members(physics.measured)
    for space, measurement, predicted in zip(spaces, measurements, predictions, strict=True):
        fractions = _compute_predictable_fractions(physics.x, x, measurement, predicted)
        if fractions.max() > MAX_PREDICTABLE_FRACTION:
            raise InputError(
                f"The operator does not explain y: in {space.names[int(fractions.argmax())]}, "
                f"{fractions.max():.0%} of y − operator(x) can be predicted from x, so it is not "
                f"noise. {ADVICE}"
            )


def _compute_predictable_fractions(
    x_space: Space, x: Tensor, measurement: Tensor, predicted: Tensor
) -> Tensor:
    """Return the fraction (channels,) of the residual's mean square that a regression removes.

    It is 0 where chance or rounding could account for it.
    """
    flat_shape = (*measurement.shape[:2], -1)
    residual = (measurement - predicted).reshape(flat_shape)
    variance = measurement.reshape(flat_shape).var(dim=0).mean(dim=1)
    regression_errors = list(_compute_kernel_errors(x, residual))
    if measurement.ndim > 2:
        x_field = x.view_as(predicted) if x_space.layout == predicted.shape[1:] else None
        regression_errors.append(_compute_stencil_errors(x_field, predicted, residual))

    mean_squares = residual.square().mean(dim=2)
    fractions = torch.zeros_like(variance)
    for errors in regression_errors:
        gains = mean_squares - errors
        gain, standard_error = gains.mean(dim=0), gains.std(dim=0) / len(x) ** 0.5
        is_significant = (gain > CRITICAL_VALUE * standard_error) & (variance > 0)
        is_significant &= gain > ROUNDING_TOLERANCE**2 * variance
        fractions = fractions.maximum((gain / mean_squares.mean(dim=0)).where(is_significant, 0))
    return fractions


def _compute_kernel_errors(x: Tensor, residual: Tensor) -> Iterator[Tensor]:
    """Yield the leave-one-out mean squares (n, channels) of linear and Gaussian kernel ridge."""
    x = ((x - x.mean(dim=0)) / x.std(dim=0)).nan_to_num(0, 0, 0) / x.shape[1] ** 0.5
    distances = torch.cdist(x, x).square()
    for kernel in (x @ x.T, (-distances).exp(), (-10 * distances).exp()):
        values, vectors = torch.linalg.eigh(kernel + 1)
        rotated = vectors.T @ residual.flatten(1)
        for ridge in KERNEL_RIDGES:
            inverse = vectors / (values + ridge)
            errors = inverse @ rotated / (inverse * vectors).sum(dim=1, keepdim=True)
            yield errors.view_as(residual).square().mean(dim=2)


def _compute_stencil_errors(x_field: Tensor | None, predicted: Tensor, residual: Tensor) -> Tensor:
    """Return the mean squares (n, channels) that one stencil, shared by all cells, leaves."""
    errors = torch.empty(residual.shape[:2], dtype=residual.dtype)
    for channel in range(residual.shape[1]):
        field = predicted[:, channel] - predicted[:, channel].mean()
        terms = [torch.ones_like(field), field, field.square()]
        terms += [field.roll(shift, axis) for axis in range(1, field.ndim) for shift in (-1, 1)]
        if x_field is not None:
            terms.append(x_field[:, channel])
        design = torch.stack(terms).flatten(1).T.numpy()
        design = design / np.abs(design).max(axis=0).clip(min=1e-300)
        target = residual[:, channel].flatten().numpy()
        remainder = target - design @ np.linalg.lstsq(design, target)[0]
        errors[:, channel] = torch.from_numpy(remainder).view(len(field), -1).square().mean(dim=1)
    return errors
