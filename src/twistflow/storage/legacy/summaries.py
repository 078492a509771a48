"""Summary statistics of the parts of y that have a fixed size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from twistflow.chunks import get_chunk_size
from twistflow.conditioning.spectra import summarize_series
from twistflow.storage.legacy.columns import Columns
from twistflow.tensors import TensorGroup

MAX_RAW_RESPONSES = 48


@dataclass(frozen=True)
class Summaries(TensorGroup):
    """Whitened statistics of the responses z, followed by the covariates.

    Up to MAX_RAW_RESPONSES, the statistics are z itself. Beyond that they are the coefficients
    a = z · analysis, and the log variances and spectra of the residual z − a · synthesis.
    """

    analysis: Tensor  # (R, K)
    synthesis: Tensor  # (K, R)
    spreads: Tensor  # (R, J), the weights of the variances
    centre: Tensor  # (S,)
    whitening: Tensor  # (S, S)

    def __call__(self, columns: Columns, y: Tensor) -> Tensor:
        """Return the summaries (n, S) of y (n, M), given the likelihood's `columns`."""
        return compress_tails((self._compute_statistics(columns, y) - self.centre) @ self.whitening)

    def _compute_statistics(self, columns: Columns, y: Tensor) -> Tensor:
        results = []
        for chunk in y.split(get_chunk_size(y.shape[1], y.device)):
            z, covariates = columns.encode(chunk)
            present, z = z.isfinite(), compress_tails(z.nan_to_num())
            statistics = [z]
            if z.shape[1] > MAX_RAW_RESPONSES:
                a = z @ self.analysis
                r = (z - a @ self.synthesis) * present
                channel_count = max(int(columns.series[:, 0].sum()), 1)
                band_count = min(max(18 // channel_count, 3), 15)
                spectra = [summarize_series(series, band_count) for series in columns.split(r)[0]]
                statistics = [a, (r * r @ self.spreads + 1e-12).log(), *spectra]
            results.append(torch.cat([*statistics, covariates], 1))
        return torch.cat(results)


def compress_tails(z: Tensor) -> Tensor:
    """Return z within ±5, continued logarithmically beyond."""
    inner = z.clamp(-5, 5)
    return inner + (z - inner).asinh()
