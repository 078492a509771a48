"""The three training methods, against closed forms."""

import math

import numpy as np
import pytest
import torch
from conftest import fit_flow, scalar_pairs

from twistflow.problems.linear import LinearProblem
from twistflow.stats.ensemble import compute_coverage, compute_fair_crps


def estimate_slope_and_sd(model):
    draws = model.posterior(np.array([-1.0, 1.0])).sample(5000, seed=0)
    return (draws[1].mean() - draws[0].mean()) / 2, draws.std(axis=1).mean()


@pytest.mark.parametrize(
    ("noise", "scale", "expected"), [(0.1, 1, (0.741, 0.668)), (0.1, 0.3, (0.897, 0.434))]
)
def test_the_papers_sampler_has_its_closed_form_bias(noise, scale, expected):
    options = {"method": "twist", "standardize": False, "latent_scale": scale, "steps": 600}
    assert estimate_slope_and_sd(
        fit_flow(*scalar_pairs(20_000, noise), **options)
    ) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("noise", [0.1, 0.5])
def test_the_default_is_the_true_posterior(noise):
    slope, sd = estimate_slope_and_sd(fit_flow(*scalar_pairs(20_000, noise), steps=100))
    true_sd = noise / math.sqrt(1 + noise**2)
    assert slope == pytest.approx(1 / (1 + noise**2), abs=0.1 * true_sd)
    assert sd == pytest.approx(true_sd, rel=0.05)


def test_the_conditional_flow_learns_the_posterior():
    model = fit_flow(*scalar_pairs(20_000), method="conditional", steps=400)
    assert estimate_slope_and_sd(model) == pytest.approx((0.8, 0.447), abs=0.03)


def test_twist_1_through_the_default_is_the_papers_sampler():
    model = fit_flow(*scalar_pairs(20_000, 0.5), standardize=False, steps=0)
    draws = model.posterior(np.array([-1.0, 1.0]), twist=1.0).sample(5000, seed=0)
    assert (np.diff(draws.mean(axis=1))[0] / 2, draws.std(axis=1).mean()) == pytest.approx(
        (0.621, 0.720), abs=0.02
    )


def test_few_pairs_give_a_calibrated_field(rng):
    problem = LinearProblem.create_blurred_field()
    model = fit_flow(*problem.simulate(rng, 300), steps=200)
    x, y = problem.simulate(rng, 200)
    draws, truth = torch.from_numpy(model.posterior(y).sample(19, seed=0)), torch.from_numpy(x)
    expected = np.sqrt(np.diag(problem.compute_posterior(y)[1]) / np.pi).mean()
    assert 0.86 < compute_coverage(draws, truth).mean() < 0.94
    assert compute_fair_crps(draws, truth).mean() < 1.07 * expected
