"""Principal axes of tall, wide and very wide rows, against a matrix with known factors."""

import pytest
import torch

from twistflow.stats.principal_axes import compute_principal_axes


@pytest.mark.parametrize(("count", "size"), [(300, 20), (40, 300), (40, 3000)])
@pytest.mark.parametrize("rank", [4, 12], ids=["resolved", "beyond the rank of the rows"])
def test_axes_are_orthonormal_and_have_the_true_variances(count, size, rank):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(n, 4, generator=generator) for n in (count, size))
    left, right = torch.linalg.qr(left).Q, torch.linalg.qr(right).Q
    sds = torch.tensor([10.0, 3.0, 0.1, 0.01])
    state = torch.get_rng_state()
    axes, variances = compute_principal_axes(count**0.5 * (left * sds) @ right.T, rank)
    assert torch.equal(torch.get_rng_state(), state)
    assert (axes.T @ axes).allclose(torch.eye(rank), atol=1e-4)
    assert variances[:4].allclose(sds**2, rtol=1e-2)
    assert (variances[4:] < 1e-9).all()
    assert (axes[:, :4].T @ right).abs().allclose(torch.eye(4), atol=1e-2)
