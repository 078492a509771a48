"""Features of the entries before each position. They do not depend on x."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from twistflow.arrays import Array
from twistflow.likelihood.random_effects import list_products
from twistflow.spaces.groups import rank_records

# Of the moving averages. The first gives the previous value, and the last the running mean.
DECAYS = (0.0, 0.5, 0.75, 0.875, 0.95, 0.98, 1.0)
PRIOR_WEIGHT = 1e-3  # of a standard normal, which stands in for an empty past
MAX_LAG, MAX_LAGGED_VALUES = 5, 16
MIN_INCREMENT = 1e-4  # in encoded units


def list_lags(grid: tuple[int, ...], channel_count: int) -> list[int]:
    """Return the offsets of the earlier positions that an entry is regressed on."""
    if math.prod(grid) == 1:
        return []
    if len(grid) == 1:
        lag_count = min(MAX_LAG, max(MAX_LAGGED_VALUES // channel_count, 1), grid[0] - 1)
        return list(range(1, lag_count + 1))
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    return sorted({*strides, max(grid[-1] - 1, 1), grid[-1] + 1})


@dataclass(frozen=True)
class History:
    """Which features of the past a block has.

    Attributes:
        lags: Empty if its entries are independent, and there are then no features.
        timed_count: The number of leading channels, such as times, whose increment is a feature.
        regressors: None, unless the block is groups end to end with an absent record after each.
            The past is then that of the group, and these channels have random slopes.
    """

    lags: list[int]
    timed_count: int = 0
    regressors: tuple[int, ...] | None = None

    @property
    def sum_count(self) -> int:
        """The number of last features that are sums of `list_products`."""
        return 0 if self.regressors is None else 2 + len(self.regressors)

    @property
    def feature_count(self) -> int:
        """Of one channel."""
        if not self.lags:
            return 0
        return len(self.lags) + 2 * len(DECAYS) + 2 + bool(self.timed_count) + self.sum_count

    def compute_features(
        self, values: Tensor, state: "State | None" = None
    ) -> tuple[Tensor, "State"]:
        """Return the features (F, n, C, G, T) of encoded `values` (n, C, G, T), and the new state.

        The features of a position are its lags (NaN if missing), the moving means, the moving
        variances, the running sum, the weight of the recent entries that are present, and then any
        log increment and sums. `state` continues from earlier values.
        """
        length, start, filled = values.shape[3], max(self.lags), values.nan_to_num()
        if state is None:
            recent = torch.full((*values.shape[:3], start), math.nan)
            state = State(recent, [np.zeros(1)] * (len(DECAYS) + 1))
        padded = torch.cat([state.recent, values], dim=3)
        lagged = [padded[..., start - lag : start - lag + length] for lag in self.lags]
        ranks = None
        if self.regressors is not None:
            is_present = padded.isfinite().any(dim=1, keepdim=True)
            ranks = rank_records(F.pad(is_present, (0, 1)).numpy())[..., start:]
            for index, lag in enumerate(self.lags):
                is_outside = torch.from_numpy(ranks[..., :-1] < lag)
                lagged[index] = lagged[index].masked_fill(is_outside, math.nan)
            # A group that began before `values` keeps the sums in `state`.
            ranks = np.where(ranks > np.arange(length + 1), -1, ranks)
            ranks[..., 0] = -1

        powers = torch.stack([values.isfinite(), filled.double(), filled.double().square()])
        means, variances, carried = [], [], []
        for decay, initial in zip(DECAYS, state.sums, strict=False):
            (weight, total, squares), last = _sum_earlier(powers, decay, initial, ranks)
            prior_weight = PRIOR_WEIGHT * (weight == 0)
            means.append(total / (weight + prior_weight))
            spread = (squares - means[-1] * total).clamp(min=0)
            variances.append((spread + prior_weight) / weight.clamp(PRIOR_WEIGHT))
            carried.append(last)
            if decay == DECAYS[1]:
                presence = weight / 2
        features = [*lagged, *means, *variances, total / (weight + 16).sqrt(), presence]
        if self.timed_count:
            increments = ((values - lagged[0]).abs() + MIN_INCREMENT).log() / 2 + 1
            increments[:, self.timed_count :] = 0
            features.append(increments)
        if self.regressors is not None:
            products = list_products(values, self.regressors).double()
            sums, last = _sum_earlier(products, 1.0, state.sums[-1], ranks)
            features, carried = [*features, *sums], [*carried, last]
        return torch.stack([one.float() for one in features]), State(padded[..., -start:], carried)


class State(NamedTuple):
    """The last max(lags) values of some series, and each of their sums after the last position."""

    recent: Tensor
    sums: list[Array]


def _sum_earlier(
    terms: Tensor, decay: float, initial: Array, ranks: Array | None
) -> tuple[Tensor, Array]:
    """Return the decayed sums of `terms` (..., T) before each position, and after the last one.

    The sums start from `initial` (..., 1). Where `ranks` (..., T + 1) is not negative, they cover
    only that many earlier positions.
    """
    from scipy.signal import lfilter

    initial = np.broadcast_to(initial, (*terms.shape[:-1], 1))
    if terms.shape[-1] == 1:  # as in sampling: `lfilter` has a large overhead for each row
        parts = initial, decay * initial + terms.numpy()
    else:
        parts = lfilter([0.0, 1.0], [1.0, -decay], terms.numpy(), zi=initial)
    sums = np.concatenate(parts, axis=-1)
    if ranks is not None:
        counts = ranks.clip(min=0)[None]
        at_start = np.take_along_axis(sums, np.arange(ranks.shape[-1]) - counts, axis=-1)
        sums -= at_start * (decay**counts * (ranks >= 0))
        sums *= np.abs(sums) > 1e-12
    return torch.from_numpy(sums[..., :-1]), sums[..., -1:]
