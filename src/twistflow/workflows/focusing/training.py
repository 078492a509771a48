"""From the rounds of `focus` to a model."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from twistflow.arrays import Array
from twistflow.data.pairs import Pairs, build_pairs
from twistflow.posterior.model import Model
from twistflow.posterior.posterior import Posterior
from twistflow.posterior.samplers.mixture import PosteriorTarget
from twistflow.spaces.space import Space
from twistflow.stats.moments import compare_moments, compute_error_size
from twistflow.stats.ood import OODDetector
from twistflow.workflows.fit import fit
from twistflow.workflows.focusing.fine_tuning import fine_tune_on_likelihood, select_target
from twistflow.workflows.focusing.pair_buffer import PairBuffer
from twistflow.workflows.focusing.polynomial import PolynomialLikelihood
from twistflow.workflows.focusing.region import NEIGHBORHOOD_MARGIN, Thinning, require_posterior
from twistflow.workflows.focusing.run import MIN_USABLE_PAIR_COUNT, FocusRun

POSTERIOR_DRAW_COUNT = 2000
MIN_VALIDATION_COUNT = 16
MAX_LEVEL_INCREASE, LEVEL_STEP = 10.0, 0.5  # in nats
MIN_CORE_PAIR_COUNT, CORE_QUANTILE = 200, 0.1
MAX_EDGE_FRACTION = 0.1  # of draws at which the pairs have under half of the prior's density
MAX_SHIFT, MAX_WIDTH_RATIO = 0.35, 1.25  # between the posteriors before and after the last round


def train_focused_model(run: FocusRun) -> Model:
    """Return a model of the pairs thinned to the prior's shape, fine-tuned if that helps."""
    options, region = run.options, run.regions[-1]
    pairs, validation = _split_pairs(run)
    thinning = Thinning(run.regions, run.simulation_counts).with_level_for(run.core_draws)
    thinning = _raise_level_to_keep_enough(thinning, pairs)
    pairs = pairs.select(thinning.compute_log_acceptance(pairs.x))
    validation = validation.select(
        thinning.compute_log_acceptance(validation.x), MIN_VALIDATION_COUNT
    )
    run.require_enough_pairs(len(pairs))
    arguments = [part.to_fit_arguments(run.prior.source) for part in (pairs, validation)]
    model = fit(
        *arguments[0],
        bounds=options.bounds,
        validation=arguments[1],
        groups=np.arange(len(pairs)),
        steps=options.steps,
        seed=options.seed,
        device=options.device,
        progress=options.reporter.enabled,
        config=options.config,
    )
    training_pairs, validation_pairs = (build_pairs(*xy, (model.x, model.y)) for xy in arguments)

    likelihood = model.conditioner.likelihood
    assert likelihood is not None
    target = run.create_target(likelihood, model.x, model.y)
    mixture = require_posterior(region.mixture.adapt(target, run.generator))
    draws = mixture.sample(POSTERIOR_DRAW_COUNT, run.generator)

    # A likelihood does not model where the simulator fails.
    if not run.has_frequent_failures and options.config.network is None:
        targets = [target, *_fit_polynomial_targets(target, training_pairs)]
        selected = select_target(model, targets, thinning, validation_pairs, run)
        adapted = selected and mixture.adapt(selected, run.generator)
        sampler = selected and adapted and adapted.correct(selected, run.generator)
        if selected and sampler:
            options.reporter.log(
                "Validation favours a likelihood, so the flow is fine-tuned on it."
            )
            model = fine_tune_on_likelihood(model, selected, sampler, training_pairs, run)

    model = replace(
        model,
        ood=_fit_detector(model, run, draws, training_pairs, validation_pairs),
        history=replace(model.history, dropped_count=run.failed_count),
    )
    record = {
        "prior_share": math.exp(region.log_mass),
        "simulation_count": sum(run.simulation_counts),
        "warnings": _list_warnings(model, run, thinning),
    }
    return replace(model, problem={"focus": record})


def _split_pairs(run: FocusRun) -> tuple[PairBuffer, PairBuffer]:
    """Return the shuffled pairs, less a validation set from near the last region; and that set."""
    pairs = run.pairs[run.rng.permutation(len(run.pairs))]
    log_acceptance = run.regions[-1].compute_log_acceptance(pairs.x, NEIGHBORHOOD_MARGIN)
    nearby = np.flatnonzero(log_acceptance.numpy() >= pairs.log_uniform)
    run.require_enough_pairs(len(nearby))
    count = min(max(len(nearby) // 10, min(len(nearby) // 5, 150)), 2000)
    return pairs[np.delete(np.arange(len(pairs)), nearby[:count])], pairs[nearby[:count]]


def _fit_polynomial_targets(target: PosteriorTarget, pairs: Pairs) -> list[PosteriorTarget]:
    """Return `target` with a polynomial likelihood, or nothing if that does not suit y."""
    observation = target.observations
    if observation.shape[1] != pairs.y.shape[1] or not np.isfinite(observation).all():
        return []
    likelihood = PolynomialLikelihood.fit(target.x, pairs)
    return [] if likelihood is None else [replace(target, likelihood=likelihood)]


def _raise_level_to_keep_enough(thinning: Thinning, pairs: PairBuffer) -> Thinning:
    """A higher level keeps more pairs, and moves the edge of the region inwards."""
    max_level = thinning.log_level + MAX_LEVEL_INCREASE
    while thinning.log_level < max_level:
        if len(pairs.select(thinning.compute_log_acceptance(pairs.x))) >= MIN_USABLE_PAIR_COUNT:
            break
        thinning = replace(thinning, log_level=thinning.log_level + LEVEL_STEP)
    return thinning


def _fit_detector(
    model: Model, run: FocusRun, posterior_draws: Array, training: Pairs, validation: Pairs
) -> OODDetector:
    """Return a detector of the pairs in the posterior's bulk: others would be truncated."""
    region, conditioner = run.regions[-1], model.conditioner
    threshold = np.quantile(
        region.compute_log_ratio(posterior_draws), CORE_QUANTILE, method="lower"
    )
    training_ratios = region.compute_log_ratio(training.x).numpy()
    validation_ratios = region.compute_log_ratio(validation.x).numpy()
    threshold = min(threshold, np.sort(training_ratios)[-MIN_CORE_PAIR_COUNT:][0])
    training = training[training_ratios >= threshold]
    validation = validation[validation_ratios >= min(threshold, np.sort(validation_ratios)[-2])]
    contexts = (
        conditioner.compute_training_context(training.y, run.rng),
        conditioner.compute_training_context(validation.y, run.rng),
        conditioner.compute_context(model.y.to_batch_rows(run.y)[0]),
    )
    features, validation_features, observed = (
        conditioner.compute_ood_features(context)[:, : conditioner.linear_size]
        for context in contexts
    )
    detector = OODDetector.fit(features, validation_features, (training.groups, validation.groups))
    # The observation is the centre of these pairs, and in many dimensions a centre is not typical.
    score, outward_score = detector.score(
        torch.cat([observed, observed.lerp(detector.centre, -0.1)])
    )
    if detector.axes.numel() and outward_score < score:
        return replace(detector, threshold=detector.threshold.maximum(score + 3))
    return detector


def _list_warnings(model: Model, run: FocusRun, thinning: Thinning) -> list[str]:
    posterior = Posterior(model, model.build_sampler(model.settings.sampling), run.y)
    draws = posterior.sample_rows(POSTERIOR_DRAW_COUNT, 0, "focus")
    edge_fraction = (thinning.compute_log_prior_factor(draws) < math.log(0.5)).double().mean()
    messages = list(_describe_last_change(model.x, draws, run.core_draws))
    if edge_fraction > MAX_EDGE_FRACTION:
        messages.append(
            f"{edge_fraction:.0%} of the posterior lies at the edge of the region that focus "
            "simulated, so it may be truncated."
        )
    return [f"{message} Run focus with more simulations." for message in messages]


def _describe_last_change(space: Space, draws: Array, previous_draws: Array) -> Iterator[str]:
    """Yield a message if the last round changed the posterior by more than the limits."""
    widths, shifts = compare_moments(draws, previous_draws)
    changes = compute_error_size(shifts, widths, (MAX_SHIFT, MAX_WIDTH_RATIO))
    changes[space.discrete | ~space.varies | (space.periods > 0)] = 0
    if changes[worst := int(changes.argmax())] > 1:
        yield (
            f"The rounds of focus had not converged: the last one shifted {space.names[worst]} by "
            f"{abs(shifts[worst]):.2f} sd and scaled its width by {widths[worst]:.2f}, so an "
            "error of that size may remain."
        )
