"""SMC against posteriors and evidences in closed form."""

import math

import pytest
import torch

from twistflow.devices import create_generator
from twistflow.stats.mixture import GaussianMixture
from twistflow.stats.smc import WeightedSample, run_smc


def create_standard_normal(size):
    return GaussianMixture(
        torch.zeros(1).double(), torch.zeros(1, size).double(), torch.eye(size).double()[None]
    )


def test_systematic_resampling_gives_each_row_its_expected_count():
    sample = WeightedSample(torch.arange(4)[:, None], torch.tensor([0.0, 3.0, 1.0, 0.0]).log())
    assert sample.resample(8, create_generator(0))[:, 0].bincount().tolist() == [0, 6, 2]
    assert (sample.effective_size, sample.log_evidence) == pytest.approx((1.6, 0), abs=1e-6)


def test_a_sharp_posterior_of_20_bounded_variables_and_its_evidence():
    def log_likelihood(rows):  # exponential, in variables that are uniform on (0, 1)
        return -10 * torch.special.ndtr(rows).sum(dim=1)

    sample = run_smc(create_standard_normal(20), log_likelihood, 2500, create_generator(0))
    mean = (sample.weights @ torch.special.ndtr(sample.rows)).mean()
    assert float(mean) == pytest.approx(0.1, rel=0.05)
    assert sample.log_evidence == pytest.approx(-20 * math.log(10), abs=1)


def test_two_narrow_modes_keep_their_weights():
    def log_likelihood(rows):
        return -((rows[:, 0] - 0.5).abs() - 1).square() / (2 * 1e-3**2)

    sample = run_smc(create_standard_normal(2), log_likelihood, 2000, create_generator(0))
    upper_weight = float(sample.weights[sample.rows[:, 0] > 0.5].sum())
    assert upper_weight == pytest.approx(1 / (1 + math.e), abs=0.05)


def test_a_likelihood_of_zero_or_nan_gives_no_weight():
    prior, generator = create_standard_normal(1), create_generator(0)
    assert not run_smc(prior, lambda rows: rows[:, 0] * math.nan, 100, generator).has_weight
    half = run_smc(prior, lambda rows: 0 * rows[:, 0].sqrt(), 4000, generator)
    assert half.log_evidence == pytest.approx(math.log(0.5), abs=0.05)
