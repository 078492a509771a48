"""Fitting the model of one group's effects, given the population and that group's data."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from twistflow.arrays import Array
from twistflow.conditioning.effects import EffectConditioner, GroupData, GroupEncoder
from twistflow.conditioning.regression import GaussianRegression
from twistflow.conditioning.summaries import Standardization
from twistflow.devices import create_generator
from twistflow.posterior.hierarchical import read_effects
from twistflow.posterior.model import Model
from twistflow.spaces.normal_scores import NormalScores
from twistflow.training.deadline import Budget, Deadline
from twistflow.training.loop import TrainingContext
from twistflow.workflows.conditioners import fit_conditioners
from twistflow.workflows.flow_training.build import attach_ood_detector, build_flow
from twistflow.workflows.flow_training.planning import choose_plan
from twistflow.workflows.flow_training.train import train_flow
from twistflow.workflows.options import FULL_BUDGET_STEPS, FitOptions
from twistflow.workflows.training_data import TrainingData, prepare_training_data

MAX_GROUP_COUNT, MIN_GROUP_COUNT = 30_000, 2000  # that the model of the effects is fitted to
MAX_RECORD_COUNT = 2**20  # in those groups
ENCODER_STEP_SCALE, ENCODER_TIME_FRACTION, START_TIME_FRACTION = 0.3, 0.4, 0.4


def fit_effects(
    model: Model,
    names: list[str],
    batches: tuple[Array, Array],
    labels: Array | None,
    options: FitOptions,
    deadline: Deadline,
    rng: np.random.Generator,
) -> Model:
    """Return the model of the parts `names` of x, given the population that `model` draws.

    Args:
        batches: The whole x and y, as `as_batch` returns them.
        labels: `fit`'s `groups`, as integers, if it was given any.
    """
    population, effects, groups, pair_indices = _sample_groups(model, names, batches, options, rng)
    config = replace(options.config, y_axes=GroupData.get_axes(model.y))
    prepare = partial(
        prepare_training_data,
        effects,
        groups=pair_indices if labels is None else labels[pair_indices],
        validation=None,
        bounds=options.bounds,
        standardize=options.standardize,
        truncates=True,
        seed=options.seed,
        rng=rng,
    )
    data = prepare(groups.parts, config=config, allows_summaries=True)
    encoder_options = replace(
        options, steps=int(ENCODER_STEP_SCALE * options.step_scale * FULL_BUDGET_STEPS)
    )
    time_limit = options.allocate_time(deadline, ENCODER_TIME_FRACTION)
    conditioner = fit_conditioners(data, encoder_options, time_limit, rng)[-1]
    assert model.conditioner.likelihood is not None
    encoder = GroupEncoder(model.x, model.conditioner.likelihood.scores, conditioner)
    rows = torch.cat([encoder.encode_population(population), encoder.encode_groups(groups)], dim=1)

    data = prepare(rows.numpy(), config=replace(config, y_axes="v", missing=False))
    budget = Budget(
        options.step_scale, options.allocate_time(deadline, START_TIME_FRACTION), options.reporter
    )
    data = replace(data, conditioner=_fit_start(data, encoder, budget, rng))
    plan = choose_plan(data.x, data.conditioner, data.pair_count, options)
    setup = build_flow(data, options, plan, int(rng.integers(2**63)), Deadline(), rng)
    setup = attach_ood_detector(setup, budget)
    plan = replace(plan, max_seconds=deadline.remaining_seconds)
    context = TrainingContext(options.reporter)
    return train_flow(
        setup.model, setup.examples, data.validation_pairs, plan, options.seed, context
    )


def _sample_groups(
    model: Model,
    names: list[str],
    batches: tuple[Array, Array],
    options: FitOptions,
    rng: np.random.Generator,
) -> tuple[Array, dict[str, Array], GroupData, Array]:
    """Return random groups of the usable pairs: the flat population of each, its effects by name,
    its data, and the index of its pair. Every pair gives about as many.
    """
    x, rows = batches[0], model.y.flatten(batches[1])
    population, effects = model.x.flatten(x), read_effects(names, x, model.y, rows)
    is_usable = np.isfinite(population).all(axis=1) & ~model.y.find_invalid(rows).any(axis=1)
    is_finite = [np.isfinite(part).reshape(*part.shape[:2], -1).all(2) for part in effects.values()]
    is_candidate = np.all(is_finite, axis=0) & is_usable[:, None]
    group_size = np.isfinite(rows).sum() / model.y.trial_width / is_candidate.sum()
    count = max(
        min(options.step_scale * MAX_GROUP_COUNT, MAX_RECORD_COUNT / group_size), MIN_GROUP_COUNT
    )
    # The lowest keys take one group of every pair, then a second, and so on.
    keys = np.where(is_candidate, rng.random(is_candidate.shape), np.inf)
    keys += keys.argsort(axis=1).argsort(axis=1)
    is_selected = is_candidate & (keys <= np.sort(keys, axis=None)[: int(count)][-1])
    used = np.flatnonzero(is_selected.any(axis=1))
    groups = GroupData.from_rows(
        model.y, model.y.apply_random_mask(rows[used], rng), is_selected[used]
    )
    pair_indices = used[groups.row_indices]
    effects = {name: part[pair_indices, groups.group_indices] for name, part in effects.items()}
    return population[pair_indices], effects, groups, pair_indices


def _fit_start(
    data: TrainingData, encoder: GroupEncoder, budget: Budget, rng: np.random.Generator
) -> EffectConditioner:
    sets = data.training_pairs, data.validation_pairs
    encoded = [data.x.encode_for_training(pairs.x, rng) for pairs in sets]
    scores = NormalScores.fit(data.x, encoded[0])
    scale = Standardization.fit(torch.from_numpy(sets[0].y))
    training, validation = (
        (scale.apply(torch.from_numpy(pairs.y)), scores.forward(x)[0].float())
        for pairs, x in zip(sets, encoded, strict=True)
    )
    generator = create_generator(int(rng.integers(2**63)))
    regression = GaussianRegression.fit(training, validation, budget, generator)
    return EffectConditioner(data.conditioner.space, encoder, scores, scale, regression)
