"""The conditioner for a field whose y, on the same grid, depends on it nonlinearly."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.conditioning.conditioner import Context
from twistflow.conditioning.field_estimator import FieldEstimator, FieldStart
from twistflow.conditioning.recipes import FieldRecipe, Recipe
from twistflow.data.global_random import seed_global_generator
from twistflow.devices import CPU
from twistflow.nn.direct import DirectNetwork
from twistflow.nn.network import MixedPrecisionModule
from twistflow.spaces.field import Field
from twistflow.spaces.space import Space


class DirectRecipe(FieldRecipe):
    """The defaults for the estimator and for the flow, which trains for as many steps."""

    learning_rate = 7e-3

    def choose_batch_size(self, y: Recipe) -> int:
        cell_count = 2**15 if self.device.type == "cpu" else 2**17
        return min(max(cell_count // math.prod(self.space.grid), 4), 32)


@dataclass(frozen=True, eq=False)
class DirectConditioner(FieldEstimator):
    """The estimate is a `DirectNetwork`'s.

    Attributes:
        device: Not stored: `load` supplies it through `with_device`.
    """

    device: torch.device = CPU

    time_fraction = 0.4
    max_start_values = 2**23

    @classmethod
    def create(
        cls, spaces: tuple[Field, Field], x: Tensor, y: Tensor, device: torch.device, seed: int
    ) -> Self:
        """Return an untrained conditioner, from training rows `x` and `y` in model units."""
        x_space, y_space = spaces
        size = DirectRecipe(x_space, device).choose_size(FieldRecipe(y_space, device))
        with seed_global_generator(seed):
            network = DirectNetwork(x_space.layout, y_space.layout, size)
        network.fit_moments(x, y)
        return cls(y_space, x_space, size, device, weights=network.state_dict())

    @torch.no_grad()
    def compute_context(self, rows: Array) -> Context:
        chunks = [
            [result.cpu() for result in self.network(self._encode_y(rows[chunk]))]
            for chunk in self._make_chunks(len(rows))
        ]
        return self._create_context(rows, FieldStart(*map(torch.cat, zip(*chunks, strict=True))))

    def create_recipe(self, x: Space, device: torch.device) -> Recipe:
        return DirectRecipe(x, device)

    def describe(self) -> list[str]:
        return ["a start from a U-Net's estimate"]

    def with_device(self, device: torch.device) -> Self:
        return replace(self, device=device)

    @property
    def _device(self) -> torch.device:
        return self.device

    def _build_network(self) -> DirectNetwork:
        return DirectNetwork(self.x.layout, self.space.layout, self.unet)

    def _encode_y(self, rows: Array) -> Tensor:
        return self.space.encode(rows).to(self.device)

    def _estimate(self, network: MixedPrecisionModule, y: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_sd = network(y)
        return mean, log_sd

    def _compute_y_scales(self, context: Context) -> Tensor:
        """Return the rms (n, channels) of y's standardised cells."""
        assert isinstance(self.network, DirectNetwork)
        fields = self.network.standardize(self._encode_y(context.rows))
        return fields.flatten(2).square().mean(dim=2).sqrt().cpu()
