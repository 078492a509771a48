"""`fit(ensemble=k)` is the equal mixture of its members, in memory, in a file and in a report."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import fit, scalar_pairs
from scipy import stats

import twistflow

SD = 0.2**0.5  # of the posterior of `scalar_pairs`


@pytest.fixture(scope="module")
def ensemble():
    """Two members whose posteriors are N(0.8 y, SD²) and N(−0.8 y, SD²)."""
    x, y = scalar_pairs(4000)
    return replace(fit(x, y, steps=0), others=(fit(x, -y, steps=0),))


def test_draws_and_density_are_those_of_the_mixture(ensemble):
    posterior, grid = ensemble.posterior(np.array([2.0, 0.0])), np.linspace(-2, 2, 9)
    bimodal, unimodal = posterior.sample(4000, seed=0)
    assert (bimodal > 0).mean() == pytest.approx(0.5, abs=0.03)
    assert (np.abs(bimodal).mean(), unimodal.std()) == pytest.approx((1.6, SD), abs=0.05)
    exact = stats.norm([[-1.6], [1.6]], SD).pdf(grid).mean(axis=0)
    assert np.exp(posterior.log_prob(np.stack([grid, grid]))[0]) == pytest.approx(exact, abs=0.04)


def test_check_measures_the_disagreement(ensemble):
    x, y = scalar_pairs(60, seed=1)
    report, between = twistflow.check(ensemble, x, y), (0.8 * y) ** 2
    exact = np.mean(2 * between / (between + SD**2)) ** 0.5
    assert report.metrics["disagreement"] == pytest.approx(exact, abs=0.04)
    assert "members disagree" in str(report)
    first = ensemble.members[0]
    assert twistflow.check(replace(first, others=(first,)), x, y).metrics["disagreement"] == 0


def test_the_command_trains_each_member_and_leaves_no_checkpoint(run):
    x, y = scalar_pairs(500)
    np.savez("pairs.npz", x=x, y=y)
    run("fit pairs.npz -o model.safetensors --ensemble 2 --steps 4 --width 8")
    assert sorted(path.name for path in Path().iterdir()) == ["model.safetensors", "pairs.npz"]
    model = twistflow.load("model.safetensors")
    first, second = (next(member.network.parameters()) for member in model.members)
    assert not first.equal(second)
    assert "ensemble of 2" in repr(model)
    assert "at least 1" in run("fit pairs.npz -o other.safetensors --ensemble 0", fails=True).err
