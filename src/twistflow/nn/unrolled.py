"""An unrolled reconstruction: small U-Nets that alternate with data-consistency steps."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from twistflow.nn.architecture import NetworkSize
from twistflow.nn.fields import limit_log_sd
from twistflow.nn.network import MixedPrecisionModule
from twistflow.nn.tiles import apply_in_tiles
from twistflow.nn.unet import UNet

MEMORY_CHANNELS = 2  # channels that each stage passes to the next
INITIAL_STEP_COUNT, INITIAL_LOG_SCALE = 2, -0.7
CORRECTION_GAIN = 0.25  # the size of a stage's correction, in model units
OFFSET_GAIN = 10.0  # so that a few hundred steps can move a whole scale

ConsistencyStep = Callable[[Tensor, Tensor], Tensor]  # (x, log s) to x, as flat rows


class UnrolledNetwork(MixedPrecisionModule):
    """Stage k proposes w = x + U_k(x, the last step), and a scale s for each cell. Then

        x ← argmin ‖(y − A(x)) / sd‖² + ‖(x − w) / s‖².

    The last stage also gives the sd of the final error. The U-Nets are local, and take a field
    larger than `layout` in tiles, while each step solves for the whole field.
    """

    def __init__(self, layout: tuple[int, ...], size: NetworkSize, stages: int) -> None:
        super().__init__()
        self.channels, self.tile = layout[0], layout[1:]
        channels = 2 * self.channels + MEMORY_CHANNELS
        self.stages = nn.ModuleList(
            UNet(channels, channels + self.channels, self.tile, **size.unet_options, local=True)
            for _ in range(stages)
        )
        self.embedding = nn.Sequential(nn.Linear(1, 4 * size.width), nn.SiLU())
        self.offsets = nn.Parameter(torch.zeros(stages + 1))

    def forward(
        self, step: ConsistencyStep, log_precision: Tensor, grid: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """Return the estimate and the log of its sd, each (n, D). `log_precision` is (n,)."""
        count, embedding = len(log_precision), self.embedding(log_precision[:, None] / 3 - 1)
        x = last_update = embedding.new_zeros(count, self.channels, *grid).flatten(1)
        memory = embedding.new_zeros(count, MEMORY_CHANNELS, *grid).flatten(1)
        with torch.no_grad():
            for _ in range(INITIAL_STEP_COUNT):
                x = step(x, torch.full_like(x, INITIAL_LOG_SCALE))
        for unet, offset in zip(self.stages, self.offsets, strict=False):
            inputs = torch.cat([x, last_update / CORRECTION_GAIN, memory], dim=1)
            run_stage = partial(self._run_stage, unet, embedding)
            outputs = apply_in_tiles(run_stage, inputs.unflatten(1, (-1, *grid)), self.tile)
            sizes = [x.shape[1]] * 3 + [memory.shape[1]]
            change, log_scale, log_sd, memory_update = outputs.flatten(1).split(sizes, dim=1)
            proposal, memory = x + CORRECTION_GAIN * change, memory + memory_update
            x = step(proposal, limit_log_sd(log_scale + OFFSET_GAIN * offset + 0.5))
            last_update = x - proposal
        return x, limit_log_sd(log_sd + OFFSET_GAIN * self.offsets[-1])

    def _run_stage(self, unet: nn.Module, embedding: Tensor, tiles: Tensor) -> Tensor:
        with self._create_autocast(tiles):
            return unet(tiles, embedding.repeat(len(tiles) // len(embedding), 1)).float()
