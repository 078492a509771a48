"""Summaries and a start for each observation, against exact posteriors."""

import math

import numpy as np
import pytest
import torch
from conftest import fit, unfamiliar_allowed
from scipy import signal, special, stats

import twistflow

pytestmark = pytest.mark.filterwarnings("ignore::twistflow.UnfamiliarObservationWarning")
TIMES, NOISE, GRID = np.linspace(0, 5, 100), 0.1, np.linspace(1, 3, 8001)


def compute_wave(frequency):
    return np.sin(np.multiply.outer(frequency, TIMES))


def simulate_waves(count, rng):
    x = rng.uniform(1, 3, count)
    return x, rng.normal(compute_wave(x), NOISE)


def compute_log_joint(frequency, y):
    return np.nansum(stats.norm.logpdf(y, compute_wave(frequency), NOISE), axis=-1) - math.log(2)


def assert_exact(model, ys, width=0.15, error=0.4):
    weights = special.softmax([compute_log_joint(GRID, y) for y in ys], axis=1)
    mean = weights @ GRID
    sd = np.sqrt(weights @ GRID**2 - mean**2)
    draws = model.posterior(ys).sample(1000, seed=0)
    assert np.median(draws.std(axis=1) / sd) == pytest.approx(1, abs=width)
    assert np.median(np.abs(draws.mean(axis=1) - mean) / sd) < error


@pytest.fixture(scope="module")
def model():
    return fit(*simulate_waves(1000, np.random.default_rng(1)), steps=100)


def test_a_sharp_posterior_gets_a_laplace_start(model):
    assert "a Laplace start" in model.conditioner.describe()


def test_a_linear_gaussian_problem_keeps_y_itself(rng):
    x = rng.standard_normal((2000, 3))
    assert fit(x, rng.normal(x, 0.5), steps=100).conditioner.keeps_y


def test_a_sharp_posterior_has_the_exact_width(model, rng):
    assert_exact(model, simulate_waves(20, rng)[1])


def test_its_draws_keep_within_the_edges_of_the_prior(model):
    draws = model.posterior(compute_wave([0.99, 3.01])).sample(2000, seed=0)
    assert 0.99 < draws.min() < draws.max() < 3.01


def test_its_density_is_exact_and_refines(model, rng, tmp_path):
    model.save(tmp_path / "model")
    y = rng.normal(compute_wave(2.0), NOISE)
    posterior, exact = twistflow.load(tmp_path / "model").posterior(y), compute_log_joint(GRID, y)
    evidence = special.logsumexp(exact) + math.log(2 / 8000)
    near = exact > exact.max() - 10
    density = np.exp(posterior.log_prob(GRID[near])) * 2 / 8000
    assert density.sum() == pytest.approx(1, abs=0.01)
    assert np.abs(density - special.softmax(exact)[near]).sum() / 2 < 0.15
    refined = posterior.refine(lambda x: compute_log_joint(x, y), 500, seed=0)
    assert refined.log_evidence == pytest.approx(evidence, abs=0.05)


def test_its_reverse_direction_is_the_learned_likelihood(model, rng):
    replicates = model.likelihood(2.0).sample(500, seed=0)
    assert replicates.mean(axis=0) == pytest.approx(compute_wave(2.0), abs=0.04)
    assert replicates.std(axis=0).mean() == pytest.approx(NOISE, rel=0.05)
    x, y = simulate_waves(50, rng)
    assert np.corrcoef(model.residual(x, y).ravel(), (y - compute_wave(x)).ravel())[0, 1] > 0.98
    z_x = rng.standard_normal(50)
    z_back, y_back = model.transport().inverse(*model.transport().forward(z_x, y))
    assert y_back == pytest.approx(y, abs=1e-3)
    assert z_back == pytest.approx(z_x, abs=0.05)
    with pytest.raises(twistflow.InputError, match="summarise=False"):
        model.posterior(y[0], twist=0.5)


def test_its_student_is_as_sharp(model, rng):
    student = twistflow.distill(model, *simulate_waves(300, rng), steps=50, progress=False)
    assert_exact(student, simulate_waves(20, rng)[1])


def test_check_sees_an_encoder_that_loses_information(model, rng):
    class FirstFew(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(5, 4)

        def forward(self, y):
            return self.layer(y[:, :5])

    assert twistflow.check(model, *simulate_waves(200, rng), draws=19).verdict == "calibrated"
    lossy = fit(*simulate_waves(1000, rng), {"encoder": FirstFew()}, steps=100)
    report = twistflow.check(lossy, *simulate_waves(200, rng), draws=19)
    assert (report.verdict, report.metrics["likelihood_rank"] > 0.7) == ("too wide", True)


def test_a_long_curve_with_missing_entries(rng):
    pairs, validation = simulate_waves(450, rng), simulate_waves(200, rng)
    model = fit(*pairs, {"missing": True}, validation=validation, steps=80)
    ys = simulate_waves(20, rng)[1]
    assert_exact(model, np.where(rng.random(ys.shape) < 0.5, np.nan, ys), width=0.2)


def test_replicates_of_a_series_keep_its_autocorrelation(rng):
    x = rng.uniform(-0.8, 0.8, 1000)
    y = np.stack([signal.lfilter([1], [1, -lag], rng.standard_normal(200)) for lag in x])
    model = fit(x, y, steps=100)
    replicates = model.likelihood([-0.5, 0.6]).sample(100, seed=0)
    lagged = (replicates[..., 1:] * replicates[..., :-1]).mean(axis=(1, 2)) / replicates.var(
        axis=(1, 2)
    )
    assert lagged == pytest.approx([-0.5, 0.6], abs=0.06)


def test_no_draw_of_a_limit_is_below_a_trial(rng):
    """With a flat prior the posterior is Pareto: its median is the largest × 2^(1 / (n − 1))."""
    x = rng.uniform(1, 10, 1500)
    model = fit(x, [rng.uniform(0, limit, rng.integers(10, 100)) for limit in x], steps=100)
    for size in (15, 80):
        trials = rng.uniform(0, 4, (30, size))
        with unfamiliar_allowed():
            draws = model.posterior(trials).sample(500, seed=0)
        excess = draws / trials.max(axis=1, keepdims=True) - 1
        assert excess.min() > -1e-6
        assert np.median(excess) == pytest.approx(2 ** (1 / (size - 1)) - 1, rel=0.2)


def test_the_number_of_events_tells_their_rate(rng):
    x = rng.gamma(2, 2, 3000)
    model = fit(x, [rng.normal(size=count) for count in rng.poisson(x)], steps=100)
    draws = model.posterior([np.zeros(0), rng.normal(size=6)]).sample(3000, seed=0)
    assert draws.mean(axis=1) == pytest.approx([2 / 1.5, 8 / 1.5], rel=0.1)
    assert draws.std(axis=1) == pytest.approx([2**0.5 / 1.5, 8**0.5 / 1.5], rel=0.15)


def test_many_parameters_from_few_pairs(rng):
    x = rng.standard_normal((150, 70))
    model, y = fit(x, rng.normal(x, 0.1), steps=0), rng.standard_normal(70)
    draws = model.posterior(y).sample(1000, seed=0)
    assert draws.mean(axis=0) == pytest.approx(y / 1.01, abs=0.07)
    assert np.median(draws.std(axis=0)) == pytest.approx(0.0995, rel=0.05)


def test_trials_that_leave_a_sign_unknown_get_no_start_to_smear_its_modes(rng):
    x = rng.uniform(-2, 2, (1500, 2))
    y = rng.normal(x[:, :1] ** 2, 0.2 + x[:, 1:] ** 2 / 20, (1500, 6))
    model = fit(x, y, {"y_axes": "s"}, steps=400)
    assert not model.conditioner.has_start
    draws = model.posterior(np.full(6, 2.0) + np.linspace(-0.3, 0.3, 6)).sample(2000, seed=0)[:, 0]
    assert np.mean(draws > 0) == pytest.approx(0.5, abs=0.1)
    assert np.mean(np.abs(np.abs(draws) - 2**0.5) < 0.2) > 0.85


def test_an_angle_is_found_across_its_seam(rng):
    x = rng.uniform(-np.pi, np.pi, (1000, 1))
    y = rng.normal(np.c_[np.cos(x), np.sin(x)], 0.05)
    model = fit(x, y, {"periodic": [0]}, bounds=(-np.pi, np.pi), steps=100)
    angles = np.array([3.1, -3.1, 0.5])
    draws = model.posterior(np.c_[np.cos(angles), np.sin(angles)]).sample(2000, seed=0)[..., 0]
    errors = np.angle(np.exp(1j * (draws - angles[:, None])))
    assert errors.mean(axis=1) == pytest.approx(0, abs=0.02)
    assert errors.std(axis=1) == pytest.approx(0.05, rel=0.15)


def test_a_covariate_is_found_beside_a_set_larger_than_any_in_training(rng):
    x, dose = rng.normal(size=600), rng.uniform(1, 2, 600)
    y = {"trials": rng.normal((x + dose)[:, None], 1, (600, 5)), "dose": dose}
    model = fit(x, y, {"y_axes": {"trials": "s"}}, steps=20)
    trials = rng.normal(1.5, 1, 10)
    likelihood = model.likelihood(0.0)
    parts = [likelihood.log_prob({"trials": own, "dose": 1.5}) for own in trials.reshape(2, 5)]
    assert likelihood.log_prob({"trials": trials, "dose": 1.5}) == pytest.approx(
        sum(parts), abs=1e-3
    )


def test_a_laplace_start_is_found_under_inference_mode(model, rng):
    rows = simulate_waves(2, rng)[1]
    with torch.inference_mode():
        features = model.conditioner.compute_context(rows).features
    assert features.equal(model.conditioner.compute_context(rows).features)
