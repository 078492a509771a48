"""The rounds of `focus`: simulate, fit a likelihood, and narrow the region."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from twistflow.arrays import Array
from twistflow.data.batches import Padding, flatten_batch
from twistflow.data.pairs import as_batch
from twistflow.data.simulation.rounds import RoundResult
from twistflow.devices import create_generator
from twistflow.errors import InputError
from twistflow.io.resuming import compute_fingerprint
from twistflow.likelihood.fitting import fit_likelihood
from twistflow.likelihood.learned import LearnedLikelihood
from twistflow.likelihood.protocol import LikelihoodModel
from twistflow.posterior.model import Model
from twistflow.posterior.samplers.mixture import PosteriorTarget
from twistflow.spaces.build import create_space
from twistflow.spaces.space import Space
from twistflow.training.deadline import Budget
from twistflow.workflows.focusing.pair_buffer import PairBuffer
from twistflow.workflows.focusing.prior import FocusPrior
from twistflow.workflows.focusing.region import NEIGHBORHOOD_MARGIN, Region
from twistflow.workflows.options import FitOptions
from twistflow.workflows.training_data import prepare_training_data

ROUND_FRACTIONS = (0.2, 0.1, 0.1, 0.1, 0.15)  # of the simulations; the last round has the rest
MIN_LAST_ROUND_FRACTION = 0.33
MIN_SIMULATION_COUNT, MIN_ROUND_SIZE, TRIAL_SIZE = 200, 80, 32
MIN_USABLE_PAIR_COUNT = 52
ROUND_STEP_SCALE = 0.14  # of a likelihood that only chooses the next region
MAX_FAILURE_RATE = 0.01
MAX_SLOPE_SHIFT = 0.08  # in posterior sds
MAX_AGREEMENT_SD = 0.15  # in nats: of the change in the log likelihood, over the posterior
MIN_AGREEMENT_PAIR_COUNT, AGREEMENT_DRAW_COUNT = 2000, 256


@dataclass(frozen=True)
class DeferredInput:
    """An argument that can be read only once the spaces of x and y are known."""

    read: Callable[[Space, Space], Any]


class RoundSimulator(Protocol):
    def __call__(self, x: Array, name: str, seed: int, is_focused: bool) -> RoundResult:
        """Simulate y for the batch `x`, or resume the stored round of that `name`."""


class FocusRun:
    """The state of `focus` between rounds.

    Attributes:
        regions, simulation_counts: For each round so far. The first region is the whole prior.
        pairs: Those that were drawn from the regions.
        extra_pairs: The user's pairs if they are not from the prior. Only likelihoods use them.
        core_draws: From the posterior that the last region was made to hold.
        y, y_space: The observation as the user gave it, and its unfitted space.
        has_frequent_failures: Whether over `MAX_FAILURE_RATE` of the last round failed.
    """

    pairs: PairBuffer
    core_draws: Array
    y: Any
    y_space: Space

    def __init__(
        self,
        prior: FocusPrior,
        options: FitOptions,
        rng: np.random.Generator,
        initial_model: Model | None = None,
    ) -> None:
        self.prior, self.options, self.rng, self.initial_model = prior, options, rng, initial_model
        self.generator = create_generator(int(rng.integers(2**63)))
        self.padding = Padding(options.config.y_axes, options.config.missing)
        self.regions = [Region.from_prior(prior)]
        self.simulation_counts: list[int] = []
        self.extra_pairs: PairBuffer | None = None
        self.failed_count, self.failure_report, self.has_frequent_failures = 0, "", False

    def run_rounds(self, simulate: RoundSimulator, max_count: int, y: Any, user_pairs: Any) -> None:
        """Run at most `max_count` simulations, and stop early once two rounds agree."""
        sizes = _plan_rounds(max_count, self.prior.space.size)
        min_prior_count = TRIAL_SIZE if self.initial_model else sizes[0]
        sizes[-1] += sizes[0] - self._run_first_round(simulate, min_prior_count, y, user_pairs)
        log, previous_target = self.options.reporter.log, None
        for index, size in enumerate(sizes[1:], 1):
            if index == 1 and (model := self.initial_model):
                assert model.conditioner.likelihood is not None
                target = self.create_target(model.conditioner.likelihood, model.x, model.y)
                pair_count = 0
            else:
                nearby_pairs = self._select_nearby_pairs()
                target, pair_count = self._fit_target(nearby_pairs), len(nearby_pairs)
            with self.options.reporter.show_progress("Choosing the next region"):
                ratio = _compute_min_variance_ratio(target, max_count)
                region, draws = self.regions[-1].narrow(target, self.generator, ratio)
            # Undertrained or tempered likelihoods can agree without being right.
            may_stop = self.options.step_scale == 1 and pair_count >= MIN_AGREEMENT_PAIR_COUNT
            may_stop &= region.temperature == self.regions[-1].temperature == 1
            if may_stop and previous_target and _is_same_posterior(previous_target, target, draws):
                log(f"Rounds {index - 1} and {index} agree, so no more simulations are run.")
                return
            log(
                f"Round {index + 1} of {len(sizes)}: {size:,} simulations in "
                f"{math.exp(region.log_mass):.2g} of the prior."
            )
            self.regions.append(region)
            self.core_draws = draws
            rows = region.sample(size, self.generator)
            pairs = self._simulate_round(simulate, rows, self._list_round_inputs())
            self.pairs, previous_target = self.pairs.concatenate(pairs, self.padding), target
            self.simulation_counts.append(size)

    def create_target(
        self, likelihood: LikelihoodModel, x_space: Space, y_space: Space
    ) -> PosteriorTarget:
        """Return the posterior of y in the last region, by a likelihood of those spaces."""
        log_prior = self.regions[-1].compute_log_neighborhood_prior
        return PosteriorTarget(log_prior, likelihood, x_space, y_space.to_batch_rows(self.y)[0])

    def _select_nearby_pairs(self) -> PairBuffer:
        """Return those of `pairs` and of `extra_pairs` that are in or near the latest region."""
        pairs = self.pairs
        if self.extra_pairs:
            pairs = pairs.concatenate(self.extra_pairs, self.padding)
        log_acceptance = self.regions[-1].compute_log_acceptance(pairs.x, NEIGHBORHOOD_MARGIN)
        pairs = pairs.select(log_acceptance, MIN_ROUND_SIZE)
        self.require_enough_pairs(len(pairs))
        return pairs

    def _fit_target(self, pairs: PairBuffer) -> PosteriorTarget:
        """Return the observation's posterior, by a likelihood that is fitted to `pairs`.

        p(y | x) does not depend on how x was proposed, so the pairs of all rounds serve alike.
        """
        source, options = self.prior.source, self.options
        data = prepare_training_data(
            *pairs.to_fit_arguments(source),
            groups=np.arange(len(pairs)),  # each was simulated alone, even where x repeats
            validation=None,
            bounds=options.bounds,
            standardize=True,
            truncates=True,
            config=options.config,
            seed=options.seed,
            rng=self.rng,
        )
        y_space = data.conditioner.space
        budget = Budget(min(options.step_scale, ROUND_STEP_SCALE), reporter=options.reporter)
        likelihood = fit_likelihood(
            data.x, y_space, data.training_pairs, data.validation_pairs, budget, self.rng
        )
        return self.create_target(likelihood, data.x, y_space)

    def require_enough_pairs(self, count: int) -> None:
        if count < MIN_USABLE_PAIR_COUNT:
            raise InputError(
                f"focus needs {MIN_USABLE_PAIR_COUNT} usable pairs to go on, and has {count}; "
                f"{self.failed_count:,} simulations failed. Run more, or narrow the prior."
            )

    def _run_first_round(self, simulate: RoundSimulator, size: int, y: Any, user_pairs: Any) -> int:
        """Collect at least `size` pairs of the prior, and return how many had to be simulated.

        A short trial comes first, so that a `y` of the wrong shape costs few simulations.
        """
        rows = self.prior.source.sample(TRIAL_SIZE, self.rng)
        self.pairs = self._simulate_round(simulate, rows, [rows])
        self._read_observation(y)
        given_count = self._add_user_pairs(self._read_input(user_pairs))
        remaining_count = max(size - TRIAL_SIZE - given_count, 0)
        if remaining_count:
            rows = self.prior.source.sample(remaining_count, self.rng)
            pairs = self._simulate_round(simulate, rows, [rows, "after the trial"])
            self.pairs = self.pairs.concatenate(pairs, self.padding)
        self.simulation_counts.append(TRIAL_SIZE + given_count + remaining_count)
        return TRIAL_SIZE + remaining_count

    def _simulate_round(
        self, simulate: RoundSimulator, rows: Array, inputs: list[Any]
    ) -> PairBuffer:
        """`inputs` are all that determined `rows`. They name the round, for resuming it."""
        index, seed = len(self.regions) - 1, self.options.seed
        name = f"round-{index}-{compute_fingerprint(seed, len(rows), *inputs)}"
        round_seed = int(np.random.SeedSequence([seed, index, len(inputs)]).generate_state(1)[0])
        x = as_batch(self.prior.source.unflatten(rows), "x")
        result = simulate(x, name, round_seed, is_focused=index > 0)
        self.failed_count += result.failed_count
        self.has_frequent_failures = result.failed_count > MAX_FAILURE_RATE * len(rows)
        if result.failure_report:
            self.options.reporter.log(result.failure_report)
            self.failure_report = result.failure_report
        return PairBuffer.from_batches(result.x, result.y, np.random.default_rng(round_seed))

    def _list_round_inputs(self) -> list[Any]:
        """Return all that determines the next round's x. x itself varies with the processor."""
        buffers = [self.pairs, self.extra_pairs] if self.extra_pairs else [self.pairs]
        config = self.options.config
        settings = (
            self.simulation_counts,
            self.options.step_scale,
            config.categorical,
            config.periodic,
        )
        return [
            *(flatten_batch(side) for pairs in buffers for side in (pairs.x, pairs.y)),
            self.y_space.to_batch_rows(self.y)[0],
            np.array(list(self.prior.bounds.values())),
            settings,
            *([self.initial_model.history.loss_curve] if self.initial_model else []),
        ]

    def _read_observation(self, y: Any) -> None:
        config = self.options.config
        self.y_space = create_space(
            "y", self.pairs.y, config.y_axes, config.y_names, config.y_units, config.missing
        )
        self.y = self._read_input(y)
        count = len(self.y_space.to_batch_rows(self.y)[0])
        if count != 1:
            raise InputError(f"focus takes one observation, not a batch of {count:,}.")

    def _read_input(self, value: Any) -> Any:
        is_deferred = isinstance(value, DeferredInput)
        return value.read(self.prior.space, self.y_space) if is_deferred else value

    def _add_user_pairs(self, user_pairs: Any) -> int:
        """Store the user's pairs, and return how many count as draws of the prior."""
        if user_pairs is None:
            return 0
        pairs = PairBuffer.from_user_pairs(user_pairs, self.prior, self.y_space, self.rng)
        if not pairs.is_from_prior(self.prior, self.rng):
            self.options.reporter.log(
                "The given pairs are not from the prior, so only the likelihood learns from them."
            )
            self.extra_pairs = pairs
            return 0
        self.pairs = self.pairs.concatenate(pairs, self.padding)
        return len(pairs)


def _plan_rounds(total_count: int, x_size: int) -> list[int]:
    """Return the number of simulations in each round. A small budget has fewer rounds."""
    min_size = min(max(MIN_ROUND_SIZE, 10 * x_size), total_count // 2)
    sizes: list[int] = []
    for fraction in ROUND_FRACTIONS:
        size = max(round(fraction * total_count), min_size)
        if not sizes or sum(sizes) + size <= (1 - MIN_LAST_ROUND_FRACTION) * total_count:
            sizes.append(size)
    return [*sizes, total_count - sum(sizes)]


def _compute_min_variance_ratio(target: PosteriorTarget, simulation_count: int) -> float:
    """Return the ratio r² of a region's variance to the posterior's that its likelihood needs.

    Each of M positions of y has its own slope on x. From N pairs in the region, the errors of those
    slopes shift the posterior by about √(M / N) / r sds, so a narrower region would lose accuracy.
    """
    factors = target.likelihood.factors if isinstance(target.likelihood, LearnedLikelihood) else ()
    position_count = sum(factor.curves.log_sd.numel() for factor in factors if factor)
    return position_count / simulation_count / MAX_SLOPE_SHIFT**2


def _is_same_posterior(first: PosteriorTarget, second: PosteriorTarget, draws: Array) -> bool:
    """Return whether the two likelihoods differ by little but a constant over `draws`."""
    rows = draws[:AGREEMENT_DRAW_COUNT]
    change = second.compute_log_likelihood(rows) - first.compute_log_likelihood(rows)
    return bool(change.std() < MAX_AGREEMENT_SD)
