"""Importance weights, and sequential Monte Carlo (SMC) with adaptive tempering."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Generator, Tensor

from twistflow.stats.mixture import GaussianMixture

MIN_EFFECTIVE_FRACTION = 0.5  # of the particles, after each tempering step
MAX_STAGE_COUNT, MAX_SWEEP_COUNT = 100, 30
MIN_MOVED_FRACTION = 0.8  # of the particles, after a stage's sweeps
MAX_AUTOCORRELATION = 0.4  # between the particles before and after a stage's sweeps
MAX_COMPONENT_COUNT, WIDE_WEIGHT = 12, 0.1
MIN_INDEPENDENCE_ACCEPTANCE = 0.3  # below this, differential evolution alternates with it

LogLikelihood = Callable[[Tensor], Tensor]  # from rows (n, D) to (n,)


class Distribution(Protocol):
    """A distribution of real rows (n, D), such as a `GaussianMixture`."""

    def sample(self, count: int, generator: Generator) -> Tensor: ...

    def log_prob(self, rows: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class WeightedSample:
    """Draws `rows` (n, D) with unnormalised `log_weights` (n,), which are −inf for no weight."""

    rows: Tensor
    log_weights: Tensor

    @property
    def has_weight(self) -> bool:
        """Whether any weight is positive, which the other members require."""
        return bool(self.log_weights.isfinite().any())

    @property
    def weights(self) -> Tensor:
        """(n,), normalised."""
        return self.log_weights.softmax(dim=0)

    @property
    def effective_size(self) -> float:
        """Kish's effective sample size, between 1 and n."""
        return float(1 / self.weights.square().sum())

    @property
    def log_evidence(self) -> float:
        """The log of the mean weight, which estimates the target's normalising constant."""
        return float(self.log_weights.logsumexp(dim=0)) - math.log(len(self.rows))

    def resample(self, count: int, generator: Generator) -> Tensor:
        """Return equally weighted rows (count, D) in random order."""
        return self.rows[self.sample_indices(count, generator)]

    def sample_indices(self, count: int, generator: Generator) -> Tensor:
        """Return row indices (count,) in random order, by systematic resampling."""
        levels = (torch.arange(count).double() + float(torch.rand((), generator=generator))) / count
        cumulative = self.weights.double().cumsum(dim=0)
        indices = torch.searchsorted(cumulative, levels * cumulative[-1], right=True)
        return indices[torch.randperm(count, generator=generator)]


def run_smc(
    prior: Distribution, log_likelihood: LogLikelihood, particle_count: int, generator: Generator
) -> WeightedSample:
    """Return a weighted sample of prior × likelihood, with the `log_evidence` of that product.

    The likelihood's exponent rises from 0 to 1 in steps that keep `MIN_EFFECTIVE_FRACTION` of the
    particles effective. Each step but the last is followed by resampling and Metropolis sweeps, so
    a prior near the posterior costs one evaluation per particle. To start from a proposal q, pass
    q as `prior`, and log target − log q as `log_likelihood`.

    Args:
        prior: Sweeps work best if its rows are unbounded.
        log_likelihood: From float64 rows (n, D) to (n,). NaN counts as −inf. It is called only
            where the prior's density is positive.
        particle_count: The n of the result.
        generator: The only source of randomness.

    Returns:
        A sample whose `has_weight` is false if the likelihood is 0 at every draw of the prior, or
        the exponent does not reach 1 in `MAX_STAGE_COUNT` steps.
    """

    def evaluate_rows(rows: Tensor) -> _Particles:
        log_priors = prior.log_prob(rows).double()
        log_likelihoods = torch.full_like(log_priors, -math.inf)
        if (is_possible := log_priors.isfinite()).any():
            values = log_likelihood(rows[is_possible]).double()
            log_likelihoods[is_possible] = values.where(values.isfinite(), -math.inf)
        return _Particles(rows, log_priors, log_likelihoods)

    particles = evaluate_rows(prior.sample(particle_count, generator).double())
    exponent, log_evidence = 0.0, 0.0
    for _ in range(MAX_STAGE_COUNT):
        step = _select_exponent_step(particles, 1 - exponent)
        sample = WeightedSample(particles.rows, log_evidence + step * particles.log_likelihoods)
        if step == 1 - exponent:
            return sample
        exponent, log_evidence = exponent + step, sample.log_evidence
        particles = particles[sample.sample_indices(particle_count, generator).sort().values]
        particles = _run_metropolis_sweeps(particles, evaluate_rows, exponent, generator)
    return WeightedSample(particles.rows, torch.full_like(particles.log_priors, -math.inf))


def fit_particle_mixture(rows: Tensor) -> GaussianMixture:
    """Return a mixture of shuffled `rows` (n, D), with as many components as n can determine."""
    count, size = rows.shape
    rows_per_component = 5 * (size + 2) * (size + 3)
    component_count = min(max(count // rows_per_component, 2), MAX_COMPONENT_COUNT)
    return fit_standardized_mixture(
        rows, lambda scores: GaussianMixture.fit_components(scores, component_count)
    )


def fit_standardized_mixture(
    rows: Tensor, fit_mixture: Callable[[Tensor], GaussianMixture]
) -> GaussianMixture:
    """Return a mixture of `rows` (n, D), which `fit_mixture` fits to their standard scores.

    The k-means start depends on the columns' scales.
    """
    mean, sd = rows.mean(dim=0), rows.std(dim=0).clamp(min=1e-12)
    mixture = fit_mixture((rows - mean) / sd)
    return GaussianMixture(
        mixture.log_weights, mean + sd * mixture.means, sd[:, None] * mixture.roots
    )


def add_wide_tails(mixture: GaussianMixture) -> GaussianMixture:
    """Return a defensive proposal, with components twice as wide that bound the tails' weights."""
    wide = replace(mixture, roots=2 * mixture.roots)
    return GaussianMixture.blend((1 - WIDE_WEIGHT, mixture), (WIDE_WEIGHT, wide))


@dataclass(frozen=True)
class _Particles:
    rows: Tensor  # (n, D)
    log_priors: Tensor  # (n,)
    log_likelihoods: Tensor  # (n,)

    def __getitem__(self, indices: Tensor) -> Self:
        return type(self)(
            self.rows[indices], self.log_priors[indices], self.log_likelihoods[indices]
        )

    def compute_log_target(self, exponent: float) -> Tensor:
        return self.log_priors + exponent * self.log_likelihoods

    def replace_where(self, mask: Tensor, other: Self) -> Self:
        return type(self)(
            other.rows.where(mask[:, None], self.rows),
            other.log_priors.where(mask, self.log_priors),
            other.log_likelihoods.where(mask, self.log_likelihoods),
        )


class _IndependenceProposal:
    """Proposes for each half of the particles from a mixture that is fitted to the other half.

    A mixture fitted to the particles that it moves would bias them. For the same reason, the copies
    that resampling makes of a particle must be adjacent.
    """

    def __init__(self, rows: Tensor, generator: Generator) -> None:
        shuffled = (half[torch.randperm(len(half), generator=generator)] for half in rows.chunk(2))
        self.mixtures = [add_wide_tails(fit_particle_mixture(half)) for half in shuffled][::-1]

    def propose(self, rows: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
        """Return new rows (n, D), and the log ratio (n,) of proposing the old rows to the new."""
        new_rows, log_ratios = [], []
        for half, mixture in zip(rows.chunk(2), self.mixtures, strict=True):
            new_rows.append(mixture.sample(len(half), generator))
            log_ratios.append(mixture.log_prob(half) - mixture.log_prob(new_rows[-1]))
        return torch.cat(new_rows), torch.cat(log_ratios)


def _select_exponent_step(particles: _Particles, max_step: float) -> float:
    """Return about the largest step up to `max_step` that leaves enough particles effective."""
    possible = particles[particles.log_likelihoods.isfinite()]
    min_size, step = MIN_EFFECTIVE_FRACTION * len(possible.rows), max_step
    while WeightedSample(possible.rows, step * possible.log_likelihoods).effective_size < min_size:
        step *= 0.8
    return step


def _run_metropolis_sweeps(
    particles: _Particles,
    evaluate_rows: Callable[[Tensor], _Particles],
    exponent: float,
    generator: Generator,
) -> _Particles:
    """Return the particles after enough Metropolis sweeps on prior × likelihood^exponent.

    Independence proposals from a fitted mixture cross between modes. Where few are accepted, they
    alternate with differential evolution, which needs no fit.
    """
    initial_rows, acceptance = particles.rows, 1.0
    for sweep in range(MAX_SWEEP_COUNT):
        if sweep % 6 == 0:
            proposal = _IndependenceProposal(particles.rows, generator)
        is_independent = sweep % 2 == 0 or acceptance >= MIN_INDEPENDENCE_ACCEPTANCE
        if is_independent:
            rows, log_ratios = proposal.propose(particles.rows, generator)
        else:
            rows = _propose_differential_steps(particles.rows, generator)
            log_ratios = torch.zeros(len(rows))
        proposed = evaluate_rows(rows)
        log_gains = proposed.compute_log_target(exponent) - particles.compute_log_target(exponent)
        is_accepted = torch.rand(len(rows), generator=generator).log() < log_gains + log_ratios
        particles = particles.replace_where(is_accepted, proposed)
        if is_independent:
            acceptance = float(is_accepted.double().mean())
        if _is_decorrelated(initial_rows, particles.rows):
            break
    return particles


def _propose_differential_steps(rows: Tensor, generator: Generator) -> Tensor:
    """Return each row plus a random multiple of the difference of two others: a symmetric move."""
    count, size = rows.shape
    scales = (3 * torch.rand(count, 1, generator=generator) - 2).exp() / math.sqrt(size)
    first, second = (rows[torch.randperm(count, generator=generator)] for _ in range(2))
    return rows + scales * (first - second)


def _is_decorrelated(before: Tensor, after: Tensor) -> bool:
    moved_fraction = (before != after).any(dim=1).double().mean()
    before, after = before - before.mean(dim=0), after - after.mean(dim=0)
    correlation = torch.cosine_similarity(before, after, dim=0, eps=1e-30).mean()
    return bool(moved_fraction >= MIN_MOVED_FRACTION and correlation <= MAX_AUTOCORRELATION)
