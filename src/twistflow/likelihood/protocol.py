"""The interface of a learned likelihood."""

from typing import Protocol

import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.spaces.normal_scores import EDGE_SCORE, NormalScores
from twistflow.stats.mixture import GaussianMixture


class LikelihoodModel(Protocol):
    """A learned density p(y | x), and a fit to the prior of the training pairs' x.

    x is a CPU tensor in model units, with D values. y is given as flat `rows` (n, M) in the user's
    units, with NaN for missing entries. M grows with the number of trials. A covariate is a column
    of y that does not depend on x: the density is conditional on it.

    A subclass inherits the methods that have a body here.

    Attributes:
        scores: The transform from x to its normal scores v.
        prior: The density of v in the training pairs.
    """

    scores: NormalScores
    prior: GaussianMixture

    def log_prob(self, x: Tensor, rows: Array) -> Tensor:
        """Return log p(rows[i] | x[i, k]), shaped (n, K) and differentiable in x (n, K, D)."""

    def compute_pooled_log_prob(self, x: Tensor, rows: Array) -> Tensor:
        """Return Σᵢ log p(rows[i] | x[k]) for x (K, D), shaped (K,) and in float64."""
        return self.log_prob(x.expand(len(rows), -1, -1), rows).double().sum(dim=0)

    def compute_variance_inflation(self, x: Tensor, rows: Array) -> float:
        """Return the factor, at least 1, on the variance of the posterior given all of `rows` that
        covers the errors of this likelihood near the points x (K, D).
        """

    def whiten(self, x: Tensor, rows: Array) -> Tensor:
        """Return residuals (n, M) that are standard normal if rows[i] ~ p(y | x[i]), for x (n, D).

        Missing entries are NaN. Columns that do not depend on x are returned in model units.
        """

    def unwhiten(self, x: Tensor, noise: Tensor, template_rows: Array) -> Array:
        """Return the rows (n, M) whose residuals are `noise` (n, M): the inverse of `whiten`.

        Missing entries, trial counts and the columns that do not depend on x are copied from
        `template_rows` (n, M).
        """

    def sample(self, x: Tensor, template_rows: Array, generator: torch.Generator) -> Array:
        """Return one row of y for each x (n, D). `template_rows` is as for `unwhiten`."""
        noise = torch.randn(template_rows.shape, generator=generator)
        return self.unwhiten(x, noise, template_rows)

    def get_covariate_mask(self, column_count: int) -> Array:
        """Return whether each column of a row with `column_count` columns is a covariate."""

    def compute_prior_log_density(self, v: Tensor) -> Tensor:
        """Return the log density (n,) of the training pairs at normal scores v (n, D).

        Bounded variables are clamped to ±EDGE_SCORE, because pairs fill a box up to its edges,
        where the density of v falls to 0.
        """
        return self.prior.log_prob(v.clamp(-EDGE_SCORE, EDGE_SCORE).where(self.scores.boxed, v))
