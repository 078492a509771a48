"""Draws, densities, the reverse direction, refinement and distillation."""

import math

import numpy as np
import pytest
import torch
from conftest import fit, fit_flow, scalar_pairs, unfamiliar_allowed
from scipy import stats

import twistflow
from twistflow import InputError
from twistflow.problems.linear import LinearProblem
from twistflow.problems.reference import GridPosterior, sample_mala
from twistflow.problems.toy import NOISE, TOYS
from twistflow.stats.distributions import compute_marginal_ks

RING, Y = TOYS["ring"], np.array([0.4, -1.0])


def test_draws_match_the_exact_posterior(linear, linear_model):
    draws = linear_model.posterior(Y).sample(20_000, seed=0)
    mean, covariance = linear.compute_posterior(Y)
    assert draws.mean(axis=0) == pytest.approx(mean, abs=0.04)
    assert np.cov(draws.T) == pytest.approx(covariance, abs=0.04)
    assert linear_model.posterior(Y).summary()["b"]["mean"] == pytest.approx(mean[1], abs=0.06)


def test_tensors_give_tensors_and_a_batch_differs_by_rank(linear_model):
    draws = linear_model.posterior(torch.tensor(Y)[None]).sample(5, seed=0)
    assert isinstance(draws, torch.Tensor)
    assert np.array_equal(draws[0], linear_model.posterior(Y).sample(5, seed=0))


def test_a_seed_fixes_the_model_and_global_state_is_left_alone():
    before = torch.get_rng_state(), np.random.get_state()[1]  # noqa: NPY002
    models = [
        fit(*scalar_pairs(500), method="conditional", steps=8, seed=seed) for seed in (1, 1, 2)
    ]
    first, again, other = (model.posterior(0.3).sample(5, seed=0) for model in models)
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])  # noqa: NPY002


@pytest.mark.parametrize("name", TOYS)
def test_mala_gives_each_mode_its_weight_by_quadrature(name):
    toy = TOYS[name]
    y = toy.compute_observations()[3]
    exact, draws = GridPosterior(toy, y), sample_mala(toy, y, 4000)
    assert exact.modes > 1
    assert exact.compute_weight_error(draws) < 0.025
    assert exact.compute_outside_fraction(draws) == pytest.approx(0.01, abs=0.006)


def test_the_ring_is_learned(ring_model):
    y = RING.compute_observations()[2]
    draws, exact = ring_model.posterior(y).sample(5000, seed=0), GridPosterior(RING, y)
    assert exact.compute_outside_fraction(draws) < 0.04
    assert exact.compute_weight_error(draws) < 0.04


def test_log_prob_is_the_gaussians(linear, linear_model):
    exact = stats.multivariate_normal(*linear.compute_posterior(Y))
    x = exact.rvs(200, random_state=0)
    assert np.abs(linear_model.posterior(Y).log_prob(x) - exact.logpdf(x)).mean() < 0.1


def test_log_prob_of_a_large_x_is_estimated(rng, monkeypatch):
    problem = LinearProblem.create_blurred_field(80, 8, 0.5)
    x, y = problem.simulate(rng, 20_000)
    monkeypatch.setattr("twistflow.workflows.conditioners.MAX_LIKELIHOOD_X_SIZE", 0)
    exact = stats.multivariate_normal(*problem.compute_posterior(y[0]))
    points = exact.rvs(20, random_state=0)
    assert fit(x, y, steps=0).posterior(y[0]).log_prob(points).mean() == pytest.approx(
        exact.logpdf(points).mean(), abs=0.5
    )


def test_log_prob_on_a_twisted_route_names_the_remedy(linear_model):
    with pytest.raises(InputError, match=r"posterior\(y, twist=0\)"):
        linear_model.posterior(Y, twist=0.5).log_prob(np.zeros(3))


def test_the_likelihood_is_the_forward_model(linear, linear_model):
    x = np.array([0.5, -0.2, 1.0])
    draws = linear_model.likelihood(x).sample(5000, seed=0)
    assert draws.mean(axis=0) == pytest.approx(linear.forward(x), abs=0.03)
    assert draws.std(axis=0) == pytest.approx(linear.noise, rel=0.05)


def test_the_residual_is_the_whitened_noise(ring_model, rng):
    x, y = RING.simulate(rng, 2000)
    z_y = ring_model.residual(x, y)
    assert np.corrcoef(z_y, (y - RING.forward(x)) / NOISE)[0, 1] > 0.99
    assert 0.87 < ring_model.transport().in_ball(z_y).mean() < 0.93


@pytest.mark.parametrize("twist", [0, 0.4, 1])
@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("midpoint", 2)])
def test_the_round_trip_error_converges_at_the_solver_order(ring_model, rng, twist, solver, order):
    z_x, y = rng.standard_normal((50, 2)), RING.simulate(rng, 50)[1]

    def compute_error(steps):
        transport = ring_model.transport(twist=twist, solver=solver, steps=steps)
        z_back, y_back = transport.inverse(*transport.forward(z_x, y))
        return np.median(np.abs(z_back - z_x).sum(axis=1) + np.abs(y_back - y))

    assert math.log2(compute_error(16) / compute_error(32)) > order - 0.25


def test_misfit_and_energy_away_from_the_endpoint(linear, linear_model):
    transport, z_x = linear_model.transport(), np.array([0.3, -1.0, 0.5])
    x, z_y = transport.forward(z_x, Y)
    step = np.array([0.2, 0.0, -0.1])
    assert transport.misfit(x + step, z_y, Y) == pytest.approx(linear.forward(step), abs=0.02)
    at, near, far = (transport.energy(x + size * step, z_y, z_x, Y) for size in (0, 1, 2))
    assert at < 1e-4 < near
    assert far / near == pytest.approx(4, rel=0.05)


def test_an_out_of_distribution_combination_of_ordinary_values_warns(rng):
    def simulate_pairs(count):
        x = rng.uniform(-2, 2, count)
        return x, rng.normal(np.column_stack([x, x**2, np.sin(2 * x)]), 0.03)

    model = fit(*simulate_pairs(20_000), steps=0)
    with unfamiliar_allowed():
        assert model.posterior(simulate_pairs(5000)[1]).unfamiliar.mean() <= 0.01
    with pytest.warns(twistflow.UnfamiliarObservationWarning):
        model.posterior([0.0, 2.0, 0.0])


def test_refine_gives_the_gaussian_evidence(linear, linear_model):
    def log_joint(x):
        prior = stats.multivariate_normal(cov=linear.prior).logpdf(x)
        return prior + stats.norm(linear.forward(x), linear.noise).logpdf(Y).sum(axis=1)

    refined = linear_model.posterior(Y).refine(log_joint, 500, seed=0)
    spread = linear.matrix @ linear.prior @ linear.matrix.T + linear.noise**2 * np.eye(2)
    assert refined.log_evidence == pytest.approx(
        stats.multivariate_normal(cov=spread).logpdf(Y), abs=0.01
    )
    assert refined.effective_size > 0.95 * refined.proposals
    with pytest.warns(UserWarning, match="degenerate"):
        linear_model.posterior(Y).refine(lambda x: -1e4 * (x**2).sum(axis=1), 100, seed=0)


def test_refine_corrects_even_a_coarse_solve(ring_model):
    y = RING.compute_observations()[2]
    posterior, exact = ring_model.posterior(torch.tensor(y), steps=8), GridPosterior(RING, y)
    refined = posterior.refine(lambda x: RING.log_joint(x, y), 4000, seed=0)
    assert refined.log_evidence == pytest.approx(exact.log_evidence, abs=0.03)
    assert max(compute_marginal_ks(refined.draws.numpy(), sample_mala(RING, y, 4000))) < 0.04
    with pytest.raises(InputError, match="too coarse"):
        ring_model.posterior(torch.tensor(y), steps=3).refine(
            lambda x: RING.log_joint(x, y), 500, seed=0
        )


def test_a_distilled_model_matches_its_teacher_and_reloads(ring_model, rng, tmp_path):
    twistflow.distill(ring_model, *RING.simulate(rng, 5000), steps=1000, progress=False).save(
        tmp_path / "fast"
    )
    student = twistflow.load(tmp_path / "fast", device="cpu")
    draws = [model.posterior(2.0).sample(3000, seed=0) for model in (student, ring_model)]
    assert student.settings.sampling.solver.steps == 1
    assert max(compute_marginal_ks(*draws)) < 0.03
    student_posterior, teacher_posterior = (model.posterior(2.0) for model in (student, ring_model))
    assert (
        np.abs(
            student_posterior.log_prob(draws[1][:500]) - teacher_posterior.log_prob(draws[1][:500])
        ).mean()
        < 0.25
    )
    grid = np.stack(np.mgrid[-6:6:0.03, -6:6:0.03], axis=-1)
    assert np.exp(student_posterior.log_prob(grid)).sum() * 0.03**2 == pytest.approx(1, abs=0.1)
    with pytest.raises(InputError, match="use its teacher"):
        student.residual(np.zeros(2), 2.0)


def test_a_worse_student_is_refused(ring_model, rng):
    with pytest.raises(twistflow.DistillationError, match="worse than its teacher"):
        twistflow.distill(ring_model, *RING.simulate(rng, 2000), steps=1, progress=False)


def test_a_draw_does_not_depend_on_the_others_in_its_batch(ring_model, rng):
    z_x, transport = rng.standard_normal((50, 2)), ring_model.transport()
    together, alone = transport.forward(z_x, 2.0)[0], transport.forward(z_x[7], 2.0)[0]
    assert together[7] == pytest.approx(alone, abs=1e-3)


def test_a_straight_flow_takes_fewer_passes_than_a_curved_one(linear, ring_model, rng):
    model = fit(*linear.simulate(rng, 2000), steps=0)
    assert model.settings.sampling.solver.steps == 1
    assert ring_model.settings.sampling.solver.steps >= 6
    assert (
        model.resolve_sampling(twist=0.5).solver.steps
        == model.resolve_sampling(solver="euler").solver.steps
        == 12
    )


def test_training_stops_early_on_a_validation_plateau(rng, monkeypatch):
    monkeypatch.setattr(
        "twistflow.training.snapshots.SnapshotTracker.is_overfitting", lambda _: False
    )
    x = rng.normal(size=3000)
    model = fit_flow(x, rng.normal(x, 0.5), {"width": 8, "blocks": 1, "batch_size": 64})
    assert 600 <= model.history.steps < 1200  # of 2,000
    assert model.posterior(1.0).sample(4000, seed=0).std() == pytest.approx(0.447, abs=0.03)


def test_skipping_a_network_that_gives_zero_changes_nothing(linear, rng, monkeypatch):
    posterior = fit(*linear.simulate(rng, 500), steps=0).posterior(np.zeros(2))
    draws = posterior.sample(20, seed=0)
    densities = posterior.log_prob(draws)
    assert posterior.model.network.is_idle("x")
    monkeypatch.setattr("twistflow.nn.mlp.MLP.is_idle", False)
    assert np.array_equal(posterior.sample(20, seed=0), draws)
    assert np.array_equal(posterior.log_prob(draws), densities)


def test_a_set_larger_than_any_in_training_is_named_as_the_cause(rng):
    x = rng.uniform(5, 21, 400)
    sets = [rng.normal(0, 1, int(size)) for size in x]
    model = fit(x, sets, {"y_axes": "s"}, steps=0)
    with pytest.warns(twistflow.UnfamiliarObservationWarning, match="2,000 trials.*had 20"):
        model.posterior(rng.normal(0, 1, 2000))
    with pytest.warns(twistflow.UnfamiliarObservationWarning, match="check the units"):
        model.posterior(rng.normal(1000, 1, 10))
