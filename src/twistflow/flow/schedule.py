"""The time schedule of a branch."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.flow.spectral import GaussianFit

WIDTH_COUNT = 8


@dataclass(frozen=True)
class TimeSchedule:
    """The distribution of flow times a in training, and the solver's grid, as a quantile function.

    Both are dense where the signal-to-noise ratio a / (1 − a) crosses the data's scales.
    A direction of width w (its sd over the noise's) is half resolved at a = 1 / (1 + w). Progress
    is shared equally among `widths`, and `power` > 1 shifts it toward the clean end, where features
    narrower than the Gaussian fit appear. The default is uniform, as in the paper.
    """

    widths: tuple[float, ...] = (1.0,)
    power: float = 1.0

    @classmethod
    def from_gaussian(cls, fit: GaussianFit, sigma: float, weight_power: int) -> "TimeSchedule":
        """Return the schedule for the fit's principal axes, each weighted by sd^`weight_power`."""
        sd = fit.axis_variances.sqrt().cpu().numpy()
        levels = (np.arange(WIDTH_COUNT) + 0.5) / WIDTH_COUNT
        weights = sd**weight_power
        widths = np.quantile(sd, levels, weights=weights, method="inverted_cdf") / sigma
        return cls(tuple(map(float, np.maximum(widths, 1e-3))), power=2.0)

    @property
    def is_uniform(self) -> bool:
        return self == TimeSchedule()

    def compute_time(self, progress: Tensor) -> Tensor:
        if self.is_uniform:
            return progress
        return torch.from_numpy(
            np.interp(1 - (1 - progress.numpy()) ** self.power, *self._quantile_table)
        )

    @cached_property
    def _quantile_table(self) -> tuple[Array, Array]:
        """The fraction of the widths that is resolved, and the times at which it is."""
        odds = np.logspace(-5, 9, 1024)
        resolved = np.mean([odds * width / (odds * width + 1) for width in self.widths], axis=0)
        return np.r_[0, resolved, 1], np.r_[0, odds / (1 + odds), 1]

    def compute_twisted_time(self, progress: Tensor) -> Tensor:
        """Return the time t on a twisted route, where y changes fastest at first and x at last."""
        return progress if self.is_uniform else (1 - torch.cos(torch.pi * progress)) / 2
