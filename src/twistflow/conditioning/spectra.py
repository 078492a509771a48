"""Statistics of the serial dependence in a series."""

from itertools import pairwise

import torch
from torch import Tensor


def summarize_series(series: Tensor, band_count: int) -> Tensor:
    """Return the log spectra of `series` (n, C, T) and of its magnitude, and its correlations."""
    unit = torch.nn.functional.normalize(series, dim=-1)
    lag_0, lag_1 = unit @ unit.mT, unit[..., 1:] @ unit[..., :-1].mT
    upper = lag_0.new_ones(lag_0.shape[1:], dtype=torch.bool).triu(1)
    spectrum = _compute_log_spectrum(series, band_count)
    magnitude_spectrum = _compute_log_spectrum(unit.abs().sqrt(), band_count // 3)
    return torch.cat([spectrum, magnitude_spectrum, lag_0[:, upper], lag_1[:, upper | upper.T]], 1)


def _compute_log_spectrum(series: Tensor, band_count: int) -> Tensor:
    """Return the log power at frequency 0, and then in bands that widen with frequency."""
    spectrum = torch.fft.rfft(series, norm="ortho")
    power = spectrum.real.square() + spectrum.imag.square()
    edges = {round(power.shape[-1] * (k / band_count) ** 2) for k in range(band_count + 1)}
    bands = [power[..., start:stop].mean(-1) for start, stop in pairwise(sorted(edges | {1}))]
    return (torch.cat(bands, 1) + 1e-12).log()
