"""The paper's three toy problems: y = c₁·x₁² + c₂·x₂ + noise, under a structured prior on x."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array

NOISE = 0.3


@dataclass(frozen=True)
class ToyProblem(ABC):
    """x has 2 values and y has 1. A subclass defines the prior."""

    c1: float
    c2: float

    @abstractmethod
    def sample_prior(self, rng: np.random.Generator, n: int) -> Array: ...

    @abstractmethod
    def compute_log_prior(self, x: Tensor) -> Tensor: ...

    def forward(self, x: Any) -> Any:
        return self.c1 * x[..., 0] ** 2 + self.c2 * x[..., 1]

    def simulate(self, rng: np.random.Generator, n: int) -> tuple[Array, Array]:
        x = self.sample_prior(rng, n)
        return x, rng.normal(self.forward(x), NOISE)

    def log_joint(self, x: Tensor, y: float) -> Tensor:
        """Return the normalised log p(x) + log p(y | x), shaped (N,) for x (N, 2)."""
        return self.compute_log_prior(x) + _compute_normal_log_prob(y - self.forward(x), NOISE)

    def compute_observations(self) -> Array:
        """Return the 10, 30, 50, 70 and 90% quantiles of y."""
        _, y = self.simulate(np.random.default_rng(0), 200_000)
        return np.quantile(y, [0.1, 0.3, 0.5, 0.7, 0.9])


class TwoMoons(ToyProblem):
    SD = 0.15

    def sample_prior(self, rng: np.random.Generator, n: int) -> Array:
        return rng.normal(
            self._locate_on_arc(rng.uniform(0, np.pi, n), rng.choice([1, -1], n)), self.SD
        )

    def compute_log_prior(self, x: Tensor) -> Tensor:
        """Evaluate the paper's eq. 31 by the midpoint rule, with nodes under half an sd apart."""
        angles = np.tile((np.arange(96) + 0.5) * np.pi / 96, 2)
        return _compute_mixture_log_prob(
            x, self._locate_on_arc(angles, np.repeat([1, -1], 96)), self.SD
        )

    @staticmethod
    def _locate_on_arc(angle: Array, side: Array) -> Array:
        return side[:, None] * np.column_stack([2 * np.cos(angle) - 1, 2 * np.sin(angle) - 0.5])


class Ring(ToyProblem):
    RADIUS, SD = 2.0, 0.15

    def sample_prior(self, rng: np.random.Generator, n: int) -> Array:
        angle = rng.uniform(0, 2 * np.pi, n)
        radius = rng.normal(self.RADIUS, self.SD, (n, 1))
        return radius * np.column_stack([np.cos(angle), np.sin(angle)])

    def compute_log_prior(self, x: Tensor) -> Tensor:
        radius = x.norm(dim=-1).clamp(min=1e-9)
        return (
            _compute_normal_log_prob(radius - self.RADIUS, self.SD) - (2 * math.pi * radius).log()
        )


class Clusters(ToyProblem):
    SD = 0.4
    ANGLES = np.radians([90, 210, 330])
    MEANS = 2 * np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])

    def sample_prior(self, rng: np.random.Generator, n: int) -> Array:
        return rng.normal(rng.choice(self.MEANS, n), self.SD)

    def compute_log_prior(self, x: Tensor) -> Tensor:
        return _compute_mixture_log_prob(x, self.MEANS, self.SD)


TOYS = {"two-moons": TwoMoons(1.0, 0.5), "ring": Ring(1.2, 0.8), "clusters": Clusters(1.5, 1.1)}


def _compute_normal_log_prob(offset: Tensor, sd: float) -> Tensor:
    return -((offset / sd) ** 2 + math.log(2 * math.pi * sd**2)) / 2


def _compute_mixture_log_prob(x: Tensor, means: Array, sd: float) -> Tensor:
    centers = torch.from_numpy(means).to(x)
    alignment = (x @ centers.T - centers.square().sum(dim=1) / 2) / sd**2
    return (
        alignment.logsumexp(dim=-1)
        + _compute_normal_log_prob(x, sd).sum(dim=-1)
        - math.log(len(means))
    )
