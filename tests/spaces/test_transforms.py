"""The contract of `Transform`, for every transform."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from twistflow.spaces.build import create_space
from twistflow.spaces.normal_scores import NormalScores
from twistflow.spaces.start import GaussianStart
from twistflow.spaces.transforms import Asinh, Polytope, SoftLogit, Standardize
from twistflow.spaces.transforms.tails import compress_tails, expand_tails
from twistflow.spaces.unknowns import infer_support


def assert_transform_contract(transform, values, tolerance=1e-7):
    """`inverse` undoes `forward`, whose second result is the log determinant of its Jacobian."""
    result, log_jacobian = transform.forward(values)
    assert torch.allclose(transform.inverse(result).double(), values, atol=tolerance)
    jacobian = torch.autograd.functional.jacobian(lambda v: transform.forward(v)[0].sum(0), values)
    expected = jacobian.transpose(0, 1).slogdet().logabsdet
    assert torch.allclose(log_jacobian.double(), expected, atol=tolerance)


def test_every_step_of_a_space_keeps_the_contract(rng):
    ordered = np.sort(rng.random((2000, 3)))
    rows = np.column_stack([ordered, rng.standard_cauchy(2000), rng.exponential(size=2000)])
    space = infer_support(create_space("x", rows), rows, rows)[0]
    fitted = space.fit(rows, context=torch.zeros(2000, 0))
    assert list(map(type, fitted.transforms)) == [Polytope, SoftLogit, Asinh, Standardize]
    values = torch.from_numpy(rows[:8])
    for transform in fitted.transforms:
        assert_transform_contract(transform, values)
        values = transform.forward(values)[0]

    truncated = space.fit(rows, context=torch.zeros(2000, 0), truncates=True)
    encoded = truncated.encode(rows).double()
    scores = NormalScores.fit(truncated, encoded)
    assert_transform_contract(scores, encoded[:8])
    root = torch.eye(5).add(0.2).tril().expand(8, 5, 5)
    assert_transform_contract(GaussianStart(scores, torch.ones(8, 5), root), encoded[:8], 1e-4)


def test_compressed_tails_invert_and_have_their_stated_derivative():
    values = torch.tensor([-300.0, -4.5, 0.3, 3.9, 50.0], dtype=torch.float64, requires_grad=True)
    result, log_derivative = compress_tails(values)
    assert torch.allclose(expand_tails(result), values)
    assert torch.allclose(torch.autograd.grad(result.sum(), values)[0].log(), log_derivative)


@given(st.floats(-5, 5), st.floats(0.1, 10) | st.just(np.inf), st.floats(0.01, 4))
def test_a_soft_logit_keeps_the_contract(low, width, softness):
    limits = torch.tensor([[low], [low + width]], dtype=torch.float64)
    margin = torch.full((2, 1), 1e-9, dtype=torch.float64)
    transform = SoftLogit(limits, limits.new_tensor([softness]), margin, torch.zeros(2, 1))
    x = low + min(width, 9) * torch.linspace(0.01, 0.99, 9).double()[:, None]
    assert_transform_contract(transform, x)


def test_a_soft_logit_has_no_spike_nearer_to_a_bound_than_any_pair():
    limits, margin = torch.tensor([[0.0], [1.0]]).double(), torch.full((2, 1), 1e-3).double()
    transform = SoftLogit(limits, torch.ones(1).double(), margin, 0 * margin)
    log_derivatives = transform.forward(1 - torch.tensor([[1e-3], [1e-9], [0.0]]).double())[1]
    assert log_derivatives.tolist() == pytest.approx([np.log(1000)] * 3, abs=0.01)
