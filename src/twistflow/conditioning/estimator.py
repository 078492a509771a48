"""The conditioner that estimates first: summaries of y, and a start for each observation.

    y  →  summaries  →  a regressed Gaussian  →  the Laplace approximation near it

The flow learns from the real pairs whatever the last stage misses.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.conditioning.conditioner import Conditioner, Context
from twistflow.conditioning.laplace import approximate_posteriors
from twistflow.conditioning.regression import GaussianRegression
from twistflow.conditioning.sets import Edges, SetStatistics, compute_score_bounds, list_sets
from twistflow.conditioning.summaries import Standardization, summarize_block
from twistflow.likelihood.learned import LearnedLikelihood, has_missing_entries
from twistflow.nn.architecture import Summarizer
from twistflow.spaces.build import create_space
from twistflow.spaces.space import Space
from twistflow.spaces.start import GaussianStart

MASKED_COPY_COUNT = 3


@dataclass(frozen=True, eq=False)
class EstimatingConditioner(Conditioner):
    """Each stage after the summaries is optional.

    Attributes:
        statistics, edges: One for each set of trials.
        summary_scale: None until it is fitted.
        regression: From the summaries to a Gaussian start.
        laplace_scale: That of the Laplace approximation's features, which replace the summaries
            if it is the start.
    """

    x: Space
    likelihood: LearnedLikelihood = field(kw_only=True)
    statistics: tuple[SetStatistics, ...] = ()
    edges: tuple[Edges, ...] = ()
    summary_scale: Standardization | None = None
    regression: GaussianRegression | None = None
    laplace_scale: Standardization | None = None

    keeps_y, reuse_count = False, 100

    @torch.no_grad()
    def compute_context(self, rows: Array) -> Context:
        assert self.summary_scale is not None
        summaries, bounds = self.summarize(rows)
        features = self.summary_scale.apply(summaries)
        if not self.has_start:
            return Context(rows, features)
        start = self.create_regressed_start(features, bounds)
        if self.laplace_scale is None:
            return Context(rows, features, start)
        features, start = self.refine_start(rows, start)
        return Context(rows, self.laplace_scale.apply(features), start)

    def compute_training_context(self, rows: Array, rng: np.random.Generator) -> Context:
        return self.compute_context(self.space.apply_random_mask(rows, rng))

    def summarize(self, rows: Array) -> tuple[Tensor, Tensor | None]:
        """Return the raw summaries (n, S), and any bounds (n, 2, D) that y puts on x's scores."""
        sets = list_sets(self.space, rows)
        parts = [statistics(*own) for statistics, own in zip(self.statistics, sets, strict=True)]
        chunks = make_chunks(len(rows), 4 * rows.shape[1])
        parts.append(torch.cat([self._summarize_fixed_parts(rows[chunk]) for chunk in chunks]))
        bounds = None
        if self._bounded_sides.any():
            bounds = compute_score_bounds(self.x, self.likelihood.scores, self.edges, sets)
            parts.append(bounds[:, self._bounded_sides].float())
        return torch.cat(parts, dim=1), bounds

    def create_regressed_start(self, features: Tensor, bounds: Tensor | None) -> GaussianStart:
        """Without a regression, the start only takes x to scores that `bounds` do not limit."""
        mean = torch.zeros(len(features), self.x.size)
        root = torch.eye(self.x.size).expand(len(features), -1, -1)
        softness = None if bounds is None else torch.ones_like(mean)
        if self.regression is not None:
            mean, root = self.regression(features)
        return GaussianStart(self.likelihood.scores, mean, root, bounds, softness)

    def refine_start(self, rows: Array, start: GaussianStart) -> tuple[Tensor, GaussianStart]:
        """Return the Laplace approximation near `start`: its raw features (n, F), and its start."""
        scores, mean, root = start.scores, start.mean, start.root
        if start.edges is not None:
            mean, root = scores.forward(start.inverse(0 * mean))[0].float(), 0 * root
        mean, root, shape, distance = approximate_posteriors(self.likelihood, rows, mean, root)
        angles, sd = mean[:, scores.periodic], root.norm(dim=2)
        features = [mean[:, ~scores.periodic], angles.cos(), angles.sin(), sd.log()]
        features += [shape, distance.log()[:, None]]
        if start.edges is None:
            return torch.cat(features, dim=1), GaussianStart(scores, mean, root)
        features.append(((start.edges - mean[:, None]) / sd[:, None])[:, self._bounded_sides])
        return torch.cat(features, dim=1).float(), GaussianStart(
            scores, mean, root, start.edges, sd
        )

    @property
    def linear_size(self) -> int:
        scale = self.laplace_scale or self.summary_scale
        assert scale is not None
        return len(scale.center)

    @cached_property
    def feature_space(self) -> Space:
        return create_space("y", np.empty((0, self.linear_size)))

    @property
    def has_start(self) -> bool:
        return self.regression is not None or bool(self._bounded_sides.any())

    @property
    def copy_count(self) -> int:
        return MASKED_COPY_COUNT if self.space.is_masked_in_training else 1

    def create_summarizer(self) -> Summarizer:
        return Summarizer(nn.Identity(), self.linear_size)

    def describe(self) -> list[str]:
        phrases = [f"{self.size} summaries of y"]
        if self.regression is not None:
            phrases.append("a Laplace start" if self.laplace_scale else "a regressed start")
        if self._bounded_sides.any():
            phrases.append("x bounded by the trials")
        return phrases

    @cached_property
    def _bounded_sides(self) -> Tensor:
        """(2, D): whether a set bounds each variable from below, and from above."""
        links = [torch.zeros(2, self.x.size, 0, dtype=torch.bool)]
        return torch.cat(links + [edges.links for edges in self.edges], dim=2).any(dim=2)

    def _summarize_fixed_parts(self, rows: Array) -> Tensor:
        likelihood, allows_missing = self.likelihood, has_missing_entries(self.space)
        blocks = likelihood.list_blocks(rows)
        parts = [likelihood.encode_context(rows)]
        if all(block.kind == "set" for block in blocks):
            return parts[0]
        values = likelihood.split_blocks(rows)
        for factor, block, own in zip(likelihood.factors, blocks, values, strict=True):
            if factor is not None and block.kind in ("scalars", "series"):
                parts.append(summarize_block(factor, own, allows_missing))
        has_scalar_factor = blocks[0].kind == "scalars" and likelihood.factors[0] is not None
        # That factor's summary already holds the scalar covariates.
        return torch.cat(parts[1:] if has_scalar_factor else parts, dim=1)
