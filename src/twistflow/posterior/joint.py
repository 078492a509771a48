"""The model of an x that holds one field and some parameters, by the chain rule:

    p(field, parameters | y) = p(parameters | y) · p(field | y, parameters)

Each factor is an ordinary model, so the parameters keep a vector's bounds, atoms and likelihood,
and the field is drawn by a model that is told the parameters.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import Array, get_named_parts
from twistflow.devices import with_standard_defaults
from twistflow.errors import InputError
from twistflow.posterior.model import Model
from twistflow.posterior.posterior import FIELD_SUMMARY_DRAW_COUNT, Posterior
from twistflow.posterior.samplers.sampler import Sampler
from twistflow.posterior.summary import FieldSummary, Summary
from twistflow.spaces.field import Field
from twistflow.spaces.parts import Parts, SeparateParts
from twistflow.spaces.space import Space
from twistflow.storage.model_file import write_model

MEASUREMENT_PART = "y"  # the name of a y that is not a dict, beside the parameters


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
@with_standard_defaults
class JointModel(Model):
    """A sampler of a field together with parameters, whose `x` has the field's part first.

    Its other inherited attributes are those of `parameters`.

    Attributes:
        parameters: The model of the parameters given y.
        field: The model of the field given y and the parameters.
    """

    parameters: Model
    field: Model

    @classmethod
    def from_factors(cls, parameters: Model, field: Model, field_name: str) -> Self:
        assert isinstance(parameters.x, Parts)
        part = replace(field.x, label=field_name)
        x = SeparateParts.from_members("x", (part, *parameters.x.members))
        return cls(**vars(replace(parameters, x=x)), parameters=parameters, field=field)

    @property
    def field_name(self) -> str:
        assert isinstance(self.x, Parts)
        return self.x.members[0].label

    def posterior(
        self, y: Any, *, prior: Any = None, progress: bool = True, **options: Any
    ) -> "JointPosterior":
        """Return p(x | y). The `options` of `Model.posterior` apply to the field."""
        if prior is not None:
            self.build_flow()
        sampler = self.field.build_sampler(self.field.resolve_sampling(**options))
        return self._create_posterior(partial(JointPosterior, self, sampler, y), progress)

    def build_flow(self, sampling: object = None) -> NoReturn:
        raise InputError(
            "A model of a field with parameters is two flows, and supports `posterior`, `check` "
            "and `save`. For anything else, use its factors: `model.parameters` and `model.field`."
        )

    def complete_observations(self, x: Any, y: Any, rng: np.random.Generator) -> Any:
        settings = get_named_parts(y) or {}
        if self.field.physics is None or (y is not None and not settings):
            return super().complete_observations(x, y, rng)
        field, parameters = self.split_unknowns(x)
        parts = self.field.complete_observations(field, settings | parameters, rng)
        return drop_parameters(parts, list(parameters))

    def split_unknowns(self, x: Any) -> tuple[Any, dict[str, Any]]:
        """Return the user's `x` as the field, and a dict of the parameters."""
        assert isinstance(self.x, Parts)
        parts = get_named_parts(x) or {}
        if not set(self.x.parts) <= set(parts):
            raise InputError(f"x must be a dict of {', '.join(self.x.parts)}.")
        return parts[self.field_name], {name: parts[name] for name in list(self.x.parts)[1:]}

    def append_parameters(self, y_rows: Array, parameter_rows: Array) -> Any:
        """Return the observations of `field`, from flat rows of y and of the parameters."""
        as_channels = isinstance(self.field.y, Field)
        return append_parameters(self.parameters, y_rows, parameter_rows, as_channels)

    def save(self, path: str | PathLike[str]) -> None:
        parameters = replace(self.parameters, problem=self.problem)
        write_model(path, parameters, {self.field_name: self.field})
        for factor in (self.field, self.parameters):  # the field's are in a subdirectory
            factor.remove_checkpoints()


@with_standard_defaults
class JointPosterior(Posterior):
    """Each draw of the parameters is a new observation for the field's sampler.

    Attributes:
        parameters: The marginal posterior of the parameters.
    """

    model: JointModel

    def __init__(self, model: JointModel, sampler: Sampler, y: Any) -> None:
        factor = model.parameters
        self.parameters = Posterior(factor, factor.build_sampler(factor.settings.sampling), y)
        vars(self).update(vars(self.parameters))
        self.model, self.space, self.sampler, self.flow = model, model.x, sampler, sampler.flow

    def compute_row_log_prob(self, rows: Array, index: Array, generator: Generator) -> Tensor:
        field_rows, parameter_rows = np.split(rows, [self.flow.x.size], axis=1)
        field = self._condition_field(index, parameter_rows)
        log_prob = field.compute_row_log_prob(field_rows, np.arange(len(rows)), generator)
        return log_prob + self.parameters.compute_row_log_prob(parameter_rows, index, generator)

    def refine(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.model.build_flow()

    def summary(self, n: int | None = None, *, seed: int | None = 0) -> Any:
        """Return a dict of the field's `FieldSummary` and of each parameter's statistics, by name.

        For a batch it returns a list of those. The field's maps are from n draws, by default 200.
        """
        field_space, parameter_space = self.flow.x, self.parameters.space
        n = FIELD_SUMMARY_DRAW_COUNT if n is None else n
        tables = self.parameters.summary(seed=seed)
        tables = [tables] if isinstance(tables, Summary) else tables
        summaries = []
        for chunks, table in zip(self._iter_observation_chunks(n, seed), tables, strict=True):
            fields = (rows[:, : field_space.size] for rows in chunks)
            summary = {self.model.field_name: FieldSummary.from_chunks(field_space, fields)}
            summaries.append(summary | {name: table[name] for name in parameter_space.names})
        return summaries if self.batch_shape else summaries[0]

    def _condition_field(self, index: Array, parameter_rows: Array) -> Posterior:
        y = self.model.append_parameters(self.rows[index], parameter_rows)
        return Posterior(self.model.field, self.sampler, y)

    def _sample_chunk(self, index: Tensor, generator: Generator) -> Array:
        parameter_rows = self.parameters.sampler.sample(self.context, index, generator)
        context = self._condition_field(index.numpy(), parameter_rows).context
        field_rows = self.sampler.sample(context, torch.arange(len(index)), generator)
        return np.hstack([field_rows, parameter_rows])


def append_parameters(model: Model, y_rows: Array, parameter_rows: Array, as_channels: bool) -> Any:
    """Return a batch of y together with the parameters, from flat rows of `model`'s y and x.

    That is a dict of parts or, `as_channels`, an array (n, channels, *grid) in which each parameter
    is a constant channel after those of y.
    """
    y_space: Space = model.y
    if as_channels:
        planes = parameter_rows.repeat(math.prod(y_space.grid), axis=1)
        return np.hstack([y_rows, planes]).reshape(len(y_rows), -1, *y_space.grid)
    y = y_space.unflatten(y_rows)
    parts = y if isinstance(y, dict) else {MEASUREMENT_PART: y}
    return parts | model.x.unflatten(parameter_rows)


def drop_parameters(parts: dict[str, Any], names: list[str]) -> Any:
    """Return the user's y, from a dict that also has the parameters called `names`."""
    y = {name: part for name, part in parts.items() if name not in names}
    return y[MEASUREMENT_PART] if list(y) == [MEASUREMENT_PART] else y
