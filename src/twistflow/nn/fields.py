"""U-Nets with the inputs and outputs of a branch, or of both."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twistflow.nn.layers import (
    TimeFeatures,
    decode_noise_ratio,
    initialize_to_zero,
    is_frozen_at_zero,
)
from twistflow.nn.unet import UNet
from twistflow.spaces.transforms.tails import expand_tails

TYPICAL_LOG_SD, LOG_SD_RANGE = -3.0, 4.0  # of an estimate, in model units
FILTER_INPUTS, FILTER_WIDTH = 4, 24  # the U-Net's outputs for each value, and the hidden units
FILTER_RADIUS = 3  # the distance of the far neighbours along each axis, in cells
EDGE_THRESHOLD = 4.0  # in noise sds: the influence of a larger difference decreases


class _TimeEmbedding(nn.Module):
    def __init__(self, width: int, summary: int) -> None:
        super().__init__()
        self.time = TimeFeatures(max(width // 4, 4), max_frequency=64)
        self.layers = nn.Sequential(
            nn.Linear(self.time.size + summary, 4 * width),
            nn.SiLU(),
            nn.Linear(4 * width, 4 * width),
            nn.SiLU(),
        )

    def forward(self, times: Tensor, summary: Tensor | None = None) -> Tensor:
        features = self.time(times)
        if summary is not None:
            features = torch.cat([features.expand(len(summary), -1), summary], dim=1)
        return self.layers(features)


class _NeighborFilter(nn.Module):
    """An edge-preserving filter whose weights are predicted for each value, at full resolution.

        output = shift + gain · state + Σₖ weightₖ · ψ(dₖ)

    dₖ is the difference to neighbour k in noise sds, and ψ is the Cauchy influence function. A
    U-Net on patches would have to reproduce every value to make a region flat.
    """

    def __init__(self, neighbor_count: int, embedding_size: int) -> None:
        super().__init__()
        self.first = nn.Linear(FILTER_INPUTS + 1 + neighbor_count, FILTER_WIDTH)
        self.modulation = nn.Linear(embedding_size, 2 * FILTER_WIDTH)
        self.last = initialize_to_zero(nn.Linear(FILTER_WIDTH, 2 + neighbor_count))

    def forward(
        self, inputs: Tensor, state: Tensor, differences: Tensor, embedding: Tensor
    ) -> Tensor:
        """`inputs` are (n, 4, D), `state` and the result (n, D), and `differences` (n, K, D)."""
        values = torch.cat([inputs, state[:, None], _compute_asinh(differences)], dim=1)
        # The modulation is folded into the first layer's weights, which are fewer than its outputs.
        scale, shift = self.modulation(embedding)[..., None].expand(len(values), -1, 1).chunk(2, 1)
        bias = torch.addcmul(shift, self.first.bias[:, None], 1 + scale)
        hidden = F.silu(torch.baddbmm(bias, self.first.weight * (1 + scale), values))
        last_weight = self.last.weight.expand(len(values), -1, -1)
        weights = torch.baddbmm(self.last.bias[:, None], last_weight, hidden)
        influence = differences / (1 + (differences / EDGE_THRESHOLD).square())
        offset, gain = (inputs[:, :2] + weights[:, :2]).unbind(dim=1)
        filtered: Tensor = offset + gain * state + (weights[:, 2:] * influence).sum(dim=1)
        return filtered


class FieldNetwork(nn.Module):
    """The network of a branch that is a field.

    A context on a grid of the same rank is resized and appended as channels. Any other has passed
    through `encoder`, to `summary` values that modulate every block. Unless the context is on the
    field's own grid, the cells' coordinates are appended too.

    `head` maps the U-Net's output to the branch's:

    - "plain" is the identity.
    - "filtered" is a `_NeighborFilter` of the second feature, the Gaussian estimate of the field.
    - "filtered start" is that for a flow of the error of a start, as in `encode_start`. The filter
      acts on the field itself, and not on the error.
    """

    def __init__(
        self,
        layout: tuple[int, ...],
        features_per_value: int,
        context_layout: tuple[int, ...],
        encoder: nn.Module | None,
        summary: int,
        *,
        head: str,
        width: int,
        multipliers: tuple[int, ...],
        blocks: int,
        patch: int,
    ) -> None:
        super().__init__()
        self.grid, self.context_layout, self.encoder = layout[1:], context_layout, encoder
        self.uses_coordinates = encoder is not None or context_layout[1:] != self.grid
        inputs = layout[0] * features_per_value
        inputs += len(self.grid) if self.uses_coordinates else 0
        inputs += context_layout[0] if encoder is None else 0
        self.embedding = _TimeEmbedding(width, 0 if encoder is None else summary)
        self.head, self.channels, self.filter = head, layout[0], None
        self.output_size = math.prod(layout)
        outputs = 1 if head == "plain" else FILTER_INPUTS
        if head != "plain":
            self.offsets = _list_neighbor_offsets(len(self.grid))
            self.filter = _NeighborFilter(len(self.offsets), 4 * width)
            inputs += len(self.grid) * self.channels
        self.unet = UNet(
            inputs, outputs * self.channels, self.grid, width, multipliers, blocks, patch
        )

    @property
    def is_idle(self) -> bool:
        """Whether it is frozen with an output of zero, so that the preconditioner acts alone."""
        is_filter_idle = self.filter is None or is_frozen_at_zero(self.filter.last)
        return is_filter_idle and is_frozen_at_zero(self.unet.last)

    def forward(self, features: Tensor, context: Tensor, times: Tensor) -> Tensor:
        channels = [features.unflatten(1, (-1, *self.grid))]
        if self.encoder is None:
            channels.append(_resize_field(context.unflatten(1, self.context_layout), self.grid))
        if self.uses_coordinates:
            channels.append(create_coordinates(channels[0]))
        if self.filter is not None:
            differences = self._compute_differences(channels, times)
            channels.append(_compute_asinh(differences[:, : len(self.grid)].flatten(1, 2)))
        embedding = self.embedding(times, None if self.encoder is None else context)
        output = self.unet(torch.cat(channels, dim=1), embedding).flatten(1)
        if self.filter is None:
            return output
        state = channels[0][:, : self.channels].flatten(1)
        output = output.unflatten(1, (-1, state.shape[1]))
        return self.filter(output.float(), state, differences.flatten(2), embedding)

    def _compute_differences(self, channels: list[Tensor], times: Tensor) -> Tensor:
        """Return the estimate's differences (n, K, C, *grid), in sds of the remaining noise.

        They are to the cells at `self.offsets`. Beyond an edge, the edge's cells are repeated.
        """
        estimate = channels[0][:, self.channels : 2 * self.channels]
        ratio = decode_noise_ratio(times[:, 0]).view(-1, *[1] * (estimate.ndim - 1))
        noise_sd = ratio * (1 + ratio.square()).rsqrt()
        if self.head == "filtered start":
            mean, log_sd = _decode_start(channels[1], self.channels)
            estimate, noise_sd = (
                mean + log_sd.exp() * expand_tails(estimate),
                noise_sd * log_sd.exp(),
            )
        padded = F.pad(estimate, [FILTER_RADIUS] * 2 * len(self.grid), mode="replicate")
        windows = (
            [
                slice(FILTER_RADIUS + i, FILTER_RADIUS + i + n)
                for i, n in zip(offset, self.grid, strict=True)
            ]
            for offset in self.offsets
        )
        neighbors = torch.stack([padded[:, :, *window] for window in windows], dim=1)
        return (neighbors - estimate[:, None]) / noise_sd[:, None]


class JointUNet(nn.Module):
    """The paper's network: x_t and y_s on one grid in, both velocities out."""

    def __init__(
        self,
        x_layout: tuple[int, ...],
        y_layout: tuple[int, ...],
        *,
        width: int,
        multipliers: tuple[int, ...],
        blocks: int,
        patch: int,
    ) -> None:
        super().__init__()
        self.channels = [x_layout[0], y_layout[0]]
        total = sum(self.channels)
        self.embedding = _TimeEmbedding(width, 0)
        self.unet = UNet(total, total, x_layout[1:], width, multipliers, blocks, patch)

    def forward(self, x_t: Tensor, y_s: Tensor, t: Tensor, s: Tensor) -> tuple[Tensor, ...]:
        embedding = self.embedding(torch.stack([t, 1 - s], dim=1))
        return self.unet(torch.cat([x_t, y_s], dim=1), embedding).split(self.channels, dim=1)


def encode_start(mean: Tensor, log_sd: Tensor) -> Tensor:
    """Return the leading context features (n, 2·D) for x = mean + sd · expand_tails(u)."""
    return torch.cat([mean, (log_sd - TYPICAL_LOG_SD) / 2], dim=1)


def limit_log_sd(output: Tensor) -> Tensor:
    """Return a network's `output` as a log sd within `LOG_SD_RANGE` of the typical one."""
    return TYPICAL_LOG_SD + LOG_SD_RANGE * (output / LOG_SD_RANGE).tanh()


def create_coordinates(fields: Tensor) -> Tensor:
    """Return the standardised coordinates (n, rank, *grid) of the cells of `fields`."""
    axes = [torch.linspace(-1.7, 1.7, n, device=fields.device) for n in fields.shape[2:]]
    coordinates = torch.stack(torch.meshgrid(axes, indexing="ij"))
    return coordinates.expand(len(fields), *coordinates.shape)


def _list_neighbor_offsets(rank: int) -> list[list[int]]:
    """Return offsets to the next cell along each axis, and then to the other neighbours.

    Those are the diagonal ones, which follow an oblique edge, and far ones along each axis.
    """
    axes = [[int(i == axis) for i in range(rank)] for axis in range(rank)]
    diagonals = [
        [i + sign * j for i, j in zip(first, second, strict=True)]
        for first, second in itertools.combinations(axes, 2)
        for sign in (1, -1)
    ]
    offsets = [*axes, *diagonals, *([FILTER_RADIUS * i for i in axis] for axis in axes)]
    return [[sign * i for i in offset] for sign in (1, -1) for offset in offsets]


def _compute_asinh(values: Tensor) -> Tensor:
    """`Tensor.asinh` is not vectorised on a CPU, and is several times slower."""
    return (values.abs() + (1 + values.square()).sqrt()).log().copysign(values)


def _decode_start(context: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    return context[:, :channels], 2 * context[:, channels : 2 * channels] + TYPICAL_LOG_SD


def _resize_field(field: Tensor, grid: tuple[int, ...]) -> Tensor:
    if field.shape[2:] == grid:
        return field
    shrinks = any(length > expected for length, expected in zip(field.shape[2:], grid, strict=True))
    mode = "area" if shrinks else ("linear", "bilinear", "trilinear")[len(grid) - 1]
    return F.interpolate(field, grid, mode=mode)
