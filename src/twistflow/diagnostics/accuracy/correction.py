"""Combines learned likelihoods near one observation, by contrastive estimation on local pairs.

Each simulated y is compared with the x that generated it and with a few other draws. Under the
exact likelihood, the softmax of the log likelihoods is the probability that each one generated y.
Maximising that probability fits the correction, and its residuals show what the likelihood misses.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from twistflow.stats.ridge import fit_ridge
from twistflow.tensors import apply_affine

CANDIDATE_COUNT = 6
MAX_FEATURE = 4.0  # the correction is constant beyond this many sds of the local x
MAX_LOG_RATIO = 30.0
NEWTON_STEP_COUNT = 30
PRIOR_PRECISION = 10.0  # of the coefficients, about no correction
POOLED_FEATURE_COUNT = 48


@dataclass(frozen=True)
class Correction:
    """From L log likelihoods ℓ, the corrected one is `exponents` · ℓ + `coefficients` · [u, u²].

    u is x, standardised by the local pairs' `mean` and `sd`. `candidates` (R, K, D) are the u of
    each pair's own x and then of others, and `probabilities` (R, K) are their corrected softmax.
    """

    mean: Tensor
    sd: Tensor
    exponents: Tensor
    coefficients: Tensor
    candidates: Tensor
    probabilities: Tensor

    def clamp(self, x: Tensor) -> Tensor:
        """Return the nearest points to `x` (n, D) within the range of the local pairs."""
        return x.clamp(self.mean - MAX_FEATURE * self.sd, self.mean + MAX_FEATURE * self.sd)

    def apply(self, x: Tensor, log_likelihoods: Tensor) -> Tensor:
        """Return the corrected log likelihood (n,) at `x` (n, D), from `log_likelihoods` (n, L)."""
        features = _compute_features((x - self.mean) / self.sd)
        return log_likelihoods @ self.exponents + features @ self.coefficients

    def correlate_with_estimates(self, estimates: Tensor) -> Tensor:
        """Return how well other `estimates` (R, D) of the pairs' x predict the residuals.

        The correlations (D,) are 0 if the corrected likelihood has all of their information.
        """
        expected = self._compute_expected()
        differences = (estimates - self.mean) / self.sd - expected
        return _correlate(self.candidates[:, 0] - expected, differences)

    def correlate_with_data(self, y: Tensor) -> Tensor:
        """Return how well a regression on the local `y` (R, M) predicts the residuals, (D,)."""
        scores = ((y - y.nanmean(dim=0)) / y.nan_to_num().std(dim=0)).nan_to_num(0, 0, 0)
        scores = scores.clamp(-MAX_FEATURE, MAX_FEATURE).double()
        size = min(y.shape[1], POOLED_FEATURE_COUNT)
        parts = scores, scores.abs(), y.nan_to_num().sort(dim=1).values.double()
        pooled = torch.cat([functional.adaptive_avg_pool1d(part, size) for part in parts], dim=1)
        inputs = (pooled - pooled.mean(dim=0)) / pooled.std(dim=0).clamp(min=1e-12)
        residuals = self.candidates[:, 0] - self._compute_expected()
        predictions = torch.empty_like(residuals)
        # The folds are contiguous, because consecutive pairs may share an x.
        folds = torch.arange(len(y)) * 4 // len(y)
        for fold in range(4):
            is_test = folds == fold
            coefficients = fit_ridge(inputs[~is_test], residuals[~is_test]).double()
            predictions[is_test] = apply_affine(inputs[is_test], coefficients)
        return _correlate(residuals, predictions)

    def _compute_expected(self) -> Tensor:
        return (self.probabilities[..., None] * self.candidates).sum(dim=1)


def fit_correction(
    x: Tensor, compute_log_likelihoods: Callable[[Tensor], Tensor], generator: torch.Generator
) -> Correction:
    """Return the correction from R local pairs.

    Args:
        x: (R, D), in float64.
        compute_log_likelihoods: Maps K values of x for each pair, (R, K, D), to the learned log
            likelihoods (R, K, L) of that pair's y.
    """
    others = torch.randint(len(x), (len(x), CANDIDATE_COUNT - 1), generator=generator)
    candidates = torch.cat([x[:, None], x[others]], dim=1)
    log_ratios = compute_log_likelihoods(candidates)
    log_ratios = (log_ratios - log_ratios.amax(dim=1, keepdim=True)).clamp(min=-MAX_LOG_RATIO)
    mean, sd = x.mean(dim=0), x.std(dim=0).clamp(min=1e-12)
    candidates = (candidates - mean) / sd
    features, count = torch.cat([log_ratios, _compute_features(candidates)], 2), log_ratios.shape[2]
    prior_mean = (torch.arange(features.shape[2]) < count).double() / count
    parameters = _fit_conditional_logit(features, prior_mean)
    # With a negative exponent, a likelihood would favour the x that it rules out.
    if (is_negative := (parameters < 0) & (prior_mean > 0)).any():
        parameters = _fit_conditional_logit(features * ~is_negative, prior_mean * ~is_negative)
    probabilities = (features @ parameters).softmax(dim=1)
    return Correction(mean, sd, parameters[:count], parameters[count:], candidates, probabilities)


def _fit_conditional_logit(features: Tensor, prior_mean: Tensor) -> Tensor:
    """Return the parameters (P,) that best select index 0 of axis 1 of `features` (R, K, P).

    Newton's method from 0 needs no line search, because the curvature is largest there.
    """
    identity = torch.eye(features.shape[2], dtype=features.dtype)
    parameters = torch.zeros_like(identity[0])
    for _ in range(NEWTON_STEP_COUNT):
        probabilities = (features @ parameters).softmax(dim=1)[..., None]
        centered = features - (probabilities * features).sum(dim=1, keepdim=True)
        gradient = centered[:, 0].sum(dim=0) - PRIOR_PRECISION * (parameters - prior_mean)
        curvature = (probabilities * centered).flatten(0, 1).T @ centered.flatten(0, 1)
        step = torch.linalg.solve(curvature + PRIOR_PRECISION * identity, gradient)
        parameters = parameters + step
        if step.abs().max() < 1e-4:
            break
    return parameters


def _compute_features(u: Tensor) -> Tensor:
    u = u.clamp(-MAX_FEATURE, MAX_FEATURE)
    return torch.cat([u, u.square() / 2], dim=-1)


def _correlate(first: Tensor, second: Tensor) -> Tensor:
    first, second = first - first.mean(dim=0), second - second.mean(dim=0)
    return torch.cosine_similarity(first, second, dim=0, eps=1e-30)
