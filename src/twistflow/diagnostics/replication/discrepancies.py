"""A Monte Carlo test of whether an observation is exchangeable with its replicates.

Every statistic treats the observation (row 0) as it treats the R replicates that follow it. The
tail probability is therefore valid for any number of statistics, with any distributions.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array

SIGNIFICANCE = 0.005
NORMAL_MAXIMUM = 3.8  # the 98% quantile of the largest of a few hundred normal scores
# A fit that is pulled towards one window misses others. Those below this fraction are not listed.
MIN_WINDOW_FRACTION = 2 / 3
MAX_CANDIDATE_COUNT = 2000  # for each `StatisticBatch`


@dataclass(frozen=True)
class Discrepancy:
    """A location in y and its misfit, in words. `columns` are its indices in the flat row.

    Discrepancies are listed in order of their standard scores, each capped at `max_priority`.
    """

    where: str
    what: str
    columns: Array = field(repr=False)
    noise_ratio: float = field(default=1.0, repr=False)
    max_priority: float = field(default=math.inf, repr=False)

    def __str__(self) -> str:
        return f"{self.where} {self.what}"


@dataclass(frozen=True)
class StatisticBatch:
    """K statistics of the observation and its replicates.

    Attributes:
        family: Statistics of one family have similar tails.
        values: (1 + R, K).
        columns: The entries of y that they are computed from.
        describe: Maps a statistic's index and its standard score to a discrepancy.
        tolerance: How far the observation may be below and above the replicates at no cost, in
            the units of `values`.
    """

    family: str
    values: Tensor
    columns: Array
    describe: Callable[[int, float], Discrepancy]
    tolerance: tuple[float, float] = (0.0, 0.0)

    def compute_scores(self) -> Tensor:
        values = self.values.clone()
        below, above = self.tolerance
        values[0] -= (values[0] - values[1:].nanmean(dim=0)).clamp(-below, above)
        return compute_standard_scores(values).float()


@dataclass(frozen=True)
class _Candidate:
    """A statistic whose absolute `score` is at least its family's `threshold`."""

    family: str
    score: float
    threshold: float
    source_columns: Array
    discrepancy: Discrepancy

    @property
    def priority(self) -> float:
        return min(self.score, self.discrepancy.max_priority)


def compute_standard_scores(values: Tensor, floor: Tensor | float = 0.0) -> Tensor:
    """Return each row's deviation in the other rows' sds, with `floor` added in quadrature.

    NaN gives 0.
    """
    count = (~values.isnan()).sum(dim=0).clamp(min=3)
    deviations = (values - values.nanmean(dim=0)).nan_to_num_()
    squares = deviations.square()
    total = squares.sum(dim=0)
    variance = (total - squares * (count / (count - 1))).maximum(1e-6 * total) / (count - 2)
    return (deviations / (variance + floor**2).sqrt_()).nan_to_num_()


def run_monte_carlo_test(batches: Iterable[StatisticBatch]) -> tuple[float, list[Discrepancy]]:
    """Return the tail probability and, if it is significant, the discrepancies."""
    maxima, observed = defaultdict(list), []
    for batch in batches:
        scores = batch.compute_scores()
        maxima[batch.family].append(scores.abs().amax(dim=1))
        # Keeping the whole batch would keep its values, which are as large as all the replicates.
        observed.append((batch.family, batch.columns, batch.describe, scores[0].clone()))
    if not observed:
        return 1.0, []
    worst = torch.stack([torch.stack(parts).amax(dim=0) for parts in maxima.values()], dim=1)
    capped = _cap_scores(worst)
    overall = capped.amax(dim=1)
    tail_count = int((overall >= overall[0]).sum())
    critical_count = max(int(SIGNIFICANCE * len(overall)), 1)
    if tail_count > critical_count:
        return tail_count / len(overall), []

    has_failed = capped[0] > overall[1:].topk(critical_count).values[-1]
    limits = worst[1:].topk(critical_count, dim=0).values[-1].clamp(min=NORMAL_MAXIMUM)
    limits = limits.minimum(worst[0]).where(has_failed, math.inf)
    thresholds = dict(zip(maxima, limits.tolist(), strict=True))
    candidates = []
    for family, columns, describe, scores in observed:
        sizes, order = scores.abs().topk(min(MAX_CANDIDATE_COUNT, len(scores)))
        for index in order[sizes >= thresholds[family]].tolist():
            score = float(scores[index])
            candidates.append(
                _Candidate(family, abs(score), thresholds[family], columns, describe(index, score))
            )
    return tail_count / len(overall), _remove_redundant(candidates)


def _cap_scores(worst: Tensor) -> Tensor:
    """Return each family's largest scores (1 + R, F), capped at the normal ones of equal rank.

    A heavy-tailed family would otherwise dominate the others. The last term breaks ties.
    """
    ordered = worst.sort(dim=0).values
    ranks = torch.searchsorted(ordered.T.contiguous(), worst.T.contiguous()).T
    cap = NORMAL_MAXIMUM + (0.02 / (1 - ranks / len(worst))).log() / NORMAL_MAXIMUM
    return worst.minimum(cap) + 1e-3 * (worst / ordered[-2].clamp(min=1)).log1p()


def _remove_redundant(candidates: list[_Candidate]) -> list[Discrepancy]:
    """Return those that neither a larger one nor excess noise explains, the largest first."""
    kept = [item.discrepancy for item in candidates if item.family == "noise"]
    size = 1 + max(int(item.source_columns.max()) for item in candidates)
    noise_ratios = np.ones(size)
    for discrepancy in kept:
        noise_ratios[discrepancy.columns] = max(discrepancy.noise_ratio, 1)
    is_listed = np.zeros(size, bool)
    largest_window = max((item.score for item in candidates if item.family == "windows"), default=0)
    local = [item for item in candidates if item.family not in ("noise", "diffuse")]
    diffuse = [item for item in candidates if item.family == "diffuse"]
    for item in [*sorted(local, key=lambda item: -item.priority), *diffuse]:
        threshold = item.threshold * noise_ratios[item.source_columns.flat[0]]
        if item.family == "windows":
            threshold = max(threshold, MIN_WINDOW_FRACTION * largest_window)
        columns = item.discrepancy.columns
        is_noisy = item.family == "diffuse" and (noise_ratios[columns] > 1).any()
        if item.score >= threshold and not is_noisy and not is_listed[columns].any():
            kept.append(item.discrepancy)
            is_listed[columns] = True
    return kept
