"""Importance weights that move each pair's draws towards the learned likelihood's posterior."""

import torch
from torch import Tensor

from twistflow.diagnostics.calibration.verdict import standardize_members

COVARIANCE_JITTER = 1e-4
TEMPERING_STEP_COUNT = 40


def compute_weights(members: Tensor, log_posterior: Tensor) -> Tensor:
    """Return normalised weights (N, m) for `members` (N, m, D) with `log_posterior` (N, m).

    The proposal density is a Gaussian fitted to each pair's members. The weights are tempered
    until their effective sample size is at least √m. Permuting the members permutes the weights.
    """
    _, member_count, size = members.shape
    log_weights = log_posterior.double().clamp(min=-1e30)
    if size < member_count - 1:  # otherwise all members have the same Mahalanobis distance
        scaled = standardize_members(members).double()
        covariance = scaled.mT @ scaled / member_count + COVARIANCE_JITTER * torch.eye(size)
        root = torch.linalg.cholesky(covariance)
        whitened = torch.linalg.solve_triangular(root, scaled.mT, upper=False)
        log_weights = log_weights + whitened.square().sum(dim=1) / 2

    weights = log_weights.softmax(dim=1)
    for step in range(1, TEMPERING_STEP_COUNT + 1):
        is_degenerate = weights.square().sum(dim=1) > member_count**-0.5
        weights[is_degenerate] = (log_weights[is_degenerate] * 2 ** (-step / 2)).softmax(dim=1)
    return weights.float()


def compute_normal_scores(members: Tensor, generator: torch.Generator) -> Tensor:
    """Return each member's rank within its pair as a normal score, with ties broken at random."""
    member_count = members.shape[1]
    shuffle = torch.rand(members.shape, generator=generator).argsort(dim=1)
    order = shuffle.gather(1, members.gather(1, shuffle).argsort(dim=1, stable=True))
    scores = torch.special.ndtri((torch.arange(member_count) + 0.5) / member_count)
    return (scores / scores.std(correction=0))[order.argsort(dim=1)]
