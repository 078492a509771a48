"""Scores of draws (N, n, D) against true values (N, D). Most return one score a value, (N, D)."""

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array

FALSE_ALARM_RATE = 0.004


def compute_fair_crps(draws: Tensor, truth: Tensor) -> Tensor:
    """Return E|X − x| − E|X − X′| / 2, unbiased for any number of draws."""
    errors = (draws - truth[:, None]).sort(dim=1).values
    count = draws.shape[1]
    ranks = torch.arange(count, dtype=errors.dtype, device=errors.device)
    weights = (2 * ranks - count + 1) / (count * (count - 1))
    return errors.abs().mean(dim=1) - weights @ errors


def compute_rank_interval(draws: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return the interval of [0, 1] for the truth's rank: one of n + 1 bins, or more under ties.

    A uniform point in it is exactly uniform on [0, 1] for a calibrated sampler.
    """
    bin_count = draws.shape[1] + 1
    below, not_above = (draws < truth[:, None]).sum(dim=1), (draws <= truth[:, None]).sum(dim=1)
    return below / bin_count, (not_above + 1) / bin_count


def compute_randomized_ranks(draws: Tensor, truth: Tensor, generator: torch.Generator) -> Tensor:
    """Return a uniform point in each rank interval."""
    low, high = compute_rank_interval(draws, truth)
    return torch.lerp(low, high, torch.rand(low.shape, generator=generator))


def compute_coverage(draws: Tensor, truth: Tensor, level: float = 0.9) -> Tensor:
    """Return the probability that the truth's randomised rank is in the central `level`."""
    low, high = compute_rank_interval(draws, truth)
    edges = (1 - level) / 2, (1 + level) / 2
    return (high.clamp(*edges) - low.clamp(*edges)) / (high - low)


def compute_spread_and_error(draws: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squared error of the draws' mean: as their variance predicts, and as observed."""
    return draws.var(dim=1) * (1 + 1 / draws.shape[1]), (draws.mean(dim=1) - truth).square()


def compute_spread_skill(draws: Tensor, truth: Tensor) -> float:
    """Return the ratio of the predicted to the observed rms error, which should be 1."""
    spread, error = compute_spread_and_error(draws, truth)
    return float((spread.mean() / error.mean()).sqrt())


def compute_tarp_ranks(
    draws: Tensor, truth: Tensor, references: Tensor, generator: torch.Generator
) -> Tensor:
    """Return the truth's rank (N,) by distance to `references` (N, D): TARP, Lemos et al. 2023."""
    draw_distance = (draws - references[:, None]).square().sum(dim=2, keepdim=True)
    true_distance = (truth - references).square().sum(dim=1, keepdim=True)
    return compute_randomized_ranks(draw_distance, true_distance, generator)[:, 0]


def compute_standard_error(values: Tensor, groups: Array | None = None) -> Tensor:
    """Return the standard error of the mean of `values` (N, ...), clustered by `groups` (N,).

    A few groups can agree by chance, so it is never below the error of independent pairs.
    """
    if len(values) < 2:
        return torch.full(values.shape[1:], torch.inf)
    error = values.std(dim=0) / len(values) ** 0.5
    if groups is None or (count := count_effective_groups(groups)) == 1:
        return error
    index = torch.from_numpy(np.unique(groups, return_inverse=True)[1])
    sums = torch.zeros_like(values).index_add_(0, index, values - values.mean(dim=0))
    return error.maximum((sums.square().sum(dim=0) * count / (count - 1)).sqrt() / len(values))


def count_effective_groups(groups: Array) -> float:
    """Return Kish's effective number of groups, for the labels `groups` (N,)."""
    return len(groups) ** 2 / float(np.square(np.unique(groups, return_counts=True)[1]).sum())


def count_effective_pairs(values: Tensor, groups: Array) -> float:
    """Return the number of independent pairs that would give `values` (N,) their standard error."""
    ratio = compute_standard_error(values) / compute_standard_error(values, groups)
    return len(values) * float(ratio.nan_to_num(1.0)) ** 2


def is_significantly_lower(
    scores: Tensor, baseline: Tensor, critical_value: float = 2.0, groups: Array | None = None
) -> bool:
    """Return whether `scores` (N,) are below the paired `baseline` by `critical_value` errors."""
    gain = baseline - scores
    return bool(gain.mean() > critical_value * compute_standard_error(gain, groups))


def compute_prior_crps(truth: Tensor) -> Tensor:
    """Return the fair CRPS of predicting each row of `truth` (N ≥ 3, D) by the other rows."""
    count = len(truth)
    ordered, order = truth.double().sort(dim=0)
    below = torch.arange(count)[:, None]
    distance = (2 * below - count + 2) * ordered + ordered.sum(dim=0) - 2 * ordered.cumsum(dim=0)
    among_others = (distance.sum(dim=0) - 2 * distance) / ((count - 1) * (count - 2))
    scores = distance / (count - 1) - among_others / 2
    return torch.empty_like(scores).scatter_(0, order, scores).to(truth.dtype)


def is_better_than_prior(
    crps: Tensor, prior: Tensor, groups: Array, by_variable: bool = True
) -> bool:
    """Return whether `crps` (N, D) is significantly more than 2% below the `prior`'s.

    The mean over columns is tested and, if `by_variable`, each column too.
    """
    gain = 0.98 * prior - crps
    mean_gain = gain.mean(dim=1, keepdim=True)
    gain = torch.cat([gain, mean_gain], dim=1) if by_variable else mean_gain
    margin = compute_critical_value(gain.shape[1], groups) * compute_standard_error(gain, groups)
    return bool((gain.mean(dim=0) > margin).any())


def compute_critical_value(test_count: int, groups: Array) -> float:
    """Return the two-sided t value at `FALSE_ALARM_RATE`, Bonferroni-corrected for `test_count`."""
    from scipy.special import stdtrit

    return -float(
        stdtrit(max(count_effective_groups(groups) - 1, 1), FALSE_ALARM_RATE / 2 / test_count)
    )
