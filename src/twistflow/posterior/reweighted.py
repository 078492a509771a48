"""Posteriors that the flow was not trained for: under a new prior, and given many observations."""

import math
import warnings
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import Array
from twistflow.conditioning.conditioner import Context
from twistflow.devices import create_generator
from twistflow.errors import LIBRARY_PATH_PREFIXES, InputError
from twistflow.posterior.density import compute_log_prob
from twistflow.posterior.likelihood import require_likelihood
from twistflow.posterior.new_prior import NewPrior
from twistflow.posterior.posterior import Posterior
from twistflow.posterior.samplers.mixture import MIN_ACCEPTANCE_RATE, PosteriorTarget, ScoreMixture
from twistflow.posterior.samplers.rejection import LogRatio, RejectionSampler, RowDistribution
from twistflow.posterior.samplers.sampler import Sampler
from twistflow.stats.ood import FALSE_ALARM_RATE
from twistflow.storage.state import ModelState

INITIAL_DRAW_COUNT = 2048
SUBSET_GROWTH, MIN_SUBSET_SIZE = 4, 3  # of the observations that successive SMC runs are given
WIDENING_TOLERANCE = 1.15  # a factor, within which the widening counts as converged
INITIAL_PILOT_COUNT, MIN_PILOT_ACCEPTED_COUNT = 4096, 400
MAX_COMPARED_COUNT, COMPARED_DRAW_COUNT = 256, 32  # observations, and draws for each
CONFLICT_FALSE_ALARM_RATE = 1e-3
MAX_WIDTH_RATIO = 1.3  # of the pooled posterior to those of single observations


class ReweightedPosterior(Posterior):
    """A posterior that draws from `distributions`, one for each element of the batch.

    `caller` names the user's call in error messages.
    """

    distributions: list[RowDistribution]

    def __init__(
        self, model: ModelState, sampler: Sampler, y: Any, prior: Any, caller: str
    ) -> None:
        self.likelihood = likelihood = require_likelihood(model.conditioner, caller)
        model.x.require_density(caller)
        super().__init__(model, sampler, y)
        self.training_prior = ScoreMixture(model.x, likelihood.scores, likelihood.prior)
        self.new_prior = None
        if prior is not None:
            self.new_prior = NewPrior(prior, model.x, likelihood, model.history.pair_count)

    def compute_row_log_prob(self, rows: Array, index: Array, generator: Generator) -> Tensor:
        result = torch.empty(len(rows), dtype=torch.float64)
        for batch_index in np.unique(index):
            is_selected = index == batch_index
            result[is_selected] = self.distributions[batch_index].log_prob(rows[is_selected])
        return result

    def refine(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError(
            "refine takes its prior and its likelihood from log_joint. "
            "Call it on model.posterior(y)."
        )

    def _sample_chunk(self, index: Tensor, generator: Generator) -> Array:
        counts = zip(*index.unique(return_counts=True), strict=True)
        return np.concatenate([self.distributions[i].sample(int(n), generator) for i, n in counts])

    def _require_coverage(self) -> None:
        """Raise if a new prior takes any of `distributions` beyond the training pairs."""
        if self.new_prior is not None:
            for distribution in self.distributions:
                self.new_prior.require_coverage(distribution)

    def _fit_to_likelihood(
        self, indices: Array, generator: Generator
    ) -> tuple[RowDistribution, float]:
        """Return prior × the likelihood of the observations at `indices`, and its widening.

        SMC runs on growing subsets of the observations, so few steps evaluate all of them. The
        widening depends on x, and each run takes it from the previous run's draws.
        """
        index = indices[np.arange(INITIAL_DRAW_COUNT) * len(indices) // INITIAL_DRAW_COUNT]
        draws = self.sampler.sample(self.context, torch.from_numpy(index), generator)
        row_sets = [draws[torch.randperm(len(draws), generator=generator).numpy()]]
        if self.new_prior:
            row_sets.append(self.new_prior.draws[:INITIAL_DRAW_COUNT])
        mixture = ScoreMixture.fit(self.space, self.likelihood.scores, row_sets)
        draws = row_sets[0]

        for subset in _list_growing_subsets(indices):
            target = self._create_target(subset, draws)
            mixture = _require_convergence(mixture.adapt(target, generator))
            draws = mixture.sample(INITIAL_DRAW_COUNT, generator)
        updated = self._create_target(indices, draws)
        if abs(math.log(updated.temperature / target.temperature)) > math.log(WIDENING_TOLERANCE):
            target, mixture = updated, _require_convergence(mixture.adapt(updated, generator))
        distribution = _require_convergence(mixture.correct(target, generator))

        compared = indices[:: math.ceil(len(indices) / MAX_COMPARED_COUNT)]
        index = compared.repeat(COMPARED_DRAW_COUNT)
        single_draws = self.sampler.sample(self.context, torch.from_numpy(index), generator)
        single_draws = single_draws.reshape(len(compared), COMPARED_DRAW_COUNT, -1)
        self._warn_of_conflict(
            compared, single_draws, distribution.sample(COMPARED_DRAW_COUNT, generator)
        )
        if self.new_prior is None:
            self._warn_if_too_wide(single_draws, mixture.sample(INITIAL_DRAW_COUNT, generator))
        return distribution, target.temperature

    def _create_target(self, indices: Array, draws: Array) -> PosteriorTarget:
        """Return the target for those observations, tempered for the errors near `draws`."""
        observations = self.rows[indices]
        encoded = self.space.encode(draws)
        widening = self.likelihood.compute_variance_inflation(encoded, observations)
        log_prior = self.new_prior.log_density if self.new_prior else self.training_prior.log_prob
        return PosteriorTarget(log_prior, self.likelihood, self.space, observations, widening)

    @torch.no_grad()
    def _warn_of_conflict(self, indices: Array, single_draws: Array, draws: Array) -> None:
        """Warn if the shared `draws` (K, D) fit the n observations at `indices` much worse than
        `single_draws` (n, K, D) from each one's own posterior do.
        """
        from scipy.special import chdtri

        size, count, observations = self.space.size, len(indices), self.rows[indices]
        encoded = self.space.encode(draws)
        single_encoded = self.space.encode(single_draws.reshape(-1, size)).view(count, -1, size)
        single_fit = self.likelihood.log_prob(single_encoded, observations)
        shared_fit = self.likelihood.log_prob(encoded.expand(count, -1, -1), observations)
        # If the observations share one x, each deficit is at most about (χ² − size) / 2.
        deficits = single_fit.median(dim=1).values - shared_fit.median(dim=1).values
        deficits /= self.likelihood.compute_variance_inflation(encoded, observations[:1])
        max_mean_deficit = size / 4 + 4 * math.sqrt(size / 2 / count) + 4 / count
        max_deficit = chdtri(size, CONFLICT_FALSE_ALARM_RATE / count) * 0.75 - size / 2
        if deficits.mean() > max_mean_deficit or deficits.max() > max_deficit:
            subject = "The observations and the prior" if self.new_prior else "The observations"
            warnings.warn(
                f"{subject} do not agree on one x, so the posterior is a compromise that may fit "
                f"none. Row {indices[int(deficits.argmax())]} fits it worst.",
                skip_file_prefixes=LIBRARY_PATH_PREFIXES,
            )

    def _warn_if_too_wide(self, single_draws: Array, draws: Array) -> None:
        """Warn if the pooled `draws` (K, D) are wider than most of `single_draws` (n, K, D)."""

        def compute_sd(rows: Array) -> Array:
            unwrapped = self.space.wrapping.unwrap(
                rows, self.space.wrapping.compute_mean(rows)[..., None, :]
            )
            return np.asarray(unwrapped.std(axis=-2, dtype=float))

        max_sd = MAX_WIDTH_RATIO * np.quantile(compute_sd(single_draws), 0.75, axis=0)
        is_wider = (compute_sd(draws) > max_sd) & ~self.space.discrete.numpy()
        if is_wider.any():
            warnings.warn(
                f"In '{self.space.names[is_wider.argmax()]}' the pooled posterior is wider than "
                "that of most single observations: the learned likelihood misses information in y. "
                "For a narrower one, train on pairs whose y is a set of as many observations.",
                skip_file_prefixes=LIBRARY_PATH_PREFIXES,
            )


class NewPriorPosterior(ReweightedPosterior):
    """The flow's draws, accepted in proportion to the new prior over the training prior.

    Where too few would be accepted, the learned likelihood replaces the flow.
    """

    def __init__(self, model: ModelState, sampler: Sampler, y: Any, prior: Any) -> None:
        super().__init__(model, sampler, y, prior, "prior=")
        self.distributions = [self._reweight_flow(index) for index in range(len(self.rows))]
        self._require_coverage()

    def _reweight_flow(self, index: int) -> RowDistribution:
        assert self.new_prior is not None
        generator, proposal = create_generator(0), _FlowProposal(self.sampler, self.context, index)
        log_weight = LogRatio(self.new_prior.log_density, self.training_prior.log_prob)
        pilot = log_weight(proposal.sample(INITIAL_PILOT_COUNT, generator))
        while True:
            sampler = RejectionSampler.from_pilot(proposal, log_weight, pilot)
            if sampler.acceptance_rate < MIN_ACCEPTANCE_RATE:
                return self._fit_to_likelihood(np.array([index]), generator)[0]
            if sampler.acceptance_rate * len(pilot) >= MIN_PILOT_ACCEPTED_COUNT:
                return sampler
            pilot = torch.cat([pilot, log_weight(proposal.sample(len(pilot), generator))])


class PooledPosterior(ReweightedPosterior):
    """The posterior of the one x behind B observations. `unfamiliar` has a flag for each of them.

    `widening` is the factor by which the likelihood's variance was raised to cover its errors.
    """

    def __init__(self, model: ModelState, sampler: Sampler, ys: Any, prior: Any) -> None:
        super().__init__(model, sampler, ys, prior, "pool")
        if not self.batch_shape:
            raise InputError("pool takes a batch of observations. For one, use model.posterior(y).")
        count, unfamiliar_count = len(self.rows), int(self.unfamiliar.sum())
        if unfamiliar_count > max(count / 2, 1):
            raise InputError(
                f"{unfamiliar_count} of these {count} observations are unlike those in training, "
                "and the learned likelihood is unreliable there. Check their units and the "
                "simulator, or train on a wider prior."
            )
        distribution, self.widening = self._fit_to_likelihood(np.arange(count), create_generator(0))
        self.batch_shape, self.distributions = (), [distribution]
        self._require_coverage()

    def warn_if_unfamiliar(self, labels: Array | None = None) -> None:
        """Warn only if more observations are flagged than false alarms explain."""
        expected_count = FALSE_ALARM_RATE * len(self.rows)
        if self.unfamiliar.sum() > 2 * expected_count + 3 * math.sqrt(expected_count):
            super().warn_if_unfamiliar(labels)

    def _require_density(self, caller: str) -> None:
        """The density is not the flow's, and `__init__` has checked the space."""


@dataclass(frozen=True)
class _FlowProposal:
    """The sampler's posterior for the observation `context[index]`."""

    sampler: Sampler
    context: Context
    index: int

    def sample(self, count: int, generator: Generator) -> Array:
        return self.sampler.sample(self.context, torch.full((count,), self.index), generator)

    def log_prob(self, rows: Array) -> Tensor:
        index = np.full(len(rows), self.index)
        return compute_log_prob(self.sampler, rows, self.context, index, create_generator(0))


def _list_growing_subsets(indices: Array) -> list[Array]:
    """Return evenly strided subsets of `indices`, from the smallest to all of them."""
    subsets = [indices]
    while len(subsets[0]) >= SUBSET_GROWTH * MIN_SUBSET_SIZE:
        subsets.insert(0, subsets[0][::SUBSET_GROWTH])
    return subsets


def _require_convergence[Result](result: Result | None) -> Result:
    if result is None:
        raise InputError(
            "Importance sampling did not converge: x has too many variables, or the "
            "posterior is too narrow. Train on pairs from this prior, with y as a set of "
            "observations, or give model.likelihood to an MCMC sampler."
        )
    return result
