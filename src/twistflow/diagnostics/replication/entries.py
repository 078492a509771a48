"""Statistics for the parts of y that have a fixed size: variables, curves and images."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from twistflow.arrays import Array
from twistflow.diagnostics.replication.comparison import (
    BAND_LEVELS,
    Comparison,
    compute_quantiles,
    is_integer_valued,
)
from twistflow.diagnostics.replication.discrepancies import (
    Discrepancy,
    StatisticBatch,
    compute_standard_scores,
)

MIN_CURVE_LENGTH = 8
NEIGHBOR_COUNT = 3  # on each side of a curve's entry
NOISE_TOLERANCE = 0.1  # relative to the replicates' noise level
HUBER_STEP_COUNT = 5
HUBER_THRESHOLD = 1.5
MAX_SCORE = 8  # scores are clipped to this in moment estimates
RIDGE = 0.02


@dataclass(frozen=True, eq=False)
class VariableComparison(Comparison):
    """A few variables (1, M), each compared marginally and given the others.

    `x` (R, D) holds the draw that each replicate was simulated from, in model units.
    """

    x: Tensor

    @cached_property
    def band(self) -> Array:
        return compute_quantiles(self.values[1:], BAND_LEVELS)

    @cached_property
    def scores(self) -> Tensor:
        """The standard score of each entry, or of its logarithm if it is positive and skewed."""
        low, _, median, _, high = self.band
        values = np.where(np.isnan(self.values[0]), np.nan, self.values.astype(np.float64))
        # The floor on the sd keeps rounding errors and rare counts from being discrepancies.
        is_count = is_integer_valued(values)
        floor = np.where(is_count, 0.5, np.nan_to_num(np.spacing(np.abs(median))) * 8)
        use_log = ~(values <= 0).any(axis=0) & ~is_count & (high - median > 2 * (median - low))
        use_log &= ~self.is_fixed
        values[:, use_log] = np.log(values[:, use_log])
        floor[use_log] = 0
        scores = compute_standard_scores(torch.from_numpy(values), torch.from_numpy(floor))
        return scores.float() * torch.from_numpy(~self.is_fixed)

    def compute_statistics(self) -> Iterator[StatisticBatch]:
        for channel, residuals in enumerate(self._project_out_x().unbind(dim=1)):
            yield self._compare_windows(channel, self.scores[:, channel], "the replicates")
            yield from self._compare_residuals(channel, residuals)

    def _compare_residuals(self, channel: int, residuals: Tensor) -> Iterator[StatisticBatch]:
        if residuals[0].numel() > 1:
            conditional = self._condition_on_others(residuals)
            yield self._compare_windows(channel, conditional, "what the rest of y implies")
            yield self._compare_rms(channel, conditional)

    def _compare_windows(
        self,
        channel: int,
        values: Tensor,
        reference: str,
        width: int = 1,
        stride: int = 1,
        entry_sd: float = 0.0,
    ) -> StatisticBatch:
        """`values` (1 + R, *grid) are single entries, or means of windows of `width`."""
        columns, grid = self.columns[channel], values.shape[1:]
        observed = values[0].flatten().clone()
        # Regressing out x can leave a long window almost no variance, so that one outlier gives it
        # a huge score. Its priority is at most the score that independent entries would give it.
        independent_sd = entry_sd / width ** (len(grid) / 2)

        def describe_window(index: int, score: float) -> Discrepancy:
            start = stride * np.array(np.unravel_index(index, grid))
            size = abs(score if width == 1 else float(observed[index]))
            what = f"is {size:.1f} sd {'above' if score > 0 else 'below'} {reference}"
            inside = columns[tuple(slice(first, first + width) for first in start)]
            where = self._describe_window(channel, start, width)
            max_priority = size / independent_sd if independent_sd else math.inf
            return Discrepancy(where, what, inside.ravel(), max_priority=max_priority)

        if width == 1:
            return StatisticBatch("entries", values.flatten(1), columns, describe_window)
        tolerance = self.tolerance, self.tolerance
        return StatisticBatch("windows", values.flatten(1), columns, describe_window, tolerance)

    def _compare_rms(self, channel: int, values: Tensor) -> StatisticBatch:
        """Test for a misfit that is too diffuse to show in any one window."""
        rms, columns = _compute_rms(values), self.columns[channel]
        what = "deviates from the replicates throughout"
        discrepancy = Discrepancy(self._describe_channel(channel), what, columns.ravel())
        median = float(rms[1:].median())
        above = max(NOISE_TOLERANCE * median, math.hypot(median, self.tolerance) - median)
        return StatisticBatch("diffuse", rms, columns, lambda *_: discrepancy, (math.inf, above))

    def _project_out_x(self) -> Tensor:
        """Return the scores minus their robust regression on x, if x is small relative to y.

        The draws absorb part of a misfit, and their spread would hide more of it.
        """
        scores = self.scores.flatten(1)
        replicate_count, size = self.x.shape
        if size > min(int((scores[0] != 0).sum()) / 3, replicate_count / 20):
            return self.scores
        slopes = (self.x - self.x.mean(dim=0)).T @ scores[1:].clamp(-MAX_SCORE, MAX_SCORE)
        basis = torch.linalg.qr(slopes.T).Q * scores.any(dim=0)[:, None]
        for _ in range(HUBER_STEP_COUNT):
            scores = scores - scores.clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD) @ basis @ basis.T
        return scores.view_as(self.scores)

    def _condition_on_others(self, scores: Tensor) -> Tensor:
        """Return the standardised residual of each entry, given all the others."""
        scores = scores.double()
        covariance = scores[1:].clamp(-MAX_SCORE, MAX_SCORE).T.cov().view(scores.shape[1], -1)
        precision = torch.linalg.inv(covariance + RIDGE * torch.eye(len(covariance)))
        return (scores @ precision / precision.diagonal().sqrt()).float()

    def _describe_window(self, channel: int, start: Array, width: int) -> str:
        return self.space.names[start[0]]

    def _describe_channel(self, channel: int) -> str:
        if self.space.grid or self.space.trial_width:
            return self.space.names[channel]
        label = self.space.label
        return f"{label} (channel {channel})" if len(self.columns) > 1 else label


class CurveComparison(VariableComparison):
    """Ordered values (C, T). The noise level and windows of every size are compared too."""

    def _compare_residuals(self, channel: int, residuals: Tensor) -> Iterator[StatisticBatch]:
        yield from super()._compare_residuals(channel, residuals)
        grid = residuals.shape[1:]
        if grid[-1] >= MIN_CURVE_LENGTH:
            yield self._compare_noise(channel)
        pool = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[len(grid) - 1]
        entry_sd = float(_compute_rms(residuals[1:]).median())
        for exponent in range(1, min(grid).bit_length()):
            width = 2**exponent
            stride = max(width // 4, 1)
            means = pool(residuals[:, None], width, stride)[:, 0]
            yield self._compare_windows(
                channel, means, "the replicates, on average", width, stride, entry_sd
            )
            yield self._compare_rms(channel, means)

    def _compare_noise(self, channel: int) -> StatisticBatch:
        """Compare the differences between neighbours, to which a smooth misfit adds little."""
        steps, columns = self.scores[:, channel].diff(), self.columns[channel]
        median = _compute_rms(steps[1:]).median().clamp(min=1e-6)
        rms = _compute_rms((steps / median).clamp(-4, 4))
        is_present = steps[0] != 0
        observed, replicated = steps[0, is_present].abs(), steps[1:20, is_present].abs()
        robust_mean = observed.minimum(5 * observed.median()).mean()
        ratio = float((robust_mean / replicated.mean()).nan_to_num())
        what = f"is {ratio:.2g} times as noisy as the replicates"
        discrepancy = Discrepancy(self._describe_channel(channel), what, columns.ravel(), ratio)
        # The draws were fitted to y. If noise is a fraction ν of the replicates' variance, then y
        # has a relative variance of 2ν − 1. Consecutive replicates share a draw, which gives ν.
        noise_variance = (steps[1:-1:2] - steps[2::2]).square().mean() / 2
        noise_fraction = noise_variance / steps[1:].square().mean()
        expected = float((2 * noise_fraction - 1).nan_to_num().clamp(0, 1)) ** 0.5
        tolerance = 1 - (1 - NOISE_TOLERANCE) * expected, NOISE_TOLERANCE
        return StatisticBatch("noise", rms, columns, lambda *_: discrepancy, tolerance)

    def _condition_on_others(self, scores: Tensor) -> Tensor:
        """Return the residual of a regression on the neighbours, which whitens correlated noise."""
        radius = NEIGHBOR_COUNT if scores.ndim == 2 else 1
        padded = functional.pad(scores, [radius, radius] * (scores.ndim - 1))
        inner = [slice(None), *(slice(radius, radius + size) for size in scores.shape[1:])]
        neighbors = [
            padded[(*inner[:axis], slice(start, start + scores.shape[axis]), *inner[axis + 1 :])]
            for axis in range(1, scores.ndim)
            for start in range(2 * radius + 1)
            if start != radius
        ]
        rows = slice(1, 3 + 2**18 // scores[0].numel())
        sample = torch.stack([values[rows].flatten() for values in (scores, *neighbors)])
        sample = sample.clamp(-MAX_SCORE, MAX_SCORE)
        moments = sample @ sample.T / sample.shape[1]
        ridge = RIDGE * torch.eye(len(neighbors))
        weights = torch.linalg.solve(moments[1:, 1:] + ridge, moments[1:, 0])
        predicted = sum(weight * values for weight, values in zip(weights, neighbors, strict=True))
        return (scores - predicted) * torch.from_numpy(~np.isnan(self.values[0]).all(axis=0))

    def _describe_window(self, channel: int, start: Array, width: int) -> str:
        if self.space.named and not (self.space.grid or self.space.trial_width):
            names = self.space.names[start[0] : start[0] + width]
            return f"{names[0]} to {names[-1]}" if width > 1 else names[0]
        index = ", ".join(
            f"{first}:{first + width}" if width > 1 else f"{first}" for first in start
        )
        return f"{self._describe_channel(channel)}[{index}]"


class ImageComparison(CurveComparison):
    """Values (C, *grid) on a grid of two or three axes."""


def _compute_rms(values: Tensor) -> Tensor:
    return values.flatten(1).square().mean(dim=1, keepdim=True).sqrt()
