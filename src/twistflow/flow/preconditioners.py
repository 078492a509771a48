"""Preconditioners: the closed-form part of a branch's velocity, which the network corrects.

A branch carries one side w (x or y) along v = a·w + b·z, with z Gaussian noise, a in [0, 1] and
b = (1 − a)·σ. Its velocity is dv/da = E[w − σ·z | v, context], and its context is the other side at
its own (a, b). For x, a = t and σ = 1. For y, a = 1 − s and σ is the latent scale.

A *frame* is a preconditioner with its context applied. It gives the network's inputs and training
target, turns the network's output into a velocity, and gives the coordinates in which an edge of
the triangle is solved: d(state) = slope(output) · d(clock).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from twistflow.flow.gaussian import LinearGaussian
from twistflow.flow.spectral import SpectralGaussian
from twistflow.nn.layers import encode_noise_ratio

# A field's network predicts all directions on one scale. In directions that are this many times
# narrower than that scale under the Gaussian fit, its output is mostly error, and is damped.
MAX_SCALE_RATIO = 4.0
MAX_PROJECTED_VALUES = 2**22

Index = Tensor | slice  # which row of a context each row of the state takes
ALL_ROWS = slice(None)


class NoiseLevel(NamedTuple):
    """The interpolant v = a·w + b·z at one time. `a` and `b` are (n, 1) or (1, 1)."""

    a: Tensor
    b: Tensor
    sigma: float

    @classmethod
    def from_time(cls, a: Tensor, sigma: float) -> "NoiseLevel":
        """`a` is float64, so that 1 − a keeps its precision near the clean end."""
        return cls(a.float(), ((1 - a) * sigma).float(), sigma)

    def blend(self, clean: Tensor, noise: Tensor) -> Tensor:
        return self.a * clean + self.b * noise


class WhiteNoisePreconditioner:
    """The base of the preconditioners. Only a field's colours its noise."""

    def color_noise(self, noise: Tensor) -> Tensor:
        """Return the path's z (n, D), from white `noise`."""
        return noise

    def whiten_noise(self, noise: Tensor) -> Tensor:
        """The inverse of `color_noise`."""
        return noise


class IdentityPreconditioner(WhiteNoisePreconditioner):
    """No prior knowledge: the network predicts the whole velocity, as in the paper."""

    features_per_value = 1

    def create_frame(
        self, context: Tensor, level: NoiseLevel, index: Index = ALL_ROWS
    ) -> "IdentityPreconditioner":
        return self

    def encode_time(self, level: NoiseLevel) -> Tensor:
        """Return the network's time input."""
        return level.a

    def clamp_to_support(self, values: Tensor, margin_sds: float) -> Tensor:
        return values

    def compute_features(self, state: Tensor, level: NoiseLevel) -> Tensor:
        return state

    def compute_target(self, clean: Tensor, noise: Tensor, level: NoiseLevel) -> Tensor:
        return clean - level.sigma * noise

    def compute_velocity(self, state: Tensor, output: Tensor, level: NoiseLevel) -> Tensor:
        return output

    def to_state(self, values: Tensor, level: NoiseLevel) -> Tensor:
        return values

    def to_values(self, state: Tensor, level: NoiseLevel) -> Tensor:
        return state

    def compute_slope(self, output: Tensor, level: NoiseLevel) -> Tensor:
        return output

    def compute_clock(self, a: Tensor, sigma: float) -> Tensor:
        return a

    def to_coordinates(self, values: Tensor) -> Tensor:
        return values

    def compute_log_determinant(self, has_density: Tensor) -> Tensor | float:
        """log |d values / d state| at the clean end, over the values that have a density."""
        return 0.0


class GaussianPreconditioner(WhiteNoisePreconditioner):
    """The exact velocity of a linear-Gaussian fit. The network learns only what it misses, on a
    scale of its own along each principal axis.

    `support` (2, D) holds the minimum and maximum values that the flow may reach.
    """

    features_per_value = 3

    def __init__(self, fit: LinearGaussian, support: Tensor | None = None) -> None:
        self.fit, self.support = fit, support
        size, rank = fit.basis.shape
        # How the variance of each context score propagates to the target, along each axis.
        self.variance_gain = (fit.gain @ fit.basis).square()
        self.variance = fit.variance
        if fit.has_tail:
            tail_gain = (fit.gain.square().sum(dim=1) - self.variance_gain.sum(dim=1)).clamp(min=0)
            self.variance_gain = torch.cat(
                [self.variance_gain, tail_gain[:, None] / (size - rank)], dim=1
            )
            self.variance = torch.cat([fit.variance, fit.tail])
        if support is not None:
            # The fraction of each variable (a column) that lies along each distinct variance.
            projections = fit.basis.T.square()
            tail_loading = (1 - projections.sum(dim=0, keepdim=True)).clamp(min=0)
            self.loading = torch.cat([projections, tail_loading]) if fit.has_tail else projections

    def create_frame(
        self, context: Tensor, level: NoiseLevel, index: Index = ALL_ROWS
    ) -> "GaussianFrame":
        """Exact for a clean context. For a noisy one, the covariance keeps the clean one's axes."""
        mean, variance = self._condition(context, level)
        return GaussianFrame(self, mean[index], variance)

    def encode_time(self, level: NoiseLevel) -> Tensor:
        """Return a log signal-to-noise ratio, scaled to about [0, 1]."""
        return encode_noise_ratio((level.b + 5e-4) / (level.a + 0.02))

    def clamp_to_support(self, values: Tensor, margin_sds: float) -> Tensor:
        """Return `values` (n, D), at least `margin_sds` of the fit's sds inside the support."""
        if self.support is None:
            return values
        margin = margin_sds * (self.variance @ self.loading).sqrt().to(values)
        low, high = self.support.to(values)
        return values.clamp(low + margin, high - margin)

    def _condition(self, context: Tensor, level: NoiseLevel) -> tuple[Tensor, Tensor]:
        """Return the mean and the distinct variances, given a context at the noise `level`."""
        fit, weight = self.fit, _compute_weight(self.fit.context_variance, level)
        scores = level.a * weight * fit.project_context(context, level.a)
        variance = self.variance + (level.b**2 * weight) @ self.variance_gain
        return fit.mean + scores @ fit.gain, variance


class SpectralPreconditioner(GaussianPreconditioner):
    """The exact velocity of a field's spectral fit, along a path whose noise is coloured."""

    def __init__(self, spectral_fit: SpectralGaussian) -> None:
        super().__init__(spectral_fit.block)
        self.spectral_fit = spectral_fit

    def create_frame(
        self, context: Tensor, level: NoiseLevel, index: Index = ALL_ROWS
    ) -> "SpectralFrame":
        """A context's noise is taken to be white."""
        fit, spectrum = self.spectral_fit, self.spectral_fit.spectrum
        coefficients = fit.analyze_context(context)
        block_mean, block_variance = self._condition(coefficients[:, fit.context_indices], level)
        weight = _compute_weight(spectrum.context_variance, level)
        scores = coefficients[:, : weight.shape[1]] - level.a * spectrum.context_mean
        mean = spectrum.mean + spectrum.apply_gain(level.a * weight * scores)
        mean = mean.index_add(1, fit.indices, block_mean)
        variance = spectrum.variance.expand(len(weight), -1)
        variance = variance.index_copy(1, fit.indices, block_variance)
        variance = variance + spectrum.apply_gain(level.b**2 * weight, power=2)
        return SpectralFrame(self, fit.to_values(mean)[index], variance)

    def color_noise(self, noise: Tensor) -> Tensor:
        return self.spectral_fit.to_values(self.spectral_fit.basis.analyze(noise))

    def whiten_noise(self, noise: Tensor) -> Tensor:
        return self.spectral_fit.basis.synthesize(self.spectral_fit.to_coefficients(noise))


class GaussianFrame:
    """N(mean, Σ) for each row. Along an axis of variance λ, v − a·mean has variance d = a²λ + b².

    The state q = (v − a·mean) / √d is constant under the Gaussian velocity, and the network turns
    it through the angle atan(a√λ / b). The Gaussian part is thus exact at any number of steps.

    Coordinates are the k along the basis and then, if Σ has a tail, the D values of the remainder.
    """

    def __init__(
        self, preconditioner: GaussianPreconditioner, mean: Tensor, variance: Tensor
    ) -> None:
        self.preconditioner, self.mean, self.distinct_variance = preconditioner, mean, variance
        self.basis, self.has_tail = preconditioner.fit.basis, preconditioner.fit.has_tail
        self.variance = self._expand_tail(variance)

    def compute_features(self, state: Tensor, level: NoiseLevel) -> Tensor:
        """Return the whitened state, the Gaussian estimate of the clean values, and the mean.

        With a support, the estimate's distances from both bounds follow, in its own sds.
        """
        shrinkage = level.a * self.variance / self._compute_marginal_sd(level)
        estimate = self.mean + self._from_noise_units(shrinkage * state)
        features = [self.from_coordinates(state), estimate, self.mean]
        if self.preconditioner.support is not None:
            low, high = self.preconditioner.support
            variance = self._compute_residual_variance(level) @ self.preconditioner.loading
            sd = (level.b * variance.sqrt()).clamp(min=1e-7)
            features += [(estimate - low) / sd, (high - estimate) / sd]
        return torch.cat(features, dim=1)

    def compute_target(self, clean: Tensor, noise: Tensor, level: NoiseLevel) -> Tensor:
        signal = self._to_noise_units(clean - self.mean)
        residual = level.b * signal - level.a * self.variance * self._to_noise_units(noise)
        marginal_sd = self._compute_marginal_sd(level)
        return self.from_coordinates(
            residual / (marginal_sd**2 * self._compute_output_scale(level))
        )

    def compute_velocity(self, state: Tensor, output: Tensor, level: NoiseLevel) -> Tensor:
        gaussian = (level.a * self.variance - level.sigma * level.b) * state
        correction = level.sigma * self.variance.sqrt() * self.compute_slope(output, level)
        return self.mean + self._from_noise_units(
            (gaussian + correction) / self._compute_marginal_sd(level)
        )

    def to_state(self, values: Tensor, level: NoiseLevel) -> Tensor:
        coordinates = self._to_noise_units(values - level.a * self.mean)
        return coordinates / self._compute_marginal_sd(level)

    def to_values(self, state: Tensor, level: NoiseLevel) -> Tensor:
        coordinates = state * self._compute_marginal_sd(level)
        return level.a * self.mean + self._from_noise_units(coordinates)

    def compute_slope(self, output: Tensor, level: NoiseLevel) -> Tensor:
        return self.to_coordinates(output)

    def compute_clock(self, a: Tensor, sigma: float) -> Tensor:
        return torch.atan2(a * self.variance.double().sqrt(), (1 - a) * sigma)

    def to_coordinates(self, values: Tensor) -> Tensor:
        projections = values @ self.basis
        if not self.has_tail:
            return projections
        return torch.cat([projections, values - projections @ self.basis.T], dim=1)

    def from_coordinates(self, coordinates: Tensor) -> Tensor:
        rank = self.basis.shape[1]
        values = coordinates[:, :rank] @ self.basis.T
        return values + coordinates[:, rank:] if self.has_tail else values

    def compute_log_determinant(self, has_density: Tensor) -> Tensor | float:
        projections = self.basis[has_density].square().sum(dim=0)
        if self.has_tail:
            projections = torch.cat([projections, (has_density.sum() - projections.sum())[None]])
        return self.distinct_variance.log() @ projections / 2

    def _to_noise_units(self, values: Tensor) -> Tensor:
        """As `to_coordinates`, and then scaled so that the path's noise is white."""
        return self.to_coordinates(values)

    def _from_noise_units(self, coordinates: Tensor) -> Tensor:
        return self.from_coordinates(coordinates)

    def _compute_marginal_sd(self, level: NoiseLevel) -> Tensor:
        return (level.a**2 * self.variance + level.b**2).sqrt()

    def _compute_output_scale(self, level: NoiseLevel) -> Tensor:
        """Return the sd of the Gaussian velocity's error, along each axis."""
        return self._expand_tail(self._compute_residual_variance(level)).sqrt()

    def _compute_residual_variance(self, level: NoiseLevel) -> Tensor:
        return self.distinct_variance / (level.a**2 * self.distinct_variance + level.b**2)

    def _expand_tail(self, distinct_variance: Tensor) -> Tensor:
        if not self.has_tail:
            return distinct_variance
        return torch.cat(
            [distinct_variance[:, :-1], distinct_variance[:, -1:].expand(-1, len(self.basis))],
            dim=1,
        )


class SpectralFrame(GaussianFrame):
    """The coordinates are a `SpectralGaussian`'s, in which the noise is white.

    The network sees the state, and gives its output, as fields with the noise's colour removed.
    Its output has one scale in all directions, which a convolution can learn.
    """

    def __init__(
        self, preconditioner: SpectralPreconditioner, mean: Tensor, variance: Tensor
    ) -> None:
        self.preconditioner, self.fit = preconditioner, preconditioner.spectral_fit
        self.mean, self.variance = mean, variance

    def compute_slope(self, output: Tensor, level: NoiseLevel) -> Tensor:
        scale = self._compute_output_scale(level)
        ratio = scale * self._compute_marginal_sd(level) / self.variance.sqrt()
        return self.to_coordinates(output) * ratio.clamp(max=MAX_SCALE_RATIO)

    def to_coordinates(self, values: Tensor) -> Tensor:
        return self.fit.rotate(self.fit.basis.analyze(values))

    def from_coordinates(self, coordinates: Tensor) -> Tensor:
        return self.fit.basis.synthesize(self.fit.rotate(coordinates, inverse=True))

    def compute_log_determinant(self, has_density: Tensor) -> Tensor | float:
        """Exact unless the noise is coloured and some cells are constant."""
        log_sd = self.variance.log() / 2 + self.fit.spectrum.noise_sd.log()
        constants = torch.nonzero(~has_density)[:, 0]
        if not len(constants):
            return log_sd.sum(dim=1)
        # Each axis counts by its projection on the other cells. A large field's are sampled.
        sample = constants[:: math.ceil(len(constants) * len(has_density) / MAX_PROJECTED_VALUES)]
        cells = (sample[:, None] == torch.arange(len(has_density)).to(sample)).to(log_sd)
        return log_sd @ (1 - len(constants) * self.to_coordinates(cells).square().mean(dim=0))

    def _to_noise_units(self, values: Tensor) -> Tensor:
        return self.fit.rotate(self.fit.to_coefficients(values))

    def _from_noise_units(self, coordinates: Tensor) -> Tensor:
        return self.fit.to_values(self.fit.rotate(coordinates, inverse=True))

    def _compute_output_scale(self, level: NoiseLevel) -> Tensor:
        variance = self.variance / self._compute_marginal_sd(level) ** 2
        return variance.mean(dim=1, keepdim=True).sqrt()


def _compute_weight(context_variance: Tensor, level: NoiseLevel) -> Tensor:
    """Return w, where a·w·score estimates a clean score, with an error of variance b²·w."""
    return context_variance / (level.a**2 * context_variance + level.b**2)


Preconditioner = IdentityPreconditioner | GaussianPreconditioner
Frame = IdentityPreconditioner | GaussianFrame
