"""Summary statistics of the parts of y that have a fixed size."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twistflow.conditioning.spectra import summarize_series
from twistflow.likelihood.factor import Factor
from twistflow.spaces.transforms.tails import compress_tails
from twistflow.tensors import TensorGroup, compute_quantiles

MAX_RAW_LENGTH = 32
BAND_COUNT = 16  # of the spectrum, over all channels
QUANTILE_LEVELS = (0.02, 0.2, 0.5, 0.8, 0.98)


@dataclass(frozen=True)
class Standardization(TensorGroup):
    """Centres and scales features by their quantiles, and compresses their tails."""

    center: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> Self:
        low, center, high = compute_quantiles(features[:2000], (0.02, 0.5, 0.98))
        return cls(center, ((high - low) / 4).maximum(features.std(dim=0) / 20).clamp(min=1e-6))

    def apply(self, features: Tensor) -> Tensor:
        return compress_tails((features - self.center) / self.scale)[0]


def summarize_block(factor: Factor, values: Tensor, allows_missing: bool) -> Tensor:
    """Return the statistics (n, S) of a block that is not a set, from its `values` (n, C, 1, T).

    A short block is its own summary. A longer one gives its coefficients on the likelihood's
    curves, and the scale, quantiles and spectrum of what those leave.
    """
    encoded = factor.encode(values)[:, :, 0]
    is_present = encoded.isfinite()
    encoded = compress_tails(encoded.nan_to_num(), 8.0)[0]
    if encoded.shape[2] <= MAX_RAW_LENGTH:
        return torch.cat([encoded, is_present] if allows_missing else [encoded], dim=1).flatten(1)

    curves, responses = factor.curves, slice(factor.covariate_count, None)
    sd = curves.log_sd.exp()[:, None]
    axes, dual_axes = curves.whitened_axes
    centered = (encoded[:, responses] - curves.linear[:, -1]) * is_present[:, responses]
    scaled = centered.transpose(0, 1) / sd  # (R, n, T)
    coefficients = scaled @ dual_axes.mT
    residuals = (scaled - coefficients @ axes) * is_present[:, responses].transpose(0, 1)
    weights = torch.cat([curves.scale_basis, -curves.scale_basis[:, 1:]], dim=1).clamp(min=0)
    by_channel = [coefficients, (residuals.square() @ weights.mT + 1e-8).log()]
    if allows_missing:
        by_channel.append(is_present[:, responses].transpose(0, 1).float() @ weights.mT)
        by_channel.append(is_present[:, responses].transpose(0, 1).float() @ axes.mT)
    statistics = [part.transpose(0, 1).flatten(1) for part in by_channel]
    if not factor.is_spectral:
        ranks = (torch.tensor(QUANTILE_LEVELS) * (encoded.shape[2] - 1)).round().long()
        statistics.append(torch.from_numpy(np.sort(encoded.numpy()))[..., ranks].flatten(1))
        band_count = max(BAND_COUNT // encoded.shape[1], 3)
        statistics.append(summarize_series(encoded, band_count))
    return torch.cat(statistics, dim=1)
