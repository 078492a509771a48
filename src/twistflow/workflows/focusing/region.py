"""Where to simulate: the prior, truncated softly where the observation's likelihood is negligible.

In its core the truncated prior is proportional to the user's, so it gives the same posterior.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.posterior.samplers.mixture import PosteriorTarget, ScoreMixture
from twistflow.posterior.samplers.rejection import LogRatio, RejectionSampler
from twistflow.stats.mixture import GaussianMixture
from twistflow.stats.smc import WeightedSample, fit_standardized_mixture
from twistflow.workflows.focusing.prior import FocusPrior

# Each widens the variance of a region's mixture, over that of its core. Tempering keeps weak modes,
# but where the noise is unknown it also favours every x that explains y as noise.
TEMPERING, COMPONENT_INFLATION = 1.6, 2.0
MIN_EFFECTIVE_FRACTION, MIN_EFFECTIVE_SIZE = 0.01, 8  # of a region's draws, weighted to the next
CORE_QUANTILE, CORE_MARGIN = 0.01, 1.5  # together they leave out under 0.1% of a Gaussian posterior
NEIGHBORHOOD_MARGIN = 3.0  # in nats: how far beyond the core pairs still train a likelihood
MIN_PRIOR_ACCEPTANCE = 0.02  # above this mass, a region is sampled by rejection from the prior
MIN_CONSTRAINED_MASS = 2e-3  # of a region that can only be sampled in that way
DRAW_COUNT, REFIT_DRAW_COUNT = 10_000, 4000


@dataclass(frozen=True)
class Region:
    """The density proportional to prior(x) · a(x), where a = min(1, mixture / prior / threshold).

    The core is where a = 1. Outside it the density is that of `mixture`, a tempered posterior, so
    no evaluation of a region needs a likelihood.

    Attributes:
        log_mass: log ∫ prior · a.
        temperature: Of the posterior that the core holds. It is 1 unless that would have shrunk
            the region faster than its pairs can resolve.
    """

    prior: FocusPrior
    mixture: ScoreMixture
    log_threshold: float
    log_mass: float
    temperature: float

    @classmethod
    def from_prior(cls, prior: FocusPrior) -> Self:
        return cls(prior, prior.mixture, -math.inf, 0.0, math.inf)

    @property
    def is_whole_prior(self) -> bool:
        return self.log_threshold == -math.inf

    def compute_log_ratio(self, rows: Array) -> Tensor:
        """Return log(mixture / prior) (n,), which is a tempered log likelihood plus a constant."""
        return LogRatio(self.mixture.log_prob, self.prior.log_prob)(rows)

    def compute_log_acceptance(self, rows: Array, margin: float = 0.0) -> Tensor:
        """Return log a (n,) at `rows`, for a core that is widened by `margin` nats."""
        if self.is_whole_prior:
            return torch.zeros(len(rows), dtype=torch.float64)
        return (self.compute_log_ratio(rows) - self.log_threshold + margin).clamp(max=0)

    def compute_log_neighborhood_prior(self, rows: Array) -> Tensor:
        """Return the log prior (n,), truncated to where this region's likelihood has pairs."""
        return self.prior.log_prob(rows) + self.compute_log_acceptance(rows, NEIGHBORHOOD_MARGIN)

    def sample(self, count: int, generator: Generator) -> Array:
        """Return independent rows (count, D)."""
        if self.is_whole_prior:
            return self.prior.sample(count, generator)
        mass = math.exp(self.log_mass)
        is_large = mass >= MIN_PRIOR_ACCEPTANCE or self.log_threshold < 0
        if is_large or self.prior.has_nonlinear_constraint:
            sampler = RejectionSampler(self.prior, self.compute_log_ratio, self.log_threshold, mass)
        else:
            log_weight = LogRatio(self.prior.log_prob, self.mixture.log_prob)
            acceptance_rate = math.exp(self.log_mass + self.log_threshold)
            sampler = RejectionSampler(
                self.mixture, log_weight, -self.log_threshold, acceptance_rate
            )
        return sampler.sample(count, generator)

    def narrow(
        self, target: PosteriorTarget, generator: Generator, min_variance_ratio: float = 0.0
    ) -> tuple[Self, Array]:
        """Return the next region, for a `target` fitted in this one, and draws from its core.

        The region's mixture has at least `min_variance_ratio` times the variance of those draws.
        """
        rows = self.sample(target.particle_count, generator)
        temperature = _select_temperature(rows, target.compute_log_likelihood(rows))
        tempered = replace(target, temperature=TEMPERING * temperature)
        mixture = require_posterior(self.mixture.adapt(tempered, generator))
        core = require_posterior(mixture.adapt(replace(target, temperature=temperature), generator))
        draws = core.sample(DRAW_COUNT, generator)

        factor = max(COMPONENT_INFLATION, min_variance_ratio / TEMPERING)
        mixture = replace(mixture, gaussians=_inflate_modes(mixture.gaussians, factor, generator))
        region = replace(self, mixture=mixture, temperature=temperature)
        log_ratios = region.compute_log_ratio(draws)
        draws, log_ratios = draws[log_ratios.isfinite().numpy()], log_ratios[log_ratios.isfinite()]
        log_threshold = float(log_ratios.quantile(CORE_QUANTILE)) - CORE_MARGIN
        region = region._with_threshold(log_threshold, generator)
        while self.prior.has_nonlinear_constraint and region.log_mass < math.log(
            MIN_CONSTRAINED_MASS
        ):
            log_threshold = region.log_threshold - max(abs(region.log_threshold) / 2, 1)
            region = region._with_threshold(log_threshold, generator)
        return region, draws

    def _with_threshold(self, log_threshold: float, generator: Generator) -> Self:
        """The mass is estimated by importance sampling from the prior and the mixture."""
        terms = []
        for proposal in (self.prior, self.mixture):
            log_ratios = self.compute_log_ratio(proposal.sample(DRAW_COUNT, generator))
            log_acceptance = (log_ratios - log_threshold).clamp(max=0)
            terms.append(log_acceptance - torch.nn.functional.softplus(log_ratios))
        log_mass = float(torch.cat(terms).logsumexp(dim=0)) - math.log(DRAW_COUNT)
        return replace(self, log_threshold=log_threshold, log_mass=min(log_mass, 0.0))


@dataclass(frozen=True)
class Thinning:
    """Thins the pairs of all rounds until their x follows the prior wherever the posterior is.

    Together they have the intensity prior(x) · Σᵣ nᵣ aᵣ(x) / Zᵣ, for nᵣ simulations in a region of
    mass Zᵣ. Thinning caps the sum at exp(`log_level`), and then truncates to the last region.
    """

    regions: list[Region]
    simulation_counts: list[int]
    log_level: float = math.inf

    def with_level_for(self, posterior_draws: Array) -> Self:
        """Return this thinning, capped at an intensity that 99% of the draws have."""
        log_intensities = self._compute_log_intensity(posterior_draws)
        log_intensities = log_intensities[log_intensities.isfinite()]
        return replace(self, log_level=float(log_intensities.quantile(0.01)))

    def compute_log_acceptance(self, rows: Array) -> Tensor:
        """Return the log probability (n,) of keeping a pair at each of `rows`."""
        excess = (self._compute_log_intensity(rows) - self.log_level).clamp(min=0)
        return self.regions[-1].compute_log_acceptance(rows, NEIGHBORHOOD_MARGIN) - excess

    def compute_log_prior_factor(self, rows: Array) -> Tensor:
        """Return the kept pairs' log density over the prior's (n,), which is 0 in the core."""
        deficit = (self.log_level - self._compute_log_intensity(rows)).clamp(min=0)
        return self.regions[-1].compute_log_acceptance(rows, NEIGHBORHOOD_MARGIN) - deficit

    def _compute_log_intensity(self, rows: Array) -> Tensor:
        terms = [
            math.log(count) - region.log_mass + region.compute_log_acceptance(rows)
            for region, count in zip(self.regions, self.simulation_counts, strict=True)
        ]
        return torch.stack(terms).logsumexp(dim=0)


def require_posterior(mixture: ScoreMixture | None) -> ScoreMixture:
    if mixture is None:
        raise InputError(
            "focus found no x that could have given y. Check y's units and the simulator."
        )
    return mixture


def _inflate_modes(
    mixture: GaussianMixture, factor: float, generator: Generator
) -> GaussianMixture:
    """Scale the variances by `factor`, in a refit with few components: small ones add little."""
    fitted = fit_standardized_mixture(
        mixture.sample(REFIT_DRAW_COUNT, generator),
        lambda scores: GaussianMixture.fit(*scores.tensor_split([3 * len(scores) // 4])),
    )
    return replace(fitted, roots=math.sqrt(factor) * fitted.roots)


def _select_temperature(rows: Array, log_likelihoods: Tensor) -> float:
    """Return the lowest temperature, at least 1, that keeps enough of a region's draws effective.

    A likelihood resolves no finer than the pairs that it was fitted to, and its errors at that
    scale must not remove a mode.
    """
    min_size = max(MIN_EFFECTIVE_FRACTION * len(rows), MIN_EFFECTIVE_SIZE)
    is_finite = log_likelihoods.isfinite()
    finite_rows, log_likelihoods = torch.from_numpy(rows)[is_finite], log_likelihoods[is_finite]
    temperature = 1.0
    while len(finite_rows) > min_size:
        log_weights = log_likelihoods / (TEMPERING * COMPONENT_INFLATION * temperature)
        if WeightedSample(finite_rows, log_weights).effective_size >= min_size:
            break
        temperature *= 1.25
    return temperature
