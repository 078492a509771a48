"""A linear-Gaussian fit in which each variable depends on a few values, and errors are independent.

With few pairs and many variables, a dense regression is mostly noise where this one is not.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from twistflow.flow.gaussian import MIN_VARIANCE, CrossFit, LinearGaussian

MAX_TERM_COUNT = 6


class _SparseRegression(NamedTuple):
    context_mean: Tensor  # (M,)
    mean: Tensor  # (D,)
    gain: Tensor  # (M, D)


def fit_sparse(target: Tensor, context: Tensor, folds: list[Tensor]) -> CrossFit[LinearGaussian]:
    """Return fits of `target` (N, D) on `context` (N, M). The masks `folds` must cover all rows."""
    full = _run_matching_pursuit(target, context)
    fold_fits = [_run_matching_pursuit(target[~fold], context[~fold]) for fold in folds]
    residuals = [
        target[fold] - fit.mean - (context[fold] - fit.context_mean) @ fit.gain
        for fold, fit in zip(folds, fold_fits, strict=True)
    ]
    variance, order = torch.cat(residuals).square().mean(dim=0).sort(descending=True)
    variance = variance.clamp(min=MIN_VARIANCE)
    create_gaussian = partial(
        LinearGaussian,
        context_basis=torch.eye(context.shape[1], device=context.device),
        context_variance=context.var(dim=0).clamp(min=MIN_VARIANCE),
        basis=torch.eye(len(order), device=order.device)[:, order],
        variance=variance,
        tail=variance[-1:],
    )
    return CrossFit(
        create_gaussian(**full._asdict()), [create_gaussian(**fit._asdict()) for fit in fold_fits]
    )


def _run_matching_pursuit(target: Tensor, context: Tensor) -> _SparseRegression:
    """Orthogonal matching pursuit, for all columns of `target` at once.

    A term is added only if it explains more than the best of all candidates would by chance.
    """
    context_mean, mean = context.mean(dim=0), target.mean(dim=0)
    context, target = (context - context_mean).double(), (target - mean).double()
    gram, cross = context.T @ context, context.T @ target
    min_explained_fraction = 2 * math.log(10 * cross.numel()) / len(target)
    gain = torch.zeros_like(cross)
    selected = cross.new_zeros(cross.shape[1], 0, dtype=torch.long)
    for _ in range(min(MAX_TERM_COUNT, len(gram))):
        explained = (cross - gram @ gain).square() / gram.diagonal()[:, None].clamp(min=1e-12)
        max_explained, column = explained.max(dim=0)
        unexplained = target.square().sum(dim=0) - (gain * cross).sum(dim=0)
        is_significant = max_explained > min_explained_fraction * unexplained
        if not is_significant.any():
            break
        selected = torch.cat([selected, column[:, None]], dim=1)
        jitter = 1e-9 * len(target) * torch.eye(selected.shape[1], device=gram.device)
        selected_gram = gram[selected[:, :, None], selected[:, None]] + jitter
        weights = torch.linalg.solve(selected_gram, cross.T.gather(1, selected))
        new_gain = torch.zeros_like(gain).scatter_add_(0, selected.T, weights.T)
        gain = new_gain.where(is_significant, gain)
    return _SparseRegression(context_mean, mean, gain.float())
