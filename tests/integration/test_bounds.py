"""Bounded vectors: truncation in the flow, against truncated Gaussians."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import SMALL_MLP, fit_flow
from scipy import stats

import twistflow
from twistflow.nn.mlp import MLP


@pytest.fixture(scope="module")
def unit_model():
    """x ~ U(0, 1), and y = x + N(0, 0.2²)."""
    rng = np.random.default_rng(0)
    x = rng.random(20_000)
    return fit_flow(x, rng.normal(x, 0.2), bounds=(0, 1), steps=400)


def with_inflation(model, inflation):
    sampling = replace(model.settings.sampling, inflation=inflation)
    return replace(model, settings=replace(model.settings, sampling=sampling))


def get_exact_posterior(y):
    return stats.truncnorm(-y / 0.2, (1 - y) / 0.2, y, 0.2)


def test_an_untrained_output_is_the_mean_of_a_truncated_gaussian():
    bound_distances = torch.linspace(-4, 4, 17)[:, None]
    features = torch.cat([0 * bound_distances, bound_distances, 0 * bound_distances + 1e4], dim=1)
    network = MLP(1, 1, 1, 32, 1, None, marginals=True, truncated=True)
    with torch.no_grad():
        output = network(features, 0 * bound_distances, torch.zeros(1, 2))
    assert output.numpy() == pytest.approx(
        stats.truncnorm(-bound_distances, np.inf).mean(), abs=1e-3
    )


@pytest.mark.parametrize("y", [-0.2, 0.05, 0.5, 1.1])
def test_draws_have_no_point_mass_at_a_bound(unit_model, y):
    draws = unit_model.posterior(y).sample(20_000, seed=0)
    assert 0 < draws.min() < draws.max() < 1
    assert stats.kstest(draws, get_exact_posterior(y).cdf).statistic < 0.05
    near = get_exact_posterior(y).cdf(0.005) + get_exact_posterior(y).sf(0.995)
    assert np.mean(np.abs(draws - 0.5) > 0.495) == pytest.approx(near, rel=0.25, abs=0.002)


@pytest.mark.parametrize("inflation", [1.0, 1.3])
def test_log_prob_is_the_density_of_the_draws(unit_model, inflation):
    posterior, edges = with_inflation(unit_model, inflation).posterior(0.3), np.linspace(0, 1, 2001)
    mass = np.exp(posterior.log_prob((edges[1:] + edges[:-1]) / 2)) / 2000
    frequencies = np.histogram(posterior.sample(40_000, seed=0), edges)[0] / 40_000
    assert np.abs(np.cumsum(mass - frequencies)).max() < 0.02


def test_log_prob_integrates_to_1_within_bounds(rng):
    x = rng.uniform((0, -3), (1, 5), (5000, 2))
    model = fit_flow(x, rng.normal(x[:, 0] * x[:, 1], 0.5), bounds=[(0, 1), (-3, 5)], steps=200)
    cells = (np.arange(80) + 0.5) / 80
    density = np.exp(model.posterior(0.5).log_prob(np.stack(np.meshgrid(cells, 8 * cells - 3), -1)))
    assert 8 * density.mean() == pytest.approx(1, abs=0.01)


def test_a_student_has_no_point_mass_at_a_bound(unit_model, rng):
    x = rng.random(3000)
    student = twistflow.distill(unit_model, x, rng.normal(x, 0.2), steps=300, progress=False)
    draws = student.posterior(-0.1).sample(10_000, seed=0)
    assert draws.min() > 0
    assert stats.kstest(draws, get_exact_posterior(-0.1).cdf).statistic < 0.06


def test_few_pairs_and_an_uninformative_y_give_the_prior(rng):
    x = rng.random((300, 8))
    draws = (
        fit_flow(x, rng.normal(size=(300, 3)), bounds=(0, 1))
        .posterior([0, 0, 0])
        .sample(4000, seed=0)
    )
    assert draws.std(axis=0).mean() == pytest.approx(12**-0.5, rel=0.08)


def test_a_small_gain_over_the_start_is_kept(rng):
    x = rng.random(3000)
    draws = (
        fit_flow(x, rng.normal(x, 0.2), SMALL_MLP, bounds=(0, 1), steps=600)
        .posterior(0.0)
        .sample(9000, seed=0)
    )
    assert draws.mean() == pytest.approx(get_exact_posterior(0.0).mean(), abs=0.02)


@pytest.mark.parametrize("solver", ["multistep", "euler"])
def test_log_prob_on_a_bound_after_loading(unit_model, tmp_path, solver):
    unit_model.save(tmp_path / "model")
    model = twistflow.load(tmp_path / "model", device="cpu")
    on, near = model.posterior(0.0, solver=solver).log_prob([0.0, 0.002]) - get_exact_posterior(
        0.0
    ).logpdf(0)
    assert abs(on) < 0.15
    assert abs(near) < 0.15
    assert copy.deepcopy(model).x.support is not None


def test_a_constant_variable_adds_nothing_to_an_inflated_density(rng):
    x = rng.random(500)
    model = fit_flow(np.column_stack([x, 0 * x]), rng.normal(x, 0.2), bounds=(None, None), steps=0)
    grid = np.linspace((-2, 0), (3, 0), 501)
    plain, inflated = (
        np.exp(with_inflation(model, w).posterior(0.5).log_prob(grid)).sum() for w in (1, 1.5)
    )
    assert inflated == pytest.approx(plain, rel=0.01)
