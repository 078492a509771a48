"""In every round of `focus`, the simulator receives only values that the prior can take."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions

import twistflow

OPTIONS = {"simulations": 200, "batched": True, "steps": 20, "device": "cpu", "progress": False}


def test_each_variable_keeps_its_own_support():
    log_uniform = distributions.TransformedDistribution(
        distributions.Uniform(torch.tensor(-2.0), 2.0), distributions.ExpTransform()
    )
    prior = {
        "angle": stats.vonmises(0.5),
        "dose": stats.rv_discrete(values=([1, 2.5, 4], [0.3, 0.4, 0.3])),
        "rate": log_uniform,
    }
    batches = []

    def simulate(x, rng):
        batches.append(x)
        mean = [np.cos(x["angle"]), np.sin(x["angle"]), x["dose"], np.log(x["rate"])]
        return rng.normal(np.column_stack(mean), 0.2)

    y = np.array([-1, 0, 2.5, 2])  # at the angle's seam, and at the rate's upper bound
    options = OPTIONS | {"simulations": 600}  # enough to validate a start
    draws = twistflow.focus(prior, simulate, y, **options).posterior(y).sample(1000, seed=0)
    for x in (*batches, draws):
        assert np.abs(x["angle"]).max() <= math.pi + 1e-6
        assert set(x["dose"]) <= {1, 2.5, 4}
        assert np.abs(np.log(x["rate"])).max() <= 2 + 1e-6
    assert np.mean(draws["dose"] == 2.5) > 0.9
    assert np.mean(draws["angle"] > 0) == pytest.approx(0.5, abs=0.25)
    assert np.cos(draws["angle"]).mean() < -0.9


def test_a_covariance_matrix_stays_positive_definite():
    batches = []

    def simulate(x, rng):
        batches.append(x)
        return rng.normal(np.log(np.diagonal(x, axis1=1, axis2=2)), 0.1)

    twistflow.focus(stats.invwishart(6, 3 * np.eye(2)), simulate, np.zeros(2), **OPTIONS)
    matrices = np.concatenate(batches)
    assert matrices == pytest.approx(matrices.mT, abs=1e-4)
    assert np.linalg.eigvalsh(matrices).min() > 0
