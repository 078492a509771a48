"""The two stages of a hierarchical fit: see `HierarchicalPosterior`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from twistflow.arrays import get_named_parts
from twistflow.data.pairs import as_batch, drop_oversized_pairs, encode_groups
from twistflow.data.simulator import Simulator
from twistflow.errors import InputError
from twistflow.posterior.hierarchical import read_effects
from twistflow.posterior.model import Model
from twistflow.spaces.build import create_space
from twistflow.spaces.groups import find_effect_parts
from twistflow.training.deadline import Deadline
from twistflow.workflows.config import Config
from twistflow.workflows.hierarchy.effects import fit_effects
from twistflow.workflows.inputs import open_simulator
from twistflow.workflows.options import FitOptions

PROBE_COUNT = 100
POPULATION_TIME_FRACTION = 0.6  # of `max_seconds`


def fit_hierarchical_model(
    fit_model: Callable[[Any, Any, Any, Any, FitOptions], Model],
    pairs: tuple[Any, Any],
    validation: Any,
    groups: Any,
    options: FitOptions,
) -> Model:
    """Return the model of the population with that of the effects, from the user's `pairs`.

    `fit_model` takes x, y, the validation pairs, the groups and the options, as `fit` does.
    """
    (x, y), names = pairs, find_effect_parts(options.config.x_axes)
    deadline, config = Deadline.from_seconds(options.max_seconds), options.config
    if callable(x) or isinstance(x, Simulator):
        x, y, _ = open_simulator(x, options).simulate_sample(
            options.seed,
            lambda batch: create_space("y", batch, config.y_axes, missing=config.missing),
        )
    parts = get_named_parts(x) or {}
    if not set(names) < set(parts):
        raise InputError(
            f"x must be a dict of {', '.join(map(repr, names))}, with one entry for each group "
            "of y, and of at least one part that all groups share."
        )
    shared = {name: part for name, part in parts.items() if name not in names}
    population_options, effect_options = _split_options(options, names)
    max_seconds = options.max_seconds and POPULATION_TIME_FRACTION * options.max_seconds
    population_options = replace(population_options, max_seconds=max_seconds)

    rng = np.random.default_rng(options.seed)
    used_x, used_y, used_groups, _ = drop_oversized_pairs(parts, y, groups)
    batch = as_batch(used_x, "x")
    y_batch = as_batch(used_y, "y")
    # A few pairs are validated now, so that an error does not wait for the population's training.
    y_space = create_space("y", y_batch[:PROBE_COUNT], config.y_axes, missing=config.missing)
    read_effects(names, batch[:PROBE_COUNT], y_space, y_space.flatten(y_batch[:PROBE_COUNT]))

    model = fit_model(shared, y, validation, groups, population_options)
    options.reporter.log(f"Fitting {', '.join(map(repr, names))} given the population.")
    labels = None if groups is None else encode_groups(used_groups, len(batch))
    with torch.inference_mode(False), torch.enable_grad():
        effects = fit_effects(model, names, (batch, y_batch), labels, effect_options, deadline, rng)
    return replace(model, effects=effects)


def _split_options(options: FitOptions, names: list[str]) -> tuple[FitOptions, FitOptions]:
    """Return the options of the population's model, and those of the parts called `names`."""
    config = options.config
    part_names = config.x_names if isinstance(config.x_names, Mapping) else {}
    variables = [variable for name in names for variable in part_names.get(name, ())]

    def select(value: Any, of_effects: bool) -> Any:
        def is_selected(key: object) -> bool:
            is_effect = key in [*names, *variables] or re.sub(r"\d+$", "", str(key)) in names
            return is_effect == of_effects

        if isinstance(value, Mapping):
            return {key: item for key, item in value.items() if is_selected(key)} or None
        return value and list(filter(is_selected, value))

    if options.bounds is not None and not isinstance(options.bounds, Mapping):
        raise InputError("bounds must be a dict by name, as x has a part for each group.")
    keys = "x_names", "x_units", "categorical", "periodic"
    shared, own = (
        {key: select(getattr(config, key), flag) for key in keys} for flag in (False, True)
    )
    population_config = replace(config, x_axes=select(config.x_axes, False), **shared)
    effect_config = Config(missing=config.missing, constraints=config.constraints, **own)
    return (
        replace(options, config=population_config, bounds=select(options.bounds, False)),
        replace(
            options,
            config=effect_config,
            bounds=select(options.bounds, True),
            initial_model=None,
            ensemble=1,
        ),
    )
