"""Compression of heavy tails with asinh: beyond a fixed threshold, or as fitted to a variable."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.spaces.transforms.base import ScalingOptions, SpaceTransform
from twistflow.tensors import compute_quantiles

TAIL_THRESHOLD = 4.0
MAX_SINH_ARGUMENT = 12.0
# A variable is heavy-tailed if a value is this many robust sds from the median. The limit is higher
# for a field, where the transform would make a linear imaging problem nonlinear.
MAX_VECTOR_DEVIATION, MAX_FIELD_DEVIATION = 10, 30
MAX_SKEW = 5  # the ratio between the two sides of the central 80% interval, about the median


def compress_tails(values: Tensor, threshold: float = TAIL_THRESHOLD) -> tuple[Tensor, Tensor]:
    """Map values by the identity within ±`threshold`, and logarithmically beyond.

    Returns the result and the log derivative, both shaped as `values`.
    """
    inner = values.clamp(-threshold, threshold)
    excess = values - inner
    return inner + excess.asinh(), -excess.square().log1p() / 2


def expand_tails(values: Tensor, threshold: float = TAIL_THRESHOLD) -> Tensor:
    """Invert `compress_tails`. The result saturates before it can overflow."""
    inner = values.clamp(-threshold, threshold)
    return inner + (values - inner).clamp(-MAX_SINH_ARGUMENT, MAX_SINH_ARGUMENT).sinh()


@dataclass(frozen=True)
class Asinh(SpaceTransform):
    """v = asinh((x − centre) / scale), with both (D,). Where `scale` is 0, v = x."""

    centre: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, rows: Tensor, options: ScalingOptions) -> Self | None:
        """Return None if no variable is heavy-tailed."""
        if not options.standardize:
            return None
        centre, scale = options.map_variables(
            rows, lambda values: _fit_parameters(values, options.is_field)
        )
        scale[list(options.periodic)] = 0
        return cls(centre, scale) if scale.any() else None

    def apply(self, values: Tensor) -> tuple[Tensor, Tensor]:
        offset, is_used = values - self.centre, self.scale != 0
        log_derivative = -torch.hypot(offset, self.scale).log()
        compressed = (offset / self.scale.where(is_used, 1.0)).asinh()
        return compressed.where(is_used, values), log_derivative.where(is_used, 0.0)

    def inverse(self, values: Tensor) -> Tensor:
        return values.where(self.scale == 0, self.centre + self.scale * values.sinh())


def _fit_parameters(values: Tensor, is_field: bool) -> Tensor:
    """Return each column's centre and scale, (2, V). Both are 0 unless it is heavy-tailed."""
    minimum, low, median, high, maximum = compute_quantiles(values, (0, 0.1, 0.5, 0.9, 1))
    robust_sd = (high - low) / 2.56
    deviation = (maximum - median).maximum(median - minimum)
    if is_field:
        is_heavy = (robust_sd > 0) & (deviation > MAX_FIELD_DEVIATION * robust_sd)
    else:
        shorter, longer = torch.stack([median - low, high - median]).aminmax(dim=0)
        is_heavy = (deviation > MAX_VECTOR_DEVIATION * robust_sd) | (longer > MAX_SKEW * shorter)
    parameters = np.zeros((2, len(median)))
    for index in np.flatnonzero(is_heavy):
        column = values[:, index].numpy()
        parameters[:, index] = _select_parameters(
            np.sort(column[~np.isnan(column)]), float(median[index]), float(robust_sd[index])
        )
    return torch.from_numpy(parameters)


def _select_parameters(ordered: Array, median: float, robust_sd: float) -> tuple[float, float]:
    """Return the (centre, scale) that makes `ordered` most nearly Gaussian, or (0, 0) for none."""
    # Correlation with the normal quantiles, unlike a likelihood, is robust to tied values.
    levels = (torch.arange(len(ordered), dtype=torch.float64) + 0.5) / len(ordered)
    normal_quantiles = torch.special.ndtri(levels).numpy()

    def compute_loss(quantiles: Array) -> float:
        scaled = (quantiles - quantiles[0]) / np.ptp(quantiles)
        return float(1 - np.corrcoef(scaled, normal_quantiles)[0, 1])

    best, best_loss = (0.0, 0.0), compute_loss(ordered) / 2
    for centre, scale, weight in _list_candidates(ordered, median, robust_sd):
        loss = weight * compute_loss(np.arcsinh((ordered - centre) / scale))
        if loss < best_loss:
            best, best_loss = (float(centre), float(scale)), loss
    return best


def _list_candidates(
    ordered: Array, median: float, robust_sd: float
) -> list[tuple[float, float, float]]:
    """Return (centre, scale, loss weight): about the median, either extreme, and a logarithm."""
    candidates = [(median, robust_sd * factor, 1.0) for factor in (1, 3) if robust_sd > 0]
    for extreme in (ordered[0], ordered[-1]):
        distances = np.abs(ordered[ordered != extreme] - extreme)
        candidates += [(extreme, scale, 1.0) for scale in np.quantile(distances, [0.01, 0.1, 0.5])]
    if ordered[0] > 0 or ordered[-1] < 0:
        candidates.append((0.0, np.abs(ordered).min() / 100, 0.5))
    return candidates
