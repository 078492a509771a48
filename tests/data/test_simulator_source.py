"""`fit` on a simulator."""

import threading
import warnings

import numpy as np
import pytest
from conftest import fit

import twistflow
from twistflow import InputError

pytestmark = pytest.mark.filterwarnings("ignore::twistflow.UnfamiliarObservationWarning")


def test_fit_on_a_simulator_of_parts_and_ragged_sets():
    def simulate(rng, n):
        x = rng.standard_normal(n)
        trials = [
            rng.normal(mean, 1, size) for mean, size in zip(x, rng.poisson(3, n), strict=True)
        ]
        return {"mean": x}, {"trials": trials, "direct": rng.normal(x, 0.1)}

    simulator = twistflow.Simulator(simulate, batched=True)
    with pytest.raises(InputError, match="y_axes"):
        fit(simulator, steps=0)
    model = fit(simulator, None, {"y_axes": {"trials": "s"}, "width": 8}, steps=40)
    draws = model.posterior({"trials": [1.0, 1.0], "direct": 1.0}).sample(500, seed=0)["mean"]
    assert (draws.mean(), draws.std()) == pytest.approx((0.99, 0.1), abs=0.04)


@pytest.mark.parametrize(("steps", "max_count"), [(4, 1000), (40, 40 * 496)])
def test_a_simulator_is_called_no_more_than_the_steps_need(capsys, steps, max_count):
    batches = []

    def simulate(rng, n):
        batches.append(x := rng.standard_normal(n))
        return x, np.where(x > 2, np.nan, rng.normal(x))

    threads = set(threading.enumerate())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        simulator = twistflow.Simulator(simulate, batched=True)
        model = fit(simulator, steps=steps, method="conditional", progress=True)
    x = np.concatenate(batches)
    assert max_count / 2 < len(x) <= max_count
    assert f"Simulated {len(x):,} pairs" in capsys.readouterr().err
    assert model.history.dropped_count == (x > 2).sum()
    assert f"{(x > 2).sum():,} of {len(x):,}" in str(caught[-1].message)
    assert set(threading.enumerate()) <= threads
