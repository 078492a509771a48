"""Fixed functions of the position, found in closed form, from which the network builds an entry's
mean and scale. They give it the precision that a network of x and the position alone would lack.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from twistflow.chunks import make_chunks
from twistflow.likelihood.mean.network import MeanNetwork, train_mean_network
from twistflow.stats.principal_axes import compute_principal_axes
from twistflow.stats.random_features import create_orthonormal_design
from twistflow.stats.ridge import fit_ridge
from twistflow.tensors import apply_affine, compute_quantiles
from twistflow.training.deadline import Budget

MIN_SD = 1e-4  # in encoded units: float32 resolves no finer noise
MAX_MEAN_RANK, MAX_SCALE_RANK = 128, 8
MAX_FULL_RANK_LENGTH = 32
MAX_SIGNAL_TO_NOISE = 30
REGRESSION_WEIGHT = 4.0  # on the part of the values that x explains, in the search for a basis
MIN_SIGNIFICANCE = 5.0  # in standard errors, for a curve to be kept


@dataclass(frozen=True, eq=False)
class Curves:
    """For R channels of T positions. The initial mean is that of `network`, or else of `linear`.

    Attributes:
        linear: (R, I + 1, T), the ridge regression of the values on the entry network's inputs.
        network: None unless it is clearly better than that regression.
        log_sd: (R, T), the log scale of the initial mean's residuals.
        mean_basis: (R, K, T). Each curve is scaled to the residuals' spread along it.
        scale_basis: (R, J, T), for the log scale. The first curve is constant.
    """

    linear: Tensor
    network: MeanNetwork | None
    log_sd: Tensor
    mean_basis: Tensor
    scale_basis: Tensor

    @classmethod
    def fit(cls, inputs: Tensor, values: Tensor, min_sd: Tensor, budget: Budget) -> Self:
        """Fit to `inputs` (n, I) and encoded `values` (n, R, T), which are NaN where missing.

        `min_sd` (R,) is a lower bound on the noise, such as that of rounding.
        """
        fits = [_fit_linear(inputs, channel) for channel in values.unbind(dim=1)]
        axes, unit = (
            _stack_padded([fit.axes for fit in fits]),
            torch.stack([fit.sd for fit in fits]),
        )
        residuals = torch.stack([fit.residuals for fit in fits])  # (R, n, T)
        values = values.transpose(0, 1)
        center = values[:, :2000].nanmedian(dim=1).values.nan_to_num()
        spread, curves = _scale_axes(values - center[:, None], axes, unit)
        initial = MeanNetwork.create_untrained(inputs.shape[1], center, curves, spread.amax(dim=1))
        network = train_mean_network(initial, inputs, values, residuals, min_sd, budget)
        if network is not None:
            positions = torch.arange(values.shape[2])
            for rows in make_chunks(len(inputs), 16 * values[:, 0].numel()):
                residuals[:, rows] = values[:, rows] - network(inputs[rows], positions)[0]

        sd, mean_basis = _scale_axes(residuals, axes, unit)
        scale_bases = [
            _find_scale_basis(*own, inputs) for own in zip(residuals, axes, unit, sd, strict=True)
        ]
        return cls(
            torch.stack([fit.coefficients for fit in fits]),
            network,
            sd.log(),
            mean_basis,
            _stack_padded(scale_bases),
        )

    @cached_property
    def whitened_axes(self) -> tuple[Tensor, Tensor]:
        """`mean_basis` over the scale, with unit norms, and its dual basis. Both are (R, K, T)."""
        axes = F.normalize(self.mean_basis / self.log_sd.exp()[:, None], dim=2)
        gram = axes @ axes.mT + 1e-5 * torch.eye(axes.shape[1])
        return axes, torch.linalg.solve(gram, axes)

    def compute_parameters(self, inputs: Tensor) -> Tensor:
        """Return the parameters (R or 1, n, ·) of the initial mean, for `inputs` (n, I)."""
        if self.network is None:
            return F.pad(inputs, (0, 1), value=1)[None]
        return self.network.compute_outputs(inputs)

    def predict_mean(self, parameters: Tensor, corrections: Tensor, positions: Tensor) -> Tensor:
        """Return the mean (R, n, E) at `positions` (E,), from `compute_parameters`.

        `corrections` (R, n, K) are the coefficients of `mean_basis`.
        """
        length = self.log_sd.shape[1]
        is_subset = len(positions) < length
        columns = positions if is_subset else slice(None)
        if self.network is None:
            mean = parameters @ self.linear[..., columns]
        else:
            mean = self.network.compute_mean(parameters, torch.arange(length)[columns])
        mean = mean.baddbmm(corrections, self.mean_basis[..., columns])
        return mean if is_subset else mean.index_select(2, positions)


class _LinearFit(NamedTuple):
    """Of one channel. `axes` (K, T) are orthonormal for the residuals divided by `sd` (T,)."""

    coefficients: Tensor
    residuals: Tensor
    sd: Tensor
    axes: Tensor


def _fit_linear(inputs: Tensor, values: Tensor) -> _LinearFit:
    """Iteratively reweighted, since the noise may differ by decades from pair to pair."""
    (count, length), is_present = values.shape, values.isfinite()
    predicted = values.nanmedian(dim=0).values.nan_to_num().expand_as(values)
    for _ in range(3 if is_present.all() else 6):
        weights = _measure_residuals(values - predicted)[1]
        linear = fit_ridge(inputs, values.where(is_present, predicted), weights.square())
        predicted = apply_affine(inputs, linear)
    residuals = values - predicted
    sd, weights = _measure_residuals(residuals)
    if length == 1:
        return _LinearFit(linear, residuals, sd, torch.ones(1, 1))

    sd = _estimate_noise(residuals, sd)
    axes = _find_basis(residuals.nan_to_num() / sd * weights[:, None], inputs, MAX_MEAN_RANK)
    # The regression's own directions let the network correct its errors.
    slopes = linear / sd
    _, sizes, slope_axes = torch.linalg.svd(slopes - slopes @ axes.T @ axes, full_matrices=False)
    slope_axes = slope_axes[sizes > 2 * MIN_SIGNIFICANCE * math.sqrt(length / count)]
    axes = torch.cat([axes, slope_axes[: MAX_MEAN_RANK // 4]])
    return _LinearFit(linear, residuals, sd, axes)


def _estimate_noise(residuals: Tensor, sd: Tensor) -> Tensor:
    """Return each position's noise (T,): `sd`, less what second differences show to be smooth."""
    if residuals.shape[1] <= MAX_FULL_RANK_LENGTH:
        return sd
    noise = _measure_residuals(residuals.diff(n=2, dim=1) / math.sqrt(6))[0]
    return torch.cat([noise[:1], noise, noise[-1:]]).clamp(sd / MAX_SIGNAL_TO_NOISE, sd)


def _scale_axes(residuals: Tensor, axes: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scale (R, T) of `residuals` (R, n, T), and each axis times their spread along it.

    `axes` (R, K, T) are orthonormal in units of `unit` (R, T).
    """
    sd = torch.stack([_measure_residuals(channel)[0] for channel in residuals])
    coefficients = (residuals / unit[:, None]).nan_to_num() @ axes.mT
    min_gain = 0.3 * (sd / unit).median(dim=1, keepdim=True).values
    gains = coefficients.abs().median(dim=1).values.clamp(min=min_gain)
    return sd, gains[..., None] * axes * unit[:, None]


def _find_scale_basis(
    residuals: Tensor, axes: Tensor, unit: Tensor, sd: Tensor, inputs: Tensor
) -> Tensor:
    """Return the curves (J, T) of one channel's log scale. The rest is as for `_scale_axes`."""
    length = residuals.shape[1]
    if length == 1:
        return torch.ones(1, 1)

    if len(axes) < length / 2:
        residuals = residuals - (residuals / unit).nan_to_num() @ axes.T @ axes * unit
    magnitudes = (residuals / sd).abs()
    logs = (magnitudes + 0.1 * magnitudes.nanmedian(dim=1, keepdim=True).values + 1e-6).log()
    logs = logs - logs.nanmean(dim=1, keepdim=True)
    scale_axes = _find_basis((logs - logs.nanmean(dim=0)).nan_to_num(), inputs, MAX_SCALE_RANK)
    scale_axes = scale_axes / scale_axes.abs().amax(dim=1, keepdim=True)
    return torch.cat([torch.ones(1, length), scale_axes])


def _measure_residuals(residuals: Tensor) -> tuple[Tensor, Tensor]:
    """Return each position's scale (T,), and each row's inverse scale (n,), which is bounded."""
    magnitudes = residuals.abs()
    sample = magnitudes[:2000]
    bound = 5 * compute_quantiles(sample, [0.9])[0].clamp(min=sample.nanmean() / 5)
    sd = (1.25 * magnitudes.minimum(bound).nanmean(dim=0)).nan_to_num(1).clamp(min=MIN_SD)
    row_scales = (magnitudes / sd).square().nanmean(dim=1).nan_to_num(1)
    # With few entries, a row's scale is mostly chance.
    prior = row_scales.median() * (0.1 + 10 / residuals.shape[1]) + 1e-12
    weights = (row_scales + prior).rsqrt()
    return sd, weights / weights.median()


def _find_basis(values: Tensor, inputs: Tensor, max_rank: int) -> Tensor:
    """Return orthonormal curves (K, T) along which `values` (n, T) vary more than noise does.

    They are the principal axes of four fifths of the rows. An axis is kept if, in the other rows,
    either its variance or the part that `inputs` (n, I) explain is significantly above average.
    """
    count, length = values.shape
    split = count * 4 // 5
    design = create_orthonormal_design(inputs[:split], 64)
    rows = torch.cat([values[:split], REGRESSION_WEIGHT * design.T @ values[:split]])
    axes = compute_principal_axes(rows, min(max_rank, length))[0].T
    if length <= min(MAX_FULL_RANK_LENGTH, max_rank):
        return axes

    axes, rest = axes[: length * 3 // 4], values[split:]
    along, design = rest @ axes.T, create_orthonormal_design(inputs[split:], 64)
    variances = along.square().mean(dim=0)
    noise = (rest - along @ axes).square().mean() * length / (length - len(axes))
    explained = (design.T @ along).square().mean(dim=0) / variances
    is_kept = variances > noise * (1 + MIN_SIGNIFICANCE * math.sqrt(2 / len(rest)))
    is_kept |= explained > 1 + MIN_SIGNIFICANCE * math.sqrt(2 / design.shape[1])
    return axes[is_kept]


def _stack_padded(bases: Sequence[Tensor]) -> Tensor:
    rank = max(1, *map(len, bases))
    return torch.stack([F.pad(basis, (0, 0, 0, rank - len(basis))) for basis in bases])
