"""`fit(initial_model=...)`: checking new pairs and options against a model to train further."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from twistflow.arrays import Array
from twistflow.data.dataset import open_dataset
from twistflow.data.pair_hashes import hash_pairs
from twistflow.data.pairs import MIN_PAIR_COUNT, Pairs, build_pairs
from twistflow.errors import InputError
from twistflow.flow.methods import METHODS
from twistflow.posterior.model import Model, require_model
from twistflow.spaces.support.bounds import parse_bounds
from twistflow.workflows.operator_setup import attach_operator
from twistflow.workflows.options import FitOptions
from twistflow.workflows.training_data import TrainingData, split_validation

MAX_CHECKED_PAIR_COUNT, MAX_CHECKED_VALUES = 500, 2**19
ROUND_TRIP_TOLERANCE = 0.02  # in sds
MAX_INVALID_FRACTION = 0.01  # of one variable's values, that the model's x cannot take
MAX_UNFAMILIAR_FRACTION = 0.25  # of the observations; about 1 in 200 is so by chance


def inherit_options(options: FitOptions) -> FitOptions:
    """Return `options` with those that the initial model fixes. Raises if any conflicts."""
    model, config = require_model("initial_model", options.initial_model), options.config
    settings, architecture = model.settings, model.settings.architecture
    if settings.distilled:
        raise InputError("initial_model is distilled. Train its teacher further, and distill that.")
    if options.device != model.device:
        raise InputError(
            f"initial_model is on {model.device}, and device is {options.device}. Load it with "
            f"device='{options.device}'."
        )
    # Each is (name, the given value, the default, the model's value).
    comparisons: list[tuple[str, Any, Any, Any]] = [
        ("method", options.method, METHODS["auto"], model.method),
        ("latent_scale", options.latent_scale, 1.0, settings.latent_scale),
        ("ensemble", options.ensemble, 1, len(model.members)),
    ]
    for name in ("width", "blocks", "multipliers", "patch"):
        comparisons.append((name, getattr(config, name), None, getattr(architecture.x, name)))
    for name, value, default, expected in comparisons:
        if value != default and not np.array_equal(value, expected):
            raise InputError(f"{name} is {value!r}, but initial_model has {expected!r}.")
    for name, module, is_required in (
        ("network", config.network, architecture.kind == "custom"),
        ("encoder", config.encoder, architecture.own_summary > 0),
    ):
        if is_required and module is None:
            raise InputError(f"initial_model has your own {name}: pass Config({name}=...) again.")
        if module is not None and not is_required:
            raise InputError(f"initial_model was fitted without Config({name}=...).")

    operator = options.operator
    if operator is None and model.physics is not None:
        operator = model.physics.operator.function
    if operator is None and settings.misfit is not None:
        raise InputError("initial_model was fitted with an operator: pass `operator` again.")
    if operator is not None and settings.misfit is None:
        raise InputError("initial_model was fitted without an operator.")
    return replace(
        options,
        method=model.method,
        latent_scale=settings.latent_scale,
        ensemble=len(model.members),
        operator=operator,
        noise=settings.noise if options.noise is None else options.noise,
        seed=options.seed + model.history.steps,  # for new batches and new simulations
    )


def prepare_further_data(
    model: Model,
    x: Any,
    y: Any,
    validation: tuple[Any, Any] | None,
    groups: Any,
    options: FitOptions,
    rng: np.random.Generator,
) -> TrainingData:
    """Return the pairs in the model's spaces, with validation pairs that it never trained on."""
    spaces = model.x, model.y
    x, y = (
        space.to_array(values) if hasattr(values, "columns") else values
        for space, values in zip(spaces, (x, y), strict=True)
    )
    dataset = open_dataset(x, y, groups, options.seed, lambda _: model.y)
    if dataset.reader is None:
        pairs = build_pairs(x, y, spaces, groups)
    else:
        pairs = build_pairs(dataset.x, dataset.y, spaces, dataset.groups)
    _require_same_bounds(model, options.bounds, pairs)
    _require_matching_pairs(model, pairs, rng)

    if validation is None and _includes_seen_pairs(model, pairs):
        training_pairs, validation_pairs = _reuse_validation_pairs(model, pairs, rng)
    else:
        training_pairs, validation_pairs = split_validation(pairs, validation, spaces, rng)
    if validation is not None and model.history.seen is not None:
        is_new = ~_find_validation_rows(model, validation_pairs)
        if is_new.any() and _includes_seen_pairs(model, validation_pairs[is_new]):
            raise InputError(
                "initial_model was trained on some of the pairs in `validation`. Pass pairs that "
                "it has not seen, or those that validated it."
            )
    excluded_pairs = validation_pairs if validation is None else validation_pairs[:0]
    return TrainingData(
        source=dataset,
        x=model.x,
        conditioner=model.conditioner,
        training_pairs=training_pairs,
        validation_pairs=validation_pairs,
        excluded_pairs=excluded_pairs,
        pair_count=dataset.pair_count - pairs.dropped_count - len(excluded_pairs),
        dropped_count=pairs.dropped_count + dataset.dropped_count,
        notes=[f"Continuing from a model that has trained for {model.history.steps:,} steps."],
    )


def attach_model_operator(
    model: Model, data: TrainingData, options: FitOptions, simulates_y: bool
) -> TrainingData:
    """Return `data` with the model's operator, after validating that against the new pairs."""
    may_unroll = model.conditioner.has_training_stage
    attached = attach_operator(
        data, options.operator, options.noise, simulates_y, may_unroll, options.device
    )
    misfit = model.settings.misfit
    assert attached.physics is not None
    assert misfit is not None
    if not attached.physics.has_signature(misfit.signature):
        raise InputError("operator is not the one that initial_model was fitted with.")
    return replace(attached, x=model.x, conditioner=model.conditioner, misfit=misfit)


def _includes_seen_pairs(model: Model, pairs: Pairs) -> bool:
    """A file of format 1 has no hashes, so its model may have seen any pair."""
    seen = model.history.seen
    return seen is None or seen.count_seen((model.x, model.y), pairs) > 0


def _find_validation_rows(model: Model, pairs: Pairs) -> Array:
    """Return a mask (N,) of the model's validation pairs. Each is matched at most once."""
    is_validation = np.zeros(len(pairs), bool)
    if model.history.validation_hashes is not None:
        remaining = Counter(model.history.validation_hashes.tolist())
        for hashes in hash_pairs((model.x, model.y), pairs):
            for row in np.flatnonzero(np.isin(hashes, list(remaining))):
                if remaining[hashes[row]] > 0:
                    remaining[hashes[row]] -= 1
                    is_validation[row] = True
    return is_validation


def _reuse_validation_pairs(
    model: Model, pairs: Pairs, rng: np.random.Generator
) -> tuple[Pairs, Pairs]:
    """Return (training, validation) pairs, where the model has trained on some of `pairs`."""
    pairs = pairs[rng.permutation(len(pairs))]
    validation_pairs = pairs[_find_validation_rows(model, pairs)]
    training_pairs = pairs[~np.isin(pairs.groups, validation_pairs.groups)]
    min_count = max(min(model.history.validation_count, MIN_PAIR_COUNT), 2)
    if len(validation_pairs) < min_count or len(training_pairs) < MIN_PAIR_COUNT // 2:
        raise InputError(
            f"initial_model may have been trained on these {len(pairs):,} pairs, and "
            f"{len(validation_pairs):,} of them are known to be its validation pairs, so they "
            "cannot be split. Pass validation=(x, y) with pairs that it has not trained on."
        )
    return training_pairs, validation_pairs


def _require_same_bounds(model: Model, bounds: Any, pairs: Pairs) -> None:
    if bounds is not None:
        limits, is_given = parse_bounds(bounds, model.x, pairs.x)
        if not torch.equal(limits[:, is_given], model.x.limits[:, is_given]):
            raise InputError("bounds differ from those of initial_model. Leave them out.")


def _require_matching_pairs(model: Model, pairs: Pairs, rng: np.random.Generator) -> None:
    """Raise if the model's spaces cannot represent x, or if its conditioner has not seen such y."""
    space, conditioner = model.x, model.conditioner
    count = min(MAX_CHECKED_PAIR_COUNT, MAX_CHECKED_VALUES // space.size + 16)
    sample = pairs[rng.permutation(len(pairs))[:count]]

    x = sample.x.astype(np.float64)
    decoded = space.wrapping.unwrap(space.decode(space.encode(sample.x)), sample.x)
    scale = x.std() if space.grid else x.std(axis=0)
    is_invalid = np.abs(decoded - x) > ROUND_TRIP_TOLERANCE * scale + 1e-6 * np.abs(x)
    fractions = is_invalid.reshape(len(x), len(space.names), -1).mean(axis=(0, 2))
    if fractions.max() > MAX_INVALID_FRACTION:
        raise InputError(
            f"{fractions.max():.0%} of the values of '{space.names[fractions.argmax()]}' in x are "
            "outside the bounds, or not among the values, that initial_model can draw. Fit a new "
            "model for another prior."
        )

    features = conditioner.compute_ood_features(conditioner.compute_context(sample.y))
    fraction = float((model.ood.score(features) > model.ood.threshold).float().mean())
    if fraction > MAX_UNFAMILIAR_FRACTION:
        raise InputError(
            f"{fraction:.0%} of y is out of distribution for initial_model. Check the units and "
            "the order of the columns, or fit a new model for another prior or simulator."
        )
