"""A Gaussian mixture over x, and its adaptation to prior × learned likelihood by SMC."""

import math
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.posterior.samplers.rejection import (
    LogDensity,
    LogRatio,
    RejectionSampler,
    RowDistribution,
)
from twistflow.spaces.normal_scores import NormalScores
from twistflow.spaces.space import Space
from twistflow.stats.mixture import GaussianMixture
from twistflow.stats.smc import add_wide_tails, fit_particle_mixture, run_smc

PARTICLES_PER_VARIABLE, MIN_PARTICLE_COUNT, MAX_PARTICLE_COUNT = 512, 128, 2**14
MIN_PARTICLES_PER_MOMENT = 16  # for each mean and covariance of x
MAX_SWEEP_EVALUATIONS = 2**20  # of particles × entries of y: under a second
MIN_ACCEPTANCE_RATE = 0.01
MAX_FALLBACK_WEIGHT = 0.05  # that may be truncated to reach that rate, as the neck of a funnel is
MAX_MIXTURE_DISTANCE = 0.15  # in total variation, for a mixture to replace a costly target


class TargetLikelihood(Protocol):
    """The methods of `LikelihoodModel` that sampling a posterior and fine-tuning on it need."""

    def log_prob(self, x: Tensor, rows: Array) -> Tensor: ...

    def compute_pooled_log_prob(self, x: Tensor, rows: Array) -> Tensor: ...

    def sample(self, x: Tensor, template_rows: Array, generator: Generator) -> Array: ...


@dataclass(frozen=True)
class PosteriorTarget:
    """The unnormalised log density of prior × likelihood^(1 / temperature), for flat rows of x.

    Attributes:
        x: The space in whose model units `likelihood` takes x.
        observations: (n, M), flat rows of y that share one x.
    """

    log_prior: LogDensity
    likelihood: TargetLikelihood
    x: Space
    observations: Array
    temperature: float = 1.0

    def __call__(self, rows: Array) -> Tensor:
        return self.log_prior(rows) + self.compute_log_likelihood(rows) / self.temperature

    @torch.no_grad()
    def compute_log_likelihood(self, rows: Array) -> Tensor:
        """Return the untempered log likelihood (K,) of all the observations, for `rows` (K, D)."""
        return self.likelihood.compute_pooled_log_prob(self.x.encode(rows), self.observations)

    @property
    def particle_count(self) -> int:
        """How many particles to use, which is fewer where y has many entries."""
        moment_count = self.x.size * (self.x.size + 3) // 2
        min_count = max(MIN_PARTICLES_PER_MOMENT * moment_count, MIN_PARTICLE_COUNT)
        return min(max(self._affordable_count, min_count), self._preferred_count)

    @property
    def is_costly(self) -> bool:
        return self._affordable_count < self._preferred_count

    @property
    def _preferred_count(self) -> int:
        return min(PARTICLES_PER_VARIABLE * (self.x.size + 1), MAX_PARTICLE_COUNT)

    @property
    def _affordable_count(self) -> int:
        return MAX_SWEEP_EVALUATIONS // max(int(np.isfinite(self.observations).sum()), 1)


@dataclass(frozen=True)
class ScoreMixture:
    """The distribution of flat rows of `space` whose normal `scores` follow `gaussians`."""

    space: Space
    scores: NormalScores
    gaussians: GaussianMixture

    @classmethod
    def fit(cls, space: Space, scores: NormalScores, row_sets: list[Array]) -> Self:
        """Return an equal blend of mixtures, one fitted to each set of shuffled rows (n, D)."""
        rng = np.random.default_rng(0)
        center = scores.forward(space.encode(space.wrapping.compute_mean(row_sets[0])[None]))[0]
        parts = []
        for rows in row_sets:
            v = scores.forward(space.encode_for_training(rows, rng))[0]
            turns = ((v - center) / math.tau).round() * scores.periodic
            parts.append((1 / len(row_sets), fit_particle_mixture(v - math.tau * turns)))
        return cls(space, scores, GaussianMixture.blend(*parts))

    def sample(self, count: int, generator: Generator) -> Array:
        return self._decode(self.gaussians.sample(count, generator))

    def log_prob(self, rows: Array) -> Tensor:
        result = torch.empty(len(rows), dtype=torch.float64)
        # The space expects columns that decoding ignores to be standard normal in model units.
        gaussians = self.gaussians.with_independent_columns(
            self.space.noise_columns, -self.scores.centre / self.scores.scale, 1 / self.scores.scale
        )
        for chunk in make_chunks(len(rows), 4 * self.space.size * self.space.preimage_count):
            encoded, log_weights = self.space.compute_preimages(rows[chunk])
            v, log_jacobian = self.scores.forward(encoded.flatten(0, 1))
            log_densities = gaussians.log_prob(v) + log_jacobian
            result[chunk] = (log_weights + log_densities.view_as(log_weights)).logsumexp(dim=1)
        return result

    def with_wide_tails(self) -> Self:
        return replace(self, gaussians=add_wide_tails(self.gaussians))

    def adapt(self, target: PosteriorTarget, generator: Generator) -> Self | None:
        """Return a mixture fitted to `target` by SMC from this one, or None if SMC fails.

        This mixture must reach all of the target's modes.
        """
        proposal, count = self.with_wide_tails(), target.particle_count
        log_weight = LogRatio(target, proposal.log_prob)
        sample = run_smc(
            proposal.gaussians, lambda v: log_weight(self._decode(v)), count, generator
        )
        if not sample.has_weight:
            return None
        return replace(self, gaussians=fit_particle_mixture(sample.resample(count, generator)))

    def correct(self, target: PosteriorTarget, generator: Generator) -> RowDistribution | None:
        """Return a sampler of `target` by rejection from this mixture, or None if few are accepted.

        Rejection evaluates the target for every draw. If that is costly and this mixture is close
        to the target, the mixture itself is returned.
        """
        proposal = self.with_wide_tails()
        rows = proposal.sample(target.particle_count, generator)
        log_weight = LogRatio(target, proposal.log_prob)
        pilot = log_weight(rows)
        if target.is_costly:
            own_weights = LogRatio(self.log_prob, proposal.log_prob)(rows).softmax(dim=0)
            if (pilot.softmax(dim=0) - own_weights).abs().sum() / 2 < MAX_MIXTURE_DISTANCE:
                return self
        sampler = RejectionSampler.from_pilot(proposal, log_weight, pilot)
        if sampler.acceptance_rate < MIN_ACCEPTANCE_RATE:
            sampler = RejectionSampler.from_pilot(proposal, log_weight, pilot, MAX_FALLBACK_WEIGHT)
        return sampler if sampler.acceptance_rate >= MIN_ACCEPTANCE_RATE else None

    def _decode(self, v: Tensor) -> Array:
        return self.space.decode(self.scores.inverse(v))
