"""The map (z_x, y) ↔ (x, z_y) in the user's units, and what the paper builds on it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import convert_to_input_type
from twistflow.devices import with_standard_defaults
from twistflow.errors import InputError
from twistflow.posterior.samplers.sampler import FlowSampler
from twistflow.spaces.space import Space

BatchShape = tuple[int, ...]


class _Batch(NamedTuple):
    rows: Tensor  # (n, ...), in model units
    shape: BatchShape  # whose product is n


@with_standard_defaults
class Transport:
    """The flow's invertible map. Unlike `Posterior.sample`, it does not clip, widen or project.

    Arguments have any leading axes, and broadcast. z_x is shaped as x, and z_y as y.
    """

    def __init__(self, flow: FlowSampler) -> None:
        self.flow, self.route, self.x, self.y = flow, flow.two_way_route, flow.x, flow.y

    def forward(self, z_x: Any, y: Any) -> tuple[Any, Any]:
        """Return (x, z_y), the paper's eq. 6."""
        inputs = _flatten_latent(self.x, z_x), _encode_values(self.y, y)
        x, z_y = self._map_rows(self.route.forward, *inputs)
        return _decode_values(self.x, x, y), _unflatten_latent(self.y, z_y, y)

    def inverse(self, x: Any, z_y: Any) -> tuple[Any, Any]:
        """Return (z_x, y), eq. 20."""
        inputs = _encode_values(self.x, x), _flatten_latent(self.y, z_y)
        z_x, y = self._map_rows(self.route.inverse, *inputs)
        return _unflatten_latent(self.x, z_x, x), _decode_values(self.y, y, x)

    def residual(self, x: Any, y: Any) -> Any:
        """Return z_y for each pair."""
        inputs = _encode_values(self.x, x), _encode_values(self.y, y)
        (z_y,) = self._map_rows(lambda x, y: (self.route.compute_residual(x, y),), *inputs)
        return _unflatten_latent(self.y, z_y, y)

    def misfit(self, x: Any, z_y: Any, y: Any) -> Any:
        """Return the learned residual ŷ(x, z_y) − y of eq. 23, in y's units."""
        batches = self.y.to_rows(self.inverse(x, z_y)[1]), self.y.to_valid_rows(y)
        predicted, observed = (rows.reshape(*shape, -1) for rows, shape in batches)
        return convert_to_input_type(self.y.unflatten(predicted - observed), x)

    def energy(self, x: Any, z_y: Any, z_x: Any, y: Any) -> Any:
        """Return eq. 24 with σ_z = 1, in model units. It is 0 where (x, z_y) = forward(z_x, y)."""

        def compute_energy(x: Tensor, z_y: Tensor, z_x: Tensor, y: Tensor) -> tuple[Tensor]:
            inverted_z_x, inverted_y = self.route.inverse(x, z_y)
            y_error = (inverted_y - y) / self.flow.triangle.y.sigma
            return (torch.cat([y_error, inverted_z_x - z_x], dim=1).square().sum(dim=1) / 2,)

        (energies,) = self._map_rows(
            compute_energy,
            _encode_values(self.x, x),
            _flatten_latent(self.y, z_y),
            _flatten_latent(self.x, z_x),
            _encode_values(self.y, y),
        )
        return convert_to_input_type(energies.rows.numpy().reshape(energies.shape), x)

    def in_ball(self, z_y: Any, level: float = 0.9) -> Any:
        """Return whether ‖z_y‖² ≤ latent_scale² · χ²(level), eq. 7, over y's varying entries."""
        from scipy.special import chdtri

        if not 0 < level < 1:
            raise InputError(f"level must be between 0 and 1, not {level!r}.")
        rows, shape = _flatten_latent(self.y, z_y)
        squares = (rows[:, self.y.varies] / self.flow.triangle.y.sigma).square().sum(dim=1)
        threshold = chdtri(int(self.y.varies.sum()), 1 - level)
        return convert_to_input_type(squares.numpy().reshape(shape) <= threshold, z_y)

    def _map_rows(
        self, function: Callable[..., tuple[Tensor, ...]], *batches: _Batch
    ) -> list[_Batch]:
        """Return the results of `function` on the broadcast rows of `batches`, chunk by chunk."""
        shape, indices = broadcast_rows(*(batch.shape for batch in batches))
        results = []
        for chunk in self.flow.split_chunks(math.prod(shape)):
            inputs = (batch.rows[i[chunk]] for batch, i in zip(batches, indices, strict=True))
            results.append(self.flow.run_on_device(function, *inputs))
        return [_Batch(torch.cat(parts), shape) for parts in zip(*results, strict=True)]


def broadcast_rows(*shapes: BatchShape) -> tuple[BatchShape, list[Tensor]]:
    """Return the broadcast of `shapes`, and for each shape the index of its row in each element."""
    try:
        common = np.broadcast_shapes(*shapes)
    except ValueError as error:
        listed = " and ".join(map(str, shapes))
        raise InputError(
            f"The arguments hold batches shaped {listed}, which do not match."
        ) from error
    if not math.prod(common):
        raise InputError("The batch is empty.")
    return common, [
        torch.arange(math.prod(shape)).view(shape).expand(common).flatten() for shape in shapes
    ]


def _encode_values(space: Space, values: Any) -> _Batch:
    rows, shape = space.to_valid_rows(values)
    return _Batch(space.encode(rows), shape)


def _flatten_latent(space: Space, values: Any) -> _Batch:
    rows, shape = space.to_valid_rows(values)
    return _Batch(torch.from_numpy(np.array(rows, dtype=np.float32)), shape)


def _decode_values(space: Space, batch: _Batch, reference: Any) -> Any:
    rows = space.decode(batch.rows, clip=False).reshape(*batch.shape, -1)
    return convert_to_input_type(space.unflatten(rows), reference)


def _unflatten_latent(space: Space, batch: _Batch, reference: Any) -> Any:
    rows = batch.rows.numpy().reshape(*batch.shape, -1)
    return convert_to_input_type(space.unflatten(rows), reference)
