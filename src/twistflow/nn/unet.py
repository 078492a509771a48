"""A U-Net for 1-D, 2-D and 3-D fields of any size."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twistflow.nn.layers import CONVOLUTIONS, fold_patches, initialize_to_zero, unfold_patches

MAX_ATTENTION_CELLS = 256  # a coarsest level with at most this many cells has attention
MAX_ATTENTION_BATCH_SIZE = 2**15  # CUDA's fused kernels take at most 65,535 examples


class UNet(nn.Module):
    """Maps (n, inputs, *grid) and an embedding (n or 1, 4 × width) to (n, outputs, *grid).

    Level i has width × multipliers[i] channels, on a grid half as fine as the level before. The
    first works on patches of `patch` cells a side folded into channels, which is much cheaper.

    With several blocks per level it has DDPM's layout, as the paper's has: a convolution after each
    change of grid, and one more block on the way up. With one block it does without both.

    A `local` one has no normalisation and no attention, so that a cell depends only on its
    neighbourhood.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        grid: tuple[int, ...],
        width: int,
        multipliers: tuple[int, ...],
        blocks: int,
        patch: int,
        local: bool = False,
    ) -> None:
        super().__init__()
        self.patch = patch
        rank, convolution = len(grid), CONVOLUTIONS[len(grid)]
        widths = [width * multiplier for multiplier in multipliers]
        coarsest_cells = math.prod(math.ceil(n / patch / 2 ** (len(widths) - 1)) for n in grid)

        def build_block(in_channels: int, out_channels: int) -> _UNetBlock:
            return _UNetBlock(rank, in_channels, out_channels, embedding=4 * width, local=local)

        self.first = convolution(inputs * patch**rank, widths[0], 3, padding=1)
        self.is_ddpm = blocks > 1
        self.down, self.up, self.halved, self.doubled = (nn.ModuleList() for _ in range(4))

        def build_resampling_layer(channels: int, resampled: bool) -> nn.Module:
            return (
                convolution(channels, channels, 3, padding=1)
                if self.is_ddpm and resampled
                else nn.Identity()
            )

        channels, skips = widths[0], []
        for depth, out_channels in enumerate(widths):
            sizes = [channels] + [out_channels] * blocks
            self.halved.append(build_resampling_layer(channels, depth > 0))
            self.down.append(
                nn.ModuleList(itertools.starmap(build_block, itertools.pairwise(sizes)))
            )
            skips += sizes if self.is_ddpm else sizes[1:]
            channels = out_channels
        has_attention = coarsest_cells <= MAX_ATTENTION_CELLS and not local
        self.attention = _Attention(channels) if has_attention else nn.Identity()
        self.middle = nn.ModuleList(build_block(channels, channels) for _ in range(blocks))
        for height, out_channels in enumerate(reversed(widths)):
            level = nn.ModuleList()
            self.doubled.append(build_resampling_layer(channels, height > 0))
            for _ in range(blocks + 1 if self.is_ddpm else blocks):
                level.append(build_block(channels + skips.pop(), out_channels))
                channels = out_channels
            self.up.append(level)
        self.last = initialize_to_zero(convolution(channels, outputs * patch**rank, 3, padding=1))

    def forward(self, field: Tensor, embedding: Tensor) -> Tensor:
        hidden, skips = self.first(fold_patches(field, self.patch)).float(), []
        for depth, level in enumerate(self.down):
            if depth:
                hidden = self.halved[depth](_downsample_grid(hidden)).float()
            if self.is_ddpm:
                skips.append(hidden)
            for block in level:  # type: ignore[attr-defined]
                hidden = block(hidden, embedding)
                skips.append(hidden)
        hidden = self.attention(hidden)
        for block in self.middle:
            hidden = block(hidden, embedding)
        for height, level in enumerate(self.up):
            if height:
                hidden = self.doubled[height](_upsample_grid(hidden, skips[-1].shape[2:])).float()
            for block in level:  # type: ignore[attr-defined]
                hidden = block(torch.cat([hidden, skips.pop()], dim=1), embedding)
        return unfold_patches(self.last(hidden), self.patch, field.shape[2:])


class _UNetBlock(nn.Module):
    """The residual stream stays float32: PyTorch's bfloat16 GroupNorm is very slow on CPUs."""

    def __init__(
        self, rank: int, in_channels: int, out_channels: int, embedding: int, local: bool
    ) -> None:
        super().__init__()
        convolution = CONVOLUTIONS[rank]
        self.norm = nn.Identity() if local else nn.GroupNorm(math.gcd(in_channels, 8), in_channels)
        self.inner = convolution(in_channels, out_channels, 3, padding=1, bias=False)
        self.modulation = nn.Linear(embedding, 2 * out_channels)
        self.outer = initialize_to_zero(
            convolution(out_channels, out_channels, 3, padding=1, bias=False)
        )
        self.skip = (
            convolution(in_channels, out_channels, 1, bias=False)
            if in_channels != out_channels
            else nn.Identity()
        )

    def forward(self, hidden: Tensor, embedding: Tensor) -> Tensor:
        modulation = self.modulation(embedding)
        scale, shift = modulation.view(*modulation.shape, *[1] * (hidden.ndim - 2)).chunk(2, dim=1)
        inner = torch.addcmul(shift, self.inner(F.silu(self.norm(hidden))), 1 + scale)
        return self.skip(hidden).float() + self.outer(F.silu(inner))


class _Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads = math.gcd(channels, max(channels // 64, 2))
        self.norm = nn.LayerNorm(channels)
        self.project = nn.Linear(channels, 3 * channels)
        self.last = initialize_to_zero(nn.Linear(channels, channels))

    def forward(self, hidden: Tensor) -> Tensor:
        cells = self.project(self.norm(hidden.flatten(2).mT))
        chunks = cells.unflatten(2, (3, self.heads, -1)).split(MAX_ATTENTION_BATCH_SIZE)
        attended = [
            F.scaled_dot_product_attention(*chunk.permute(2, 0, 3, 1, 4)) for chunk in chunks
        ]
        mixed = torch.cat([chunk.transpose(1, 2).flatten(2) for chunk in attended])
        return hidden + self.last(mixed).mT.unflatten(2, hidden.shape[2:])


def _downsample_grid(hidden: Tensor) -> Tensor:
    pool = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[hidden.ndim - 3]
    return pool(hidden, [min(n, 2) for n in hidden.shape[2:]], ceil_mode=True)


def _upsample_grid(hidden: Tensor, grid: torch.Size) -> Tensor:
    return F.interpolate(hidden, scale_factor=2.0)[:, :, *map(slice, grid)]
