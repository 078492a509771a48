"""What differs between the scoring of a vector and of a field."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.diagnostics.calibration.verdict import (
    Finding,
    RankScores,
    classify_field_draws,
    classify_vector_draws,
)
from twistflow.spaces.space import Space
from twistflow.stats.ensemble import compute_coverage
from twistflow.stats.images import compute_psnr, compute_ssim_map
from twistflow.stats.structure import compute_band_amplitudes, compute_shape_statistics

TILES_PER_AXIS = {1: 8, 2: 3, 3: 2}  # by the number of grid axes
MAX_CHANNEL_COUNT = 4
MIN_ERROR_COUNT = 10
MAX_IMAGE_METRIC_PAIR_COUNT = 200


class Scoring:
    """Scores a vector: each variable alone, and all of them jointly.

    Attributes:
        scored: True at the D values of x that are scored.
        names: Of the K features that are tested jointly.
    """

    default_draw_count = 99

    def __init__(self, space: Space, scored: Tensor) -> None:
        self.space = space
        self.scored = scored
        self.names = [name for name, kept in zip(space.names, scored, strict=False) if kept]

    def compute_features(self, values: Tensor) -> Tensor:
        """Return the features (..., K) of the scored `values` (..., D)."""
        return values

    def compute_structure(self, members: Array) -> dict[str, Tensor]:
        """Return the structural statistics (N, m) of flat `members` (N, m, size), by name."""
        return {}

    def classify(
        self, ranks: Tensor, features: Tensor, groups: Array, generator: torch.Generator
    ) -> Finding:
        """Return the verdict from the `ranks` (N, D) and the members' `features` (N, 1 + n, K)."""
        return classify_vector_draws(features, groups, generator).with_names(self.names)

    def compute_ratio(self, numerator: Tensor, denominator: Tensor) -> Tensor:
        """Return the ratio of two scores (N, D), averaged over variables, whose units differ.

        A discrete variable that is nearly always exact has too few errors, and is omitted.
        """
        error_counts = denominator.sum(dim=0).square() / denominator.square().sum(dim=0)
        included = ~self.space.discrete[self.scored] | (error_counts >= MIN_ERROR_COUNT)
        ratios = numerator.mean(dim=0) / denominator.mean(dim=0)
        return (ratios[included] if included.any() else ratios).nanmean()

    def compute_metrics(self, truth: Array, error: Tensor, features: Tensor) -> dict[str, float]:
        """Return further metrics, from flat rows `truth` and the mean's signed `error` (N, D)."""
        return {}


class FieldScoring(Scoring):
    """Scores a field. Cells are pooled, and the features are the means of channels and tiles."""

    default_draw_count = 19

    def __init__(self, space: Space, scored: Tensor, truth: Array) -> None:
        """`truth` (N, size) gives each channel's mean and sd, for the structural statistics."""
        super().__init__(space, scored)
        self._masks = scored.numpy().reshape(space.layout)
        channels, *positions = np.nonzero(self._masks)
        tile_count = TILES_PER_AXIS[len(positions)]
        tiles = np.stack(
            [(index - index.min()) * tile_count // (np.ptp(index) + 1) for index in positions], 1
        )
        regions = {}
        self._moments = {}
        for channel in np.unique(channels)[:MAX_CHANNEL_COUNT]:
            name, in_channel = space.names[channel], channels == channel
            regions[f"the mean of {name}"] = in_channel
            for tile in np.unique(tiles[in_channel], axis=0):
                inside = in_channel & (tiles == tile).all(axis=1)
                extent = ", ".join(f"{i[inside].min()}:{i[inside].max() + 1}" for i in positions)
                regions[f"the mean of {name}[{extent}]"] = inside
            cells = truth.reshape(-1, *space.layout)[:, channel, self._masks[channel]]
            self._moments[channel] = cells.mean(dtype=float), cells.std(dtype=float) or 1.0
        self.names = list(regions)
        weights = np.stack([inside / inside.sum() for inside in regions.values()], axis=1)
        self._weights = torch.from_numpy(weights).float()

    def compute_features(self, values: Tensor) -> Tensor:
        return values @ self._weights

    def compute_structure(self, members: Array) -> dict[str, Tensor]:
        fields = members.reshape(*members.shape[:2], *self.space.layout)
        statistics = {}
        for channel, (mean, sd) in self._moments.items():
            standardized, mask = (fields[:, :, channel] - mean) / sd, self._masks[channel]
            for compute in (compute_shape_statistics, compute_band_amplitudes):
                for name, values in compute(standardized, mask).items():
                    statistics[f"{name} of {self.space.names[channel]}"] = torch.from_numpy(values)
        return statistics

    def classify(
        self, ranks: Tensor, features: Tensor, groups: Array, generator: torch.Generator
    ) -> Finding:
        regions = RankScores.from_draws(features[:, 1:], features[:, 0], groups, generator)
        finding = classify_field_draws(RankScores.from_ranks(ranks, groups), regions)
        if finding.is_fault and not finding.columns:
            return replace(finding, at_fault=("the cells of " + ", ".join(self.space.names),))
        return finding.with_names(self.names)

    def compute_ratio(self, numerator: Tensor, denominator: Tensor) -> Tensor:
        return numerator.mean() / denominator.mean()

    def compute_metrics(self, truth: Array, error: Tensor, features: Tensor) -> dict[str, float]:
        space, scored = self.space, self.scored.numpy()
        truth = truth[:MAX_IMAGE_METRIC_PAIR_COUNT].astype(np.float64)
        value_range = float((space.limits[1] - space.limits[0]).max())
        if not np.isfinite(value_range):
            value_range = float(np.ptp(truth))
        means = truth.copy()
        means[:, scored] += error[: len(truth)].numpy()
        similarities = [
            compute_ssim_map(mean.reshape(space.layout), row.reshape(space.layout), value_range)
            for mean, row in zip(means, truth, strict=True)
        ]
        return {
            "psnr": compute_psnr(means[:, scored], truth[:, scored], value_range),
            "ssim": float(np.stack(similarities)[:, self._masks].mean()),
            "region_coverage_90": compute_coverage(features[:, 1:], features[:, 0]).mean().item(),
        }


def create_scoring(space: Space, scored: Tensor, truth: Array) -> Scoring:
    return FieldScoring(space, scored, truth) if space.grid else Scoring(space, scored)
