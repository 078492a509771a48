"""The conditioner of format 2 for a vector x."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from twistflow.arrays import Array
from twistflow.conditioning.conditioner import Conditioner, Context
from twistflow.conditioning.regression import GaussianRegression
from twistflow.conditioning.sets import Edges, SetStatistics, compute_score_bounds
from twistflow.nn.architecture import Summarizer
from twistflow.spaces.build import create_space
from twistflow.spaces.space import Space
from twistflow.spaces.start import GaussianStart
from twistflow.storage.legacy.laplace import ModeSearch
from twistflow.storage.legacy.observation_model import ObservationModel, Pieces
from twistflow.storage.legacy.summaries import Summaries, compress_tails

MASKED_COPY_COUNT = 3


@dataclass(frozen=True, eq=False)
class Estimator(Conditioner):
    """Summaries of y as the features, and a Gaussian start for each observation.

    Each stage is optional.

    Attributes:
        summaries: The statistics of the parts of fixed size.
        statistics, edges: One for each set of trials.
        local: Whether the start is the Laplace approximation.
        regression: Maps the features to a Gaussian, which is composed with the Laplace start.
        centre, scale: Standardise the features.
    """

    x: Space
    likelihood: ObservationModel = field(kw_only=True)
    summaries: Summaries | None = None
    statistics: tuple[SetStatistics, ...] = ()
    edges: tuple[Edges, ...] = ()
    local: bool = False
    regression: GaussianRegression | None = None
    centre: Tensor = field(default_factory=lambda: torch.zeros(1))
    scale: Tensor = field(default_factory=lambda: torch.ones(1))

    keeps_y, reuse_count = False, 100

    def compute_context(self, rows: Array) -> Context:
        return self.finish(self.estimate(rows))

    def compute_training_context(self, rows: Array, rng: np.random.Generator) -> Context:
        return self.compute_context(self.space.apply_random_mask(rows, rng))

    @property
    def linear_size(self) -> int:
        return len(self.centre)

    @cached_property
    def feature_space(self) -> Space:
        return create_space("y", np.empty((0, self.linear_size)))

    @property
    def has_start(self) -> bool:
        return self.local or bool(self.regression) or self._bounds_x

    @property
    def copy_count(self) -> int:
        return MASKED_COPY_COUNT if self.space.is_masked_in_training else 1

    def describe(self) -> list[str]:
        stages = {
            "a local Gaussian start": self.local,
            "a start regressed on them": self.regression,
            "x bounded by the trials": self._bounds_x,
        }
        return [f"{self.size} summaries of y", *(name for name, used in stages.items() if used)]

    def create_summarizer(self) -> Summarizer:
        return Summarizer(nn.Identity(), self.linear_size)

    @torch.no_grad()
    def estimate(self, rows: Array) -> Context:
        """Return the unstandardised features, and the start without the regression."""
        pieces, fixed = Pieces.from_rows(self.space, rows), self.likelihood.fixed
        sets = zip(self.statistics, pieces.sets, strict=True)
        features = [statistics(*trial_set) for statistics, trial_set in sets]
        if fixed and self.summaries:
            features.append(self.summaries(fixed.columns, pieces.fixed))
        if not self.has_start:
            return Context(rows, torch.cat(features, dim=1))
        mean = torch.zeros(len(rows), self.x.size)
        root = torch.eye(self.x.size).expand(len(rows), -1, -1)
        if fixed and self.local:
            mean, root, misfit = self._mode_search(pieces.fixed)
            angles = mean[:, self.likelihood.scores.periodic]
            location = mean[:, ~self.likelihood.scores.periodic], angles.cos(), angles.sin()
            features += [*location, root.diagonal(dim1=1, dim2=2).log(), misfit[:, None]]
        edges = softness = None
        if self._bounds_x:
            bounded = torch.cat([edges.links for edges in self.edges], dim=2).any(dim=2)
            edges = compute_score_bounds(self.x, self.likelihood.scores, self.edges, pieces.sets)
            softness = root.norm(dim=2)
            features.append(((edges - mean[:, None]) / softness[:, None])[:, bounded])
        start = GaussianStart(self.likelihood.scores, mean, root, edges, softness)
        return Context(rows, torch.cat(features, dim=1).float(), start)

    @torch.no_grad()
    def finish(self, estimated: Context) -> Context:
        """Return `estimated` with standardised features, and the regression in its start."""
        features = compress_tails((estimated.features - self.centre) / self.scale)
        start = estimated.start
        if self.regression and isinstance(start, GaussianStart):
            start = start.compose(*self.regression(features))
        return Context(estimated.rows, features, start)

    @cached_property
    def _bounds_x(self) -> bool:
        return any(edges.links.any() for edges in self.edges)

    @cached_property
    def _mode_search(self) -> ModeSearch:
        assert self.likelihood.fixed is not None
        return ModeSearch(self.likelihood.fixed)
