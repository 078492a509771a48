"""Fitting an x that holds one field and some parameters, as two models: see `JointModel`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from twistflow.arrays import Array, get_named_parts, to_float64_tensor
from twistflow.data.pairs import as_batch, find_usable_rows
from twistflow.errors import InputError
from twistflow.operators.known import KnownOperator, create_scan_setting
from twistflow.operators.signature import get_parameters, put_argument_first
from twistflow.posterior.joint import (
    MEASUREMENT_PART,
    JointModel,
    append_parameters,
    drop_parameters,
)
from twistflow.posterior.model import Model
from twistflow.spaces.build import create_space, infer_axes, is_field_part
from twistflow.spaces.field import GRID_AXES, Field
from twistflow.training.deadline import Deadline
from twistflow.workflows.config import Config
from twistflow.workflows.inputs import NOISE_STREAM
from twistflow.workflows.operator_setup import needs_measurement, simulate_measurements
from twistflow.workflows.options import FitOptions

PARAMETER_TIME_FRACTION = 0.4  # of `max_seconds`
# The pairs that are simulated for the parameters' model, from few fields, and their values of y.
PARAMETER_PAIR_COUNT, MAX_PARAMETER_PAIR_VALUES = 20_000, 2**25
DEPENDENCE_ROW_COUNT, DEPENDENCE_LEVEL = 5000, 1e-3

# Takes x, y, the validation pairs and the groups, as `fit` does.
type FitFunction = Callable[[Any, Any, Any, Any, FitOptions], Model]


@dataclass(frozen=True)
class _JointPairs:
    """`y` is the user's, so it may be None, or hold only each scan's settings."""

    fields: Array
    parameters: dict[str, Array]
    y: Any

    @classmethod
    def from_values(cls, x: Any, y: Any, field_name: str) -> "_JointPairs":
        batch = as_batch(x, "x")
        if field_name not in (batch.dtype.names or ()):
            raise InputError(f"x must be a dict with a part '{field_name}'.")
        parts = {name: batch[name] for name in batch.dtype.names or ()}
        return cls(parts.pop(field_name), parts, y)

    @property
    def given_parts(self) -> dict[str, Any]:
        """The parts of y, followed by the parameters."""
        parts = get_named_parts(self.y) or ({} if self.y is None else {MEASUREMENT_PART: self.y})
        if shared := set(parts) & set(self.parameters):
            raise InputError(f"x and y both have a part '{min(shared)}'. Rename one.")
        return parts | self.parameters

    def recombine(self, copy_count: int, rng: np.random.Generator) -> "_JointPairs":
        """Return `copy_count` copies of the fields, each with other scans' settings."""
        count = len(self.fields)
        rows = np.concatenate([rng.permutation(count) for _ in range(copy_count)])
        parts = {name: as_batch(part, name)[rows] for name, part in self.given_parts.items()}
        parameters = {name: parts.pop(name) for name in self.parameters}
        return _JointPairs(np.concatenate([self.fields] * copy_count), parameters, parts or None)


def find_field_part(x: Any, config: Config) -> str | None:
    """Return the name of the part of the user's `x` that is a field, if there is one."""
    parts = get_named_parts(x) or {}
    axes = config.x_axes if isinstance(config.x_axes, Mapping) else {}
    names = [
        name
        for name, part in parts.items()
        if is_field_part(as_batch(part, f"x['{name}']").shape[1:], axes.get(name))
    ]
    if len(names) > 1:
        raise InputError(
            f"x may have one part that is a field, but has {' and '.join(map(repr, names))}. Stack "
            "fields as channels. Declare a matrix of variables as "
            f"Config(x_axes={{{names[-1]!r}: 'vv'}})."
        )
    if names and len(parts) == 1:
        raise InputError(f"x's only part, '{names[0]}', is a field. Pass that array itself as x.")
    return names[0] if names else None


def fit_joint_model(
    fit_model: FitFunction,
    field_name: str,
    pairs: tuple[Any, Any],
    validation: tuple[Any, Any] | None,
    groups: Any,
    options: FitOptions,
) -> JointModel:
    """Return the joint model of the user's `pairs`, whose two factors `fit_model` trains."""
    if options.initial_model is not None or options.config.network is not None:
        raise InputError(
            "An x that holds a field and parameters takes neither initial_model nor your own "
            "network."
        )
    deadline = Deadline.from_seconds(options.max_seconds)
    rng = np.random.default_rng([options.seed, NOISE_STREAM])
    sets = [_JointPairs.from_values(*one, field_name) for one in (pairs, validation) if one]
    if options.operator is not None:
        options = replace(options, operator=put_argument_first(options.operator, field_name))
    parameter_options, field_options = _split_options(options, field_name)

    # A fresh pair has the parameters of another, so they must be independent of the field.
    training = sets[0]
    can_recombine = _takes_parameters(options.operator, training) and _are_independent(training)
    parameter_sets, parameter_groups = list(sets), groups
    is_recombined = can_recombine and needs_measurement(
        training.given_parts, options.operator, options.noise
    )
    if is_recombined:
        pair_count = min(PARAMETER_PAIR_COUNT, MAX_PARAMETER_PAIR_VALUES // training.fields[0].size)
        copy_count = math.ceil(options.step_scale * pair_count / len(training.fields)) or 1
        parameter_sets[0] = training.recombine(copy_count, rng)
        labels = np.arange(len(training.fields)) if groups is None else np.asarray(groups)
        parameter_groups = np.concatenate([labels] * copy_count)
    measured = [_complete_y(one, field_options, rng) for one in parameter_sets]
    parameter_options = _declare_image(parameter_options, measured[0].y, is_recombined)
    options.reporter.log(f"Fitting {', '.join(training.parameters)}, and then {field_name}.")
    parameters = _fit_factor(
        fit_model,
        [(one.parameters, one.y) for one in measured],
        parameter_groups,
        _limit_time(parameter_options, deadline.take_fraction(PARAMETER_TIME_FRACTION)),
    )

    y_axes: str | dict[str, str]
    if can_recombine and _can_unroll(training, field_options):
        field_pairs = [(one.fields, one.given_parts) for one in sets]
        y_axes = _get_part_axes(parameters)
    else:
        as_channels = isinstance(parameters.y, Field)
        field_pairs = [
            (one.fields, _append_parameters(parameters, one, as_channels)) for one in measured
        ]
        channel_axes = "c" + parameters.y.axes.replace("c", "")
        y_axes = channel_axes if as_channels else _get_part_axes(parameters)
        groups, field_options = parameter_groups, replace(field_options, operator=None, noise=None)
    config = replace(field_options.config, y_axes=y_axes)
    field_options = _limit_time(replace(field_options, config=config), deadline)
    field = _fit_factor(fit_model, field_pairs, groups, field_options)
    return JointModel.from_factors(parameters, field, field_name)


def _fit_factor(
    fit_model: FitFunction, sets: list[tuple[Any, Any]], groups: Any, options: FitOptions
) -> Model:
    """`sets` are the training pairs, and then any validation pairs."""
    return fit_model(*sets[0], sets[1] if len(sets) > 1 else None, groups, options)


def _declare_image(options: FitOptions, y: Any, has_many_pairs: bool) -> FitOptions:
    """An image's rows may be exchangeable given the parameters, but are not given the field.

    If it `has_many_pairs`, the image goes to a convolutional encoder. Its summaries come from a
    likelihood in which the field is noise, and lose most of what its edges show.
    """
    shape, config = as_batch(y, "y").shape[1:], options.config
    if config.y_axes is None and is_field_part(shape, None):
        config = replace(config, y_axes=infer_axes("y", shape))
    rank = sum(axis in GRID_AXES for axis in config.y_axes) if isinstance(config.y_axes, str) else 0
    if has_many_pairs and rank > 1:
        config = replace(config, summarise=False)
    return replace(options, config=config)


def _limit_time(options: FitOptions, deadline: Deadline) -> FitOptions:
    if options.max_seconds is None:
        return options
    return replace(options, max_seconds=max(deadline.remaining_seconds, 1e-3))


def _split_options(options: FitOptions, field_name: str) -> tuple[FitOptions, FitOptions]:
    """Return the options of the parameters' model and of the field's."""
    config = options.config

    def split_by_part(name: str, value: Any) -> tuple[Any, Any]:
        if value is not None and not isinstance(value, Mapping):
            raise InputError(f"{name} must be a dict by part, such as {{{field_name!r}: ...}}.")
        parts = dict(value or {})
        field_value = parts.pop(field_name, None)
        return parts or None, field_value

    parameter_labels: dict[str, Any] = {}
    field_labels: dict[str, Any] = {}
    for name in ("x_axes", "x_names", "x_units"):
        parameter_labels[name], field_labels[name] = split_by_part(name, getattr(config, name))
    parameter_bounds, field_bounds = split_by_part("bounds", options.bounds)
    no_sizes: dict[str, Any] = dict.fromkeys(("width", "blocks", "multipliers", "patch"))
    parameter_config = replace(config, **parameter_labels, **no_sizes, batch_size=None)
    field_config = replace(
        config,
        **field_labels,
        y_names=None,
        y_units=None,
        categorical=(),
        periodic=(),
        encoder=None,
        checkpoints=config.checkpoints and Path(config.checkpoints) / "field",
    )
    return (
        replace(
            options, config=parameter_config, bounds=parameter_bounds, operator=None, noise=None
        ),
        replace(options, config=field_config, bounds=field_bounds),
    )


def _takes_parameters(operator: Any, pairs: _JointPairs) -> bool:
    return operator is not None and set(pairs.parameters) <= set(get_parameters(operator))


def _complete_y(pairs: _JointPairs, options: FitOptions, rng: np.random.Generator) -> _JointPairs:
    """Return `pairs` with simulated measurements, if they have none. `options` are the field's."""
    if options.operator is None:
        if pairs.y is None:
            raise InputError("fit needs y, or else `operator` and `noise` to make it with.")
        return pairs
    unused = set(pairs.parameters) - set(get_parameters(options.operator))
    settings = {name: part for name, part in pairs.given_parts.items() if name not in unused}
    if not needs_measurement(settings or None, options.operator, options.noise):
        return pairs
    config = replace(options.config, y_axes=None)
    y = simulate_measurements(
        pairs.fields, settings or None, options.operator, options.noise, options.device, config, rng
    )
    y = drop_parameters(y, list(pairs.parameters)) if isinstance(y, dict) else y
    return replace(pairs, y=y)


def _are_independent(pairs: _JointPairs) -> bool:
    """Test the parameters' rank correlations with the fields' means, roughness and shapes."""
    from scipy.stats import rankdata  # slow to import

    fields = pairs.fields[:DEPENDENCE_ROW_COUNT]
    parameters = [part[: len(fields)] for part in pairs.parameters.values()]
    values = np.hstack([part.reshape(len(fields), -1) for part in parameters])
    is_usable = find_usable_rows(fields, values)
    fields, values = fields[is_usable], values[is_usable]
    steps = (np.abs(np.diff(fields, axis=axis)) for axis in range(1, fields.ndim))
    statistics = [
        part.reshape(len(fields), -1).mean(axis=1)
        for part in (fields.real, np.abs(fields - fields.mean()), *steps)
        if part.size
    ]
    rows = fields.real.reshape(len(fields), -1)
    rows = rows - rows.mean(axis=0)
    axes = np.linalg.svd(rows[:64], full_matrices=False).Vh[:8]  # leading principal axes
    ranks = [
        rankdata(part, axis=0) for part in (np.c_[np.array(statistics).T, rows @ axes.T], values)
    ]
    first, second = ((part - part.mean(axis=0)) / part.std(axis=0).clip(1e-9) for part in ranks)
    scores = first.T @ second / math.sqrt(len(fields))
    return bool(math.erfc(np.abs(scores).max() / math.sqrt(2)) * scores.size > DEPENDENCE_LEVEL)


def _can_unroll(pairs: _JointPairs, options: FitOptions) -> bool:
    """Return whether the field's model could run the operator between its U-Nets."""
    space = create_space("x", pairs.fields, options.config.x_axes)
    parts = {name: as_batch(part, name) for name, part in pairs.given_parts.items()}
    settings = {
        name: create_scan_setting(create_space(name, parts[name]), parts[name][[0]])
        for name in get_parameters(options.operator)
        if name in parts
    }
    example = to_float64_tensor(space.flatten(pairs.fields[:1]))
    operator = KnownOperator(options.operator, space, None, example, options.device, settings)
    return options.allows_summaries and operator.has_transpose


def _append_parameters(model: Model, pairs: _JointPairs, as_channels: bool) -> Any:
    y_rows, parameter_rows = model.y.to_rows(pairs.y)[0], model.x.to_rows(pairs.parameters)[0]
    return append_parameters(model, y_rows, parameter_rows, as_channels)


def _get_part_axes(model: Model) -> dict[str, str]:
    """Return the axes of each part of `append_parameters`' dict."""
    spaces = (model.y, model.x)
    parts = [part for space in spaces for part in getattr(space, "members", [space])]
    return {part.label: part.axes for part in parts}
