"""What `fit` does with an operator."""

import numpy as np
import pytest
import torch
from conftest import fit
from operator_helpers import TINY, blur_pixels, make_patches

from twistflow import ImageOperator, InputError, KSpace
from twistflow.problems.linear import LinearProblem


def test_without_y_a_gaussian_vector_gets_its_exact_posterior(rng):
    model = fit(rng.normal(size=(4000, 1)), operator=lambda x: 1 * x, noise=0.5, steps=0)
    draws = model.posterior([1.0]).sample(4000, seed=0)
    assert [draws.mean(), draws.std()] == pytest.approx([0.8, 0.2**0.5], abs=0.03)


def test_a_noisy_operator_is_not_counted_twice(rng):
    problem = LinearProblem.create_blurred_field(32, 8, 0.1)
    x, y = problem.simulate(rng, 20_000)
    model = fit(x, y, TINY | {"x_axes": "t"}, operator=problem.forward, noise=0.1, steps=0)
    draws, (mean, covariance) = (
        model.posterior(y[0]).sample(4000, seed=0),
        problem.compute_posterior(y[0]),
    )
    sd = np.diag(covariance) ** 0.5
    assert np.abs((draws.mean(axis=0) - mean) / sd).max() < 0.1
    assert draws.std(axis=0) == pytest.approx(sd, rel=0.05)
    assert np.std(problem.forward(draws) - y[0]) == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (None, {}, "needs `noise`"),
        (None, {"noise": "poison"}, "neither 'poisson' nor"),
        (None, {"noise": [1, 2, 3]}, "does not broadcast"),
        (None, {"noise": -1}, "0 or more"),
        (None, {"noise": 1, "operator": lambda x, mask: x}, "takes 'mask'"),
        (None, {"noise": 1, "operator": lambda x: x.sum()}, "batch to a batch"),
        ({"mask": np.ones((3, 8, 8))}, {"noise": 1, "operator": KSpace()}, "a row for each x"),
        ({"a": np.ones(30), "b": np.ones(30)}, {"noise": 1}, "takes none of a, b"),
    ],
)
def test_bad_physics_is_refused(rng, y, options, message):
    with pytest.raises(InputError, match=message):
        fit(make_patches(rng, 30), y, **{"operator": blur_pixels} | options)


@pytest.mark.parametrize(
    ("is_gaussian", "gives_y", "operator", "expected"),
    [
        (False, False, blur_pixels, True),
        (False, True, blur_pixels, False),
        (False, True, lambda x: blur_pixels(x)[:, ::2], True),
        (True, True, lambda x: blur_pixels(x)[:, ::2], False),
        (True, True, torch.tanh, True),
        (False, False, ImageOperator("lowpass"), False),
        (False, False, lambda x: np.tanh(np.asarray(x)), False),
    ],
    ids=["x alone", "same grid", "other grid", "Gaussian", "nonlinear", "the paper's", "NumPy"],
)
def test_which_operators_get_an_unrolled_estimator(
    rng, monkeypatch, is_gaussian, gives_y, operator, expected
):
    class Selected(Exception):
        pass

    def stop_fit(data, *arguments):
        raise Selected(data.conditioner.has_training_stage)

    monkeypatch.setattr("twistflow.workflows.fit.fit_conditioners", stop_fit)
    x = rng.normal(size=(200, 8, 8)) if is_gaussian else make_patches(rng, 200)
    y = rng.normal(operator(torch.tensor(x)), 0.05) if gives_y else None
    with pytest.raises(Selected, match=str(expected)):
        fit(x, y, operator=operator, noise=0.05)
