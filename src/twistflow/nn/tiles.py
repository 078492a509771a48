"""Applying a network to a field that is larger than those it was trained on."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from twistflow.chunks import make_chunks

MIN_OVERLAP = 1 / 3  # of a tile's side
VALUES_PER_CELL = 8  # that the network holds at a time, for the chunk size


def apply_in_tiles(
    network: Callable[[Tensor], Tensor], field: Tensor, tile: tuple[int, ...]
) -> Tensor:
    """Return `network`'s output (n, K, *grid) for `field` (n, C, *grid), from overlapping tiles.

    Each cell gets a mean of the tiles that cover it, with weights that fall smoothly to 0 at a
    tile's edges. A flow is blended at every step, which leaves no seam in a draw.
    """
    grid = field.shape[2:]
    if grid == tile:
        return network(field)
    window = field.new_ones(())
    for side in tile:
        positions = torch.arange(side, device=field.device) + 0.5
        ramp = (positions.minimum(side - positions) / (MIN_OVERLAP * side)).clamp(max=1)
        window = window[..., None] * (ramp * math.pi / 2).sin().square()
    regions = list(itertools.product(*map(compute_tile_slices, grid, tile)))
    total_weight, result = field.new_zeros(grid), None
    for chunk in make_chunks(len(regions), VALUES_PER_CELL * len(field) * math.prod(tile)):
        outputs = network(torch.cat([field[:, :, *region] for region in regions[chunk]])) * window
        result = field.new_zeros(len(field), outputs.shape[1], *grid) if result is None else result
        for region, output in zip(regions[chunk], outputs.split(len(field)), strict=True):
            result[:, :, *region] += output
            total_weight[region] += window
    assert result is not None
    return result / total_weight


def compute_tile_slices(length: int, side: int) -> list[slice]:
    """Return evenly spaced slices of `side` cells that cover an axis of `length` cells."""
    interval_count = math.ceil((length - side) / max(side - round(MIN_OVERLAP * side), 1))
    starts = (
        round(index * (length - side) / max(interval_count, 1))
        for index in range(interval_count + 1)
    )
    return [slice(start, start + side) for start in starts]


class TiledNetwork(nn.Module):
    """A `FieldNetwork`, whose context is on its inputs grid, for fields on the larger `grid`."""

    encoder = None

    def __init__(self, inner: nn.Module, tile: tuple[int, ...], grid: tuple[int, ...]) -> None:
        super().__init__()
        self.inner, self.tile, self.grid = inner, tile, grid

    def forward(self, features: Tensor, context: Tensor, times: Tensor) -> Tensor:
        """`times` are one row, as in a solve."""
        fields = [rows.unflatten(1, (-1, *self.grid)) for rows in (features, context)]

        def predict_tiles(tiles: Tensor) -> Tensor:
            inputs = tiles.split([field.shape[1] for field in fields], dim=1)
            output = self.inner(*(part.flatten(1) for part in inputs), times)
            return output.unflatten(1, (-1, *self.tile)).float()

        return apply_in_tiles(predict_tiles, torch.cat(fields, dim=1), self.tile).flatten(1)
