"""`fit` as a whole: its choice of conditioner, its time limit, threads and checkpoints."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import fit, scalar_pairs
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import twistflow
from twistflow.conditioning.conditioner import Conditioner, Context
from twistflow.workflows import fit as fit_module

SMALL = {"width": 16, "blocks": 1}


@dataclass(frozen=True, eq=False)
class ScrambledConditioner(Conditioner):
    """Its features carry no information that a small network can use."""

    def compute_context(self, rows):
        return Context(rows, torch.sin(1e4 * self.space.encode(rows)))

    def compute_training_context(self, rows, rng):
        return self.compute_context(rows)

    def describe(self):
        return ["scrambled"]


@pytest.mark.parametrize(
    ("types", "expected_index"),
    [
        ((ScrambledConditioner, Conditioner), 1),
        ((Conditioner, ScrambledConditioner), 0),
        ((Conditioner, Conditioner), 0),
    ],
)
def test_the_conditioner_with_the_best_density_is_selected(
    monkeypatch, tmp_path, types, expected_index
):
    monkeypatch.setattr(
        fit_module,
        "fit_conditioners",
        lambda data, *_: [cls(data.conditioner.space) for cls in types],
    )
    model = fit(*scalar_pairs(5000), SMALL, steps=20)
    decision = model.history.decisions[0]
    assert (decision.name, decision.selected) == ("conditioner", expected_index)
    assert type(model.conditioner) is Conditioner
    assert model.history.steps == 20
    # The entropies of the prior, N(0, 1), and of the posterior, whose variance is 0.2.
    entropies = {ScrambledConditioner: 1.419, Conditioner: 0.614}
    assert decision.losses == pytest.approx([entropies[cls] for cls in types], abs=0.1)
    model.save(tmp_path / "model")
    assert twistflow.load(tmp_path / "model").history == model.history


@pytest.mark.parametrize("has_dropout", [False, True])
def test_fits_in_two_threads_equal_the_serial_fit(has_dropout):
    encoder = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2)) if has_dropout else None

    def fit_and_draw(_):
        model = fit(
            *scalar_pairs(300), SMALL | {"encoder": encoder}, method="conditional", steps=30
        )
        return model.posterior(1.0).sample(5, seed=0)

    state = torch.get_rng_state()
    expected = fit_and_draw(None)
    with ThreadPoolExecutor(2) as executor:
        for draws in executor.map(fit_and_draw, range(2)):
            assert np.array_equal(draws, expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_fresh_ensemble_does_not_report_its_own_checkpoint(tmp_path, capsys):
    config = SMALL | {"checkpoints": tmp_path}
    fit(*scalar_pairs(200), config, ensemble=2, steps=4, progress=True)
    assert "checkpoint" not in capsys.readouterr().err
    fit(*scalar_pairs(200), config, ensemble=2, steps=4, progress=True)
    assert capsys.readouterr().err.count("Resuming") == 2


@contextlib.contextmanager
def use_operation_clock():
    """Replace `time.monotonic` by a clock that counts PyTorch's operations and their values.

    It is the same on every machine and under any load. `benchmarks limits` measures real time.
    """
    seconds = 0.0

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            nonlocal seconds
            result = function(*args, **kwargs or {})
            is_computed = isinstance(result, torch.Tensor) and not function.is_view
            seconds += 2e-5 + (1e-8 * result.numel() if is_computed else 0)
            return result

    with Counter(), mock.patch("time.monotonic", side_effect=lambda: seconds):
        yield


@pytest.mark.parametrize(("shape", "ensemble"), [((2,), 2), ((8, 8), 1)])
def test_max_seconds_bounds_the_whole_call(rng, shape, ensemble):
    x = rng.laplace(size=(400, *shape))
    y = rng.normal(x, 0.5)
    with use_operation_clock():
        model = fit(x, y, SMALL, max_seconds=2, ensemble=ensemble)
        assert 0.5 * 2 < time.monotonic() < 1.2 * 2
    assert all(member.history.steps > 0 for member in model.members)


def test_a_time_limit_that_cuts_training_short_is_reported(rng, capsys):
    fit(*rng.standard_normal((2, 200)), max_seconds=0.01, progress=True)
    assert "max_seconds allowed only" in capsys.readouterr().err
