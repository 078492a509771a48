"""A second estimate of one posterior, from learned likelihoods and independent of the flow."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.data.pairs import Pairs
from twistflow.devices import create_generator
from twistflow.diagnostics.accuracy.correction import Correction, fit_correction
from twistflow.likelihood.fitting import fit_likelihood
from twistflow.likelihood.protocol import LikelihoodModel
from twistflow.posterior.model import Model
from twistflow.stats.mixture import GaussianMixture
from twistflow.stats.smc import WeightedSample, add_wide_tails, fit_particle_mixture, run_smc
from twistflow.training.deadline import Budget

SEARCH_PARTICLE_COUNT, PARTICLE_COUNT = 200, 1500
LOCAL_STEP_SCALE = 0.05  # near one observation, the likelihood's closed-form fit leaves little


@dataclass(frozen=True)
class PosteriorEstimator:
    """Works in the normal scores of x, as the model's own likelihood defines them.

    Attributes:
        likelihoods: The model's own, and then any that was fitted to local pairs.
        correction: Combines them. Without one, the model's own likelihood is used as it is.
    """

    model: Model
    likelihoods: tuple[LikelihoodModel, ...]
    generator: torch.Generator
    correction: Correction | None = None

    @classmethod
    def from_model(cls, model: Model, seed: int) -> Self:
        assert model.conditioner.likelihood is not None
        return cls(model, (model.conditioner.likelihood,), create_generator(seed))

    def with_local_pairs(self, training: Pairs, validation: Pairs) -> Self:
        """Add a likelihood that is fitted to `training`, and a correction on `validation`."""
        rng = np.random.default_rng(self.generator.initial_seed())
        spaces, budget = (self.model.x, self.model.y), Budget(LOCAL_STEP_SCALE)
        local = fit_likelihood(*spaces, training, validation, budget, rng)
        estimator = replace(self, likelihoods=(*self.likelihoods, local))
        correction = fit_correction(
            self.to_scores(validation.x),
            lambda scores: estimator._compute_log_likelihoods(scores, validation.y),
            self.generator,
        )
        return replace(estimator, correction=correction)

    def to_scores(self, rows: Array) -> Tensor:
        return self.likelihoods[0].scores.forward(self.model.x.encode(rows))[0]

    def sample(self, observed: Array, draws: Array) -> Array | None:
        """Return flat draws for the flat row `observed`, or None if SMC does not converge.

        The flow's `draws` (n, D) serve only as a proposal.
        """
        own, generator = self.likelihoods[0], self.generator
        sample = _sample_posterior(
            own.prior,
            lambda scores: self._compute_observed_log_likelihood(scores, observed),
            self.to_scores(draws),
            generator,
        )
        if not sample.has_weight:
            return None
        scores = sample.resample(2 * PARTICLE_COUNT, generator)
        return self.model.x.decode(own.scores.inverse(scores).float())

    def _compute_observed_log_likelihood(self, scores: Tensor, observed: Array) -> Tensor:
        """Return (n,). Beyond the local pairs, only the model's own likelihood varies."""

        def compute_terms(scores: Tensor, count: int | None = None) -> Tensor:
            return self._compute_log_likelihoods(scores[None], observed[None], count)[0]

        if self.correction is None:
            return compute_terms(scores)[:, 0]
        inner = self.correction.clamp(scores)
        terms, is_outside = compute_terms(inner), (inner != scores).any(dim=1)
        result = self.correction.apply(inner, terms)
        if is_outside.any():
            result[is_outside] += compute_terms(scores[is_outside], 1)[:, 0] - terms[is_outside, 0]
        return result

    @torch.no_grad()
    def _compute_log_likelihoods(
        self, scores: Tensor, y: Array, count: int | None = None
    ) -> Tensor:
        """Return (n, K, L) of the first `count`, for `scores` (n, K, D) and `y` (n, M)."""
        x = self.likelihoods[0].scores.inverse(scores.flatten(0, 1)).float().view(scores.shape)
        terms = [likelihood.log_prob(x, y) for likelihood in self.likelihoods[:count]]
        return torch.stack(terms, dim=2).double().nan_to_num(-1e30, neginf=-1e30)


def _sample_posterior(
    prior: GaussianMixture,
    compute_log_likelihood: Callable[[Tensor], Tensor],
    draws: Tensor,
    generator: torch.Generator,
) -> WeightedSample:
    """Return a sample of `prior` × likelihood.

    A small run from the prior finds modes that `draws` (n, D) lack. The proposal blends both.
    """
    search = run_smc(prior, compute_log_likelihood, SEARCH_PARTICLE_COUNT, generator)
    if not search.has_weight:
        return search
    found = search.resample(SEARCH_PARTICLE_COUNT, generator)
    proposal = add_wide_tails(
        GaussianMixture.blend(
            (0.5, fit_particle_mixture(draws)), (0.5, fit_particle_mixture(found))
        )
    )

    def compute_log_ratio(rows: Tensor) -> Tensor:
        return compute_log_likelihood(rows) + prior.log_prob(rows) - proposal.log_prob(rows)

    return run_smc(proposal, compute_log_ratio, PARTICLE_COUNT, generator)
