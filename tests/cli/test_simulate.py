"""`twistflow simulate`."""

from pathlib import Path

import numpy as np
import pytest

SIMULATORS = """
import time
import numpy as np

def fragile(rng):
    x = rng.normal(size=2)
    if x[1] > 1.2:
        raise ValueError("stiff")
    return x, np.nan if x[1] > 1 else x.sum() + rng.normal()

def slow(rng):
    x = rng.random()
    time.sleep(30 * (x > 0.9))
    return x, x
"""


def test_failures_are_counted_and_located(run):
    Path("lab.py").write_text(SIMULATORS)
    stderr = run("simulate lab:fragile -n 1000 -o pairs.h5 --x-names mass,rate").err
    assert int(stderr.split("Lost ")[1].split()[0]) == pytest.approx(159, abs=35)
    assert "rate is mostly 1" in stderr
    assert "mass" not in stderr


def test_timeout_discards_only_the_slow_simulations(run):
    Path("lab.py").write_text(SIMULATORS)
    timeout_count = sum(np.random.default_rng([0, row, 1]).random() > 0.9 for row in range(20))
    assert (
        f"Lost {timeout_count} of 20"
        in run("simulate lab:slow -n 20 --time-limit 2 -o pairs.h5").err
    )


def test_mixed_integer_and_float_results_keep_their_values(run):
    Path("mixed.py").write_text("def f(rng):\n    x = rng.normal()\n    return x, max(0, x)")
    run("simulate mixed.py:f -n 100 --seed 1 -o pairs.npz")
    pairs = np.load("pairs.npz")
    assert np.array_equal(pairs["y"], pairs["x"].clip(min=0))


def test_failing_batch_discards_only_its_failing_pairs(run):
    Path("batch.py").write_text(
        "def f(rng, n):\n    x = rng.random(n)\n    assert x.max() < 0.9\n    return x, x"
    )
    stderr = run("simulate batch.py:f --batched -n 2000 -o pairs.h5").err
    assert int(stderr.split("Lost ")[1].split()[0]) == pytest.approx(200, abs=45)
