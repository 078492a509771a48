"""Simulates replicates of y for given values of x."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from twistflow.arrays import Array
from twistflow.data.simulator import Failure, call_simulator
from twistflow.devices import create_generator
from twistflow.errors import LIBRARY_PATH_PREFIXES, InputError
from twistflow.posterior.hierarchical import EffectSampler
from twistflow.posterior.model import Model
from twistflow.spaces.groups import Groups
from twistflow.spaces.masked import Series, Trials
from twistflow.spaces.space import Space

SimulatorFunction = Callable[..., Any]
PROBE_COUNT = 16
MIN_COVARIATE_EFFECT = (
    1.0  # in nats: the loss of log likelihood with another replicate's covariates
)


@dataclass(frozen=True)
class Replicator:
    """A source of replicates.

    Attributes:
        source: Its name in a report.
        simulate: Maps flat x (n, D), flat template rows of y (n, M) and a NumPy generator to flat
            y, with each template's covariates where it can. A failed row is infinite.
        is_learned: Whether it is the model's approximation, and not the true forward model.
    """

    source: str
    simulate: Callable[[Array, Array, np.random.Generator], Array]
    is_learned: bool = False


def create_known_replicator(model: Model, simulator: SimulatorFunction | None) -> Replicator | None:
    """Return the user's `simulator`, or else the model's operator and noise, or else None."""
    if simulator is not None:
        names = _find_covariate_parameters(model.y, simulator)
        return Replicator("simulator", partial(_run_simulator, model, simulator, names))
    return Replicator("operator", model.physics.simulate) if model.physics else None


def create_learned_replicator(model: Model) -> Replicator:
    """Return the learned likelihood, or else the flow's y branch, which keeps no covariates."""

    def sample_rows(x: Array, templates: Array, rng: np.random.Generator) -> Array:
        seed = int(rng.integers(2**62))
        if (learned := model.conditioner.likelihood) is not None:
            return learned.sample(model.x.encode(x), templates, create_generator(seed))
        try:
            likelihood = model.likelihood(model.x.unflatten(x))
        except InputError as error:
            raise InputError(
                "This model has learned no likelihood, so the check needs your simulator."
            ) from error
        return model.y.to_rows(likelihood.sample(1, seed=seed))[0]

    return Replicator("learned likelihood", sample_rows, is_learned=True)


def is_redrawing_covariates(
    model: Model, replicator: Replicator, draws: Array, observed: Array
) -> bool:
    """Return whether `replicator` keeps none of y's covariates, although they affect the rest.

    Those in trials are ignored. An entry of pure noise is a covariate too, but has no effect. The
    length of a series and the sizes of groups count as covariates.
    """
    learned, space = model.conditioner.likelihood, model.y
    if learned is None:
        return False

    def find_covariate_columns(column_count: int) -> Array:
        is_covariate = learned.get_covariate_mask(column_count).copy()
        for part, columns in space.split_by_part(np.arange(column_count)[None]):
            is_covariate[columns] &= not isinstance(part, Trials)
        return np.flatnonzero(is_covariate)

    covariates = observed[find_covariate_columns(len(observed))]
    layout = _list_lengths(space, observed)
    if not (len(covariates) or layout):
        return False
    x, templates = draws[:PROBE_COUNT], observed[None].repeat(PROBE_COUNT, axis=0)
    replicates = replicator.simulate(x, templates, np.random.default_rng(0))
    is_valid = ~space.find_invalid(replicates).any(axis=1)
    x, replicates = x[is_valid], replicates[is_valid]
    if any(_list_lengths(space, row) != layout for row in replicates):
        return True
    columns = find_covariate_columns(replicates.shape[1])
    if (
        not len(columns)
        or np.isclose(replicates[:, columns], covariates, rtol=1e-6, atol=0).all(axis=0).any()
    ):
        return False
    swapped = replicates.copy()
    swapped[:, columns] = np.roll(replicates[:, columns], 1, axis=0)
    encoded = model.x.encode(x)[:, None]
    with torch.no_grad():
        losses = learned.log_prob(encoded, replicates) - learned.log_prob(encoded, swapped)
    return bool(losses.median() > MIN_COVARIATE_EFFECT)


def _list_lengths(space: Space, row: Array) -> list[int]:
    """Return the length of each series of any length in one y, and the size of each group."""
    lengths = []
    for part, own in space.split_by_part(row[None]):
        if isinstance(part, Series):
            lengths += part.count_trials(own).tolist()
        elif isinstance(part, Groups):
            lengths += np.bincount(part.locate_records(own)[0][0] + 1)[1:].tolist()
    return lengths


def _add_effects(model: Model, x_rows: Array, templates: Array, seed: int) -> tuple[Space, Array]:
    """Return the space and rows of x with any effects of groups, drawn given each template."""
    if model.effects is None:
        return model.x, x_rows
    is_new = np.diff(np.nan_to_num(templates), axis=0, prepend=np.inf).any(axis=1)
    sampler = EffectSampler(model.build_effect_sampler(), model.y, templates[is_new])
    effects = sampler.sample(x_rows, is_new.cumsum() - 1, create_generator(seed))
    return (space := sampler.create_space()), space.join(x_rows, effects)


def _get_named_values(space: Space, row: Array) -> dict[str, Any]:
    """Return the parts of one y, the variables of a table's row, or the columns of its trials."""
    y = space.unflatten(row.copy())
    if isinstance(y, dict):
        return {name: part[()] for name, part in y.items()}
    if not space.named:
        return {}
    if isinstance(space, Groups):
        return dict(zip(space.names, np.moveaxis(np.atleast_3d(y), 2, 0), strict=True))
    if isinstance(space, Trials):
        columns = space.to_sets(row[None])[0]
        return dict(zip(space.names, columns[:, ~np.isnan(columns).all(axis=0)], strict=True))
    return dict(zip(space.names, row, strict=True)) if len(space.names) == space.size else {}


def _find_covariate_parameters(space: Space, simulator: SimulatorFunction) -> list[str]:
    """Return the parameters of `simulator` after (x, rng) that are named as parts of y."""
    available = _get_named_values(space, np.zeros(space.size))
    try:
        signature = inspect.signature(simulator)
        names = [name for name in list(signature.parameters)[2:] if name in available]
        signature.bind("x", "rng", **dict.fromkeys(names))
    except TypeError as error:
        raise InputError(
            f"The simulator must take (x, rng), then any covariates by name, and return y: {error}."
        ) from error
    return names


def _run_simulator(
    model: Model,
    simulator: SimulatorFunction,
    covariate_names: list[str],
    x_rows: Array,
    templates: Array,
    rng: np.random.Generator,
) -> Array:
    space, seed = model.y, int(rng.integers(2**62))
    rows, failures = [], []
    x_space, x_rows = _add_effects(model, x_rows, templates, seed)
    for index, (x_row, template) in enumerate(zip(x_rows, templates, strict=True)):
        x = x_space.unflatten(x_row.copy())
        x = x[()] if isinstance(x, np.ndarray) else x
        values = _get_named_values(space, template) if covariate_names else {}
        covariates = {name: values[name] for name in covariate_names}
        y = call_simulator(partial(simulator, x, **covariates), seed, index)
        if isinstance(y, Failure):
            failures.append(y)
            rows.append(np.full((1, space.size), np.inf))
        else:
            rows.append(_flatten_output(space, covariates | y if isinstance(y, dict) else y))
    if failures:
        message = (
            f"The simulator raised in {len(failures):,} of {len(rows):,} calls, first with "
            f"{failures[0].reason}"
        )
        if len(failures) == len(rows):
            kind = f"a dict of {', '.join(x)}" if isinstance(x, dict) else f"shaped {np.shape(x)}"
            raise InputError(
                f"{message}. It is called as simulator(x, rng), with one x that is {kind}, and "
                "must return one y."
            )
        warnings.warn(
            f"{message}. Those calls are omitted.", skip_file_prefixes=LIBRARY_PATH_PREFIXES
        )
    extra_count = max(space.count_extra_trials(row.shape[1]) for row in rows)
    return np.concatenate([space.pad_trials(row, extra_count) for row in rows])


def _flatten_output(space: Space, y: Any) -> Array:
    """Return the simulator's output `y` as a new flat row (1, M)."""
    expected = f"simulator(x, rng) must return one y, {space.describe()}."
    try:
        row, leading_shape = space.to_rows(y)
    except InputError as error:
        raise InputError(f"{expected} {error}") from error
    if leading_shape:
        raise InputError(f"{expected} It returned a batch of {leading_shape[0]}.")
    return row.copy()
