"""The verdicts on Gaussian samplers with known faults."""

import pytest
import torch

from benchmarks.diagnostics import verdicts


@pytest.mark.parametrize("size", [2, 64])
@pytest.mark.parametrize(("case", "expected"), verdicts.RANK_CASES.items())
def test_each_fault_is_named(case, expected, size):
    assert verdicts.run_rank_case(case, size, seed=1000) == expected


def test_few_pairs_give_no_verdict():
    assert verdicts.run_rank_case("exact", 2, seed=0, pair_count=45) == "too few pairs"


@pytest.mark.parametrize("case", verdicts.INFORMATION_CASES)
def test_lost_information_is_measured(case):
    first, rest, expected = verdicts.INFORMATION_CASES[case]
    diagnosis, true_fraction = verdicts.run_information_case(case, 4, seed=1000)
    assert diagnosis.finding.verdict == expected
    assert diagnosis.loss.width_factor == pytest.approx((101 / (1 + 100 * first)) ** 0.5, rel=0.15)
    assert diagnosis.local_errors.fraction == pytest.approx(true_fraction, abs=0.12)
    if expected == "too wide":
        assert sorted(diagnosis.finding.columns) == ([0] if rest == 1 else [0, 1, 2, 3])


def test_loss_in_many_variables_is_measured_when_the_rank_saturates():
    diagnosis, _ = verdicts.run_information_case("half of y", 64, seed=1000)
    assert diagnosis.finding.verdict == "too wide"
    assert diagnosis.loss.width_factor == pytest.approx(2**0.5, rel=0.1)


def test_small_loss_in_many_variables_is_not_calibrated():
    """Each variable is only 1.12 times too wide, but most posteriors are off centre in one."""
    diagnosis, true_fraction = verdicts.diagnose_partial_posterior(torch.full((9,), 0.8), seed=0)
    assert diagnosis.loss.mean_rank == pytest.approx(0.72, abs=0.03)
    assert diagnosis.finding.verdict == "too wide"
    assert diagnosis.local_errors.fraction == pytest.approx(true_fraction, abs=0.1)


def test_loss_in_a_fifth_of_the_observations_is_not_calibrated():
    fractions = torch.ones(300, 1, 4)
    fractions[::5, :, 0] = 0.2
    diagnosis, true_fraction = verdicts.diagnose_partial_posterior(fractions, 0, pair_count=300)
    assert diagnosis.finding.is_fault
    assert true_fraction == pytest.approx(0.2)
    assert diagnosis.local_errors.fraction == pytest.approx(0.2, abs=0.04)
    assert diagnosis.local_errors.probabilities[::5].mean() > 0.8


def test_wrong_correlations_do_not_hide_inaccurate_variables():
    generator = torch.Generator().manual_seed(0)
    members = torch.randn(1000, 100, 3, generator=generator)
    members[:, 0, 1] = 0.9 * members[:, 0, 0] + 0.19**0.5 * members[:, 0, 1]
    location = torch.linspace(-50, 50, 1000)
    members[..., 2] += location[:, None]
    shift = 1.2 * (location / 30).trunc()  # at the prior's ends
    members[:, 0, 2] = location + 0.6 * (members[:, 0, 2] - location) + shift
    findings = verdicts.diagnose_members(members, generator).findings
    assert [finding.verdict for finding in findings] == ["locally inaccurate", "wrong correlations"]


@pytest.mark.parametrize(("case", "expected"), verdicts.FIELD_CASES.items())
def test_field_texture_is_tested(case, expected):
    for seed in range(1000, 1003):
        assert verdicts.run_field_case(case, seed).finding.verdict == expected
