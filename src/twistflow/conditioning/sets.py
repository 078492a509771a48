"""Permutation-invariant statistics of a set of trials, and the bounds that it puts on x."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.chunks import make_chunks
from twistflow.conditioning.records import list_records
from twistflow.spaces.masked import Trials
from twistflow.spaces.normal_scores import NormalScores
from twistflow.spaces.space import Space
from twistflow.stats.random_features import (
    compute_features,
    create_orthonormal_design,
    sample_frequencies,
)
from twistflow.tensors import TensorGroup

DISTANCE_OFFSET = 0.1  # in sds of the set; keeps the log distance from an extreme finite
QUANTILE_LEVELS = (0.0, 0.1, 0.5, 0.9, 1.0)
MAX_UNPROJECTED_STATISTICS = 64
MAX_CORRELATED_VARIABLES = 24


@dataclass(frozen=True)
class SetStatistics(TensorGroup):
    """A linear projection of a set's size, moments, quantiles, correlations and kernel mean
    embedding, which is the mean of cos(trial · Ω + φ).

    For a variable whose extreme bounds x, the embedding takes each trial's log distance from it.
    """

    frequencies: Tensor  # (V + 1, F): Ω, then φ
    bounding: Tensor  # (2, V): whether a variable's maximum bounds x, and whether its minimum does
    centre: Tensor  # (S,)
    projection: Tensor  # (S, K)

    @classmethod
    def fit(
        cls, space: Trials, rows: Array, x: Tensor, edges: "Edges", generator: torch.Generator
    ) -> Self:
        count = min(32 * len(space.names), 192)
        bandwidths = torch.logspace(-0.4, 0.5, count)
        frequencies = sample_frequencies(len(space.names), bandwidths, generator)
        raw = cls(frequencies, edges.links.any(dim=1), Tensor(), Tensor())
        values = raw._compute_statistics(space, rows).double()
        centre = values.nanmean(dim=0).nan_to_num()
        values = (values - centre).nan_to_num()
        scale = 1 / values.std(dim=0).clamp(min=1e-5)
        plain = len(centre) - count if len(centre) - count <= MAX_UNPROJECTED_STATISTICS else 2
        rank = min(3 * x.shape[1] + 2, 16) if plain > 2 else max(2 * x.shape[1], 32)
        variates = _compute_canonical_variates((values * scale)[:, plain:], x, rank)
        projection = scale[:, None] * torch.block_diag(torch.eye(plain).double(), variates)
        return replace(raw, centre=centre.float(), projection=projection.float())

    def __call__(self, space: Trials, rows: Array) -> Tensor:
        """Return the statistics (n, K) of the sets in the flat `rows`."""
        return (self._compute_statistics(space, rows) - self.centre).nan_to_num() @ self.projection

    def _compute_statistics(self, space: Trials, rows: Array) -> Tensor:
        """Return (n, S), with NaN where a set has too few trials for a statistic."""
        chunks = make_chunks(len(rows), rows.shape[1] + 8 * len(space.names))
        return torch.cat([self._compute_chunk_statistics(space, rows[chunk]) for chunk in chunks])

    def _compute_chunk_statistics(self, space: Trials, rows: Array) -> Tensor:
        variable_count = len(space.names)
        values = space.encode(rows).unflatten(1, (variable_count, -1))  # (n, V, trials)
        counts = values.isfinite().sum(dim=2, keepdim=True)
        is_trial = values.isfinite().any(dim=1)
        trial_counts = is_trial.sum(dim=1, keepdim=True)
        mean = values.nansum(dim=2, keepdim=True) / counts
        deviations = (values - mean).nan_to_num()
        sd = (deviations.square().sum(dim=2, keepdim=True) / (counts - 1)).sqrt()
        quantiles = _compute_quantiles(values, counts)
        marginals = [mean, (sd + 1e-4).log(), quantiles]
        if not space.is_affine:  # the mean in the user's units is often a sufficient statistic
            raw_mean = to_float64_tensor(space.to_sets(rows)).nanmean(dim=2)
            marginals.append(space.encode(raw_mean.numpy())[..., None])
        statistics = [trial_counts.log1p(), (trial_counts + 1).rsqrt()]
        statistics.append(torch.cat(marginals, dim=2).flatten(1))
        if 1 < variable_count <= MAX_CORRELATED_VARIABLES:
            unit = (deviations / (sd + 1e-6) / (counts - 1).sqrt()).nan_to_num()
            first, second = torch.triu_indices(variable_count, variable_count, 1)
            statistics.append((0.999 * unit @ unit.mT)[:, first, second].atanh())
        bounds_one_side = self.bounding & (self.bounding.sum(dim=0) == 1)
        extremes = quantiles[..., -1:], quantiles[..., :1]
        for is_bounding, extreme in zip(bounds_one_side, extremes, strict=True):
            distance = (values - extreme).abs() + DISTANCE_OFFSET * sd.nan_to_num(1) + 1e-6
            values = distance.log().where(is_bounding[:, None], values)
        return torch.cat([*statistics, self._sum_features(values, is_trial) / trial_counts], dim=1)

    def _sum_features(self, values: Tensor, is_trial: Tensor) -> Tensor:
        """Return the sum (n, F) of the random Fourier features of each set's trials."""
        trials, row_indices = values.mT[is_trial].nan_to_num(), is_trial.nonzero()[:, 0]
        total = torch.zeros(len(values), self.frequencies.shape[1])
        for chunk in make_chunks(len(trials), total.shape[1]):
            features = compute_features(trials[chunk], self.frequencies)
            total.index_add_(0, row_indices[chunk], features)
        return total


def _compute_quantiles(values: Tensor, counts: Tensor) -> Tensor:
    """Return the quantiles (n, V, levels) of `values` (n, V, trials), which NaN pads."""
    ranks = torch.tensor(QUANTILE_LEVELS) * (counts - 1).clamp(min=0)
    ordered = torch.from_numpy(np.sort(values.numpy()))
    below, above = ordered.gather(2, ranks.floor().long()), ordered.gather(2, ranks.ceil().long())
    return torch.lerp(below, above, ranks.frac())


def _compute_canonical_variates(values: Tensor, x: Tensor, rank: int) -> Tensor:
    """(S, rank): the combinations of centred values that smooth functions of x explain best."""
    explained = create_orthonormal_design(x, min(len(x) // 20, 128)).double().T @ values
    variance, axes = torch.linalg.eigh(values.T @ values / len(values))
    whitening = axes / (variance.clamp(min=0) + 1e-5 + (len(variance) / len(x)) ** 2).sqrt()
    return whitening @ torch.linalg.svd(explained @ whitening, full_matrices=False).Vh[:rank].T


@dataclass(frozen=True)
class Edges(TensorGroup):
    """The bounds that a set puts on x, as when x is a limit that no trial exceeds.

    `links` (2, D, V) is true where a variable of x is above every trial's value of a variable of y,
    and then where it is below every one.
    """

    links: Tensor

    @classmethod
    def fit(cls, x: Space, x_rows: Array, space: Trials, rows: Array) -> Self:
        """A bound counts if it holds in every pair, and would often fail if they were shuffled."""
        extremes = _compute_extremes(space, rows)[:, :, None]
        signs = torch.tensor([1, -1])[:, None, None, None]
        links = []
        for column in to_float64_tensor(x_rows).split(1, dim=1):
            paired, shuffled = (
                (signs * (values[..., None] - extremes) < 0).sum(dim=1)
                for values in (column, column.roll(1, dims=0))
            )
            links.append((paired == 0) & (shuffled > max(0.02 * len(column), 20)))
        is_eligible = x.varies & ~x.discrete & ~x.constrained & (x.periods == 0)
        return cls(torch.cat(links, dim=1) & is_eligible[:, None])

    def __call__(self, space: Trials, rows: Array) -> Tensor:
        """Return x's bounds (2, n, D) in the user's units, infinite where there are none."""
        maximum, minimum = _compute_extremes(space, rows)[:, :, None]
        low = maximum.where(self.links[0], -math.inf).amax(dim=2)
        return torch.stack([low, minimum.where(self.links[1], math.inf).amin(dim=2)])


def list_sets(space: Space, rows: Array) -> list[tuple[Trials, Array]]:
    """Return each set of trials in y with its flat rows, and then each kind of `Records`."""
    sets = [(part, own) for part, own in space.split_by_part(rows) if type(part) is Trials]
    return sets + [(cast(Trials, records), rows) for records in list_records(space)]


def compute_score_bounds(
    x: Space, scores: NormalScores, edges: Sequence[Edges], sets: list[tuple[Trials, Array]]
) -> Tensor:
    """Return the bounds (n, 2, D) that `sets` put on x's normal scores, infinite if none."""
    is_bounded = torch.cat([own.links for own in edges], dim=2).any(dim=2)
    low, high = torch.stack([own(*trials) for own, trials in zip(edges, sets, strict=True)], dim=1)
    bounds = torch.stack([low.amax(dim=0), high.amin(dim=0)], dim=1).clamp(*x.limits)
    encoded = x.encode(bounds.nan_to_num(0, -1e30, 1e30).flatten(0, 1).numpy())
    v = scores.forward(encoded)[0].clamp(-8, 8).view_as(bounds)
    v[:, 0] = v[:, 0].minimum(v[:, 1].where(is_bounded[1], 9) - 1e-3)
    return v.where(is_bounded, torch.tensor([[-torch.inf], [torch.inf]]))


def _compute_extremes(space: Trials, rows: Array) -> Tensor:
    """Return each variable's maximum and then its minimum, shaped (2, n, V)."""
    sets = space.to_sets(rows)
    sets = sets.astype(np.result_type(sets, np.float32), copy=False)
    extremes = np.fmax.reduce(sets, 2, initial=-np.inf), np.fmin.reduce(sets, 2, initial=np.inf)
    return to_float64_tensor(np.stack(extremes))
