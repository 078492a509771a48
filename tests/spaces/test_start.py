"""The Gaussian start as a transform."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from twistflow.spaces.normal_scores import NormalScores
from twistflow.spaces.start import GaussianStart


@given(st.integers(0, 99))
def test_a_start_inverts_and_has_its_stated_determinant(seed):
    """A boxed variable, one with a single bound, and one that y bounds; some are in the tails."""
    generator = torch.Generator().manual_seed(seed)
    limits = torch.tensor([[-2, -1, -math.inf], [2, math.inf, math.inf]]).double()
    boxed, zeros = torch.tensor([True, False, False]), torch.zeros(3).double()
    scores = NormalScores(limits, boxed, zeros > 0, zeros, zeros + 1)
    edges = torch.tensor([[[-math.inf, -math.inf, -0.5], [math.inf] * 3]]).double()
    root = 0.05 * torch.randn(1, 3, 3, generator=generator).tril(-1) + 0.1 * torch.eye(3)
    start = GaussianStart(scores, torch.zeros(1, 3), root, edges, torch.full((1, 3), 0.3))
    u = 2.5 * torch.randn(1, 3, generator=generator).clamp(-2, 2)
    back, log_derivative = start.forward(start.inverse(u))
    assert back == pytest.approx(u, abs=1e-3)
    steps = 0.01 * torch.eye(3)
    jacobian = (start.inverse(u + steps) - start.inverse(u - steps)) / 0.02
    assert float(log_derivative) == pytest.approx(-float(jacobian.slogdet()[1]), abs=0.01)
