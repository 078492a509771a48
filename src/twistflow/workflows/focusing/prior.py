"""The prior of `focus`, with a density even if the user gave only a sampler."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.data.pairs import as_batch
from twistflow.data.priors import Prior
from twistflow.devices import create_generator
from twistflow.posterior.samplers.mixture import ScoreMixture
from twistflow.spaces.build import create_space
from twistflow.spaces.normal_scores import NormalScores
from twistflow.spaces.space import Space
from twistflow.spaces.support.bounds import parse_bounds
from twistflow.spaces.unknowns import infer_support
from twistflow.stats.mixture import GaussianMixture
from twistflow.workflows.config import Config

DRAW_COUNT, VALIDATION_DRAW_COUNT = 10_000, 2000


@dataclass(frozen=True)
class FocusPrior:
    """A `RowDistribution` that draws from the user's prior.

    Attributes:
        mixture: Fitted to the prior's draws, in a space that keeps their bounds, atoms and linear
            constraints. It stands in for a density that `source` lacks.
        bounds: (low, high) by variable name, as `fit` takes them.
    """

    source: Prior
    mixture: ScoreMixture
    bounds: dict[str, tuple[float, float]]

    @classmethod
    def fit(cls, source: Prior, bounds: Any, config: Config, rng: np.random.Generator) -> Self:
        """`bounds` are as for `twistflow.fit`, and replace the prior's own where they are given."""
        rows = source.sample(DRAW_COUNT, rng)
        batch = as_batch(source.unflatten(rows[:2]), "x")
        space = create_space("x", batch, config.x_axes, config.x_names, config.x_units)
        given_limits, is_given = parse_bounds(bounds, space, rows)
        limits = np.where(is_given, given_limits.numpy(), source.bounds)
        if source.has_density:  # its support is known, so `bounds` cannot widen it
            limits = limits.clip(*source.bounds)
        named_bounds = dict(zip(space.names, map(tuple, limits.T), strict=True))
        # Angles count as bounded here, since the density of each costs three times the time.
        space, _ = infer_support(
            replace(space, dtype="float64"),
            rows,
            rows,
            bounds=named_bounds,
            categorical=config.categorical,
            constraints=config.constraints,
        )
        space = space.fit(rows, context=torch.zeros(len(rows), 0), truncates=True)
        encoded = space.encode_for_training(rows, rng)
        scores = NormalScores.fit(space, encoded)
        v = scores.forward(encoded)[0]
        gaussians = GaussianMixture.fit(v[VALIDATION_DRAW_COUNT:], v[:VALIDATION_DRAW_COUNT])
        return cls(source, ScoreMixture(space, scores, gaussians), named_bounds)

    @property
    def space(self) -> Space:
        return self.mixture.space

    @cached_property
    def has_nonlinear_constraint(self) -> bool:
        """Whether `mixture` leaves the support, as it does a sphere or positive definiteness."""
        if not (self.source.has_density and self.source.is_constrained):
            return False
        rows = self.mixture.sample(VALIDATION_DRAW_COUNT, create_generator(0))
        return not np.isfinite(self.source.log_prob(rows)).all()

    def sample(self, count: int, generator: Generator) -> Array:
        seed = int(torch.randint(2**62, (), generator=generator))
        return self.source.sample(count, np.random.default_rng(seed))

    def log_prob(self, rows: Array) -> Tensor:
        # On a simplex, say, the user's density would be 0 at rows that are off it by rounding.
        if self.source.has_density and not self.source.is_constrained:
            return to_float64_tensor(self.source.log_prob(rows.astype(np.float64)))
        return self.mixture.log_prob(rows)
