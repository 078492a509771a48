"""Random Fourier features (Rahimi and Recht 2007), for cheap nonlinear regression."""

import math

import torch
from torch import Tensor

from twistflow.tensors import apply_affine


def sample_frequencies(
    input_size: int, bandwidths: Tensor, generator: torch.Generator | None = None
) -> Tensor:
    """Return frequencies and then phases, (input_size + 1, F), for inputs of unit variance.

    Feature i has an angle whose sd is `bandwidths[i]`.
    """
    slopes = torch.randn(input_size, len(bandwidths), generator=generator)
    phases = math.tau * torch.rand(1, len(bandwidths), generator=generator)
    return torch.cat([slopes * bandwidths / math.sqrt(max(input_size, 1)), phases])


def compute_features(inputs: Tensor, frequencies: Tensor) -> Tensor:
    """Return cos(inputs · Ω + φ), (..., F), for `frequencies` from `sample_frequencies`."""
    return apply_affine(inputs, frequencies).cos()


def create_orthonormal_design(inputs: Tensor, feature_count: int) -> Tensor:
    """Return orthonormal, centred columns (n, R) that span `inputs` (n, I) and smooth functions of
    them. The first columns span the inputs alone. R is at most a quarter of n.
    """
    generator = torch.Generator().manual_seed(0)
    bandwidths = torch.logspace(-0.2, 0.5, feature_count)
    features = compute_features(inputs, sample_frequencies(inputs.shape[1], bandwidths, generator))
    design = torch.cat([torch.ones(len(inputs), 1), inputs, features], dim=1)
    return torch.linalg.qr(design[:, : max(len(inputs) // 4, 2)].double()).Q[:, 1:].float()
