"""A Gaussian whose mean and covariance are a small network's functions of some features."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twistflow.stats.ridge import fit_ridge
from twistflow.tensors import TensorGroup, apply_affine
from twistflow.training.config import TrainingConfig
from twistflow.training.deadline import Budget
from twistflow.training.loop import TrainingContext, train_module

MEMBER_COUNT, WIDTH, DEPTH = 3, 64, 3
STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 1000, 256, 5e-3
MIN_GAIN = 0.01  # in nats a pair, from doubling the steps
DEGREES_OF_FREEDOM = 20  # Student-t tails in the loss, so that outliers have little influence


@dataclass(frozen=True)
class GaussianRegression(TensorGroup):
    """m = f·A + L₀·a(f), and L = L₀·T(f)·diag(exp b(f)), with T unit lower triangular.

    A and L₀ are the linear fit's. a, b and T are the mean over an ensemble of E networks. The last
    row of each layer is its bias.
    """

    linear: Tensor  # (K + 1, D), A
    root: Tensor  # (D, D), L₀
    first: Tensor  # (E, K + 1, W)
    hidden: Tensor  # (layers, E, W + 1, W)
    last: Tensor  # (E, W + 1, 2·D + D²)

    @classmethod
    def fit(
        cls,
        training: tuple[Tensor, Tensor],
        validation: tuple[Tensor, Tensor],
        budget: Budget,
        generator: torch.Generator,
    ) -> Self:
        """Fit to (features (n, K), targets (n, D)), by maximum likelihood."""
        features, targets = training
        initial = cls._fit_linear(features, targets, generator)

        def build_regression(layers: nn.ParameterDict) -> GaussianRegression:
            return replace(initial, **layers)

        def compute_loss(layers: nn.ParameterDict, rows: Tensor) -> Tensor:
            return build_regression(layers).compute_losses(features[rows], targets[rows]).mean()

        shape = MEMBER_COUNT, min(len(targets), BATCH_SIZE)
        config = TrainingConfig(
            steps=int(budget.step_scale * STEP_COUNT),
            learning_rate=LEARNING_RATE,
            optimizer="soap",
            max_seconds=budget.max_seconds,
            min_gain=MIN_GAIN,
            stop_on_overfitting=True,
        )
        result = train_module(
            nn.ParameterDict({name: vars(initial)[name] for name in ("first", "hidden", "last")}),
            compute_loss,
            lambda _: torch.randint(len(targets), shape, generator=generator),
            lambda layers: build_regression(layers).compute_losses(*validation),
            config,
            TrainingContext(budget.reporter),
            label="Regressing x on y",
        )
        return replace(initial, **{name: one.data.clone() for name, one in result.module.items()})

    def __call__(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return m (n, D) and L (n, D, D) for `features` (n, K), or E of each for (E, n, K)."""
        size, hidden = len(self.root), F.silu(apply_affine(features, self.first))
        for layer in self.hidden:
            hidden = hidden + F.silu(apply_affine(hidden, layer))
        outputs = apply_affine(hidden, self.last)
        outputs = outputs.mean(dim=0) if features.ndim == 2 else outputs
        shift, log_sd, lower = outputs.split([size, size, size * size], dim=-1)
        unit = lower.unflatten(-1, (size, size)).tril(-1) + torch.eye(size)
        mean = apply_affine(features, self.linear) + shift @ self.root.T
        return mean, self.root @ unit * log_sd.clamp(-9, 4).exp()[..., None, :]

    def compute_losses(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return each target's negative log density, up to a constant."""
        mean, root = self(features)
        u = torch.linalg.solve_triangular(root, (targets - mean)[..., None], upper=False)
        log_volume = root.diagonal(dim1=-2, dim2=-1).log().sum(dim=-1)
        squares = u.square().sum(dim=(-2, -1)) / (DEGREES_OF_FREEDOM - 2)
        return (DEGREES_OF_FREEDOM + len(self.root)) / 2 * squares.log1p() + log_volume

    @classmethod
    def _fit_linear(cls, features: Tensor, targets: Tensor, generator: torch.Generator) -> Self:
        """Return the ridge regression, with networks that add nothing yet."""
        (count, size), linear = targets.shape, fit_ridge(features, targets)
        residuals = (targets - apply_affine(features, linear)).double()
        root = torch.linalg.cholesky(residuals.T @ residuals / count + 1e-8 * torch.eye(size))
        shapes = (MEMBER_COUNT, len(linear), WIDTH), (DEPTH - 1, MEMBER_COUNT, WIDTH + 1, WIDTH)
        first, hidden = (torch.randn(one, generator=generator) / one[-2] ** 0.5 for one in shapes)
        last = torch.zeros(MEMBER_COUNT, WIDTH + 1, size * (size + 2))
        return cls(linear, root.float(), 0.3 * first, hidden, last)
