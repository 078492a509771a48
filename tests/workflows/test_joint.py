"""An x that holds a field and parameters."""

import numpy as np
import pytest
import torch
from conftest import fit, unfamiliar_allowed
from operator_helpers import TINY, make_patches
from scipy import stats

import twistflow
from twistflow import InputError

LEVEL_SD, NOISE_SD, CELL_COUNT = 0.2, 0.5, 64


def simulate_offset_images(rng, count):
    x = {"image": rng.normal(size=(count, 8, 8)), "level": rng.normal(0, LEVEL_SD, count)}
    return x, rng.normal(x["image"] + x["level"][:, None, None], NOISE_SD)


def apply_gain(gain, image):
    return gain[:, None, None] * image


@pytest.fixture(scope="module")
def offset_model():
    pairs = simulate_offset_images(np.random.default_rng(0), 6000)
    config = twistflow.Config(**TINY)
    return twistflow.fit(*pairs, config=config, steps=0, device="cpu", progress=False)


def test_draws_and_densities_are_those_of_the_joint_gaussian(offset_model, rng, tmp_path):
    y = simulate_offset_images(rng, 1)[1][0]
    matrix = np.c_[np.eye(CELL_COUNT), np.ones(CELL_COUNT)]
    prior_precision = np.diag(np.r_[np.ones(CELL_COUNT), LEVEL_SD**-2])
    covariance = np.linalg.inv(prior_precision + matrix.T @ matrix / NOISE_SD**2)
    expected = stats.multivariate_normal(
        covariance @ matrix.T @ y.ravel() / NOISE_SD**2, covariance
    )

    posterior = offset_model.posterior(y, twist=0, steps=1)
    draws = posterior.sample(1000, seed=0)
    rows = np.c_[draws["image"].reshape(1000, -1), draws["level"]]
    assert rows.mean(axis=0) == pytest.approx(expected.mean, abs=0.15)
    assert rows.std(axis=0) == pytest.approx(np.diag(covariance) ** 0.5, rel=0.15)
    # The image's mean compensates for the level.
    assert np.polyfit(rows[:, -1], rows[:, :-1].mean(axis=1), 1)[0] == pytest.approx(-0.8, abs=0.08)
    log_prob = posterior.log_prob({name: part[:20] for name, part in draws.items()})
    assert log_prob.mean() == pytest.approx(expected.logpdf(rows[:20]).mean(), abs=1)
    summary = posterior.summary(50)
    assert summary["image"].sd.shape == (8, 8)
    assert summary["level"]["sd"] == pytest.approx(covariance[-1, -1] ** 0.5, rel=0.15)

    offset_model.save(tmp_path / "model")
    reloaded = twistflow.load(tmp_path / "model", device="cpu").posterior(y, twist=0, steps=1)
    assert np.array_equal(reloaded.sample(1000, seed=0)["image"], draws["image"])


def test_check_names_a_parameter_that_is_at_fault(offset_model, rng):
    x, y = simulate_offset_images(rng, 60)
    assert twistflow.check(offset_model, x, y, draws=8).at_fault == []
    report = twistflow.check(offset_model, x | {"level": x["level"] + 0.3}, y, draws=8)
    assert report.verdict != "calibrated"
    assert "level" in report.at_fault


def test_an_operator_takes_the_parameters_by_name(rng, tmp_path):
    x = {"gain": rng.uniform(1, 3, 200), "image": make_patches(rng, 200)}
    bounds = {"gain": (1, 3), "image": (0, 1)}
    model = fit(x, None, TINY, operator=apply_gain, noise=0.01, bounds=bounds, steps=4)
    assert model.field.conditioner.has_consistency_step
    model.save(tmp_path / "model")
    reloaded = twistflow.load(tmp_path / "model", device="cpu", operator=apply_gain)
    y = torch.tensor(2 * make_patches(rng, 2))
    with unfamiliar_allowed():
        draws, expected = (one.posterior(y).sample(3, seed=0) for one in (reloaded, model))
    assert draws["image"].shape == (2, 3, 8, 8)
    assert draws["image"].equal(expected["image"])
    assert ((draws["gain"] >= 1) & (draws["gain"] <= 3)).all()
    new_x = {"gain": rng.uniform(1, 3, 4), "image": make_patches(rng, 4)}
    assert set(twistflow.check(model, new_x, draws=8).variables) == {"x", "gain"}


def test_parameters_that_depend_on_the_field_are_not_recombined(rng):
    level = rng.normal(size=300)
    x = {"image": rng.normal(level[:, None, None], 0.1, (300, 8, 8)), "gain": np.exp(level / 4)}
    model = fit(x, None, TINY, operator=apply_gain, noise=10.0, steps=0)
    with unfamiliar_allowed():
        draws = model.posterior(np.zeros((8, 8))).sample(200, seed=0)
    assert np.corrcoef(draws["image"].mean(axis=(1, 2)), draws["gain"])[0, 1] > 0.9


def test_a_field_is_never_flattened_into_variables(offset_model, rng):
    x, y = simulate_offset_images(rng, 40)
    with pytest.raises(InputError, match="one part that is a field"):
        fit(x | {"second": x["image"]}, y)
    with pytest.raises(InputError, match="Pass that array itself"):
        fit({"image": x["image"]}, y)
    with pytest.raises(InputError, match="'image' is a field"):
        fit(lambda rng: ({"image": rng.normal(size=(8, 8)), "level": 0.0}, 0.0), steps=0)
    with pytest.raises(InputError, match=r"model\.parameters"):
        offset_model.pool(y)
