"""Projecting draws onto an observation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import fit
from operator_helpers import TINY, blur_pixels, build_physics, make_blobs, make_patches
from scipy.optimize import nnls

import twistflow
from twistflow import ImageOperator, InputError
from twistflow.operators.projection import DAMPING


def test_a_projection_is_damped_least_squares_within_the_bounds(rng):
    def blur(x):
        return blur_pixels(blur_pixels(blur_pixels(blur_pixels(x))))

    x = make_patches(rng, 20, 12).astype(float)
    physics, x, y = build_physics(blur, x, blur(torch.tensor(x)).numpy(), 0.0, standardize=False)
    limits = torch.tensor([[0.0], [np.inf]], dtype=torch.float64).expand(2, 144)
    physics = physics.with_spaces(replace(physics.x, limits=limits), physics.y)
    draws = (x + rng.normal(0, 0.2, x.shape)).clip(0)
    actual = physics.project(torch.tensor(draws), torch.tensor(y), 0.0).numpy()
    matrix = blur(torch.eye(144).view(-1, 12, 12)).flatten(1).T.numpy()
    damped = np.vstack([matrix, DAMPING * np.eye(144)])
    expected = np.array(
        [nnls(damped, np.r_[own, DAMPING * draw])[0] for own, draw in zip(y, draws, strict=True)]
    )
    assert np.abs(actual - expected).mean() < 0.1 * np.abs(draws - expected).mean()
    assert (actual[expected == 0] == 0).mean() > 0.9


def test_noiseless_draws_are_consistent_and_within_bounds(rng, tmp_path):
    operator, x = ImageOperator("lowpass", keep=0.35), make_blobs(rng, 400)
    x[:, :, 0, 0] = -1
    fit(
        x,
        operator(x),
        TINY,
        operator=operator,
        bounds=(-1, 1),
        steps=0,
        validation=(x[:9], operator(x[:9])),
    ).save(tmp_path / "model")
    model, y = twistflow.load(tmp_path / "model"), operator(x[0])
    projected, plain = (
        model.posterior(y, consistent=choice).sample(8, seed=0) for choice in (None, False)
    )
    assert np.abs(operator(projected) - y).max() < 1e-3 < np.abs(operator(plain) - y).max()
    assert np.abs(projected).max() <= 1
    with pytest.raises(InputError, match="not the one"):
        twistflow.load(tmp_path / "model", operator=lambda x: 2 * operator(x))
    assert (projected[:, :, 0, 0] == -1).all()


def test_a_nonlinear_operator_is_not_projected_onto(rng):
    x = rng.standard_normal((300, 3))
    model = fit(x, np.tanh(x), operator=np.tanh, steps=0)
    with pytest.raises(InputError, match="linear"):
        model.posterior(np.zeros(3), consistent=True)
