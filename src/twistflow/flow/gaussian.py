"""The linear-Gaussian fit: the preconditioner's statistics, and the baseline for a model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from twistflow.stats.principal_axes import MAX_FULL_RANK_SIZE, compute_principal_axes
from twistflow.tensors import TensorGroup

MAX_BASIS_VALUES = 2**22
MIN_VARIANCE = 1e-8
MIN_ROWS_PER_VALUE = 50  # with this many, a fit's training error is its true error
MAX_VALIDATION_VALUES = 2**20  # of each fold, for choosing the ridge
RIDGES = tuple(10 ** (power / 2) for power in range(-18, 9))


@dataclass(frozen=True)
class LinearGaussian(TensorGroup):
    """target | context ~ N(mean + scores · gain, Σ), with D target and M context values.

    The context's scores lie along its r principal axes. Σ has `variance` along the k columns of
    `basis`, and the single value `tail` in every other direction.
    """

    context_mean: Tensor  # (M,)
    context_basis: Tensor  # (M, r)
    context_variance: Tensor  # (r,)
    mean: Tensor  # (D,)
    gain: Tensor  # (r, D)
    basis: Tensor  # (D, k)
    variance: Tensor  # (k,)
    tail: Tensor  # (1,)

    @classmethod
    def create_standard(cls, size: int) -> "LinearGaussian":
        """Return N(0, I) in `size` dimensions, which ignores the context."""
        return cls(
            context_mean=torch.zeros(0),
            context_basis=torch.zeros(0, 0),
            context_variance=torch.zeros(0),
            mean=torch.zeros(size),
            gain=torch.zeros(0, size),
            basis=torch.zeros(size, 0),
            variance=torch.zeros(0),
            tail=torch.ones(1),
        )

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def axis_variances(self) -> Tensor:
        """(D,): Σ's variance along each of its principal axes."""
        size, rank = self.basis.shape
        return torch.cat([self.variance, self.tail.expand(size - rank)])

    @property
    def has_tail(self) -> bool:
        return self.basis.shape[1] < self.basis.shape[0]

    def with_min_variance(self, variance: Tensor) -> "LinearGaussian":
        """Return the fit with at least `variance` (k,) along its `basis`."""
        return replace(self, variance=self.variance.maximum(variance))

    def project_context(self, context: Tensor, signal: Tensor | float = 1.0) -> Tensor:
        """Return the scores (n, r) of `context` (n, M or more), of which M columns are used.

        `signal` is the factor on the clean values, in a context with noise added.
        """
        centered = context[:, : len(self.context_mean)] - signal * self.context_mean
        return centered @ self.context_basis

    def predict(self, context: Tensor) -> Tensor:
        return self.mean + self.project_context(context) @ self.gain

    def unwhiten(self, noise: Tensor) -> Tensor:
        """Return Σ^½ · noise, for `noise` (..., D)."""
        tail_sd = self.tail.sqrt() if self.has_tail else 0.0
        coordinates = (noise @ self.basis) * (self.variance.sqrt() - tail_sd)
        return coordinates @ self.basis.T + tail_sd * noise

    def log_density(self, target: Tensor, context: Tensor) -> Tensor:
        """Return log p(target | context) (n,)."""
        size, rank = self.basis.shape
        coordinates, tail_squares = self.decompose_residual(target, context)
        squares = coordinates.square() @ (1 / self.variance)
        if self.has_tail:
            squares += tail_squares / self.tail
        log_determinant = self.variance.log().sum() + (size - rank) * self.tail.log()
        return -(squares + log_determinant + size * math.log(math.tau)) / 2

    def compute_coordinates(self, target: Tensor, context: Tensor) -> Tensor:
        """Return the residual (n, k) along the `basis`."""
        return (target - self.predict(context)) @ self.basis

    def decompose_residual(self, target: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return the residual's coordinates (n, k), and its squared norm (n,) outside the basis."""
        residual = target - self.predict(context)
        coordinates = residual @ self.basis
        return coordinates, (residual - coordinates @ self.basis.T).square().sum(dim=1)


@dataclass(frozen=True)
class CrossFit[Fit]:
    """A fit to all rows, and for each fold a fit to the other rows."""

    full: Fit
    folds: list[Fit]

    def map[Result](self, function: Callable[[Fit], Result]) -> "CrossFit[Result]":
        return CrossFit(function(self.full), [function(fit) for fit in self.folds])


class Moments(NamedTuple):
    mean: Tensor  # (D,)
    covariance: Tensor  # (D, D), in float64

    @classmethod
    def from_root(cls, mean: Tensor, root: Tensor) -> "Moments":
        """The covariance is rootᵀ·root."""
        return cls(mean, root.double().T @ root.double())


def get_max_rank(size: int) -> int:
    return size if size <= MAX_FULL_RANK_SIZE else min(max(MAX_BASIS_VALUES // size, 32), 384)


def fit_gaussian(
    target: Tensor, context: Tensor, folds: list[Tensor], min_ridge: float = 0.0
) -> CrossFit[LinearGaussian]:
    """Return ridge regressions of `target` (N, D) on `context` (N, M), with a shrunk covariance.

    The ridge minimises the validation error. The covariance has the sample's axes, and the variance
    of the validation residuals along them. That corrects the dispersion of sample eigenvalues, and
    keeps well-determined directions narrow.

    Args:
        folds: Masks (N,) of validation rows.
        min_ridge: A lower limit on the ridge, which is added to the context's variances.
    """
    size, context_size = target.shape[1], context.shape[1]
    min_count = min(int((~fold).sum()) for fold in folds)
    rank = min(get_max_rank(size), size if min_count >= 2 * size else max(min_count // 3, 1))
    regressions = [_Regression(target[~fold], context[~fold]) for fold in folds]

    ridges = [ridge for ridge in RIDGES if ridge > min_ridge] + [max(min_ridge, RIDGES[0])]
    errors = torch.stack(
        [
            regression.compute_errors(target[fold], context[fold], ridges)
            for regression, fold in zip(regressions, folds, strict=True)
        ]
    ).sum(dim=0)
    # A geometric mean over the columns, so that a well-predicted column counts as much as any.
    relative_errors = errors / (errors.mean(dim=1).min() + MIN_VARIANCE)
    ridge = ridges[int((relative_errors + 1e-3).log().mean(dim=1).argmin())]

    fold_fits, coordinates, tail_squares = [], [], []
    for regression, fold in zip(regressions, folds, strict=True):
        fold_fits.append(regression.solve(target[~fold], ridge, rank))
        fold_coordinates, squares = fold_fits[-1].decompose_residual(target[fold], context[fold])
        coordinates.append(fold_coordinates)
        tail_squares.append(squares)
    full = _Regression(target, context).solve(target, ridge, rank)
    if len(target) >= MIN_ROWS_PER_VALUE * (size + context_size):
        variance = full.variance
    else:
        variance = fit_decreasing(torch.cat(coordinates).square().mean(dim=0))
    tail = torch.cat(tail_squares).mean()[None] / max(size - rank, 1)

    def finalize_fit(fit: LinearGaussian) -> LinearGaussian:
        return replace(
            fit,
            variance=variance.clamp(min=MIN_VARIANCE),
            tail=tail.clamp(min=MIN_VARIANCE),
        )

    return CrossFit(full, fold_fits).map(finalize_fit)


def condition_gaussian(
    prior: Moments, matrix: Tensor, noise: Moments, floor: float
) -> LinearGaussian:
    """Return the exact posterior of a Gaussian prior, given context = matrix · target + noise.

    `matrix` is (M, D), and `floor` is the variance of further white noise to allow for.
    """
    covariance, matrix = prior.covariance, matrix.double()
    cross_covariance = matrix @ covariance
    context_variance, axes = torch.linalg.eigh(cross_covariance @ matrix.T + noise.covariance)
    context_variance = context_variance.clamp(min=MIN_VARIANCE) + floor
    gain = axes.T @ cross_covariance / context_variance[:, None]
    variance, basis = torch.linalg.eigh(covariance - (gain.T * context_variance) @ gain)
    return LinearGaussian(
        context_mean=(matrix @ prior.mean.double()).float() + noise.mean,
        context_basis=axes.float(),
        context_variance=context_variance.float(),
        mean=prior.mean,
        gain=gain.float(),
        basis=basis.flip(1).float(),
        variance=variance.flip(0).clamp(min=MIN_VARIANCE).float(),
        tail=prior.mean.new_ones(1),
    )


class _Regression:
    """Least squares in the context's principal axes, where a ridge is only a division."""

    def __init__(self, target: Tensor, context: Tensor) -> None:
        self.mean, self.context_mean = target.mean(dim=0), context.mean(dim=0)
        context = context - self.context_mean
        rank = min(get_max_rank(context.shape[1]), max(len(context) - 1, 1))
        axes, variance = compute_principal_axes(context, rank)
        rank = max(int((variance > MIN_VARIANCE).sum()), 1)
        self.axes, self.variance = axes[:, :rank], variance[:rank].clamp(min=MIN_VARIANCE)
        self.scores = context @ self.axes
        self.cross_covariance = self.scores.T @ (target - self.mean) / len(target)

    def compute_errors(self, target: Tensor, context: Tensor, ridges: list[float]) -> Tensor:
        """Return the mean squared error (ridges, columns) on validation rows."""
        count = max(MAX_VALIDATION_VALUES // target.shape[1], 256)
        scores = (context[:count] - self.context_mean) @ self.axes
        target = target[:count] - self.mean
        errors = []
        for ridge in ridges:
            residual = target - scores / (self.variance + ridge) @ self.cross_covariance
            errors.append(residual.square().mean(dim=0))
        return torch.stack(errors)

    def solve(self, target: Tensor, ridge: float, rank: int) -> LinearGaussian:
        """Return the fit, with the sample covariance of the training rows `target`."""
        gain = self.cross_covariance / (self.variance + ridge)[:, None]
        basis, variance = compute_principal_axes(
            (target - self.mean).sub_(self.scores @ gain), rank
        )
        return LinearGaussian(
            context_mean=self.context_mean,
            context_basis=self.axes,
            context_variance=self.variance,
            mean=self.mean,
            gain=gain,
            basis=basis,
            variance=variance,
            tail=variance[-1:],
        )


def fit_decreasing(values: Tensor) -> Tensor:
    from scipy.optimize import isotonic_regression  # slow to import, and sampling never needs it

    fitted = isotonic_regression(values.cpu().numpy(), increasing=False).x
    return torch.from_numpy(fitted.copy()).to(values)
