"""Ridge regression, with the penalty chosen by generalised cross-validation."""

import torch
from torch import Tensor

# Powers of 10, times the largest eigenvalue.
PENALTY_EXPONENTS = torch.linspace(-10, 2, 25, dtype=torch.float64, device="cpu")
FREEDOM_FACTOR = 1.3  # counting each degree of freedom more than once prevents rare overfits


def fit_ridge(inputs: Tensor, targets: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the coefficients (I + 1, T) for `apply_affine`. The last row is the intercept.

    Args:
        inputs: (n, I), on comparable scales.
        targets: (n, T). Each gets the penalty with its own lowest cross-validated error.
        weights: (n,), for each row's squared error.
    """
    weights = (torch.ones(len(inputs)) if weights is None else weights).double()[:, None]
    weights = weights / weights.sum()
    input_mean = (weights * inputs).sum(dim=0)
    target_mean = (weights.T @ targets.double())[0]
    design = (inputs - input_mean) * weights.sqrt()
    centered = (targets - target_mean) * weights.sqrt()

    eigenvalues, axes = torch.linalg.eigh(design.T @ design)
    eigenvalues = eigenvalues.clamp(min=0)
    moments = axes.T @ (design.T @ centered)
    penalties = eigenvalues[-1].clamp(min=1e-30) * 10**PENALTY_EXPONENTS
    inverse = 1 / (eigenvalues + penalties[:, None])
    explained = (inverse * (2 - eigenvalues * inverse)) @ moments.square()
    freedom = 1 + (eigenvalues * inverse).sum(dim=1, keepdim=True)
    residual_fraction = (1 - FREEDOM_FACTOR * freedom / len(inputs)).clamp(min=1e-9)
    total = centered.square().sum(dim=0)
    errors = (total - explained).maximum(1e-14 * total) / residual_fraction**2

    slopes = axes @ (inverse[errors.argmin(dim=0)].T * moments)
    return torch.cat([slopes, (target_mean - input_mean @ slopes)[None]]).float()
