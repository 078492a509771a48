"""The spectral start: a field's Gaussian fit in a cosine basis, and the colour of its noise.

A stationary field's cosine coefficients are nearly independent, so each has a variance of its own,
and a gain on the context's coefficient of the same frequency. What is not stationary, such as a
mask, a trend with depth or a context on another grid, is left to a dense `LinearGaussian` over the
strongest coefficients: the *block*. No matrix grows with the field.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from twistflow.flow.gaussian import (
    MIN_VARIANCE,
    CrossFit,
    LinearGaussian,
    Moments,
    condition_gaussian,
    fit_gaussian,
)
from twistflow.stats.principal_axes import MAX_FULL_RANK_SIZE
from twistflow.tensors import TensorGroup

# The noise's power is the field's to this exponent. At 0 the loss is dominated by the coarsest
# scales, and draws are grainy. From 0.5 the finest weigh enough to harm the mean.
NOISE_EXPONENT = 0.2
MIN_RELATIVE_POWER = 1e-5  # of a coefficient that colours the noise, over the mean power
MIN_POOLED_COUNT = 1000  # of the values that estimate one coefficient's gain or variance
MAX_POWER_RATIO = 10.0  # to its neighbours', with which one coefficient counts in a pool
INTERCEPT_ROW_COUNT = 40  # the intercept's square is pooled as an estimate from this many rows
LARGE_FIELD_BLOCK_SIZE = 1024  # a field of up to MAX_FULL_RANK_SIZE values may be all one block


@dataclass(frozen=True)
class CosineBasis:
    """An orthonormal basis of flat rows: principal axes over the channels, cosines over the grid.

    A vector has the layout (M,), no `channel_axes`, and the identity as its basis.
    """

    layout: tuple[int, ...]
    channel_axes: Tensor | None = None

    @classmethod
    def fit(cls, rows: Tensor, layout: tuple[int, ...]) -> Self:
        if len(layout) == 1 or layout[0] == 1:
            return cls(layout)
        channels = (rows - rows.mean(dim=0)).unflatten(1, (layout[0], -1))
        moments = (channels @ channels.mT).double().mean(dim=0)
        return cls(layout, torch.linalg.eigh(moments).eigenvectors.to(rows).contiguous())

    def to(self, device: torch.device) -> Self:
        axes = self.channel_axes
        return replace(self, channel_axes=None if axes is None else axes.to(device))

    def analyze(self, rows: Tensor) -> Tensor:
        """Return the coefficients (n, D) of `rows` (n, D): a DCT-II along each axis of the grid."""
        if self.channel_axes is not None:
            rows = (self.channel_axes.T @ rows.unflatten(1, (self.layout[0], -1))).flatten(1)
        fields = rows.unflatten(1, self.layout)
        for length in reversed(self.layout[1:]):
            spectrum = torch.fft.rfft(fields, 2 * length)[..., :length]
            fields = (spectrum * _compute_phases(length, rows)).real.movedim(-1, 2)
        return fields.flatten(1)

    def synthesize(self, coefficients: Tensor) -> Tensor:
        """The inverse of `analyze`."""
        fields = coefficients.unflatten(1, self.layout)
        for length in reversed(self.layout[1:]):
            spectrum = fields / _compute_phases(length, coefficients)
            fields = 2 * torch.fft.irfft(spectrum, 2 * length)[..., :length].movedim(-1, 2)
        if self.channel_axes is not None:
            fields = self.channel_axes @ fields.flatten(2)
        return fields.flatten(1)


@dataclass(frozen=True)
class Spectrum(TensorGroup):
    """The stationary part of a fit, for C channels of F frequencies and a context of E channels.

    The target's coefficients are in units of `noise_sd`, in which the noise is white. A context on
    another grid has no gain, and E is then 0.
    """

    noise_sd: Tensor  # (C·F,)
    mean: Tensor  # (C·F,)
    variance: Tensor  # (C·F,), of the residual
    context_mean: Tensor  # (E·F,)
    context_variance: Tensor  # (E·F,)
    gain: Tensor  # (E, C, F)

    def apply_gain(self, scores: Tensor, power: int = 1) -> Tensor:
        """Return the response (n, C·F) to centred context coefficients `scores` (n, E·F)."""
        channels = scores.reshape(len(scores), len(self.gain), 1, self.gain.shape[2])
        return (channels * self.gain**power).sum(dim=1).flatten(1)

    def predict(self, context: Tensor) -> Tensor:
        """Return the mean (n, C·F), given the context's coefficients."""
        return self.mean + self.apply_gain(context[:, : len(self.context_mean)] - self.context_mean)


@dataclass(frozen=True)
class SpectralGaussian:
    """target | context ~ N(mean, Σ), where the target is a field.

    Attributes:
        block: The full-rank fit of the `spectrum`'s residuals at `indices`, given the context's
            coefficients at `context_indices`. Its variances replace the spectrum's there.
    """

    basis: CosineBasis
    context_basis: CosineBasis
    spectrum: Spectrum
    block: LinearGaussian
    indices: Tensor
    context_indices: Tensor

    @classmethod
    def create_stationary(
        cls, basis: CosineBasis, context_basis: CosineBasis, spectrum: Spectrum
    ) -> Self:
        """Return the fit that has no block."""
        no_indices = spectrum.mean.new_zeros(0, dtype=torch.long)
        block = LinearGaussian.create_standard(0).to(no_indices.device)
        return cls(basis, context_basis, spectrum, block, no_indices, no_indices.clone())

    @property
    def device(self) -> torch.device:
        return self.indices.device

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: part.to(device) for name, part in vars(self).items()})

    @property
    def axis_variances(self) -> Tensor:
        """(D,): Σ's variance along each coordinate of `rotate`, in units of the noise's."""
        return self.spectrum.variance.index_copy(0, self.indices, self.block.variance)

    def with_min_variance(self, variance: Tensor) -> Self:
        """Return the fit with at least `variance` along its block's axes."""
        return replace(self, block=self.block.with_min_variance(variance))

    def to_coefficients(self, values: Tensor) -> Tensor:
        return self.basis.analyze(values) / self.spectrum.noise_sd

    def to_values(self, coefficients: Tensor) -> Tensor:
        return self.basis.synthesize(coefficients * self.spectrum.noise_sd)

    def rotate(self, coefficients: Tensor, inverse: bool = False) -> Tensor:
        """Return `coefficients` (n, D) along Σ's principal axes or, if `inverse`, back again."""
        axes = self.block.basis.T if inverse else self.block.basis
        return coefficients.index_copy(1, self.indices, coefficients[:, self.indices] @ axes)

    def analyze_context(self, context: Tensor) -> Tensor:
        """Return the coefficients of the leading columns of `context` that the fit uses."""
        return self.context_basis.analyze(context[:, : math.prod(self.context_basis.layout)])

    def predict(self, context: Tensor) -> Tensor:
        coefficients = self.analyze_context(context)
        block_mean = self.block.predict(coefficients[:, self.context_indices])
        mean = self.spectrum.predict(coefficients).index_add(1, self.indices, block_mean)
        return self.to_values(mean)

    def unwhiten(self, noise: Tensor) -> Tensor:
        """Return residuals with covariance Σ, from standard normal `noise` (..., D)."""
        coordinates = noise.reshape(-1, noise.shape[-1]) * self.axis_variances.sqrt()
        return self.to_values(self.rotate(coordinates, inverse=True)).view_as(noise)

    def compute_coordinates(self, target: Tensor, context: Tensor) -> Tensor:
        """Return the residual (n, D) along Σ's principal axes."""
        return self.rotate(self.to_coefficients(target - self.predict(context)))

    def log_density(self, target: Tensor, context: Tensor) -> Tensor:
        """Return log p(target | context) (n,)."""
        coordinates, variance = self.compute_coordinates(target, context), self.axis_variances
        log_determinant = (math.tau * variance * self.spectrum.noise_sd**2).log().sum()
        return -((coordinates.square() / variance).sum(dim=1) + log_determinant) / 2

    def condition(self, matrix: Tensor, noise: Moments, floor: float) -> Self:
        """Return this prior's exact posterior, as one block. See `condition_gaussian`."""
        (context_size, size), spectrum = matrix.shape, self.spectrum
        root = self.rotate(torch.diag(self.axis_variances.sqrt()), inverse=True)
        prior = Moments.from_root(spectrum.mean.index_add(0, self.indices, self.block.mean), root)
        matrix = self.basis.analyze(matrix) * spectrum.noise_sd
        return replace(
            self,
            context_basis=CosineBasis((context_size,)),
            spectrum=replace(spectrum, mean=0 * spectrum.mean),
            block=condition_gaussian(prior, matrix, noise, floor),
            indices=torch.arange(size, device=self.device),
            context_indices=torch.arange(context_size, device=self.device),
        )

    def with_grid(self, grid: tuple[int, ...]) -> Self:
        """Return the fit of the same stationary field on `grid`, with zero mean and no context."""
        channels, *old_grid = self.basis.layout

        def resample(spectrum: Tensor) -> Tensor:
            """Coefficient k of n has the frequency k / 2n. Interpolates the logarithm."""
            values = spectrum.log().view(channels, *old_grid)
            for old_length, length in zip(reversed(old_grid), reversed(grid), strict=True):
                position = torch.arange(length, device=self.device) * (old_length / length)
                below = position.long()
                above = (below + 1).clamp(max=old_length - 1)
                values = torch.lerp(values[..., below], values[..., above], position - below)
                values = values.movedim(-1, 1)
            return values.exp().flatten()

        noise_sd, variance = resample(self.spectrum.noise_sd), resample(self.spectrum.variance)
        empty, no_gain = variance.new_zeros(0), variance.new_zeros(0, channels, math.prod(grid))
        spectrum = Spectrum(noise_sd, 0 * variance, variance, empty, empty.clone(), no_gain)
        basis = replace(self.basis, layout=(channels, *grid))
        return self.create_stationary(basis, CosineBasis((0,)), spectrum)


GaussianFit = LinearGaussian | SpectralGaussian


def fit_spectrum(
    target: Tensor,
    context: Tensor,
    layouts: tuple[tuple[int, ...], tuple[int, ...]],
    floor: float = 0.0,
    noise_exponent: float = NOISE_EXPONENT,
) -> SpectralGaussian:
    """Return the stationary fit of `target` (N, D) given `context` (N, M).

    Each estimate pools so many values that it needs no validation rows.

    Args:
        layouts: (channels, *grid) of the target, and that or (M,) of the context.
        floor: The variance of further white noise in the context to allow for.
    """
    basis, context_basis = map(CosineBasis.fit, (target, context), layouts)
    (channels, *grid), count = layouts[0], len(target)
    coefficients = basis.analyze(target)
    mean = coefficients.mean(dim=0)
    centered = (coefficients - mean).view(count, channels, -1)
    power = _pool_power(centered, grid)
    noise_power = power.clamp(min=MIN_RELATIVE_POWER * power.mean()) ** noise_exponent
    noise_sd = (noise_power / noise_power.mean()).sqrt()
    centered /= noise_sd

    scores = centered[:, :0]
    if list(layouts[1][1:]) == grid:
        scores = context_basis.analyze(context).view(count, layouts[1][0], -1)
    context_mean = scores.mean(dim=0)
    scores = scores - context_mean
    gain = _regress_frequencies(centered, scores, grid, floor)
    residuals = centered - torch.einsum("nef,ecf->ncf", scores, gain)
    variance = _pool_power(residuals, grid) * count / max(count - 1, 1)
    # A stationary field has no intercept, so that is shrunk to what is not sampling error.
    mean = mean.view(channels, -1) / noise_sd
    intercept = mean - torch.einsum("ef,ecf->cf", context_mean, gain)
    signal = _pool_frequencies(intercept.square(), grid, INTERCEPT_ROW_COUNT)
    error_fraction = (variance / count / signal).clamp(max=1)
    spectrum = Spectrum(
        noise_sd=noise_sd.flatten(),
        mean=(mean - error_fraction * intercept).flatten(),
        variance=(variance * (1 + (1 - error_fraction) / count)).flatten(),
        context_mean=context_mean.flatten(),
        context_variance=scores.square().mean(dim=0).flatten().clamp(min=MIN_VARIANCE),
        gain=gain,
    )
    return SpectralGaussian.create_stationary(basis, context_basis, spectrum)


def fit_block(
    fit: SpectralGaussian, target: Tensor, context: Tensor, folds: list[Tensor], floor: float
) -> CrossFit[SpectralGaussian]:
    """Return the stationary `fit` with a block, of as many coefficients as the rows determine.

    The arguments are those of `fit_gaussian`.
    """
    coefficients = fit.analyze_context(context)
    residuals = fit.to_coefficients(target) - fit.spectrum.predict(coefficients)
    min_count = min(int((~fold).sum()) for fold in folds)
    power = fit.basis.analyze(target).var(dim=0)
    indices = _find_strongest(power)[: max(min_count // 2, 1)]
    context_indices = torch.arange(coefficients.shape[1], device=fit.device)
    if len(fit.context_basis.layout) > 1:
        context_indices = _find_strongest(coefficients.var(dim=0))
    blocks = fit_gaussian(residuals[:, indices], coefficients[:, context_indices], folds, floor)
    return blocks.map(
        lambda block: replace(fit, block=block, indices=indices, context_indices=context_indices)
    )


def _find_strongest(power: Tensor) -> Tensor:
    """Return the indices of the coefficients that a block may hold, strongest first."""
    count = len(power) if len(power) <= MAX_FULL_RANK_SIZE else LARGE_FIELD_BLOCK_SIZE
    return power.argsort(descending=True, stable=True)[:count].clone()


def _regress_frequencies(target: Tensor, scores: Tensor, grid: list[int], floor: float) -> Tensor:
    """Return the gain (E, C, F) of `target` (N, C, F) on `scores` (N, E, F), both centred."""
    count, context_channels = scores.shape[:2]
    moments = torch.einsum("nef,ndf->edf", scores, scores).double() / count
    cross_moments = torch.einsum("nef,ncf->ecf", scores, target).double() / count
    # Neighbouring frequencies count by their power, relative to what is usual there.
    power = moments.diagonal().sum(dim=1).clamp(min=MIN_VARIANCE)
    usual_power = _pool_frequencies(power.log(), grid, count).exp()
    weight = 1 / usual_power.maximum(power / MAX_POWER_RATIO)
    # The relative ridge is for channels that repeat each other, up to float32's rounding.
    ridge = torch.eye(context_channels).to(moments)[..., None] * (floor + 1e-6 * power)
    moments = _pool_frequencies(weight * (moments + ridge), grid, count)
    cross_moments = _pool_frequencies(weight * cross_moments, grid, count)
    gain = torch.linalg.solve(moments.movedim(2, 0), cross_moments.movedim(2, 0))
    return gain.movedim(0, 2).to(target)


def _pool_power(coefficients: Tensor, grid: list[int]) -> Tensor:
    """Return the power (C, F) of centred `coefficients` (N, C, F).

    Logarithms are pooled, so that one strong coefficient does not leak into its neighbours.
    """
    power = coefficients.square().mean(dim=0).clamp(min=MIN_VARIANCE)
    pooled = _pool_frequencies(power.log(), grid, len(coefficients)).exp()
    return pooled * (power / pooled).clamp(max=MAX_POWER_RATIO).mean(dim=1, keepdim=True)


def _pool_frequencies(estimates: Tensor, grid: list[int], row_count: int) -> Tensor:
    """Return `estimates` (..., F), each from `row_count` rows, averaged over nearby frequencies."""
    radius = round(((MIN_POOLED_COUNT / row_count) ** (1 / len(grid)) - 1) / 2)
    if radius <= 0 or not estimates.numel():
        return estimates
    pooled = estimates.reshape(-1, *grid)
    for length in reversed(grid):
        reach = min(radius, length // 4)
        lines = pooled.reshape(-1, 1, length)
        lines = F.avg_pool1d(lines, 2 * reach + 1, 1, reach, count_include_pad=False)
        pooled = lines.view_as(pooled).movedim(-1, 1)
    return pooled.reshape(estimates.shape)


def _compute_phases(length: int, like: Tensor) -> Tensor:
    """Return the factors (length,) from a zero-padded DFT to the orthonormal DCT-II."""
    index = torch.arange(length, dtype=like.dtype, device=like.device)
    norm = ((1 + (index > 0)) / length).sqrt().to(like.dtype)
    return torch.polar(norm, -math.pi / 2 / length * index)
