"""Summaries of a field as a vector."""

import math

import torch
from torch import Tensor, nn

from twistflow.nn.layers import CONVOLUTIONS

MAX_COARSEST_CELLS = 16


class Encoder(nn.Module):
    """Maps a field (n, channels, *grid) to (n, outputs), by strided convolutions.

    The coarsest cells are flattened, which keeps a feature's position. Each level's spatial
    average gives its amount.
    """

    def __init__(self, layout: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        channels, *grid = layout
        convolution, kernel = CONVOLUTIONS[len(grid)], 5 if len(grid) == 1 else 3
        self.levels = nn.ModuleList()
        average_count = 0
        while not self.levels or math.prod(grid) > MAX_COARSEST_CELLS:
            width = min(16 * 2 ** len(self.levels), 48)
            layer = convolution(channels, width, kernel, stride=2, padding=kernel // 2)
            nn.init.kaiming_uniform_(layer.weight)
            self.levels.append(nn.Sequential(layer, nn.SiLU()))
            channels, grid = width, [math.ceil(length / 2) for length in grid]
            average_count += width
        self.last = nn.Linear(channels * math.prod(grid) + average_count, outputs)

    def forward(self, field: Tensor) -> Tensor:
        averages = []
        for level in self.levels:
            field = level(field)
            averages.append(field.flatten(2).mean(dim=2))
        return self.last(torch.cat([field.flatten(1), *averages], dim=1))
