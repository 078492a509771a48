"""Linear-Gaussian problems, whose posteriors are known exactly."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from twistflow.arrays import Array


@dataclass(frozen=True)
class LinearProblem:
    """x ~ N(0, prior), and y = matrix · x + N(0, noise² I)."""

    prior: Array
    matrix: Array
    noise: float

    @classmethod
    def create_blurred_field(
        cls, size: int = 64, measurements: int = 16, noise: float = 0.05
    ) -> "LinearProblem":
        """Return a rough 1-D field of unit variance, measured by evenly spaced Gaussian blurs."""
        cells, spacing = np.arange(size), size / measurements
        prior = np.exp(-np.abs(cells[:, None] - cells) / (size / 8))
        centers = (np.arange(measurements) + 0.5) * spacing - 0.5
        blur = np.exp(-(((centers[:, None] - cells) / (spacing / 2)) ** 2) / 2)
        return cls(prior, blur / blur.sum(axis=1, keepdims=True), noise)

    def forward(self, x: Any) -> Array:
        return np.asarray(x) @ self.matrix.T

    def simulate(self, rng: np.random.Generator, n: int) -> tuple[Array, Array]:
        x = rng.standard_normal((n, len(self.prior))) @ np.linalg.cholesky(self.prior).T
        return x, rng.normal(self.forward(x), self.noise)

    def compute_posterior(self, y: Array) -> tuple[Array, Array]:
        """Return the mean (..., D) for each y (..., M), and their common covariance (D, D)."""
        cross = self.matrix @ self.prior
        gain = np.linalg.solve(cross @ self.matrix.T + self.noise**2 * np.eye(len(cross)), cross)
        return y @ gain, self.prior - cross.T @ gain
