"""Sets of trials and missing entries, against exact Gaussian posteriors."""

import numpy as np
import pytest
from conftest import fit

import twistflow
from twistflow.problems.linear import LinearProblem
from twistflow.workflows.options import FitOptions


def assert_matches(draws, mean, sd):
    assert np.abs((draws.mean(axis=0) - mean) / sd).max() < 0.2
    assert draws.std(axis=0) == pytest.approx(sd, rel=0.12)


def test_any_number_of_trials_in_any_order(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(FitOptions, "step_scale", 0.6)  # that of steps=600, which conftest limits
    x = rng.standard_normal((10_000, 2))
    fit(x, rng.normal(x[:, None], 1.0, (10_000, 8, 2)), {"y_axes": "sv"}, steps=600).save(
        tmp_path / "model"
    )
    model, trials = (
        twistflow.load(tmp_path / "model", device="cpu"),
        rng.normal([0.5, -0.8], 1.0, (8, 2)),
    )
    for count in (1, 3, 8):
        draws = model.posterior(trials[:count]).sample(4000, seed=0)
        assert_matches(draws, trials[:count].sum(axis=0) / (count + 1), (count + 1) ** -0.5)
    assert model.posterior(trials[::-1]).sample(4000, seed=0) == pytest.approx(draws, abs=1e-4)
    with pytest.raises(twistflow.InputError, match=r"\(9, 3\).*any number of trials"):
        model.posterior(np.zeros((9, 3)))


def test_missing_entries(rng):
    problem = LinearProblem(np.eye(2), rng.standard_normal((4, 2)), 0.7)
    x, y = problem.simulate(rng, 10_000)
    y[::10, 0] = np.nan
    model = fit(x, y, {"missing": True}, steps=700)
    assert model.history.dropped_count == 0
    for present in ([0, 1, 2, 3], [1, 2], [0, 3]):
        observed = np.where(np.isin(range(4), present), y[1], np.nan)
        mean, covariance = LinearProblem(
            problem.prior, problem.matrix[present], 0.7
        ).compute_posterior(y[1, present])
        assert_matches(
            model.posterior(observed).sample(4000, seed=0), mean, np.diag(covariance) ** 0.5
        )
    x, y = problem.simulate(rng, 300)
    y[::10, 0] = np.nan
    assert twistflow.check(model, x, y, draws=19).verdict == "calibrated"
