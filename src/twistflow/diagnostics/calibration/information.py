"""A test of whether the draws use all the information in y.

A posterior that ignores part of y passes every rank test on x, but the truth then has a higher
likelihood than the draws. Any function of (x, y) has uniform ranks under an exact sampler, so an
inaccurate likelihood reduces the test's power and causes no false alarm.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.diagnostics.calibration.reweighting import compute_normal_scores, compute_weights
from twistflow.diagnostics.calibration.verdict import Finding, has_enough_groups, sort_columns
from twistflow.stats.ensemble import (
    compute_critical_value,
    compute_randomized_ranks,
    compute_standard_error,
    count_effective_pairs,
)

MAX_WIDTH_FACTOR = 1.25
MAX_MEAN_RANK = 0.7
SATURATED_RANK = 0.98  # above this, the rank no longer measures the size of the loss
SIMULATION_COUNT = 50_000


@dataclass(frozen=True)
class InformationLoss:
    """How much wider the draws are than y allows.

    Attributes:
        ranks: The rank of the truth's likelihood among the draws', (N,).
        width_factor: The draws' sd over the exact posterior's, in the variables at `columns`.
    """

    ranks: Tensor
    groups: Array
    width_factor: float
    columns: tuple[int, ...]

    @property
    def mean_rank(self) -> float:
        return float(self.ranks.mean())

    @property
    def rank_error(self) -> float:
        return float(compute_standard_error(self.ranks, self.groups))

    @property
    def is_significant(self) -> bool:
        margin = compute_critical_value(1, self.groups) * self.rank_error
        return self.mean_rank - 0.5 > margin and has_enough_groups(self.groups)

    @property
    def is_large(self) -> bool:
        return self.width_factor > MAX_WIDTH_FACTOR or self.mean_rank > MAX_MEAN_RANK

    def to_finding(self) -> Finding:
        return Finding("too wide", self.columns, self.width_factor, loses_information=True)


def measure_information_loss(
    members: Tensor,
    log_likelihood: Tensor,
    log_posterior: Tensor,
    groups: Array,
    generator: torch.Generator,
) -> InformationLoss:
    """Rank the truth by the likelihood, and estimate the width factor.

    The mean rank measures the total loss. That is divided among the directions in which the
    likelihood predicts the draws' error: the variables, or the draws' principal axes.

    Args:
        members: Each pair's true value and then its n draws, (N, 1 + n, D).
        log_likelihood: Of each member, (N, 1 + n). `log_posterior` adds the log prior.
    """
    true_values, draw_values = log_likelihood[:, :1], log_likelihood[:, 1:]
    ranks = compute_randomized_ranks(draw_values[..., None], true_values, generator)[:, 0]
    weights = compute_weights(members[:, 1:], log_posterior[:, 1:])

    centered = members - members[:, 1:].mean(dim=1, keepdim=True)
    scale = centered[:, 1:].square().mean(dim=(0, 1)).sqrt().clamp(min=1e-30)
    sample = (centered[:, 1:9] / scale).flatten(0, 1)
    axes = torch.linalg.eigh(sample.T @ sample).eigenvectors
    rotated = members / scale @ axes
    by_variable = _correlate_errors(members, weights, generator)
    by_axis = _correlate_errors(rotated, weights, generator)
    margin = compute_critical_value(len(scale), groups) * math.sqrt(
        2 / count_effective_pairs(ranks, groups)
    )
    use_axes = bool(by_axis.max() > by_variable.max() + margin / 2)
    correlations, projected = (by_axis, rotated) if use_axes else (by_variable, members)

    # A correlation of ρ implies a variance at least 1 / (1 − ρ²) times too large. Directions
    # within the margin of the worst count in full, so a small loss in many is not assigned to one.
    excess = correlations**2 / (1 - correlations**2)
    relative_excess = excess / excess.max().clamp(min=1e-9)
    is_near_worst = correlations >= correlations.max() - margin
    lossy_count = max(float(relative_excess.sum()), int(is_near_worst.sum()))
    prior_variance = projected[:, 0].var(dim=0).clamp(min=1e-30)
    contraction = 1 - projected[:, 1:].var(dim=1).mean(dim=0) / prior_variance
    informed_count = max(float(contraction.maximum(relative_excess).sum()), lossy_count)

    factors = [
        math.sqrt(1 + excess.max()),
        _invert_rank(float(ranks.mean()), round(lossy_count), round(informed_count)),
    ]
    if ranks.mean() > SATURATED_RANK:
        sd, mean = torch.std_mean(draw_values, dim=1)
        score = float(((true_values[:, 0] - mean) / sd).nanmedian())
        factors.append(_invert_score(score, lossy_count, informed_count))
    severity = axes[:, is_near_worst].square().sum(dim=1) if use_axes else by_variable.square()
    columns = sort_columns(severity >= severity.max() / 2, severity)
    return InformationLoss(ranks, groups, max(factors), columns)


def _correlate_errors(members: Tensor, weights: Tensor, generator: torch.Generator) -> Tensor:
    """Return the correlation (D,) of the truth's score with the shift that `weights` (N, n) give.

    Under an exact sampler, no function of y predicts the truth's score.
    """
    scores = compute_normal_scores(members, generator)
    shifts = ((weights - 1 / weights.shape[1])[..., None] * scores[:, 1:]).sum(dim=1)
    errors = scores[:, 0]
    correlations = torch.cosine_similarity(
        shifts - shifts.mean(dim=0), errors - errors.mean(dim=0), dim=0, eps=1e-30
    )
    return correlations.clamp(0, 0.99)


def _invert_rank(rank: float, lossy_count: int, informed_count: int) -> float:
    """Return the width factor f at which a Gaussian posterior has this mean `rank`.

    About the maximum-likelihood estimate, the truth is N(0, 1) in each informed direction, and a
    draw is N(0, 2f² − 1) in each lossy one. So rank = P(χ²(informed) < (2f² − 1) χ²(lossy) +
    χ²(informed − lossy)).
    """
    degrees = [informed_count, lossy_count, max(informed_count - lossy_count, 1e-9)]
    informed, lossy, rest = np.random.default_rng(0).chisquare(degrees, (SIMULATION_COUNT, 3)).T
    return math.sqrt((max(np.quantile((informed - rest) / lossy, rank), 1) + 1) / 2)


def _invert_score(score: float, lossy_count: float, informed_count: float) -> float:
    """Return f from the standard `score` of the truth's log likelihood among the draws'."""
    factors = np.geomspace(1, 10, 500)
    variances = 2 * factors**2 - 1
    sds = np.sqrt(2 * (variances**2 * lossy_count + informed_count - lossy_count))
    return float(np.interp(score, (variances - 1) * lossy_count / sds, factors, right=1))
