"""The fraction of observations whose own posterior is inaccurate, and where in the prior they lie.

The tests in `verdict` average over pairs, so errors that cancel, or that affect a minority, pass.
Here a pair is selected by a symmetric function of its members (the truth and the draws). The
truth's rank then stays uniform under an exact sampler, whichever pairs are selected.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.diagnostics.calibration.reweighting import compute_normal_scores, compute_weights
from twistflow.diagnostics.calibration.verdict import (
    MEAN_ABSOLUTE_SCORE,
    RankScores,
    has_enough_groups,
)
from twistflow.stats.ensemble import (
    FALSE_ALARM_RATE,
    compute_critical_value,
    compute_standard_error,
)
from twistflow.stats.moments import compute_error_size

# A posterior is inaccurate if any variable exceeds either limit, against the exact posterior.
MAX_WIDTH_RATIO = 1.5
MAX_SHIFT = 0.75  # in exact sds
ERROR_LIMITS = MAX_SHIFT, MAX_WIDTH_RATIO
MAX_INACCURATE_FRACTION = 0.15
BIN_COUNT = 5
MAX_BINNED_VARIABLE_COUNT = 8
ABSOLUTE_SCORE_SD = math.sqrt(1 - MEAN_ABSOLUTE_SCORE**2)  # of |z| for a standard normal z


@dataclass(frozen=True)
class LocalErrors:
    """For the pairs at `indices` (M,), the `probabilities` (M,) that each posterior is inaccurate.

    They are all 0 unless the evidence is statistically significant.
    """

    indices: Tensor
    probabilities: Tensor

    @property
    def fraction(self) -> float:
        return float(self.probabilities.mean())

    def average_by_bin(self, locations: Tensor) -> Tensor:
        """Return the fraction (D, BIN_COUNT) in each quantile bin of `locations` (N, D)."""
        bins = assign_bins(locations)[self.indices]
        membership = torch.nn.functional.one_hot(bins, BIN_COUNT).float()
        totals = torch.einsum("m,mdb->db", self.probabilities, membership)
        return totals / membership.sum(dim=0).clamp(min=1)


def assign_bins(locations: Tensor) -> Tensor:
    """Return the quantile bin of each value in its column of `locations` (N, D)."""
    return locations.argsort(dim=0).argsort(dim=0) * BIN_COUNT // len(locations)


def detect_by_likelihood(
    members: Tensor, log_posterior: Tensor, groups: Array, generator: torch.Generator
) -> Tensor:
    """Return the probability (N,) that each posterior is inaccurate.

    Reweighting `members` (N, m, D) towards `log_posterior` (N, m) predicts each pair's error, and
    the true values test those predictions. The likelihood ratio of a true value has a mean of 1
    under an exact sampler, so their product is an e-value however poor the predictions are.
    """
    scores = compute_normal_scores(members, generator)
    weights = compute_weights(members, log_posterior)[..., None]
    mean = (weights * scores).sum(dim=1, keepdim=True)
    sd = (weights * (scores - mean).square()).sum(dim=1, keepdim=True).sqrt().clamp(min=1e-3)
    error_size, worst = compute_error_size(mean / sd, sd, ERROR_LIMITS)[:, 0].max(dim=1)
    log_ratios = (scores.square() - ((scores - mean) / sd).square()) / 2
    log_ratios = log_ratios[torch.arange(len(members)), :, worst]
    ratios = members.shape[1] * log_ratios.softmax(dim=1)[:, 0]

    # Each candidate is a fraction of the predictions that are correct. A group contributes the
    # mean of its pairs' terms, which keeps the e-value valid when they are dependent.
    is_predicted = error_size > 1
    candidates = torch.linspace(0, 0.99, 34)
    terms = (candidates[:, None] * ratios + 1 - candidates[:, None]).log()[:, is_predicted]
    _, inverse, sizes = np.unique(
        groups[is_predicted.numpy()], return_inverse=True, return_counts=True
    )
    log_evidence = (terms / torch.from_numpy(sizes[inverse])).sum(dim=1)
    if log_evidence.logsumexp(dim=0) < math.log(len(candidates) / FALSE_ALARM_RATE):
        return torch.zeros(len(members))
    return candidates[log_evidence.argmax()] * is_predicted


def detect_by_region(members: Tensor, groups: Array, generator: torch.Generator) -> Tensor:
    """Return 1 for the pairs in an inaccurate region of the prior and 0 for the rest, (N,).

    A region is a quantile bin of one variable's posterior mean. This needs no likelihood.
    """
    scores = RankScores.from_draws(members[:, 1:], members[:, 0], groups, generator).scores
    locations = members.mean(dim=1)
    binned = locations.var(dim=0).argsort(descending=True)[:MAX_BINNED_VARIABLE_COUNT]
    test_count = 2 * BIN_COUNT * len(binned) * members.shape[2]
    # Bins of different variables overlap, so only the variable that explains most is used.
    is_inaccurate = torch.zeros(len(binned), len(members), dtype=torch.bool)
    for flags, bins in zip(is_inaccurate, assign_bins(locations[:, binned]).T, strict=True):
        for index in range(BIN_COUNT):
            inside = bins == index
            flags[inside] = _is_inaccurate(scores[inside], groups[inside.numpy()], test_count)
    return is_inaccurate[is_inaccurate.sum(dim=1).argmax()].float()


def _is_inaccurate(scores: Tensor, groups: Array, test_count: int) -> bool:
    """Return whether any column of the rank `scores` (M, D) is significant and beyond a limit."""
    if not has_enough_groups(groups):
        return False
    critical_value = compute_critical_value(test_count, groups)
    is_significant = torch.zeros(scores.shape[1], dtype=torch.bool)
    for deviations, null_sd in (
        (scores, 1.0),
        (scores.abs() - MEAN_ABSOLUTE_SCORE, ABSOLUTE_SCORE_SD),
    ):
        # Among many small samples some sample sds are too small, so the null sd is a floor.
        error = compute_standard_error(deviations, groups).clamp(min=null_sd / len(scores) ** 0.5)
        is_significant |= deviations.mean(dim=0).abs() > critical_value * error
    sd, mean = torch.std_mean(scores, dim=0)
    return bool((is_significant & (compute_error_size(mean / sd, sd, ERROR_LIMITS) > 1)).any())
