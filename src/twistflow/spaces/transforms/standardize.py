"""Standardisation, the last transform of every space."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from twistflow.spaces.transforms.base import ScalingOptions, SpaceTransform
from twistflow.tensors import compute_quantiles

WINSORIZED_FRACTION = 0.001  # on each side


@dataclass(frozen=True)
class Standardize(SpaceTransform):
    """v = (x − centre) / scale, with both (D,)."""

    centre: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, rows: Tensor, options: ScalingOptions) -> Self:
        if not options.standardize:
            return cls(torch.zeros_like(rows[0]), torch.ones_like(rows[0]))
        return cls(*options.map_variables(rows, _compute_moments))

    def apply(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return (values - self.centre) / self.scale, -self.scale.log()

    def inverse(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.centre, values, self.scale)


def _compute_moments(values: Tensor) -> Tensor:
    """Return each column's winsorised mean and sd, (2, V). The sd of a constant is taken as 1."""
    levels = 0, WINSORIZED_FRACTION, 1 - WINSORIZED_FRACTION, 1
    minimum, low, high, maximum = compute_quantiles(values, levels)
    low, high = low.where(low < high, minimum), high.where(low < high, maximum)
    span = (high - low).where(low < high, 1.0)
    fractions = (values.clamp(low, high) - low) / span  # whose squares cannot overflow
    mean = fractions.nanmean(dim=0)
    sd = (fractions - mean).square().nanmean(dim=0).sqrt()
    return torch.stack([low + span * mean, (span * sd).where(low < high, 1.0)])
