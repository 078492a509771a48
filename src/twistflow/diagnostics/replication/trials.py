"""Statistics for a set of exchangeable trials."""

import math
from collections.abc import Iterator
from itertools import combinations
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.diagnostics.replication.comparison import (
    BAND_LEVELS,
    Comparison,
    compute_quantiles,
    is_integer_valued,
)
from twistflow.diagnostics.replication.discrepancies import Discrepancy, StatisticBatch
from twistflow.spaces.masked import Trials

QUANTILE_LEVELS = (0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95)
MAX_CORRELATED_VARIABLE_COUNT = 8


class TrialComparison(Comparison):
    """Trials (variables, n). A variable that the replicates hold fixed is a covariate."""

    @classmethod
    def from_rows(cls, space: Trials, rows: Array, columns: Array, tolerance: float) -> Self:
        """Give each replicate in `rows` the observation's number of trials, and its gaps."""
        sets = space.to_sets(rows)
        is_present = ~np.isnan(sets).all(axis=1)
        sizes, trials = is_present.sum(axis=1), np.moveaxis(sets, 1, 0)[:, is_present]
        # A replicate with too few trials continues into the next.
        indices = (sizes.cumsum() - sizes)[:, None] + np.arange(sizes[0])
        indices[1:] = sizes[0] + (indices[1:] - sizes[0]) % max(sizes[1:].sum(), 1)
        values = np.moveaxis(trials.take(indices, axis=1, mode="wrap"), 0, 1).astype(np.float64)
        is_complete = ~np.isnan(values[1:]).any(axis=(0, 2))
        values[:, np.isnan(values[0]) & is_complete[:, None]] = np.nan
        if tolerance:  # a learned likelihood may draw counts as fractions
            is_count = is_integer_valued(values[0], axis=1)
            values[:, is_count] = values[:, is_count].round()
        return cls(space, values, space.to_sets(columns[None])[0][:, is_present[0]], tolerance)

    def compute_statistics(self) -> Iterator[StatisticBatch]:
        if not self.columns.size:
            return
        values, names = torch.from_numpy(self.values), self.space.names
        mean = values.nanmean(dim=2, keepdim=True)
        sd = (values - mean).square().nanmean(dim=2, keepdim=True).sqrt()
        is_covariate = self.is_fixed.all(axis=1)
        for index in np.flatnonzero(~is_covariate).tolist():
            yield from self._compare_variable(index, mean[:, index, 0], sd[:, index, 0])
        scores = ((values - mean) / sd).nan_to_num()
        for first, second in combinations(range(len(names))[:MAX_CORRELATED_VARIABLE_COUNT], 2):
            if not (is_covariate[first] and is_covariate[second]):
                name = f"the correlation of {names[first]} and {names[second]}"
                correlation = (scores[:, first] * scores[:, second]).mean(dim=1)
                tolerance = self.tolerance / 2, self.tolerance / 2
                yield self._create_batch("summaries", {name: correlation}, tolerance)

    def _compare_variable(self, index: int, mean: Tensor, sd: Tensor) -> Iterator[StatisticBatch]:
        name, values = self.space.names[index], self.values[:, index]
        tolerance = self.tolerance * float(sd[1:].nanmedian())
        minimum, *quantiles, maximum = torch.from_numpy(
            compute_quantiles(values.T, (0, *QUANTILE_LEVELS, 1))
        )
        summaries = {f"the mean of {name}": mean, f"the sd of {name}": sd}
        is_count = is_integer_valued(values[0])
        if not is_count:  # a count's quantiles are too coarse
            for level, quantile in zip(QUANTILE_LEVELS, quantiles, strict=True):
                summaries[f"the {level:.0%} quantile of {name}"] = quantile
        yield self._create_batch("summaries", summaries, (tolerance, tolerance))

        step = 1.0 if is_count else 0.0
        outward = tolerance + step
        # A learned likelihood's tails may extend beyond a hard edge of the real trials.
        inward = math.inf if self.tolerance else step
        for label, extreme, sides in (
            (f"the minimum of {name}", minimum, (outward, inward)),
            (f"the maximum of {name}", maximum, (inward, outward)),
        ):
            trial = self.columns[index][values[0] == float(extreme[0])][:1]
            yield self._create_batch("extremes", {label: extreme}, sides, trial)

    def _create_batch(
        self,
        family: str,
        statistics: dict[str, Tensor],
        tolerance: tuple[float, float],
        trial: Array | None = None,
    ) -> StatisticBatch:
        """`statistics` are each (1 + R,). `trial` holds the column to mark, if there is one."""

        def describe_statistic(index: int, score: float) -> Discrepancy:
            name, values = list(statistics.items())[index]
            low, high = compute_quantiles(values[1:].numpy(), (BAND_LEVELS[0], BAND_LEVELS[-1]))
            what = f"is {values[0]:.3g}, where 95% of the replicates have {low:.3g} to {high:.3g}"
            return Discrepancy(name, what, np.zeros(0, int) if trial is None else trial)

        values = torch.stack(list(statistics.values()), dim=1)
        return StatisticBatch(family, values, self.columns, describe_statistic, tolerance)
