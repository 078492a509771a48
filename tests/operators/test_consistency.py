"""Data-consistency steps, against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from operator_helpers import NumpyOperator, build_physics

from twistflow.operators.consistency import MeasurementLikelihood


@pytest.mark.parametrize("adjoint", ["autograd", "its own"])
def test_a_step_is_the_gaussian_update_and_has_its_gradient(rng, adjoint):
    matrix, x, sds = rng.normal(size=(9, 25)), rng.normal(size=(30, 5, 5)), rng.uniform(1, 2, 9)
    operator = NumpyOperator(matrix, 3 * matrix)
    y, dense = rng.normal(operator.A(x), sds), torch.tensor(matrix)
    operator = (lambda x: x.flatten(1) @ dense.T) if adjoint == "autograd" else operator
    physics, _, y = build_physics(operator, x, y, torch.tensor(sds), standardize=False)
    y = torch.tensor(y[:1])
    start, log_scale = (torch.tensor(rng.normal(0, 0.3, (1, 25))).float() for _ in range(2))
    inputs = start.requires_grad_(), log_scale.requires_grad_()
    cross = dense * (2 * log_scale).exp()
    gain = torch.linalg.solve(cross @ dense.T + torch.tensor(sds**2).diag(), cross)
    expected = start + (y - start.double() @ dense.T) @ gain
    actual = MeasurementLikelihood(physics, y, 0.0, affine=True).step(*inputs, iterations=30)
    assert actual.detach().numpy() == pytest.approx(expected.detach().numpy(), abs=2e-3)
    actual_gradient, expected_gradient = (
        torch.autograd.grad(one.square().sum(), inputs) for one in (actual, expected)
    )
    assert torch.cat(actual_gradient).numpy() == pytest.approx(
        torch.cat(expected_gradient).numpy(), abs=0.02
    )


def test_steps_invert_a_nonlinear_operator(rng):
    x = rng.normal(0, 0.5, (30, 5, 5))
    physics, x, y = build_physics(torch.tanh, x, np.tanh(x), 0.01, standardize=False)
    likelihood, actual = (
        MeasurementLikelihood(physics, torch.tensor(y), 0.0, affine=False),
        torch.zeros(x.shape),
    )
    for _ in range(6):
        actual = likelihood.step(actual, 0 * actual, iterations=12)
    assert actual.numpy() == pytest.approx(x, abs=0.01)


def test_a_step_from_beyond_a_bound_follows_the_tangent(rng):
    x = rng.uniform(0, 0.2, (30, 5, 5))
    physics, _, y = build_physics(torch.tanh, x, np.tanh(x), 1e-3, standardize=False)
    limits = torch.tensor([[0.0], [np.inf]], dtype=torch.float64).expand(2, 25)
    physics = physics.with_spaces(replace(physics.x, limits=limits), physics.y)
    start = torch.full((30, 25), -3.0)
    actual = MeasurementLikelihood(physics, torch.tensor(y), 0.0, affine=False).step(
        start, 0 * start, 12
    )
    assert actual.numpy() == pytest.approx(x.reshape(30, 25), abs=0.02)
