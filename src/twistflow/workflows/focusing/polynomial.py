"""A likelihood for a small region, where y is nearly a polynomial of x plus Gaussian noise.

It has far fewer parameters than the general likelihood, so it is more precise where it holds.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad

from twistflow.arrays import Array, to_float64_tensor
from twistflow.data.pairs import Pairs
from twistflow.spaces.normal_scores import NormalScores
from twistflow.spaces.space import Space

MIN_PAIRS_PER_TERM, MIN_PAIRS_PER_ENTRY = 30, 50


@dataclass(frozen=True)
class PolynomialLikelihood:
    """z ~ N(monomials(x) · weights, root · rootᵀ), where z is y, or log y where `is_logged`.

    The methods are as in `LikelihoodModel`, but log densities omit a term that depends only on y.
    """

    scores: NormalScores
    degree: int
    is_logged: Tensor  # (M,)
    weights: Tensor  # (terms, M)
    root: Tensor  # (M, M)

    @classmethod
    def fit(cls, x_space: Space, pairs: Pairs) -> Self | None:
        """Return a cubic or quadratic fit, or None if the pairs are too few, or y is not real."""
        y, count = to_float64_tensor(pairs.y), len(pairs)
        degrees = [
            d for d in (2, 3) if count >= MIN_PAIRS_PER_TERM * math.comb(x_space.size + d, d)
        ]
        if not degrees or count < MIN_PAIRS_PER_ENTRY * y.shape[1] or not y.isfinite().all():
            return None
        if not ((y % 1 != 0).any(dim=0) & (y != y[0]).any(dim=0)).all():
            return None
        x = x_space.encode(pairs.x)
        scores = NormalScores.fit(x_space, x)
        monomials, logs = _compute_monomials(scores, x, degrees[-1]), y.clamp(min=1e-300).log()
        weights, log_weights = (
            torch.linalg.lstsq(monomials, z, driver="gelsd").solution for z in (y, logs)
        )
        residuals, log_residuals = y - monomials @ weights, logs - monomials @ log_weights
        # An entry is logged if that raises its likelihood, with the Jacobian.
        log_gain = (residuals.std(dim=0) / log_residuals.std(dim=0)).log() - logs.mean(dim=0)
        is_logged = (log_gain > 0) & (y > 0).all(dim=0)
        residuals = log_residuals.where(is_logged, residuals)
        covariance = residuals.T @ residuals / (count - len(weights))
        root = torch.linalg.cholesky(covariance + (1e-9 * covariance.diag() + 1e-300).diag())
        return cls(scores, degrees[-1], is_logged, log_weights.where(is_logged, weights), root)

    def log_prob(self, x: Tensor, rows: Array) -> Tensor:
        y = to_float64_tensor(rows)
        means = self._predict_mean(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        residuals = y.log().where(self.is_logged, y)[:, None] - means
        return -(residuals @ self.root.inverse().T).square().sum(dim=2) / 2

    def compute_pooled_log_prob(self, x: Tensor, rows: Array) -> Tensor:
        return self.log_prob(x.expand(len(rows), -1, -1), rows).sum(dim=0)

    def sample(self, x: Tensor, template_rows: Array, generator: Generator) -> Array:
        noise = torch.randn(template_rows.shape, generator=generator, dtype=torch.float64)
        z = self._predict_mean(x) + noise @ self.root.T
        return z.exp().where(self.is_logged, z).numpy().astype(template_rows.dtype)

    def _predict_mean(self, x: Tensor) -> Tensor:
        return _compute_monomials(self.scores, x, self.degree) @ self.weights


def _compute_monomials(scores: NormalScores, x: Tensor, degree: int) -> Tensor:
    """Return all products (n, terms) of up to `degree` of the normal scores of `x` (n, D)."""
    v = pad(scores.forward(x)[0].double(), (1, 0), value=1.0)
    factors = itertools.combinations_with_replacement(range(v.shape[1]), degree)
    return v[:, torch.tensor(list(factors))].prod(dim=2)
