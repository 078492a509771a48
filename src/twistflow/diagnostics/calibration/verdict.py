"""Rank tests that classify a sampler's draws against true values.

Ranks are uniform under an exact sampler, whatever the shape of the posterior. A fault is reported
only if it is both statistically significant and larger than a tolerance. Standard errors are over
groups of pairs, never over variables, so correlated variables do not count as extra evidence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.stats.ensemble import (
    compute_critical_value,
    compute_randomized_ranks,
    compute_standard_error,
    count_effective_groups,
)

MIN_PAIR_COUNT = 50
MIN_GROUP_COUNT = 10
SHIFT_TOLERANCE = 0.25  # in posterior sds
# Tolerances on the log spread ratio. The first two are about 3 and 7 points of 90% coverage.
POOLED_TOLERANCE = math.log(1.1)
COLUMN_TOLERANCE = math.log(1.22)
JOINT_TOLERANCE = math.log(1.25)
MAX_POOLED_MARGIN = 3.5 * POOLED_TOLERANCE  # a wider confidence margin gives "too few pairs"
MEAN_ABSOLUTE_SCORE = math.sqrt(2 / math.pi)  # E|z| for a standard normal z


@dataclass(frozen=True)
class Finding:
    """The result of a test.

    Attributes:
        columns: The indices that show the fault, the worst first.
        size: A ratio of the draws' spread to the correct one, or a shift in posterior sds.
        loses_information: Whether the likelihood showed the fault, and not the ranks of x.
        at_fault: The names of `columns`.
    """

    verdict: str
    columns: tuple[int, ...] = ()
    size: float = math.nan
    loses_information: bool = False
    at_fault: tuple[str, ...] = ()

    @property
    def is_fault(self) -> bool:
        return self.verdict not in ("calibrated", "too few pairs")

    def with_names(self, names: Sequence[str]) -> Self:
        return replace(self, at_fault=tuple(names[column] for column in self.columns))


@dataclass(frozen=True)
class RankScores:
    """Ranks (N, D) as normal `scores`, which are standard normal under an exact sampler."""

    scores: Tensor
    groups: Array

    @classmethod
    def from_draws(
        cls, draws: Tensor, truth: Tensor, groups: Array, generator: torch.Generator
    ) -> Self:
        return cls.from_ranks(compute_randomized_ranks(draws, truth, generator), groups)

    @classmethod
    def from_ranks(cls, ranks: Tensor, groups: Array) -> Self:
        return cls(torch.special.ndtri(ranks.clamp(1e-6, 1 - 1e-6)), groups)

    def compute_log_spread(
        self, pooled: bool = False, test_count: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Return log(the draws' spread / the correct spread) and its confidence margin.

        Both are (D,), or (1,) if `pooled`. The margin allows for `test_count` such calls.
        """
        sizes = self.scores.abs().mean(dim=1, keepdim=True) if pooled else self.scores.abs()
        mean = sizes.mean(dim=0)
        return -(mean / MEAN_ABSOLUTE_SCORE).log(), self._compute_margin(sizes, test_count) / mean

    def detect_shifts(self) -> Tensor:
        """Return whether the draws of each column lie to one side of the truth, (D,)."""
        shift = self.scores.mean(dim=0).abs()
        # The ranks of a sampler that is too narrow magnify its shift.
        tolerance = SHIFT_TOLERANCE * self.scores.std(dim=0).clamp(min=1)
        return shift > self._compute_margin(self.scores).maximum(tolerance)

    def find_bias(self) -> Finding | None:
        shift = -self.scores.mean(dim=0)
        if columns := sort_columns(self.detect_shifts(), shift.abs()):
            return Finding("biased", columns, float(shift[columns[0]]))
        return None

    def find_wrong_spread(
        self, pooled_tolerance: float = POOLED_TOLERANCE, column_tolerance: float = COLUMN_TOLERANCE
    ) -> Finding | None:
        """Return a fault of all columns together if there is one, and otherwise of single columns.

        "too narrow" takes precedence, because overconfidence is the more harmful.
        """
        log_spread, margin = self.compute_log_spread()
        pooled, pooled_margin = self.compute_log_spread(pooled=True)
        findings = []
        for verdict, sign in (("too narrow", -1), ("too wide", 1)):
            severity = sign * log_spread
            at_fault = severity > margin.clamp(min=column_tolerance)
            if sign * pooled > pooled_margin.clamp(min=pooled_tolerance):
                columns = sort_columns(at_fault | (severity >= sign * pooled / 2), severity)
                log_ratio = log_spread[list(columns)].mean() if at_fault.any() else pooled
                return Finding(verdict, columns, float(log_ratio.exp()))
            if columns := sort_columns(at_fault, severity):
                findings.append(Finding(verdict, columns, float(log_spread[columns[0]].exp())))
        return findings[0] if findings else None

    def classify_power(self) -> Finding:
        """Return the verdict when no fault was found: whether the pairs could have shown one."""
        _, margin = self.compute_log_spread(pooled=True)
        has_power = len(self.scores) >= MIN_PAIR_COUNT and margin < MAX_POOLED_MARGIN
        return Finding("calibrated" if has_power else "too few pairs")

    def _compute_margin(self, values: Tensor, test_count: int = 1) -> Tensor:
        """Return the simultaneous confidence margin of each column's mean."""
        critical_value = compute_critical_value(test_count * values.shape[1], self.groups)
        return critical_value * compute_standard_error(values, self.groups)


def has_enough_groups(groups: Array) -> bool:
    return len(groups) > 0 and count_effective_groups(groups) >= MIN_GROUP_COUNT


def sort_columns(selected: Tensor, severity: Tensor) -> tuple[int, ...]:
    """Return the indices at which `selected` is true, by decreasing `severity`."""
    order = severity.argsort(descending=True)
    return tuple(order[selected[order]].tolist())


def standardize_members(members: Tensor) -> Tensor:
    """Return `members` (N, m, D) with a mean of 0 and an sd of 1 within each pair."""
    centered = members - members.mean(dim=1, keepdim=True)
    return centered / centered.square().mean(dim=1, keepdim=True).sqrt().clamp(min=1e-30)


def classify_vector_draws(members: Tensor, groups: Array, generator: torch.Generator) -> Finding:
    """Return the verdict on `members` (N, 1 + n, D): each pair's true value, then its draws."""
    if not has_enough_groups(groups):
        return Finding("too few pairs")
    marginals = RankScores.from_draws(members[:, 1:], members[:, 0], groups, generator)
    return (
        marginals.find_bias()
        or marginals.find_wrong_spread()
        or _find_wrong_correlations(members, groups, generator)
        or marginals.classify_power()
    )


def classify_field_draws(cells: RankScores, regions: RankScores) -> Finding:
    """Return the verdict on a field. Its `columns` index the regions; cells are pooled."""
    if not has_enough_groups(cells.groups):
        return Finding("too few pairs")
    if finding := regions.find_bias():
        return finding
    if finding := cells.find_wrong_spread(column_tolerance=math.inf):
        return replace(finding, columns=())
    if finding := regions.find_wrong_spread(JOINT_TOLERANCE, 2 * JOINT_TOLERANCE):
        return replace(finding, verdict="wrong correlations")
    return cells.classify_power()


def _find_wrong_correlations(
    members: Tensor, groups: Array, generator: torch.Generator
) -> Finding | None:
    """Test the spread along linear combinations of the variables.

    One half of the groups selects the directions, and the other half tests them.
    """
    if members.shape[2] < 2:
        return None
    members = standardize_members(members)
    is_odd = torch.from_numpy(np.unique(groups, return_inverse=True)[1] % 2 == 1)
    for is_tested in (is_odd, ~is_odd):
        directions = _select_directions(members[~is_tested])
        projected = members[is_tested] @ directions
        scores = RankScores.from_draws(
            projected[:, 1:], projected[:, 0], groups[is_tested.numpy()], generator
        )
        log_spread, margin = scores.compute_log_spread(test_count=2)
        at_fault = log_spread.abs() > margin.clamp(min=JOINT_TOLERANCE)
        if at_fault.any():
            worst = sort_columns(at_fault, log_spread.abs())[0]
            loadings = directions[:, worst].abs()
            columns = sort_columns(loadings >= loadings.max() / 2, loadings)
            return Finding("wrong correlations", columns, float(log_spread[worst].exp()))
    return None


def _select_directions(members: Tensor) -> Tensor:
    """Return directions (D, K) in which the covariances of the errors and draws differ most."""
    size = members.shape[2]
    errors, draws = members[:, 0], members[:, 1:33].flatten(0, 1)
    error_covariance = errors.T @ errors / len(errors)
    draw_covariance = draws.T @ draws / len(draws)
    difference = error_covariance - draw_covariance
    worst = difference.triu(1).abs().flatten().topk(min(2, size * (size - 1) // 2)).indices
    first, second = torch.eye(size)[:, worst // size], torch.eye(size)[:, worst % size]
    directions = [
        first + second,
        first - second,
        torch.linalg.eigh(difference).eigenvectors[:, [0, -1]],
        # A direction of small variance can have a large ratio but a small difference.
        torch.linalg.eigh(draw_covariance).eigenvectors[:, :1],
        torch.linalg.eigh(error_covariance).eigenvectors[:, :1],
    ]
    return torch.cat(directions, dim=1)
