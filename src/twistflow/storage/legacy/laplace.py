"""The Laplace approximation under a `StudentLikelihood`, by Fisher scoring."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from twistflow.chunks import get_chunk_size
from twistflow.storage.legacy.student_likelihood import (
    MIN_NOISE_SD,
    StudentLikelihood,
    split_censored_residuals,
)

CANDIDATE_COUNT = 4096
MAX_SCREENED_COLUMNS = 128
MIN_GAIN = 0.02  # in nats; a step that gains less is under a seventh of an sd, and is not checked


class LaplaceApproximation(NamedTuple):
    mean: Tensor  # (n, D); an angle lies in [−π, π)
    root: Tensor  # (n, D, D), the lower Cholesky factor of the covariance
    misfit: Tensor  # (n,), log of the mean squared standardised residual: about 0 when y fits


class _Point(NamedTuple):
    x: Tensor
    log_posterior: Tensor
    gradient: Tensor
    curvature: Tensor  # the Fisher matrix weighted by this observation's residuals, for steps
    information: Tensor  # the Fisher matrix
    misfit: Tensor


class ModeSearch:
    """Finds the posterior's mode and inverse Fisher matrix, under a normal prior.

    It starts from the best of a fixed set of Sobol points, whose predictions are cached.
    """

    @torch.no_grad()
    def __init__(self, likelihood: StudentLikelihood) -> None:
        self.likelihood, self.periodic = likelihood, likelihood.regressor.periodic
        root, noise = likelihood.prior_root, likelihood.noise
        self.precision = torch.cholesky_inverse(root)
        points = (
            torch.quasirandom.SobolEngine(len(root)).draw(CANDIDATE_COUNT + 1)[1:].to(root.device)
        )
        normal = math.sqrt(2) * torch.erfinv(2 * points - 1) @ root.T
        self.candidates = torch.where(self.periodic, math.pi * (2 * points - 1), normal)
        self.start_count = 4 if len(noise.dof) <= MAX_SCREENED_COLUMNS and len(root) <= 16 else 2
        if not len(likelihood.columns.covariates):
            count = len(noise.dof)
            self.screened = (
                torch.linspace(0, count - 1, min(count, MAX_SCREENED_COLUMNS)).round().long()
            )
            outputs = likelihood.regressor(self.candidates, root.new_zeros(0))
            a, b = len(noise.mean_basis), len(noise.sd_basis)
            mean = outputs[:, :a] @ noise.mean_basis[:, self.screened]
            log_sd = (
                noise.log_sd[self.screened]
                + outputs[:, a : a + b] @ noise.sd_basis[:, self.screened]
            )
            # No candidate is within the noise of a sharp observation, so its variance is inflated.
            variance = (2 * log_sd).exp() + MIN_NOISE_SD**2 + mean.var(0) / 100
            self.quadratic = (torch.cat([mean**0, -2 * mean, mean**2], 1) / variance.tile(3)).T
            self.log_variance = variance.log().T

    @torch.no_grad()
    def __call__(self, y: Tensor) -> LaplaceApproximation:
        """Return the approximation for each y (n, M), in the user's units."""
        values_per_row = max(y.shape[1], self.likelihood.row_size) * len(self.precision) // 4
        results = [self.search(part) for part in y.split(get_chunk_size(values_per_row, y.device))]
        return LaplaceApproximation(*(torch.cat(field) for field in zip(*results, strict=True)))

    def search(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        z, covariates = self.likelihood.columns.encode(y)
        x = self.select_candidates(z, covariates)
        log_posterior = self.likelihood.compute_encoded_log_prob(
            x, z, covariates
        ) + self._compute_log_prior(x)
        x = x.take_along_dim(log_posterior.topk(self.start_count).indices[..., None], 1)
        repeated = [part.repeat_interleave(self.start_count, 0) for part in (z, covariates)]
        point = self.score(x.flatten(0, 1), *repeated)
        self.run_levenberg_marquardt(point, *repeated, steps=3)
        best = point.log_posterior.view(-1, self.start_count).argmax(1)
        best += self.start_count * torch.arange(len(z), device=z.device)
        point = _Point(*(field[best] for field in point))
        self.run_levenberg_marquardt(point, z, covariates, steps=20)
        x, *_, information, misfit = point
        # With the variables reversed, the factor of a matrix inverts to that of its inverse.
        factor = _compute_cholesky(information.flip(1, 2)).mT.flip(1, 2)
        identity = torch.eye(x.shape[1], device=x.device)
        root = torch.linalg.solve_triangular(factor, identity, upper=False)
        return torch.where(self.periodic, (x + math.pi) % math.tau - math.pi, x), root, misfit

    def _compute_log_prior(self, x: Tensor) -> Tensor:
        x = x * ~self.periodic
        return -((x @ self.precision) * x).sum(-1) / 2

    def select_candidates(self, z: Tensor, covariates: Tensor) -> Tensor:
        """Return the candidates (n, K, D) to evaluate: mostly those whose means are nearest z."""
        if covariates.shape[1]:
            return self.candidates[:64].expand(len(z), -1, -1)
        present, z = (
            1 - z[:, self.screened].isnan().float(),
            z[:, self.screened].nan_to_num().clamp(-30, 30),
        )
        squares = (torch.cat([z * z, z, present], 1) @ self.quadratic).clamp(min=0)
        count = present.sum(1, keepdim=True)
        # A multivariate Student-t, which is robust to a wrong overall scale.
        cost = (count + 4) * (4 + squares).log() + present @ self.log_variance
        nearest = (
            (self._compute_log_prior(self.candidates) - cost / 2).topk(4 * self.start_count).indices
        )
        return torch.cat([self.candidates[nearest], self.candidates[:4].expand(len(z), -1, -1)], 1)

    def run_levenberg_marquardt(
        self, point: _Point, z: Tensor, covariates: Tensor, *, steps: int
    ) -> None:
        """Update each row of `point` in place, until a step gains less than MIN_GAIN."""
        damping = torch.zeros_like(point.log_posterior)
        rows = torch.arange(len(z), device=z.device)
        for _ in range(steps):
            matrix = point.curvature[rows] + damping[rows, None, None] * self.precision
            gradient = point.gradient[rows]
            step = torch.cholesky_solve(gradient[..., None], _compute_cholesky(matrix))[..., 0]
            step = step / step.abs().amax(1, keepdim=True).clamp(min=1)
            gain = (step * gradient).sum(1)
            active, converged = gain > MIN_GAIN, gain <= MIN_GAIN
            point.x[rows[converged]] += step[converged]
            point.gradient[rows[converged]] = 0
            rows, step, gain = rows[active], step[active], gain[active]
            if not len(rows):
                break
            trial = self.score(point.x[rows] + step, z[rows], covariates[rows])
            improved = trial.log_posterior > point.log_posterior[rows]
            halving_damping = gain / step.square().sum(1)  # the damping that would halve this step
            damping[rows] = torch.where(
                improved, damping[rows] / 5, 2 * (damping[rows] + halving_damping)
            )
            for current, proposed in zip(point, trial, strict=True):
                current[rows[improved]] = proposed[improved]

    def score(self, x: Tensor, z: Tensor, covariates: Tensor) -> _Point:
        """Return the log posterior and its derivatives at x (n, D), given responses z (n, R).

        For normal noise the Fisher matrix is Σ (∂e / σ)² + 2 Σ (∂ log σ)², plus the prior's. A name
        that begins with d is a Jacobian (n, D, R) with respect to x.
        """
        columns, noise = self.likelihood.columns, self.likelihood.noise
        outputs, jacobian = self.likelihood.regressor.linearize(x, covariates)
        mean, log_sd_offset, lag_weights = noise.unpack(outputs)
        dmean, dlog_sd_offset, dlag_weights = noise.unpack(jacobian)
        present = 1 - z.isnan().float()
        sides = columns.get_censoring_sides(z)
        r, limit_distances = split_censored_residuals((z.nan_to_num() - mean) * present, sides)
        dr, dlimit_distances = split_censored_residuals(
            dmean * -present[:, None], None if sides is None else sides[:, None]
        )
        if len(noise.lags):
            dr = dr - noise.predict_from_lags(columns, dr, lag_weights[:, None])
            dr = dr - noise.predict_from_lags(columns, r[:, None], dlag_weights)
        e = noise.decorrelate(r - noise.predict_from_lags(columns, r, lag_weights))
        de, uncensored = noise.decorrelate(dr), present
        if sides is not None:
            e, de, uncensored = e + limit_distances, de + dlimit_distances, present * (sides == 0)
        variance = noise.compute_variance(log_sd_offset)
        log_posterior = noise.compute_log_density(e, variance, present, sides)
        log_posterior = (log_posterior + self._compute_log_prior(x)).nan_to_num(-torch.inf)

        inverse_sd = variance.rsqrt() * present
        t, dt = e * inverse_sd, de * inverse_sd[:, None]
        dlog_sd = dlog_sd_offset * (1 - MIN_NOISE_SD**2 / variance)[:, None]
        influence, weight, expected_weight = noise.compute_influence(t, sides)
        squares, count = influence * t, uncensored.sum(1)
        gradient = (dlog_sd @ (squares - uncensored)[..., None] - dt @ influence[..., None])[..., 0]
        gradient = gradient - (x * ~self.periodic) @ self.precision
        sd_weight = uncensored * 2 * noise.dof / (noise.dof + 3)
        sd_information = (dlog_sd * sd_weight[:, None]) @ dlog_sd.mT
        excess = ((squares * uncensored).sum(1) / count.clamp(min=1)).clamp(min=1)[:, None, None]
        curvature = (dt * weight[:, None]) @ dt.mT + excess * sd_information + self.precision
        information = (dt * expected_weight[:, None]) @ dt.mT + sd_information + self.precision
        misfit = (((t * uncensored).square().sum(1) + 1) / (count + 1)).log()
        return _Point(x, log_posterior, gradient, curvature, information, misfit)


def _compute_cholesky(matrix: Tensor) -> Tensor:
    """Return the lower factor of `matrix` plus jitter, or of its diagonal where that fails."""
    diagonal = matrix.diagonal(dim1=1, dim2=2)
    factor, failed = torch.linalg.cholesky_ex(matrix + (1e-6 * diagonal).diag_embed())
    return torch.where(failed[:, None, None] > 0, diagonal.sqrt().diag_embed(), factor)
