"""Calling the user's operator."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import fit, unfamiliar_allowed
from operator_helpers import (
    SMALL,
    MaskPhysics,
    NumpyOperator,
    TensorList,
    blur_pixels,
    build_physics,
    make_patches,
)

from twistflow import InputError


def test_an_adjoint_that_is_an_inverse_is_refused(rng):
    matrix = rng.normal(size=(9, 25)) + 2
    with pytest.raises(InputError, match="not the operator's transpose"):
        fit(
            make_patches(rng, 40, 5),
            operator=NumpyOperator(matrix, np.linalg.pinv(matrix).T),
            noise=1,
        )


KERNEL = np.full((1, 1, 3), 1 / 3)
# For each: the operator, the dtype of x, and the dtype that the operator must be given.
DTYPE_CASES = {
    "no tensors": (lambda x: 2 * x, np.float64, torch.float64),
    "promoted mask": (lambda x: torch.ones(6) * x, np.float64, torch.float64),
    "cast kernel": (lambda x: F.conv1d(x, torch.ones(1, 1, 3).to(x)), np.float64, torch.float64),
    "float32 kernel": (lambda x: F.conv1d(x, torch.ones(1, 1, 3)), np.float64, torch.float32),
    "float64 kernel": (lambda x: F.conv1d(x, torch.tensor(KERNEL)), np.float32, torch.float64),
    "complex64 matrix": (
        lambda x: ((1j * x) @ (1j * torch.eye(6))).real,
        np.float64,
        torch.float32,
    ),
}


@pytest.mark.parametrize(("function", "x_dtype", "expected"), DTYPE_CASES.values(), ids=DTYPE_CASES)
def test_an_operator_gets_the_dtype_that_it_needs(rng, function, x_dtype, expected):
    x = rng.normal(size=(20, 1, 6)).astype(x_dtype)
    y = function(torch.tensor(x, dtype=expected)).numpy()
    physics, x_rows, y_rows = build_physics(function, x, y, 0.0)
    assert (physics.operator.dtype, physics.operator.is_differentiable) == (expected, True)
    assert physics.operator(torch.tensor(x_rows)).numpy() == pytest.approx(y_rows, abs=1e-6)


def test_an_error_names_the_failure_with_both_array_libraries(rng):
    with pytest.raises(
        InputError, match=r"As a tensor: RuntimeError.* As a NumPy array: ValueError"
    ):
        fit(make_patches(rng, 30), operator=lambda x: x.reshape(7, 11), noise=1)


@pytest.mark.parametrize("passes_method", [False, True])
def test_a_model_and_the_users_operator_do_not_change_each_other(rng, passes_method):
    x, mask = make_patches(rng, 40), torch.tensor(rng.random((8, 8)) < 0.7).float()
    physics = MaskPhysics(mask)
    operator = physics.A if passes_method else physics
    model = fit(x, config=SMALL, operator=operator, noise=0.05, steps=0)
    with unfamiliar_allowed():
        posterior = model.posterior(x[0] * mask.numpy())
        expected = posterior.sample(2, seed=0)
        physics.A(torch.tensor(x), mask=1 - mask)
        assert np.array_equal(model.posterior(x[0] * mask.numpy()).sample(2, seed=0), expected)
    masks = {"mask": rng.random(x.shape) < 0.5}
    fit(x, masks, SMALL, operator=operator, noise=0.05, steps=0, method="conditional")
    assert torch.equal(physics.mask, 1 - mask)


def test_a_function_whose_variables_have_changed_is_refused(rng):
    x, mask = make_patches(rng, 40), torch.ones(8, 8)
    model = fit(x, config=SMALL, operator=lambda x: mask * x, noise=0.05, steps=0)
    mask[:4] = 0
    with pytest.raises(InputError, match="has changed since"):
        model.posterior(x[0])


@pytest.mark.parametrize(
    "combine", [tuple, TensorList, lambda parts: {"y1": parts[1], "y0": parts[0]}]
)
def test_several_measurements_give_the_exact_gaussian_posterior(rng, combine):
    def measure_both(x):
        return combine([x[:, :1] + x[:, 1:], 2 * x])

    model = fit(rng.normal(size=(4000, 2)), operator=measure_both, noise=1.0, steps=0)
    draws = model.posterior({"y0": [1.0], "y1": [0.5, -1.0]}).sample(4000, seed=0)
    matrix = np.array([[1.0, 1.0], [2.0, 0.0], [0.0, 2.0]])
    covariance = np.linalg.inv(np.eye(2) + matrix.T @ matrix)
    assert draws.mean(axis=0) == pytest.approx(covariance @ matrix.T @ [1, 0.5, -1], abs=0.04)
    assert np.cov(draws.T) == pytest.approx(covariance, abs=0.02)


def test_an_unrolled_model_fits_several_measurements_with_settings(rng):
    def measure_both(x, mask):
        return mask * x, blur_pixels(x)[:, ::2, ::2]

    x, masks = make_patches(rng, 60), rng.random((60, 8, 8)) < 0.5
    inpainted, coarse = measure_both(torch.tensor(x), torch.tensor(masks))
    y = {"inpainted": masks * rng.normal(inpainted, 0.05), "coarse": rng.normal(coarse, 0.05)}
    model = fit(x, y | {"mask": masks}, SMALL, operator=measure_both, noise=0.05, steps=0)
    with unfamiliar_allowed():
        posterior = model.posterior(
            {name: part[0] for name, part in y.items()} | {"mask": masks[0]}
        )
    draws = posterior.sample(16, seed=0)
    assert np.std((draws - y["inpainted"][0])[:, masks[0]]) < 0.08
    assert np.std(blur_pixels(torch.tensor(draws))[:, ::2, ::2].numpy() - y["coarse"][0]) < 0.08
    with pytest.raises(InputError, match="returns 2 measurements"):
        fit(x, {"y": x, "mask": masks}, operator=measure_both)


def test_a_tensor_list_may_be_given_as_y(rng):
    def measure_both(x):
        return TensorList([x[:, :1], 2 * x])

    x = torch.tensor(rng.normal(size=(100, 2)))
    model = fit(x, measure_both(x), operator=measure_both, steps=0, method="conditional")
    assert model.settings.misfit.noiseless
    draws = model.posterior(measure_both(x[:3]), consistent=True).sample(2, seed=0)
    assert np.asarray(draws)[:, 0] == pytest.approx(x[:3].numpy(), abs=0.01)
