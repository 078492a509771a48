"""Means and sds: of values that come a block at a time, and of two samples to compare."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array

WINSOR_LEVELS = (0.01, 0.99)


class RunningMoments:
    """Over the first axis, by Chan's update, which a large offset does not spoil.

    The sd of complex values is the root of E|x − mean|².
    """

    def __init__(self) -> None:
        self.count = 0
        self.mean: Any = 0.0
        self._squares: Any = 0.0

    def add(self, block: Array) -> None:
        mean = block.mean(axis=0, dtype=np.result_type(block.dtype, np.float64))
        shift, total = mean - self.mean, self.count + len(block)
        between = np.abs(shift) ** 2 * (self.count * len(block) / total)
        self._squares = self._squares + (np.abs(block - mean) ** 2).sum(axis=0) + between
        self.mean, self.count = self.mean + shift * (len(block) / total), total

    @property
    def sd(self) -> Array:
        return np.sqrt(self._squares / max(self.count - 1, 1))


def compute_error_size(shift: Any, width_ratio: Any, limits: tuple[float, float]) -> Tensor:
    """Return the larger of two errors, each as a multiple of its limit: (shift, width ratio)."""
    shift, width_ratio = torch.as_tensor(shift), torch.as_tensor(width_ratio)
    return (shift.abs() / limits[0]).maximum(width_ratio.log().abs() / math.log(limits[1]))


def compare_moments(draws: Array, reference: Array) -> tuple[Array, Array]:
    """Return each column's ratio of sds, and its difference of means in the sds of `reference`.

    Both samples (n, D) are winsorised, so that heavy tails do not dominate.
    """
    draws, reference = (
        np.clip(rows, *np.quantile(rows, WINSOR_LEVELS, axis=0)).astype(float)
        for rows in (draws, reference)
    )
    sd, reference_sd = (rows.std(axis=0).clip(min=1e-150) for rows in (draws, reference))
    return sd / reference_sd, (draws.mean(axis=0) - reference.mean(axis=0)) / reference_sd
