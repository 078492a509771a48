"""Every call of a simulator is seeded, and an exception fails only its own pairs."""

import random

import numpy as np
import torch

from twistflow.data.batches import Padding
from twistflow.data.simulator import Failure, Simulator, call_simulator

# ruff: noqa: NPY002


def test_global_generators_are_seeded_by_pair_index_and_restored():
    def draw_values(_=None):
        return [random.random(), np.random.random(), float(torch.rand((), dtype=torch.float64))], 0

    def seed_globals():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed_globals()
    expected = draw_values()
    seed_globals()
    x, later, other = (
        Simulator(draw_values).run(seed, rows).stack(Padding())[0]
        for seed, rows in ((0, range(400)), (0, range(300, 400)), (1, range(400)))
    )
    assert draw_values() == expected
    assert np.array_equal(x[300:], later)
    assert len(np.unique([x, other])) == 2 * x.size
    assert np.abs(np.corrcoef(x.T) - np.eye(3)).max() < 0.15


def test_a_single_call_is_seeded_as_the_pair_with_its_index():
    def simulate(rng):
        return rng.normal(), np.random.normal()

    x, y = Simulator(simulate).run(7, range(5)).stack(Padding())
    assert call_simulator(simulate, 7, 3) == (x[3], y[3])
    assert call_simulator(lambda rng: 1 / 0, 7, 3) == Failure("ZeroDivisionError: division by zero")
