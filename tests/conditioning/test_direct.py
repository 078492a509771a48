"""Models whose start is a U-Net's estimate, without an operator."""

import numpy as np
import pytest
from conftest import fit, unfamiliar_allowed
from operator_helpers import TINY, make_patches

import twistflow
from twistflow import InputError
from twistflow.conditioning.direct import DirectConditioner


def simulate_modulated_pairs(rng, count):
    """y is x times random signs, so it is uncorrelated with x."""
    x = 1 + make_patches(rng, count)
    return x, rng.normal(x * rng.choice([-1, 1], (count, 1, 1)), 0.1).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    x, y = simulate_modulated_pairs(np.random.default_rng(0), 200)
    config = {"width": 8, "batch_size": 8, "learning_rate": 0.02}
    return fit(x[8:], y[8:], config, validation=(x[:8], y[:8]), steps=80)


def test_a_nonlinear_mean_is_learned_and_saved(model, rng, tmp_path):
    assert isinstance(model.conditioner, DirectConditioner)
    x, y = simulate_modulated_pairs(rng, 20)
    model.save(tmp_path / "model")
    with unfamiliar_allowed():
        draws = model.posterior(y).sample(8, seed=0)
        loaded = twistflow.load(tmp_path / "model", device="cpu").posterior(y).sample(8, seed=0)
    assert np.std(draws.mean(axis=1) - x) < 0.3 * x.std()
    assert np.array_equal(loaded, draws)
    with pytest.raises(InputError, match="summarise=False"):
        model.posterior(y, twist=0.5)


def test_a_rescaled_observation_is_unfamiliar(model, rng):
    with pytest.warns(twistflow.UnfamiliarObservationWarning):
        model.posterior(10 * simulate_modulated_pairs(rng, 1)[1][0])


@pytest.mark.usefixtures("short_stages")
@pytest.mark.parametrize("dependence", ["linear", "none"])
def test_y_itself_is_kept_if_an_estimator_gains_nothing(rng, dependence):
    x = make_patches(rng, 100)
    y = rng.normal(x * (dependence == "linear"), 0.1)
    assert fit(x, y, TINY, steps=10).network.has_y_branch
