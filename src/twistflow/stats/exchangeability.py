"""A test of whether the order of an observation's entries matters."""

import math

import torch
from torch import Tensor

from twistflow.stats.random_features import create_orthonormal_design

FALSE_POSITIVE_RATE = 1e-3
MAX_ROW_COUNT, MIN_ROW_COUNT, MAX_VALUE_COUNT = 4000, 500, 2**21
LAGS, FREQUENCY_COUNT, LEADING_COUNT = (1, 2, 3), 4, 16
MAX_CROSSED_CHANNEL_COUNT = 8


def is_exchangeable(x: Tensor, values: Tensor, shuffles_channels_apart: bool = False) -> bool:
    """Return whether shuffling the positions of `values` leaves their law given x unchanged.

    Statistics of each row are compared with those of a shuffled copy. If order does not matter, the
    differences are symmetric about 0 given x, so that no function of x correlates with them.

    Args:
        x: (n, D), in any units.
        values: (n, C, T), in any units, with NaN for padding and for missing entries.
        shuffles_channels_apart: Whether each channel has its own permutation.
    """
    row_count = min(max(MAX_VALUE_COUNT // values[0].numel(), MIN_ROW_COUNT), MAX_ROW_COUNT)
    x, values = x[:row_count], _standardize_rows(values[:row_count])
    is_absent = values.isnan().all(dim=1, keepdim=True)
    shape = values.shape if shuffles_channels_apart else is_absent.shape
    keys = torch.rand(shape, generator=torch.Generator().manual_seed(0)) + is_absent
    original = values.take_along_dim(is_absent.byte().argsort(dim=2, stable=True), dim=2)
    shuffled = values.take_along_dim(keys.argsort(dim=2), dim=2)
    lengths = (~is_absent).sum(dim=2, keepdim=True).clamp(min=1)
    differences = _compute_statistics(original, lengths) - _compute_statistics(shuffled, lengths)
    differences *= differences.abs() > 1e-4  # rounding errors need not be symmetric

    ranks = x.argsort(dim=0).argsort(dim=0) / len(x)
    design = create_orthonormal_design((ranks - 0.5) * math.sqrt(12), 16)
    design = torch.cat([torch.ones(len(x), 1), design], dim=1)
    # A self-normalised sum of symmetric terms has sub-Gaussian tails.
    scores = design.T @ differences / (design.square().T @ differences.square() + 1e-12).sqrt()
    return bool(scores.square().max() < 2 * math.log(2 * scores.numel() / FALSE_POSITIVE_RATE))


def _standardize_rows(values: Tensor) -> Tensor:
    """Return `values` about the mean of each row's channel, in units of its sd, in float32."""
    values = values.double().where(values.isfinite(), math.nan)
    centered = values - values.nanmean(dim=2, keepdim=True)
    return (centered / (centered.square().nanmean(dim=2, keepdim=True).sqrt() + 1e-300)).float()


def _compute_statistics(values: Tensor, lengths: Tensor) -> Tensor:
    """Return bounded statistics (n, S) of trends and serial correlations of level and spread."""
    magnitudes = values.abs() - values.abs().nanmean(dim=2, keepdim=True)
    series = torch.cat([values, magnitudes], dim=1).nan_to_num()
    phases = math.pi * (torch.arange(values.shape[2]) + 0.5) / lengths
    waves = (phases * torch.arange(1, FREQUENCY_COUNT + 1)[:, None]).cos()
    sums = [series @ waves.mT]
    sums += [(series[..., lag:] * series[..., :-lag]).sum(dim=2, keepdim=True) for lag in LAGS]
    crossed = series[:, :MAX_CROSSED_CHANNEL_COUNT]
    sums.append(series[..., 1:] @ crossed[..., :-1].mT)
    by_channel = torch.cat(
        [torch.cat(sums, dim=2) / lengths.sqrt(), series[..., :LEADING_COUNT]], 2
    )
    shared_variance = values.nan_to_num().mean(dim=1).square().mean(dim=1, keepdim=True)
    parts = [by_channel.flatten(1), by_channel.mean(dim=1), by_channel.square().mean(dim=1)]
    bounded = (torch.cat([*parts, shared_variance], dim=1) / 2).tanh()
    return torch.cat([bounded, bounded.square()], dim=1)
