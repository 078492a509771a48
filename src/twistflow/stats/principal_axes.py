"""Principal component analysis, in time and memory that are linear in the larger dimension."""

import torch
from torch import Tensor

from twistflow.chunks import make_chunks

MAX_FULL_RANK_SIZE = 2048  # for larger rows only the leading axes are found, by randomised SVD
POWER_ITERATIONS = 2
# Below this fraction of the largest variance, an axis from the Gram matrix is mostly rounding.
MIN_RESOLVED_FRACTION = 1e-11


def compute_principal_axes(rows: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the leading axes (D, rank) of centred `rows` (n, D), and the variance along each.

    The axes are orthonormal, and the result is deterministic.
    """
    count, size = rows.shape
    if size > MAX_FULL_RANK_SIZE:
        axes, squares = _decompose_randomized(rows, min(rank, count))
    elif rank <= count < size:
        axes, squares = _decompose_gram_matrix(rows.double(), rank)
    else:
        # In float64, since the smallest variances are far below float32's rounding.
        moments = rows.new_zeros(size, size, dtype=torch.float64)
        for chunk in make_chunks(count, size, rows.device):
            part = rows[chunk].double()
            moments.addmm_(part.T, part)
        axes, squares = _decompose_symmetric(moments, rank)
    return axes.to(rows.dtype), (squares / count).to(rows.dtype)


def _decompose_symmetric(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the leading eigenvectors and eigenvalues of a positive semi-definite matrix."""
    values, vectors = torch.linalg.eigh(matrix)
    return vectors.flip(1)[:, :rank], values.flip(0)[:rank].clamp(min=0)


def _decompose_gram_matrix(rows: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return the axes and the sums of squares along them, in O(n²·D) time."""
    vectors, squares = _decompose_symmetric(rows @ rows.T, rank)
    axes = rows.T @ vectors
    if squares[-1] > MIN_RESOLVED_FRACTION * squares[0]:
        return axes / squares.sqrt(), squares
    return torch.linalg.qr(axes).Q, squares


def _decompose_randomized(rows: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """As `torch.svd_lowrank` (Halko et al., 2011), which would use the global generator."""
    generator = torch.Generator().manual_seed(0)
    basis = torch.randn(len(rows), rank, generator=generator).to(rows)
    for _ in range(POWER_ITERATIONS):
        row_space = torch.linalg.qr(rows.T @ basis).Q
        basis = torch.linalg.qr(rows @ row_space).Q
    row_space = torch.linalg.qr(rows.T @ basis).Q
    _, singular_values, rotation = torch.linalg.svd(rows @ row_space, full_matrices=False)
    return row_space @ rotation.T, singular_values**2
