"""The reverse direction: y given x."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import Array, convert_to_input_type, to_float64_tensor, to_real_array
from twistflow.conditioning.conditioner import Conditioner
from twistflow.devices import with_standard_defaults
from twistflow.errors import InputError
from twistflow.likelihood.protocol import LikelihoodModel
from twistflow.posterior.conditional import ConditionalDistribution
from twistflow.posterior.samplers.sampler import FlowSampler
from twistflow.posterior.transport import broadcast_rows
from twistflow.spaces.groups import has_groups
from twistflow.spaces.space import Space


@with_standard_defaults
class Likelihood(ConditionalDistribution):
    """p(y | x) for one x, or a batch with any leading axes."""

    def __init__(self, flow: FlowSampler, x: Any) -> None:
        super().__init__(flow, flow.y, x, *flow.x.to_valid_rows(x))
        if not len(self.rows):
            raise InputError("The batch is empty.")

    def log_prob(self, y: Any) -> Any:
        """Return the learned log density of y's responses given its covariates, in y's own units.

        The leading axes of x and y broadcast. It is −inf for an x outside the bounds. If x is a
        tensor or a dict of them, the result is a tensor that is differentiable in x.
        """
        likelihood, x_space = require_likelihood(self.flow.conditioner, "log_prob"), self.flow.x
        y_rows, y_shape = self.space.to_valid_rows(y)
        shape, (x_index, y_index) = broadcast_rows(self.batch_shape, y_shape)
        order = y_index.argsort(stable=True)  # groups each y with all of its x
        encoded = x_space.encode_tensor(_flatten_differentiably(x_space, self.given, self.rows))
        grouped = encoded[x_index[order]].view(len(y_rows), -1, x_space.size)
        result = likelihood.log_prob(grouped, y_rows).flatten()[order.argsort()]
        is_possible = x_space.compute_log_jacobian(self.rows) > -math.inf
        result = result.double().where(is_possible[x_index], -math.inf).view(shape)
        if tensors := _list_tensors(self.given):
            return result.to(tensors[0].device)
        return convert_to_input_type(result.numpy()[()], y)

    @cached_property
    def _encoded_x(self) -> Tensor:
        return self.flow.x.encode(self.rows)

    def _sample_chunk(self, index: Tensor, generator: Generator) -> Array:
        self.flow.require_ode("the reverse direction")
        if has_groups(self.space):
            raise InputError(
                "The sizes of y's groups are not modelled, so y cannot be drawn from x alone. "
                "check_observation draws replicates with the sizes of one observation."
            )
        route, x = self.flow.two_way_route, self._encoded_x[index]
        noise = torch.randn(len(index), self.space.size, generator=generator)
        z_y = self.flow.triangle.y.sigma * noise
        (y,) = self.flow.run_on_device(lambda x, z_y: (route.simulate(x, z_y),), x, z_y)
        return self.space.decode(y)


def require_likelihood(conditioner: Conditioner, caller: str) -> LikelihoodModel:
    """Return the learned likelihood, or raise an `InputError` that names `caller`."""
    if conditioner.likelihood is None:
        raise InputError(
            f"{caller} needs a learned likelihood, and this model has none. fit learns one where x "
            "is a vector of up to 256 values and it trains on 32 pairs or more. A model from "
            "twistflow 0.1 has to be fitted again."
        )
    return conditioner.likelihood


def _list_tensors(x: Any) -> list[Tensor]:
    parts = x.values() if isinstance(x, Mapping) else [x]
    return [part for part in parts if isinstance(part, Tensor)]


def _flatten_differentiably(space: Space, x: Any, rows: Array) -> Tensor:
    """Return x's flat `rows` in float64, as a differentiable function of x's tensors.

    `space` flattens an index for each value of x, and the values are then gathered by those.
    """
    if not _list_tensors(x):
        return to_float64_tensor(rows)
    values: list[Tensor] = []

    def assign_indices(part: Any) -> Array:
        if not isinstance(part, Tensor):
            part = to_float64_tensor(to_real_array(part, space.label))
        start = sum(map(len, values))
        values.append(part.cpu().double().flatten())
        return np.arange(start, start + part.numel()).reshape(part.shape)

    is_dict = isinstance(x, Mapping)
    indices = {key: assign_indices(x[key]) for key in x} if is_dict else assign_indices(x)
    return torch.cat(values)[to_float64_tensor(space.to_rows(indices)[0]).long()]
