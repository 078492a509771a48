"""`fit(initial_model=...)`: training further, with validation pairs that it never trained on."""

import numpy as np
import pytest
import torch
from conftest import fit, scalar_pairs
from torch import nn

import twistflow
from twistflow import InputError
from twistflow.workflows import fit as fit_module

SMALL = {"width": 16, "blocks": 1}
PAIRS = scalar_pairs(500)


@pytest.fixture(scope="module")
def undertrained():
    return fit(*PAIRS, SMALL, method="conditional", steps=12)


@pytest.fixture
def splits(monkeypatch):
    """The sets of (training x, validation x) of each call of `fit`."""
    recorded, load = [], fit_module.load_training_data

    def record(*arguments):
        data, history = load(*arguments)
        recorded.append(
            [set(pairs.x[:, 0]) for pairs in (data.training_pairs, data.validation_pairs)]
        )
        return data, history

    monkeypatch.setattr(fit_module, "load_training_data", record)
    return recorded


def compute_error(model):
    """The exact posterior at y = 1 is N(0.8, 0.447²)."""
    draws = model.posterior(1.0).sample(4000, seed=0)
    return abs(draws.mean() - 0.8) + abs(draws.std() - 0.447)


def test_training_continues_from_the_weights_and_leaves_the_model_unchanged(undertrained):
    initial_error, more_pairs = compute_error(undertrained), scalar_pairs(5000, seed=1)
    unmoved = fit(*more_pairs, initial_model=undertrained, steps=0)
    trained = fit(*more_pairs, initial_model=undertrained, steps=300)
    assert compute_error(unmoved) == compute_error(undertrained) == initial_error
    assert compute_error(trained) < 0.08 < initial_error
    assert (undertrained.history.steps, trained.history.steps) == (12, 312)
    assert trained.conditioner is undertrained.conditioner
    for x, y in (PAIRS, more_pairs):
        with pytest.raises(InputError, match="given to fit"):
            twistflow.check(trained, x[:200], y[:200])


def test_pairs_that_were_trained_on_never_validate(splits, tmp_path):
    fit(*PAIRS, SMALL, steps=4).save(tmp_path / "model")
    model, order = twistflow.load(tmp_path / "model", device="cpu"), np.arange(1000)[::-1]
    x, y = (
        np.concatenate(sides)[order] for sides in zip(PAIRS, scalar_pairs(500, seed=1), strict=True)
    )
    fit(x, y, initial_model=model, steps=4, seed=3)
    (first_training, first_validation), (training, validation) = splits
    assert validation == first_validation
    assert training == set(x) - validation

    is_trained = np.isin(PAIRS[0], list(first_training))
    trained, held_out = ([side[rows] for side in PAIRS] for rows in (is_trained, ~is_trained))
    fit(*trained, validation=held_out, initial_model=model, steps=0)
    with pytest.raises(InputError, match=r"Pass validation=\(x, y\)"):
        fit(*trained, initial_model=model, steps=0)
    with pytest.raises(InputError, match="trained on some of the pairs in `validation`"):
        fit(*scalar_pairs(100, seed=2), validation=trained, initial_model=model, steps=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "twist"}, "method is twist, but initial_model has conditional"),
        ({"config": {"width": 32}}, "width is 32"),
        ({"ensemble": 2}, "ensemble is 2"),
        ({"bounds": (-9, 9)}, "bounds differ"),
        ({"operator": np.negative}, "without an operator"),
        ({"config": {"encoder": nn.Identity()}}, r"without Config\(encoder"),
        ({"y": np.zeros((500, 2))}, r"y has shape \(500, 2\)"),
        ({"y": 1000 * PAIRS[1]}, "of y is out of distribution"),
        ({"initial_model": "model.safetensors"}, "from fit or load, not str"),
    ],
)
def test_a_mismatch_is_refused(undertrained, options, message):
    with pytest.raises(InputError, match=message):
        fit(**{"x": PAIRS[0], "y": PAIRS[1], "initial_model": undertrained, "steps": 0} | options)


def test_x_beyond_the_bounds_of_the_model_is_refused(rng):
    x = rng.random((300, 2))
    model = fit(x, rng.normal(x, 0.3), {"x_names": ["a", "b"]}, bounds=(0, 1), steps=0)
    fit(x, rng.normal(x, 0.3), bounds=(0, 1), initial_model=model, steps=0)
    with pytest.raises(InputError, match="values of 'b' in x are outside"):
        fit(x * [1, 1.2], rng.normal(x, 0.3), initial_model=model, steps=0)


def test_an_ensemble_with_a_partly_frozen_encoder_trains_further():
    encoder = nn.Sequential(nn.Linear(1, 3).requires_grad_(False), nn.Linear(3, 3))
    config, options = SMALL | {"encoder": encoder}, {"method": "conditional", "steps": 4}
    first = fit(*PAIRS, config, ensemble=2, **options)
    with pytest.raises(InputError, match=r"pass Config\(encoder=...\) again"):
        fit(*PAIRS, initial_model=first)
    second = fit(*PAIRS, config, initial_model=first, **options)
    for before, after in zip(first.members, second.members, strict=True):
        weights = (model.network.x_network.encoder.parameters() for model in (before, after))
        assert list(map(torch.equal, *weights)) == [True, True, False, False]


def test_a_simulator_gives_new_pairs(splits):
    simulator = twistflow.Simulator(lambda rng, n: scalar_pairs(n, seed=rng), batched=True)
    fit(simulator, initial_model=fit(simulator, None, SMALL, steps=4), steps=4)
    assert not set.union(*splits[0]) & set.union(*splits[1])


@pytest.mark.filterwarnings("ignore::twistflow.UnfamiliarObservationWarning")
@pytest.mark.parametrize("shape", [(3,), (8, 8)])
def test_images_without_y_use_the_operator_of_the_model(rng, splits, shape):
    x = rng.laplace(size=(60, *shape))
    options = {"config": {"width": 8}, "steps": 4}
    first = fit(x, operator=lambda x: x[..., ::2], noise=0.1, **options)
    second = fit(x, initial_model=first, **options)
    assert splits[0] == splits[1]
    assert second.history.steps == 8
    assert np.isfinite(second.posterior(x[0, ..., ::2]).sample(2, seed=0)).all()
    with pytest.raises(InputError, match="operator is not the one"):
        fit(x, operator=lambda x: x[..., ::2] * 1.02, initial_model=first, **options)
