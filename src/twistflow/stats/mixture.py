"""Gaussian mixtures with full covariances, fitted by expectation-maximisation (EM)."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from twistflow.stats.ensemble import is_significantly_lower
from twistflow.tensors import TensorGroup

COMPONENT_COUNTS = (2, 4, 8, 16)  # those that `fit` tries after a single Gaussian
MAX_ROW_COUNT = 5000
MIN_GAIN = 0.01  # in nats per validation row, for a larger mixture to be selected
KMEANS_ITERATION_COUNT, EM_ITERATION_COUNT = 6, 12
RELATIVE_VARIANCE_FLOOR = 1e-10  # of a column's overall variance: above the moments' rounding
CHUNK_VALUE_COUNT = 2**17  # of an intermediate (K, D, c) tensor, which then stays in cache


@dataclass(frozen=True)
class GaussianMixture(TensorGroup):
    """A mixture of K Gaussians in D dimensions, in float64.

    Attributes:
        log_weights: (K,), normalised.
        means: (K, D).
        roots: (K, D, D), the lower Cholesky factors of the covariances.
    """

    log_weights: Tensor
    means: Tensor
    roots: Tensor

    @classmethod
    def fit(cls, rows: Tensor, validation_rows: Tensor) -> Self:
        """Return the mixture of `rows` (n, D) with as many components as `validation_rows` support.

        `rows` must be in random order.
        """
        rows = rows[:MAX_ROW_COUNT]
        best = cls.fit_components(rows, 1)
        for component_count in COMPONENT_COUNTS:
            if len(rows) < 10 * component_count * (rows.shape[1] + 4):
                break
            candidate = cls.fit_components(rows, component_count)
            baseline = best.log_prob(validation_rows) + MIN_GAIN
            if is_significantly_lower(baseline, candidate.log_prob(validation_rows)):
                best = candidate
            elif component_count >= 4 * len(best.means):
                break
        return best

    @classmethod
    def fit_components(
        cls, rows: Tensor, component_count: int, variance_floor: float = 1e-10
    ) -> Self:
        """Return a mixture of at most `component_count` components, by EM from k-means.

        `rows` (n, D) must be in random order, since the first ones seed the k-means.
        `variance_floor` is added to every variance.
        """
        offset = rows.double().mean(dim=0)
        rows = rows.double() - offset
        floor = RELATIVE_VARIANCE_FLOOR * rows.square().mean(dim=0) + variance_floor
        chunks = _split_columns(rows, component_count)
        labels = _assign_clusters(rows, component_count).split(chunks[0].shape[1])
        clusters = torch.arange(component_count)[:, None]
        mixture = cls._maximize_likelihood(chunks, (part == clusters for part in labels), floor)
        for _ in range(EM_ITERATION_COUNT if component_count > 1 else 0):
            responsibilities = (part.softmax(dim=0) for part in mixture._iter_log_joints(chunks))
            mixture = cls._maximize_likelihood(chunks, responsibilities, floor)
        return replace(mixture, means=mixture.means + offset)

    @classmethod
    def blend(cls, *parts: tuple[float, Self]) -> Self:
        """Return the mixture of several (weight, mixture) parts, whose weights sum to 1."""
        return cls(
            torch.cat([mixture.log_weights + math.log(weight) for weight, mixture in parts]),
            torch.cat([mixture.means for _, mixture in parts]),
            torch.cat([mixture.roots for _, mixture in parts]),
        )

    @property
    def covariances(self) -> Tensor:
        """(K, D, D)."""
        return self.roots @ self.roots.mT

    def with_independent_columns(self, mask: Tensor, mean: Tensor, sd: Tensor) -> Self:
        """Return the mixture with the same marginal outside `mask` (D,), whose masked columns are
        independent Gaussians with `mean` and `sd` (D,).
        """
        if not mask.any():
            return self
        covariances = self.covariances.where(~(mask | mask[:, None]), sd.square().diag())
        roots = torch.linalg.cholesky(covariances)
        return type(self)(self.log_weights, mean.where(mask, self.means), roots)

    def log_prob(self, rows: Tensor) -> Tensor:
        """Return the log density (n,) of `rows` (n, D), differentiably."""
        chunks = _split_columns(rows.double(), len(self.means))
        return torch.cat([part.logsumexp(dim=0) for part in self._iter_log_joints(chunks)])

    def sample(self, count: int, generator: Generator) -> Tensor:
        """Return independent draws (count, D)."""
        weights, size = self.log_weights.exp(), self.means.shape[1]
        components = torch.multinomial(weights, count, replacement=True, generator=generator)
        draws = torch.randn(count, size, generator=generator, dtype=self.means.dtype)
        for index, (mean, root) in enumerate(zip(self.means, self.roots, strict=True)):
            draws[components == index] = mean + draws[components == index] @ root.T
        return draws

    def to_quadratic_forms(self) -> Tensor:
        """Return Q (K, D + 1, D + 1) with log p(component k, row) = [row, 1] Qₖ [row, 1]ᵀ."""
        whitening, log_constants = self._compute_whitening()
        forms = -whitening.mT @ whitening / 2
        forms[:, -1, -1] += log_constants
        return forms

    @classmethod
    def _maximize_likelihood(
        cls, chunks: Sequence[Tensor], responsibilities: Iterable[Tensor], floor: Tensor
    ) -> Self:
        """Return the M step's mixture for centred `chunks`, with `responsibilities` (K, c) each."""
        size, total = len(floor), torch.zeros(())
        for chunk, weights in zip(chunks, responsibilities, strict=True):
            total = total + (weights[:, None] * chunk) @ chunk.T
        # A component of few rows has no reliable covariance, and its mean would disclose them.
        moments = total[total[:, -1, -1] >= total[:, -1, -1].max().clamp(max=2 * size + 8)]
        counts = moments[:, -1:, -1:]
        means = moments[:, -1, :-1] / counts[:, 0]
        scatter = moments[:, :-1, :-1] - counts * means[:, :, None] * means[:, None]
        # Shrinkage towards the diagonal keeps a covariance regular, even with fewer rows than D.
        prior_count = (size + 1) / len(means)
        diagonal = scatter.diagonal(dim1=1, dim2=2).diag_embed() / counts
        covariances = (scatter + prior_count * diagonal) / (counts + prior_count)
        roots = torch.linalg.cholesky(covariances + floor.diag())
        return cls((counts / counts.sum()).log().flatten(), means, roots)

    def _compute_whitening(self) -> tuple[Tensor, Tensor]:
        """Return maps (K, D, D + 1) that whiten [row, 1], and each component's log peak (K,)."""
        size = self.means.shape[1]
        identity = torch.eye(size).to(self.roots).expand_as(self.roots)
        centering = torch.cat([identity, -self.means[:, :, None]], dim=2)
        log_volumes = self.roots.diagonal(dim1=1, dim2=2).log().sum(dim=1)
        return (
            torch.linalg.solve_triangular(self.roots, centering, upper=False),
            self.log_weights - log_volumes - size * math.log(math.tau) / 2,
        )

    def _iter_log_joints(self, chunks: Sequence[Tensor]) -> Iterator[Tensor]:
        """Yield log p(component, row), shaped (K, c), for each of `chunks`."""
        whitening, log_constants = self._compute_whitening()
        for chunk in chunks:
            yield log_constants[:, None] - (whitening @ chunk).square().sum(dim=1) / 2


def _assign_clusters(rows: Tensor, cluster_count: int) -> Tensor:
    """Return the k-means labels (n,) of `rows` (n, D), seeded by the first rows."""
    centers = rows[:cluster_count]
    for _ in range(KMEANS_ITERATION_COUNT):
        labels = torch.cat([torch.cdist(part, centers).argmin(dim=1) for part in rows.split(1024)])
        counts = labels.bincount(minlength=len(centers)).clamp(min=1)
        centers = torch.zeros_like(centers).index_add_(0, labels, rows) / counts[:, None]
    return labels


def _split_columns(rows: Tensor, component_count: int) -> Sequence[Tensor]:
    """Return [rows, 1] transposed, in chunks (D + 1, c). A long last axis broadcasts quickly."""
    columns = pad(rows.T, (0, 0, 0, 1), value=1.0)
    return columns.split(max(CHUNK_VALUE_COUNT // (component_count * len(columns)), 64), dim=1)
