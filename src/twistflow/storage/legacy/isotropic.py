"""The preconditioner of a field whose stored fit is of low rank, with white noise."""

import torch
from torch import Tensor

from twistflow.flow.preconditioners import (
    ALL_ROWS,
    MAX_SCALE_RATIO,
    GaussianFrame,
    GaussianPreconditioner,
    Index,
    NoiseLevel,
)


class IsotropicPreconditioner(GaussianPreconditioner):
    """The network's output has one scale in all directions."""

    def create_frame(
        self, context: Tensor, level: NoiseLevel, index: Index = ALL_ROWS
    ) -> GaussianFrame:
        mean, variance = self._condition(context, level)
        return IsotropicFrame(self, mean[index], variance)


class IsotropicFrame(GaussianFrame):
    def compute_slope(self, output: Tensor, level: NoiseLevel) -> Tensor:
        scale = self._compute_output_scale(level)
        ratio = scale * self._compute_marginal_sd(level) / self.variance.sqrt()
        return self.to_coordinates(output) * ratio.clamp(max=MAX_SCALE_RATIO)

    def _compute_output_scale(self, level: NoiseLevel) -> Tensor:
        size, rank = self.basis.shape
        variance = self._compute_residual_variance(level)
        total = variance[:, :rank].sum(dim=1) + (size - rank) * variance[:, -1]
        return torch.sqrt(total[:, None] / size)
