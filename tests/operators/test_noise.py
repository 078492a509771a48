"""Noise models."""

import numpy as np
import pytest
import torch
from conftest import fit, scalar_pairs, unfamiliar_allowed
from operator_helpers import SMALL, MaskPhysics, build_physics, make_patches

import twistflow
from twistflow import InputError, PoissonGaussian


def test_poisson_replicates_are_counts_with_their_mean_as_variance(rng):
    x = make_patches(rng, 200)
    physics, x, y = build_physics(lambda x: 20 * x + 2, x, x, "poisson")
    counts = physics.simulate(x, y, rng)[x == 1]
    assert (counts % 1 == 0).all()
    assert [counts.mean(), counts.var()] == pytest.approx([22, 22], rel=0.06)


def test_noise_needs_an_operator():
    with pytest.raises(InputError, match="needs `operator`"):
        fit(*scalar_pairs(50), noise=0.5)


def add_camera_noise(clean):
    return 0.1 * torch.poisson(clean / 0.1) + 0.2 * torch.randn_like(clean)


def offset_pixels(x):
    return 2 * x + 0.5


@pytest.mark.parametrize("noise", [PoissonGaussian(gain=0.1, sd=0.2), add_camera_noise])
def test_poisson_gaussian_noise_has_a_variance_that_is_linear_in_the_mean(rng, noise):
    x = make_patches(rng, 300)
    model = fit(x, config=SMALL, operator=offset_pixels, noise=noise, steps=0, method="conditional")
    y = model.complete_observations(x, None, rng)
    assert [y[x == 0].mean(), y[x == 1].mean()] == pytest.approx([0.5, 2.5], abs=0.02)
    assert [y[x == 0].var(), y[x == 1].var()] == pytest.approx([0.09, 0.29], rel=0.06)
    mean = torch.tensor([0.5, 2.5]).repeat(1, 32)
    variance = model.physics.noise.compute_sd(mean, mean)[0, :2] ** 2
    assert variance.numpy() == pytest.approx([0.09, 0.29], rel=0.06)


def test_poisson_gaussian_noise_is_stored_and_checked_against_given_pairs(rng, tmp_path):
    x, noise = make_patches(rng, 60), PoissonGaussian(0.1, 0.2)
    options = {"operator": offset_pixels, "steps": 0, "method": "conditional"}
    fit(x, config=SMALL, noise=noise, **options).save(tmp_path / "model")
    model = twistflow.load(tmp_path / "model", operator=offset_pixels)
    assert model.physics.noise == noise
    y = model.complete_observations(x, None, rng)
    with pytest.raises(InputError, match="differs from operator"):
        fit(x, y, noise=PoissonGaussian(1.0, 0.2), **options)


@pytest.mark.parametrize("arguments", [(0, 1), (1, -1), (np.nan, 0), ("1", 0)])
def test_invalid_poisson_gaussian_parameters_are_refused(arguments):
    with pytest.raises(InputError, match="must be a"):
        PoissonGaussian(*arguments)


def test_a_noise_function_is_seeded_by_fit_and_is_not_stored(rng, tmp_path):
    x, state = make_patches(rng, 40), torch.get_rng_state()
    options = {"operator": offset_pixels, "noise": add_camera_noise, "steps": 0}
    model = fit(x, config=SMALL, **options)
    assert torch.equal(torch.get_rng_state(), state)
    model.save(tmp_path / "model")
    models = model, twistflow.load(tmp_path / "model", operator=offset_pixels)
    y, repeated = (model.complete_observations(x, None, np.random.default_rng(1)) for _ in range(2))
    assert np.array_equal(y, repeated)
    with unfamiliar_allowed():
        assert np.array_equal(*(one.posterior(y[0]).sample(2, seed=0) for one in models))
    with pytest.raises(InputError, match="noise was a function"):
        twistflow.check(models[1], x)


def test_a_physics_objects_own_noise_and_sensor_are_used(rng, tmp_path):
    x = make_patches(rng, 200)
    physics = MaskPhysics(torch.ones(8, 8), lambda y: y + torch.randn_like(y) / 4, torch.relu)
    fit(x, config=SMALL, operator=physics, steps=0, method="conditional").save(tmp_path / "model")
    y = twistflow.load(tmp_path / "model", operator=physics).complete_observations(x, None, rng)
    assert (y[x == 0] == 0).mean() == pytest.approx(0.5, abs=0.03)
    assert y[x == 1].std() == pytest.approx(0.25, rel=0.05)
    with pytest.raises(InputError, match="needs `noise`"):
        fit(x, operator=MaskPhysics(torch.ones(8, 8)))
