"""Fitting the stages of `EstimatingConditioner`."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from twistflow.conditioning.estimator import EstimatingConditioner
from twistflow.conditioning.laplace import count_evaluations
from twistflow.conditioning.records import list_records
from twistflow.conditioning.regression import GaussianRegression
from twistflow.conditioning.sets import Edges, SetStatistics, list_sets
from twistflow.conditioning.summaries import Standardization
from twistflow.data.pairs import Pairs
from twistflow.devices import create_generator
from twistflow.likelihood.learned import LearnedLikelihood
from twistflow.spaces.space import Space
from twistflow.spaces.start import GaussianStart
from twistflow.stats.ensemble import compute_standard_error
from twistflow.training.deadline import Budget

MAX_PAIR_COUNT, MAX_VALUE_COUNT = 30_000, 2**25
MAX_START_SIZE = 64  # of x
# Laplace steps for the flow's training pairs may take about this many passes over an entry.
LAPLACE_EVALUATION_COUNT = 8 * 10**6
MIN_LAPLACE_PAIR_COUNT, MAX_COMPARED_PAIR_COUNT = 600, 256
OUTLIER_DISTANCE, MAX_OUTLIER_FRACTION = 4.5, 0.1  # a second mode makes up to half of x outliers
MAX_PAIR_REGRET = 5.0  # nats: the flow makes up much of a start's loss on an outlier


def fit_estimators(
    x_space: Space,
    likelihood: LearnedLikelihood,
    training: Pairs,
    validation: Pairs,
    budget: Budget,
    rng: np.random.Generator,
) -> list[EstimatingConditioner]:
    """Return the candidates: the summaries alone, and then with each start, if x is not too large.

    There are none if the likelihood found nothing in y to summarise.
    """
    y_space, generator = likelihood.space, create_generator(int(rng.integers(2**63)))
    pair_count = budget.limit_pairs(training.y.shape[1], MAX_PAIR_COUNT, MAX_VALUE_COUNT)
    training, validation = training[:pair_count], validation[: pair_count // 4]
    sets = list_sets(y_space, training.y)
    if not (sets or any(likelihood.factors)):
        return []

    v = likelihood.scores.forward(x_space.encode_for_training(training.x, rng))[0].float()
    edges = tuple(Edges.fit(x_space, training.x, *own) for own in sets)
    statistics = tuple(
        SetStatistics.fit(*own, v, own_edges, generator)
        for own, own_edges in zip(sets, edges, strict=True)
    )
    estimator = EstimatingConditioner(y_space, x_space, statistics, edges, likelihood=likelihood)
    training = _mask_pairs(estimator, training, rng)
    validation = _mask_pairs(estimator, validation, rng)
    summaries = [estimator.summarize(pairs.y) for pairs in (training, validation)]
    scale = Standardization.fit(summaries[0][0])
    estimator = replace(estimator, summary_scale=scale)
    if x_space.size > MAX_START_SIZE:
        return [estimator]

    examples = []
    for pairs, (raw, bounds) in zip((training, validation), summaries, strict=True):
        features, x = scale.apply(raw), x_space.encode_for_training(pairs.x, rng)
        examples.append((features, estimator.create_regressed_start(features, bounds).whiten(x)))
    regression = GaussianRegression.fit(examples[0], examples[1], budget, generator)
    return _list_candidates(replace(estimator, regression=regression), validation, budget, rng)


def _mask_pairs(estimator: EstimatingConditioner, pairs: Pairs, rng: np.random.Generator) -> Pairs:
    """Return copies of the pairs, each with its own gaps, if y may lack entries or trials."""
    if estimator.copy_count == 1:
        return pairs
    if len(pairs) * pairs.y.shape[1] * estimator.copy_count <= MAX_VALUE_COUNT // 4:
        pairs = pairs[np.tile(np.arange(len(pairs)), estimator.copy_count)]
    return replace(pairs, y=estimator.space.apply_random_mask(pairs.y, rng))


def _list_candidates(
    regressed: EstimatingConditioner, validation: Pairs, budget: Budget, rng: np.random.Generator
) -> list[EstimatingConditioner]:
    """Return the candidates that are worth a trial of the flow, simplest first.

    A Laplace start is one if it gives most validation x a higher density than `regressed` does. It
    is the only one if it also wins on average, and nearly always lies on the true x's mode.
    """
    candidates = [replace(regressed, regression=None), regressed]
    evaluation_count = count_evaluations(regressed.likelihood, validation.y)
    if not evaluation_count or budget.deadline.has_passed:
        return candidates
    full_count = max(LAPLACE_EVALUATION_COUNT // evaluation_count, MIN_LAPLACE_PAIR_COUNT)
    context_count = max(int(budget.step_scale * full_count), min(full_count // 8, 1000))
    pairs = validation[: min(max(context_count // 8, 32), MAX_COMPARED_PAIR_COUNT)]
    x, start = (
        regressed.x.encode_for_training(pairs.x, rng),
        regressed.compute_context(pairs.y).start,
    )
    assert isinstance(start, GaussianStart)
    features, laplace = regressed.refine_start(pairs.y, start)
    gains = _compute_log_density(laplace, x) - _compute_log_density(start, x)
    gains = gains.nan_to_num(0).clamp(-MAX_PAIR_REGRET, MAX_PAIR_REGRET)
    # Only the Laplace start carries over to a y of another size, so it wins a tie there.
    margin = 2 * float(compute_standard_error(gains)) if list_records(regressed.space) else 0
    is_better = gains.mean() + margin > 0
    if not (is_better or gains.median() > 0):
        return candidates
    scale = Standardization.fit(features)
    refined = replace(regressed, laplace_scale=scale, max_context_count=context_count)
    if not is_better:
        return [*candidates, refined]
    outlier_fraction = (laplace.whiten(x).abs().amax(dim=1) > OUTLIER_DISTANCE).float().mean()
    return [refined] if outlier_fraction <= MAX_OUTLIER_FRACTION else [candidates[0], refined]


def _compute_log_density(start: GaussianStart, x: Tensor) -> Tensor:
    """Return the log density (n,) of x (n, D), if the start's u is standard normal."""
    u, log_jacobian = start.forward(start.inverse(start.whiten(x)))
    return log_jacobian - (u.square() + math.log(math.tau)).sum(dim=1) / 2
