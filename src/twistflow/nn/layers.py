"""Small layers that the networks share."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _SmallGridPadding(nn.modules.conv._ConvNd):
    """Where the grid is smaller than the kernel, PyTorch's bfloat16 convolutions on a CPU take the
    weights' gradient from uninitialised memory. They are right if the padding is done beforehand.
    """

    def forward(self, field: Tensor) -> Tensor:
        padding, rank = int(self.padding[0]), field.ndim - 2
        if min(field.shape[2:]) < self.kernel_size[0]:
            field, padding = F.pad(field, [padding] * 2 * rank), 0
        convolve = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
        return convolve(field, self.weight, self.bias, self.stride, padding)


class Conv1d(_SmallGridPadding, nn.Conv1d): ...


class Conv2d(_SmallGridPadding, nn.Conv2d): ...


class Conv3d(_SmallGridPadding, nn.Conv3d): ...


CONVOLUTIONS = {1: Conv1d, 2: Conv2d, 3: Conv3d}


class TimeFeatures(nn.Module):
    """Each time in [0, 1], with its sines and cosines at frequencies from 1 to `max_frequency`."""

    frequencies: Tensor

    def __init__(self, count: int, max_frequency: float) -> None:
        super().__init__()
        self.register_buffer(
            "frequencies", torch.logspace(0, math.log10(max_frequency), count, device="cpu")
        )
        self.size = 2 * (2 * count + 1)

    def forward(self, times: Tensor) -> Tensor:
        angles = (times[..., None] * self.frequencies).flatten(1)
        return torch.cat([2 * times - 1, angles.sin(), angles.cos()], dim=1)


def encode_noise_ratio(ratio: Tensor) -> Tensor:
    """Return a noise-to-signal `ratio` from 50 to 0.0005 as a time input in about [0, 1]."""
    return (4 - ratio.log()) / 11.5


def decode_noise_ratio(time: Tensor) -> Tensor:
    """The inverse of `encode_noise_ratio`."""
    return (4 - 11.5 * time).exp()


def initialize_to_zero[Layer: nn.Module](layer: Layer) -> Layer:
    """Return `layer`, with all its parameters set to zero."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def is_frozen_at_zero(layer: nn.Module) -> bool:
    """Return whether all parameters of `layer` are zero, and none is trainable."""
    return not any(parameter.requires_grad or parameter.any() for parameter in layer.parameters())


def fold_patches(field: Tensor, patch: int) -> Tensor:
    """Return (n, C, *grid) as (n, C × patch^rank, *⌈grid / patch⌉), channels last in memory."""
    rank = field.ndim - 2
    field = F.pad(field, [side for n in reversed(field.shape[2:]) for side in (0, -n % patch)])
    split = field.reshape(
        *field.shape[:2], *[m for n in field.shape[2:] for m in (n // patch, patch)]
    )
    grid_axes, patch_axes = range(2, 2 * rank + 2, 2), range(3, 2 * rank + 2, 2)
    return (
        split.permute(0, *grid_axes, 1, *patch_axes).flatten(rank + 1).contiguous().movedim(-1, 1)
    )


def unfold_patches(folded: Tensor, patch: int, grid: Sequence[int]) -> Tensor:
    """The inverse of `fold_patches`."""
    rank = len(grid)
    split = folded.unflatten(1, (-1, *[patch] * rank))
    order = [axis for i in range(rank) for axis in (2 + rank + i, 2 + i)]
    field = split.permute(0, 1, *order).reshape(
        *split.shape[:2], *[n * patch for n in folded.shape[2:]]
    )
    return field[:, :, *map(slice, grid)]


def normalize_groups(hidden: Tensor) -> Tensor:
    """Return `hidden` (..., W), normalised in groups of 16 units.

    Unlike one norm of all units, it lets a network divide one feature by another's size.
    """
    return F.layer_norm(hidden.reshape(-1, 16), (16,)).view_as(hidden)


def saturate(values: Tensor) -> Tensor:
    """Return values that saturate at ±12, and are nearly unchanged within ±3."""
    return values * (1 + values.square() / 144).rsqrt()
