"""Independent draws from any density, by rejection from a proposal that is near it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import Array

MAX_TRUNCATED_WEIGHT = 0.005  # the fraction of the total weight that may lie above the ceiling
MAX_PROPOSAL_COUNT = 2**15  # at a time

LogDensity = Callable[[Array], Tensor]  # from flat rows (n, D) in the user's units to (n,)


class RowDistribution(Protocol):
    """A normalised distribution of flat rows (n, D) in the user's units."""

    def sample(self, count: int, generator: Generator) -> Array: ...

    def log_prob(self, rows: Array) -> Tensor: ...


@dataclass(frozen=True)
class LogRatio:
    """The log ratio of two densities, which is −inf wherever either is 0."""

    numerator: LogDensity
    denominator: LogDensity

    def __call__(self, rows: Array) -> Tensor:
        log_ratio = self.numerator(rows) - self.denominator(rows)
        return log_ratio.where(log_ratio.isfinite(), -math.inf)


@dataclass(frozen=True)
class RejectionSampler:
    """The density proportional to proposal × min(weight, ceiling)."""

    proposal: RowDistribution
    log_weight: LogDensity
    log_ceiling: float
    acceptance_rate: float

    @classmethod
    def from_pilot(
        cls,
        proposal: RowDistribution,
        log_weight: LogDensity,
        pilot: Tensor,
        max_truncated_weight: float = MAX_TRUNCATED_WEIGHT,
    ) -> Self:
        """Return a sampler whose ceiling suits `pilot`, the log weights of some proposals."""
        if not pilot.isfinite().any():
            return cls(proposal, log_weight, math.inf, 0.0)
        weights = (pilot - pilot.max()).exp().sort(descending=True).values
        truncated = weights.cumsum(dim=0) - weights * torch.arange(1, len(weights) + 1)
        ceiling = weights[truncated <= max_truncated_weight * weights.sum()][-1]
        acceptance_rate = float((weights / ceiling).clamp(max=1).mean())
        return cls(proposal, log_weight, float(ceiling.log() + pilot.max()), acceptance_rate)

    def sample(self, count: int, generator: Generator) -> Array:
        accepted, remaining = [], count
        while remaining > 0:
            size = math.ceil((remaining + 2 * math.sqrt(remaining)) / self.acceptance_rate)
            rows = self.proposal.sample(min(size, MAX_PROPOSAL_COUNT), generator)
            uniform = torch.rand(len(rows), generator=generator, dtype=torch.float64)
            accepted.append(rows[(uniform.log() < self._compute_log_acceptance(rows)).numpy()])
            remaining -= len(accepted[-1])
        return np.concatenate(accepted)[:count]

    def log_prob(self, rows: Array) -> Tensor:
        log_proposal = self.proposal.log_prob(rows)
        log_acceptance = self._compute_log_acceptance(rows) - math.log(self.acceptance_rate)
        return (log_proposal + log_acceptance).where(log_proposal > -math.inf, -math.inf)

    def _compute_log_acceptance(self, rows: Array) -> Tensor:
        return (self.log_weight(rows) - self.log_ceiling).clamp(max=0)
