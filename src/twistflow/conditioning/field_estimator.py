"""The base of the conditioners that estimate a field, and whose flow draws the estimate's error."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.conditioning.conditioner import Conditioner, Context, TrainingStage
from twistflow.data.global_random import seed_global_generator
from twistflow.data.pairs import Pairs
from twistflow.devices import has_fast_bfloat16
from twistflow.errors import DivergedError
from twistflow.nn.architecture import NetworkSize
from twistflow.nn.fields import encode_start
from twistflow.nn.network import MixedPrecisionModule
from twistflow.spaces.field import Field
from twistflow.spaces.space import Space
from twistflow.spaces.start import Start
from twistflow.spaces.transforms.tails import compress_tails, expand_tails
from twistflow.training.loop import train_module

VALUES_PER_CELL = 8  # that the estimator holds at a time, for the chunk size
SD_LOSS_WEIGHT = 0.1
MAX_VALIDATION_VALUES = 2**17
BOUND_OVERSHOOT = 1.0  # in sds of the estimate


@dataclass(frozen=True)
class FieldStart(Start):
    """x = mean + sd · expand_tails(u), for n observations.

    Attributes:
        mean, log_sd: (n, D), in model units.
    """

    mean: Tensor
    log_sd: Tensor

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        u, log_derivative = compress_tails((x - self.mean) / self.log_sd.exp())
        return u, (log_derivative - self.log_sd).sum(dim=1)

    def inverse(self, u: Tensor) -> Tensor:
        return self.mean + self.log_sd.exp() * expand_tails(u)


@dataclass(frozen=True, eq=False)
class FieldEstimator(Conditioner):
    """The features are a network's estimate of x and its log sd, as channels on x's grid.

    Attributes:
        unet: The size of each of the network's U-Nets.
        weights: The network's state dict.
        time_fraction: The estimator's fraction of `max_seconds`. The flow has the rest.
        max_start_values: How many values of x the flow's spectral start is fitted to.
    """

    x: Field
    unet: NetworkSize
    weights: dict[str, Tensor] = field(default_factory=dict, repr=False, kw_only=True)
    bfloat16: bool = field(default=False, kw_only=True)

    keeps_y = False
    has_training_stage = True
    time_fraction: ClassVar[float]
    max_start_values: ClassVar[int]

    def compute_training_context(self, rows: Array, rng: np.random.Generator) -> Context:
        return self.compute_context(rows)

    def compute_training_target(self, x: Tensor, context: Context) -> Tensor:
        """A cell on a bound is moved past it, so that draws of it are clipped exactly to it."""
        low, high = self.x.encode(self.x.limits.numpy())
        direction = (x >= high).float() - (x <= low).float()
        return context.start.whiten(x) + BOUND_OVERSHOOT * direction * (low < high)

    def compute_ood_features(self, context: Context) -> Tensor:
        """Return averages over the cells, which are comparable between grids."""
        start = context.start
        assert isinstance(start, FieldStart)
        scales = torch.column_stack([self._compute_y_scales(context), start.mean.std(dim=1)])
        means = start.mean.mean(dim=1), start.log_sd.mean(dim=1)
        return torch.column_stack([(scales + 0.05).log(), *means])

    @property
    def has_start(self) -> bool:
        return True

    @cached_property
    def feature_space(self) -> Space:
        names, axes = self._list_feature_names(), "c" + self.x.axes.replace("c", "")
        shape = len(names), *self.x.grid
        return Field("y", shape, axes, names, ("",) * len(names), False, "float32")

    @property
    def linear_size(self) -> int:
        return 0

    def train(self, stage: TrainingStage) -> Self:
        plan = stage.plan
        with seed_global_generator(stage.seed):
            network = self._build_network()
        if self.weights:
            network.load_state_dict(self.weights)
        network = network.to(self._device).to_channels_last()
        network.autocasts = plan.bfloat16 and has_fast_bfloat16(self._device)
        validation_count = max(MAX_VALIDATION_VALUES // self.x.size, 4)
        result = train_module(
            network,
            self._compute_loss,
            lambda step: self._encode_pairs(stage.source.get_batch(step, plan.batch_size)),
            partial(self.compute_squared_errors, stage.validation_pairs[:validation_count]),
            # A user's operator may run inside the loss, and can be neither compiled nor captured.
            replace(plan, compile=False, cuda_graphs=False),
            stage.context,
            label="Estimator",
        )
        if result.diverged:
            raise DivergedError(
                f"The estimator's loss diverged by step {result.step_count:,}. Lower the learning "
                "rate. If an operator is defined only for some x, give those as `bounds`."
            )
        # The validation loss ignores the sd, so an earlier snapshot must be significantly better.
        state = result.trackers[0].select_snapshot(includes_first=False).weights
        weights = {name: value.cpu().contiguous() for name, value in state.items()}
        return replace(self, weights=weights, bfloat16=plan.bfloat16)

    def compute_squared_errors(self, pairs: Pairs, network: MixedPrecisionModule) -> Tensor:
        """Return the mean squared error (n,) of `network`'s estimates, in model units."""
        losses = []
        for chunk in self._make_chunks(len(pairs)):
            x, y = self._encode_pairs(pairs[chunk])
            losses.append((self._estimate(network, y)[0] - x).square().mean(dim=1))
        return torch.cat(losses)

    @cached_property
    @torch.inference_mode(False)
    def network(self) -> MixedPrecisionModule:
        with torch.device("meta"):
            network = self._build_network()
        network.load_state_dict(self.weights, assign=True)
        network.autocasts = self.bfloat16 and has_fast_bfloat16(self._device)
        return network.to_channels_last().requires_grad_(False).to(self._device)

    @property
    def _device(self) -> torch.device:
        raise NotImplementedError

    def _build_network(self) -> MixedPrecisionModule:
        raise NotImplementedError

    def _encode_y(self, rows: Array) -> Tensor:
        """Return the input of `_estimate` on the device, from flat rows in the user's units."""
        raise NotImplementedError

    def _estimate(self, network: MixedPrecisionModule, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the estimate and the log of its sd, each (n, D)."""
        raise NotImplementedError

    def _compute_y_scales(self, context: Context) -> Tensor:
        """Return positive statistics (n,) or (n, k) of y, which are near 1 in distribution."""
        raise NotImplementedError

    def _list_feature_names(self) -> tuple[str, ...]:
        return (*self.x.names, *(f"log sd of {name}" for name in self.x.names))

    def _create_context(self, rows: Array, start: FieldStart) -> Context:
        return Context(rows, encode_start(start.mean, start.log_sd), start)

    def _make_chunks(self, count: int) -> list[slice]:
        return make_chunks(count, VALUES_PER_CELL * self.x.size, self._device)

    def _encode_pairs(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        return self.x.encode(pairs.x).to(self._device), self._encode_y(pairs.y)

    def _compute_loss(
        self, network: MixedPrecisionModule, batch: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the loss, and the mean squared error to report.

        The loss is the log of the rms error, plus a Laplace likelihood that trains only the sd.
        """
        x, y = batch
        mean, log_sd = self._estimate(network, y)
        error = mean - x
        mean_square = error.square().mean()
        sd_loss = (math.sqrt(2) * error.detach().abs() / log_sd.exp() + log_sd).mean()
        return (mean_square + 1e-8).log() / 2 + SD_LOSS_WEIGHT * sd_loss, mean_square.detach()
