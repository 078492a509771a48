"""The Laplace approximation to each observation's posterior, under the learned likelihood."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.likelihood.learned import LearnedLikelihood
from twistflow.likelihood.scoring import Derivatives, ObservedLikelihood

LOCAL_POINT_COUNT, PRIOR_POINT_COUNT = 14, 4
MAX_STEP_COUNT = 12
TRUNK_COST = 64  # of one x, in entries
MAX_STEP = 1.0  # in normal scores
MAX_UNCHECKED_GAIN = 0.25  # a step of up to half an sd is the last, and is not evaluated
MIN_CURVATURE, MAX_DROP = 0.25, 6.0  # of the log posterior, in the Laplace approximation's units
# Binning understates the information by up to this factor. A higher curvature is a curved ridge.
MAX_BINNING_LOSS = 1.25
MIN_TRUSTED_CURVATURE = 0.5  # a lower one is not that of a parabola
MAX_SCORE = 5.0  # the transform to x is flat beyond about this


class LaplaceApproximation(NamedTuple):
    """For n observations, in x's normal scores."""

    mean: Tensor  # (n, D)
    root: Tensor  # (n, D, D), the lower Cholesky factor of the covariance
    shape: Tensor  # (n, 2 · D), from `_correct_shape`
    distance: Tensor  # (n,), the rms residual of y at the mean, in sds


@torch.inference_mode(False)  # the search differentiates
@torch.no_grad()
def approximate_posteriors(
    likelihood: LearnedLikelihood, rows: Array, mean: Tensor, root: Tensor
) -> LaplaceApproximation:
    """Search for each mode from a Gaussian guess of `mean` (n, D) and `root` (n, D, D).

    The prior is taken to be normal. The flow learns what that and the approximation miss.
    """
    prior = _NormalPrior(likelihood)
    points = _propose_initial_points(likelihood, mean, root)
    # Observations of like size share a chunk, which is padded only to its own largest.
    order, parts = np.isnan(rows).sum(axis=1).argsort(stable=True), []
    rows, points = rows[order], points[torch.from_numpy(order)]
    for chunk in make_chunks(len(rows), count_evaluations(likelihood, rows) * 2):
        observed, own = ObservedLikelihood.from_rows(likelihood, rows[chunk]), points[chunk]
        best = (observed.log_prob(own) + prior.log_prob(own)).nan_to_num(-math.inf).argmax(dim=1)
        v, information, distance = _run_fisher_scoring(
            observed, prior, own[torch.arange(len(own)), best]
        )
        own_root = _invert_to_root(information)
        parts.append((*_correct_shape(observed, prior, v, own_root), distance))
    inverse = torch.from_numpy(order.argsort())
    v, root, shape, distance = (
        torch.cat(part).float()[inverse] for part in zip(*parts, strict=True)
    )
    wrapped = (v + math.pi) % math.tau - math.pi
    return LaplaceApproximation(wrapped.where(likelihood.scores.periodic, v), root, shape, distance)


def count_evaluations(likelihood: LearnedLikelihood, rows: Array) -> int:
    """Return the work of one step for one of `rows`, in passes of the network over one entry."""
    entry_costs = (
        factor.entry_cost * values[0].numel() + TRUNK_COST
        for factor, values in likelihood.iter_factors(rows[:64])
    )
    return int((likelihood.scores.boxed.numel() + 4) * sum(entry_costs))


def _propose_initial_points(likelihood: LearnedLikelihood, mean: Tensor, root: Tensor) -> Tensor:
    """Return (n, K, D): the guess, draws around it, and prior draws in case it is wrong."""
    generator = torch.Generator().manual_seed(0)
    offsets = torch.randn(LOCAL_POINT_COUNT, mean.shape[1], generator=generator)
    offsets[0] = 0
    from_prior = likelihood.prior.sample(PRIOR_POINT_COUNT, generator).expand(len(mean), -1, -1)
    points = torch.cat([mean[:, None] + offsets @ root.mT, from_prior], dim=1)
    return points.double().clamp(-MAX_SCORE, MAX_SCORE)


class _NormalPrior:
    """With the moments of the training pairs' normal scores, and flat in each angle."""

    def __init__(self, likelihood: LearnedLikelihood) -> None:
        mixture, is_linear = likelihood.prior, ~likelihood.scores.periodic
        weights = mixture.log_weights.exp()
        self.mean = weights @ mixture.means
        offsets = mixture.means - self.mean
        moments = mixture.covariances + offsets[:, :, None] * offsets[:, None]
        # Its curvature in an angle still keeps the covariance finite.
        self.curvature = torch.linalg.inv((weights[:, None, None] * moments).sum(dim=0))
        self.precision = self.curvature * is_linear * is_linear[:, None]

    def log_prob(self, v: Tensor) -> Tensor:
        return (self.compute_score(v) * (v - self.mean)).sum(dim=-1) / 2

    def compute_score(self, v: Tensor) -> Tensor:
        return (self.mean - v) @ self.precision


def _run_fisher_scoring(
    observed: ObservedLikelihood, prior: _NormalPrior, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the modes (n, D), and the posterior's information and y's distance there.

    A step that lowers the posterior density is tried again with more damping (Levenberg-Marquardt).
    """

    def evaluate_posterior(observed: ObservedLikelihood, v: Tensor) -> Derivatives:
        log_prob, score, information, distance = observed.compute_derivatives(v)
        return Derivatives(
            (log_prob + prior.log_prob(v)).nan_to_num(-math.inf),
            (score + prior.compute_score(v)).nan_to_num(0, 0, 0),
            information.nan_to_num(0, 0, 0) + prior.curvature,
            distance.nan_to_num(1e6, 1e6),
        )

    state, active = evaluate_posterior(observed, v), torch.arange(len(v))
    damping = torch.zeros_like(state.log_prob)
    for _ in range(MAX_STEP_COUNT):
        score = state.score[active]
        matrix = state.information[active] + damping[active, None, None] * prior.curvature
        step = torch.cholesky_solve(score[..., None], _compute_cholesky(matrix))[..., 0]
        step = step / (step.abs().amax(1, True) / MAX_STEP).clamp(min=1)
        gain = (step * score).sum(dim=1)
        trial_v = (v[active] + step).clamp(-MAX_SCORE, MAX_SCORE)
        is_last = gain <= MAX_UNCHECKED_GAIN
        v[active[is_last]] = trial_v[is_last]
        active, trial_v, step, gain = (part[~is_last] for part in (active, trial_v, step, gain))
        if not len(active):
            break
        trial = evaluate_posterior(observed.select(active), trial_v)
        is_better = trial.log_prob > state.log_prob[active]
        for kept, new in zip((v, *state), (trial_v, *trial), strict=True):
            kept[active[is_better]] = new[is_better]
        halving_damping = gain / (step @ prior.curvature * step).sum(dim=1)
        damping[active] = (damping[active] / 8).where(
            is_better, 2 * (damping[active] + halving_damping)
        )
    return v, state.information, state.distance


def _correct_shape(
    observed: ObservedLikelihood, prior: _NormalPrior, mode: Tensor, root: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return estimates of the posterior's mean (n, D) and root (n, D, D), and its shape (n, 2 · D).

    Along each column of `root`, a parabola is fitted to the log posterior at the Gauss-Hermite
    nodes 0 and ±√3. The shape is each parabola's vertex, and then the log of its curvature.
    """
    size, node = mode.shape[1], math.sqrt(3)
    offsets = node * torch.cat([0 * root.mT[:, :1], root.mT, -root.mT], dim=1)
    points = (mode[:, None] + offsets).clamp(-MAX_SCORE, MAX_SCORE)
    log_probs = observed.log_prob(points) + prior.log_prob(mode[:, None] + offsets)
    changes = (log_probs[:, 1:] - log_probs[:, :1]).nan_to_num(0).clamp(-MAX_DROP, 0)
    forward, backward = changes.split(size, dim=1)
    curvature = (-(forward + backward) / node**2).clamp(min=MIN_CURVATURE)
    shift = (forward - backward) / (2 * node * curvature)
    scale = curvature.clamp(MIN_TRUSTED_CURVATURE, MAX_BINNING_LOSS).rsqrt()
    mean = mode + (root @ shift[..., None])[..., 0]
    return mean, root * scale[:, None], torch.cat([shift, curvature.log()], dim=1)


def _compute_cholesky(matrices: Tensor) -> Tensor:
    """Return lower Cholesky factors, after raising each diagonal by its rounding error."""
    return torch.linalg.cholesky(matrices + 1e-10 * matrices.diagonal(0, 1, 2).diag_embed())


def _invert_to_root(information: Tensor) -> Tensor:
    """Return the lower Cholesky factor of the inverse: that of the reversed matrix, inverted."""
    factor = _compute_cholesky(information.flip(1, 2)).mT.flip(1, 2)
    identity = torch.eye(information.shape[1], dtype=information.dtype)
    return torch.linalg.solve_triangular(factor, identity, upper=False)
