"""The approximations that keep `fit` quick on large fields."""

import numpy as np
import pytest
import torch
from conftest import fit, unfamiliar_allowed

from twistflow.stats.pooled import compute_pooled_coverage
from twistflow.workflows.flow_training import scoring


@pytest.mark.parametrize("noise", [1.0, 1.3])
def test_three_draws_find_the_inflation_that_calibrates(monkeypatch, rng, noise):
    """The validation pairs are noisier than those in training, by a known factor."""
    monkeypatch.setattr(scoring, "LARGE_FIELD_FRACTION", 0)
    y = rng.normal(size=(76, 1, 1)) * rng.normal(size=(24, 24))
    x = rng.normal(y, np.where(np.arange(76) < 60, 0.1, 0.1 * noise)[:, None, None])
    with unfamiliar_allowed():
        model = fit(x[:60], y[:60], {"width": 8}, validation=(x[60:], y[60:]), steps=0)
    assert model.settings.sampling.inflation == pytest.approx(noise, abs=0.01)


@pytest.mark.parametrize("floor", [-np.inf, 0.0, 6.0])
def test_pooled_coverage_is_right_for_any_shape(rng, floor):
    """Heavy tails, an sd that varies across the grid, and many or most values on a bound."""
    values = rng.standard_t(3, (200, 4, 1, 40, 40)) * np.linspace(0.2, 2, 40)
    truth, draws = torch.from_numpy(values.clip(min=floor)).tensor_split([1], dim=1)
    covered = compute_pooled_coverage(draws, truth.flatten(1), torch.ones(1600, dtype=torch.bool))
    assert float(covered.mean()) == pytest.approx(0.9, abs=0.005)


@pytest.mark.usefixtures("short_stages")
def test_shifted_probes_estimate_the_density_that_fixed_ones_do(monkeypatch, rng):
    x = rng.choice([-1.0, 1.0], (300, 1, 12, 12)) + rng.normal(0, 0.3, (300, 1, 12, 12))
    y = rng.normal(x, 1.0)
    with unfamiliar_allowed():
        posterior = fit(x, y, {"width": 8, "learning_rate": 0.02}, steps=60).posterior(
            y[0], twist=0
        )
    points = np.tile(x[:1], (12, 1, 1, 1))
    fixed = posterior.log_prob(points)
    monkeypatch.setattr("twistflow.flow.routes.MAX_FIXED_PROBE_SIZE", 64)
    shifted = posterior.log_prob(points)
    assert 0 < shifted.std() < 2 * fixed.std()
    assert shifted.mean() == pytest.approx(fixed.mean(), abs=1.5 * fixed.std())
