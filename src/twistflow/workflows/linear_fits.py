"""Fitting the linear-Gaussian models that precondition the two branches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.data.pairs import assign_folds
from twistflow.flow.gaussian import (
    MIN_ROWS_PER_VALUE,
    CrossFit,
    Moments,
    condition_gaussian,
    fit_decreasing,
    fit_gaussian,
)
from twistflow.flow.sparse import fit_sparse
from twistflow.flow.spectral import (
    NOISE_EXPONENT,
    GaussianFit,
    SpectralGaussian,
    fit_block,
    fit_spectrum,
)
from twistflow.nn.architecture import Layout
from twistflow.operators.physics import Physics
from twistflow.stats.principal_axes import MAX_FULL_RANK_SIZE
from twistflow.stats.selection import select_model

FOLD_COUNT = 5
MAX_FIT_VALUES = 2**25
MAX_ALL_FOLDS_VALUES = 2**20  # with more values and no cross-fitting, one fold is enough

type Fits = CrossFit[Any]  # of a `GaussianFit`


class LinearFits:
    """Gaussian fits to encoded pairs x (N, D) and y (N, M), which must be in random order.

    Attributes:
        layouts: (channels, *grid) of x and of y, or (size,) for a vector.
        cross_fitted: Whether the pairs are so few that a fit's training error is too low.
        folds: Masks of validation rows. If `cross_fitted`, together they cover all rows.
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        layouts: tuple[Layout, Layout],
        groups: Array,
        rng: np.random.Generator,
    ) -> None:
        size = x.shape[1] + y.shape[1]
        count = min(len(x), max(MAX_FIT_VALUES // size, 1024))
        self.x, self.y, self.layouts = x[:count], y[:count], layouts
        self.cross_fitted = count == len(x) and count < MIN_ROWS_PER_VALUE * size
        labels = torch.from_numpy(assign_folds(groups[:count], FOLD_COUNT, rng)).to(x.device)
        self.folds = [labels == label for label in labels.unique()]
        if not self.cross_fitted and size * count >= MAX_ALL_FOLDS_VALUES:
            self.folds = self.folds[:1]

    def fit_posterior(
        self, floor: float, physics: Physics | None, sparse: bool, colors_noise: bool
    ) -> Fits:
        """Return the fit of x given y that does best on the folds.

        Args:
            floor: The variance of further noise in y to allow for, beyond what the pairs show.
            physics: A fixed linear operator, whose exact Gaussian posterior is a candidate.
            sparse: Whether a sparse regression is a candidate, beside the dense one.
            colors_noise: Whether a field's noise is coloured.
        """
        noise_exponent = NOISE_EXPONENT if colors_noise else 0.0
        fit = self._fit_rows(self.x, self.y, self.layouts, floor, noise_exponent)
        if max(self.x.shape[1], self.y.shape[1]) > MAX_FULL_RANK_SIZE:
            return fit
        if sparse and self.cross_fitted:
            fit = self._select_likeliest(
                [fit, fit_sparse(self.x, self.y, self.folds)], self.x, self.y
            )
        if physics is not None:
            # Neither is simpler, so any gain decides. `floor` deliberately widens both.
            candidates = [fit, self._fit_through_operator(physics, floor, noise_exponent)]
            fit = select_model(candidates, self._compute_squared_errors, critical_value=0).selected
        return fit

    def fit_likelihood(self) -> Fits:
        """Return the fit of y given x. Its noise is white, as z_y is in the paper."""
        return self._fit_rows(self.y, self.x, self.layouts[::-1], noise_exponent=0.0)

    def _fit_rows(
        self,
        target: Tensor,
        context: Tensor,
        layouts: tuple[Layout, Layout],
        floor: float = 0.0,
        noise_exponent: float = NOISE_EXPONENT,
    ) -> Fits:
        """A field's fit is spectral, and has a block only if that is significantly better."""
        if len(layouts[0]) == 1:
            return fit_gaussian(target, context, self.folds, floor)
        stationary = fit_spectrum(target, context, layouts, floor, noise_exponent)
        candidates = [
            CrossFit(stationary, [stationary] * len(self.folds)),
            fit_block(stationary, target, context, self.folds, floor),
        ]
        return self._select_likeliest(candidates, target, context)

    def _fit_through_operator(self, physics: Physics, floor: float, noise_exponent: float) -> Fits:
        matrix = physics.operator.compute_matrix(physics.origin[0], physics.x.scale)
        matrix = (matrix / physics.y.scale[:, None]).to(self.x)
        no_context = self.x.new_zeros(len(self.x), 1)
        noise = self._fit_rows(self.y - self.x @ matrix.T, no_context, (self.layouts[1], (1,)))
        noise_moments = _compute_moments(noise.full)

        def condition_prior(prior: GaussianFit) -> GaussianFit:
            if isinstance(prior, SpectralGaussian):
                return prior.condition(matrix, noise_moments, floor)
            return condition_gaussian(_compute_moments(prior), matrix, noise_moments, floor)

        priors = self._fit_rows(self.x, no_context, (self.layouts[0], (1,)), 0.0, noise_exponent)
        fits = priors.map(condition_prior)
        # A prior that is not the true one gives a posterior that may be far too narrow.
        pairs = zip(fits.folds, self.folds, strict=True)
        residuals = [fit.compute_coordinates(self.x[rows], self.y[rows]) for fit, rows in pairs]
        squares = torch.cat(residuals).square()
        # One standard error is added, since overconfidence costs more than its opposite.
        variance = fit_decreasing(squares.mean(dim=0)) * (1 + (2 / len(squares)) ** 0.5)
        return fits.map(lambda fit: fit.with_min_variance(variance))

    def _select_likeliest(self, candidates: list[Fits], target: Tensor, context: Tensor) -> Fits:
        def compute_losses(fits: Fits) -> Tensor:
            pairs = zip(fits.folds, self.folds, strict=True)
            return -torch.cat([fit.log_density(target[rows], context[rows]) for fit, rows in pairs])

        return select_model(candidates, compute_losses).selected

    def _compute_squared_errors(self, fits: Fits) -> Tensor:
        pairs = zip(fits.folds, self.folds, strict=True)
        residuals = (self.x[rows] - fit.predict(self.y[rows]) for fit, rows in pairs)
        return torch.cat([residual.square().sum(dim=1) for residual in residuals])


def _compute_moments(fit: GaussianFit) -> Moments:
    """Return the moments of a fit whose context was one column of zeros."""
    mean = fit.predict(torch.zeros(1, 1, device=fit.device))[0]
    return Moments.from_root(mean, fit.unwhiten(torch.eye(len(mean), device=fit.device)))
