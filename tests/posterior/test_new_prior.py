"""A prior that is given after training: periodic variables, and priors wider than the pairs."""

import math

import numpy as np
import pytest
from conftest import fit
from scipy import stats

from twistflow import InputError

NOISE = 0.05


def fit_uniform(high, noise, steps=40, **config):
    """Returns a model of x ~ U(0, high), given its sine and cosine if `high` is a period."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, high, 4000)
    y = x if high == 1 else compute_direction(x, high)
    return fit(x, rng.normal(y, noise), config, bounds=(0, high), steps=steps)


def compute_direction(x, period):
    return np.stack([np.cos(math.tau * x / period), np.sin(math.tau * x / period)], axis=-1)


@pytest.fixture(scope="module")
def unit_model():
    return fit_uniform(1, NOISE)


@pytest.fixture(scope="module")
def hour_model():
    return fit_uniform(24, 0.2, periodic=[0])


@pytest.mark.parametrize("prior", [stats.uniform(-1, 3), stats.norm(0, 1), stats.norm(0, 1e4)])
def test_a_wide_prior_is_served_if_the_posterior_is_inside_the_pairs(unit_model, prior):
    draws = unit_model.posterior(0.5, prior=prior).sample(2000, seed=0)
    assert (draws.mean(), draws.std()) == pytest.approx((0.5, NOISE), abs=0.01)


@pytest.mark.parametrize("y", [0.93, 1.05])
def test_a_wide_prior_is_rejected_if_the_posterior_reaches_the_last_pairs(unit_model, y):
    """8% and 84% of the exact posterior lie above 1."""
    with pytest.raises(InputError, match=r"posterior under this prior lies beyond.*'x1?' is from"):
        unit_model.posterior(y, prior=stats.uniform(-1, 3))


def test_a_posterior_may_reach_a_bound_that_the_prior_shares(unit_model):
    draws = unit_model.posterior(0.0, prior=stats.uniform(0, 3)).sample(2000, seed=0)
    assert draws.mean() == pytest.approx(NOISE * math.sqrt(2 / math.pi), abs=0.012)


def test_a_prior_that_excludes_all_pairs_is_rejected(unit_model):
    with pytest.raises(InputError, match="100% of this prior lies beyond"):
        unit_model.posterior(0.5, prior=stats.uniform(2, 1))


@pytest.mark.parametrize(
    "prior",
    [
        stats.beta(1, 2, scale=24),
        stats.norm(0, 2),
        stats.norm(10, 15),
        stats.vonmises(2, 1, 12 / math.pi),
    ],
    ids=["beta", "across the seam", "several periods", "von Mises"],
)
def test_a_prior_of_a_periodic_variable_is_wrapped(hour_model, prior):
    """The reference reweights the draws under a uniform prior."""
    y = compute_direction(22.0, 24)
    hours = hour_model.posterior(y, prior=stats.uniform(0, 24)).sample(8000, seed=0)
    turns = [0] if prior.dist.name == "vonmises" else range(-4, 5)
    weights = sum(prior.pdf(hours + 24 * turn) for turn in turns)
    draws = hour_model.posterior(y, prior=prior).sample(4000, seed=0)
    for threshold in (20, 22):
        expected = np.average(hours > threshold, weights=weights)
        assert np.mean(draws > threshold) == pytest.approx(expected, abs=0.03)


def test_a_skewed_prior_keeps_its_mass_at_the_end_of_the_period(hour_model):
    prior, y, grid = stats.beta(1, 2, scale=24), compute_direction(22.0, 24), np.arange(0, 24, 0.01)
    weights = prior.pdf(grid) * stats.norm.pdf(y, compute_direction(grid, 24), 0.2).prod(axis=1)
    draws = hour_model.posterior(y, prior=prior).sample(4000, seed=0)
    assert np.mean(draws > 20) == pytest.approx(np.average(grid > 20, weights=weights), abs=0.05)


def test_a_periodic_prior_applies_to_the_period_of_the_pairs():
    model = fit_uniform(math.tau, 0.2, steps=0)
    prior, y = stats.vonmises(4, loc=4.5), compute_direction(4.0, math.tau)
    angles = model.posterior(y).sample(8000, seed=0)
    draws = model.posterior(y, prior=prior).sample(4000, seed=0)
    assert draws.mean() == pytest.approx(np.average(angles, weights=prior.pdf(angles)), abs=0.03)
