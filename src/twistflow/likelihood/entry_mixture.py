"""The distribution of one entry: a mixture of normals whose far tails are heavier."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from twistflow.likelihood.encoding import Targets

COMPONENT_COUNT = 3
TAIL_START = 4.0  # in sds: beyond it, a component's normal score grows logarithmically
MIN_INTERVAL_WIDTH = 0.02  # in sds: float32 cannot resolve the mass of a narrower interval
BISECTION_COUNT = 30
_LOG_NORMALIZER = math.log(math.tau) / 2


class EntryMixture(NamedTuple):
    """Each field is (COMPONENT_COUNT, ...), and broadcasts against values (...)."""

    log_weights: Tensor
    means: Tensor
    log_sds: Tensor

    def log_prob(self, targets: Targets) -> Tensor:
        """Return the log density of each real number, the log mass of each interval, and 0 for
        each missing entry.
        """
        inverse_sds = (-self.log_sds).exp()
        scores, log_slopes = _compute_scores(
            (targets.values.nan_to_num() - self.means) * inverse_sds
        )
        log_factors = log_slopes - scores.square() / 2 - (self.log_sds + _LOG_NORMALIZER)
        log_factors = log_factors + targets.log_width.nan_to_num()
        if targets.lower is not targets.upper:
            lower, upper = (
                (end.nan_to_num() - self.means) * inverse_sds
                for end in (targets.lower, targets.upper)
            )
            is_narrow = upper - lower < MIN_INTERVAL_WIDTH
            log_factors = log_factors.where(is_narrow, _compute_log_mass(lower, upper))
        log_probs = (self.log_weights + log_factors).logsumexp(dim=0)
        return log_probs * targets.values.isfinite()

    def compute_cdf(self, values: Tensor) -> Tensor:
        scores = _compute_scores((values - self.means) / self.log_sds.exp())[0]
        return (self.log_weights.exp() * _compute_normal_cdf(scores)).sum(dim=0)

    def differentiate_cdf(self, values: Tensor) -> tuple[Tensor, "EntryMixture"]:
        """Return the CDF at `values`, and its derivatives by each field, without the far tails."""
        weights, inverse_sds = self.log_weights.exp(), (-self.log_sds).exp()
        scores = ((values - self.means) * inverse_sds).clamp(-9, 9)
        masses = weights * _compute_normal_cdf(scores)
        densities = -weights * (-scores.square() / 2 - _LOG_NORMALIZER).exp()
        return masses.sum(dim=0), EntryMixture(masses, densities * inverse_sds, densities * scores)

    def compute_normal_scores(self, values: Tensor) -> Tensor:
        """Return Φ⁻¹(CDF(values)), through whichever tail is nearer."""
        mirrored = EntryMixture(self.log_weights, -self.means, self.log_sds)
        below, above = self.compute_cdf(values.double()), mirrored.compute_cdf(-values.double())
        scores = torch.special.ndtri(below.minimum(above).clamp(min=1e-300))
        return scores.where(below < above, -scores).float()

    def invert_normal_scores(self, scores: Tensor) -> Tensor:
        """Return the values that have these normal scores, by bisection."""
        low, high = (
            (self.means + self.log_sds.exp() * _invert_scores(scores)).double().aminmax(dim=0)
        )
        level = _compute_normal_cdf(scores.double())
        for _ in range(BISECTION_COUNT):
            middle = (low + high) / 2
            is_below = self.compute_cdf(middle) < level
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        return ((low + high) / 2).float()

    def sample(self, scores: Tensor, generator: torch.Generator) -> Tensor:
        """Return draws, given standard normal `scores` for the components that are chosen."""
        levels = torch.rand(scores.shape, generator=generator)
        chosen = (self.log_weights.exp().cumsum(dim=0)[:-1] < levels).sum(dim=0, keepdim=True)
        return (self.means + self.log_sds.exp() * _invert_scores(scores)).gather(0, chosen)[0]

    def compute_distances(self, targets: Targets) -> Tensor:
        """Return how many sds each entry lies from its nearest component: 0 if it is missing."""
        nearest = self.means.clamp(targets.lower, targets.upper)
        return ((nearest - self.means).abs() / self.log_sds.exp()).amin(dim=0).nan_to_num()


def _compute_scores(distances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the normal scores of standardised `distances`, and the log of their derivatives."""
    inner = distances.clamp(-TAIL_START, TAIL_START)
    excess = (1 + (distances - inner).abs()).log()
    return torch.addcmul(inner, inner, excess, value=1 / TAIL_START), -excess


def _invert_scores(scores: Tensor) -> Tensor:
    inner = scores.clamp(-TAIL_START, TAIL_START)
    return inner + inner / TAIL_START * (scores - inner).abs().clamp(max=15).expm1()


def _compute_normal_cdf(scores: Tensor) -> Tensor:
    return torch.erfc(scores * -math.sqrt(0.5)) / 2


def _compute_log_mass(lower: Tensor, upper: Tensor) -> Tensor:
    """Of standardised intervals. One in the upper tail is mirrored, to keep its precision."""
    ends = torch.stack([lower.minimum(-upper), upper.minimum(-lower)])
    below = _compute_normal_cdf(_compute_scores(ends)[0].clamp(min=-12))
    return (below[1] - below[0]).clamp(min=1e-30).log()
