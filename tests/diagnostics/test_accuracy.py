"""The accuracy verdict for one observation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import fit

import twistflow
from twistflow.diagnostics.accuracy.correction import fit_correction
from twistflow.io.overwriting import require_replaceable

DESIGN = np.array([[1.0, 1.0, 0.0], [0.0, 1.0, 1.0]])


def simulate(x, rng):
    return rng.normal(x @ DESIGN, 0.2)


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(1)
    x = rng.standard_normal((3000, 2))
    return fit(x, simulate(x, rng), {"x_names": ["a", "b"]}, steps=0)


def test_exact_posterior_is_accurate_only_with_a_simulator(model):
    report = twistflow.check_observation(model, [0.5, 0.2, -0.3], simulate)
    assert report.accuracy == "accurate"
    assert report.width_factor == pytest.approx({"a": 1, "b": 1}, abs=0.15)
    assert report.shift == pytest.approx({"a": 0, "b": 0}, abs=0.3)
    report = twistflow.check_observation(model, [0.5, 0.2, -0.3])
    assert (report.accuracy, report.width_factor) == ("undetermined", {})


def test_inflated_posterior_is_inaccurate(model, tmp_path):
    sampling = replace(model.settings.sampling, inflation=2.5)
    inflated = replace(model, settings=replace(model.settings, sampling=sampling))
    report = twistflow.check_observation(inflated, [0.5, 0.2, -0.3], simulate)
    assert (report.verdict, report.accuracy) == ("fits", "inaccurate")
    assert report.width_factor == pytest.approx({"a": 2.5, "b": 2.5}, rel=0.15)
    assert "focus" in report.advice
    report.save(tmp_path / "page.html")
    assert "its posterior is inaccurate" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("suffix", [".pdf", ".png", ".svg"])
def test_a_saved_figure_is_recognised_as_an_earlier_result(model, suffix, tmp_path):
    path, report = tmp_path / f"figure{suffix}", twistflow.check_observation(model, np.zeros(3))
    report.figure().savefig(path, dpi=10)
    with pytest.raises(twistflow.InputError, match="--force"):
        require_replaceable(path, (suffix,), (), force=False)
    report.save(path)
    require_replaceable(path, (suffix,), (), force=False)


@pytest.mark.parametrize(("inflation", "expected"), [(1.0, "undetermined"), (2.5, "inaccurate")])
def test_test_pairs_can_reject_a_posterior_but_not_approve_it(model, inflation, expected, rng):
    sampling = replace(model.settings.sampling, inflation=inflation)
    model = replace(model, settings=replace(model.settings, sampling=sampling))
    x = rng.standard_normal((300, 2))
    report = twistflow.check_observation(model, [0.5, 0.2, -0.3], pairs=(x, simulate(x, rng)))
    assert report.accuracy == expected
    assert report.width_factor == pytest.approx({"a": inflation, "b": inflation}, rel=0.15)


def test_correction_removes_the_bias_and_overconfidence_of_a_likelihood():
    """y ~ N(x, 1), but the likelihood is N(x + 0.5, 1 / 2)."""
    generator = torch.Generator().manual_seed(0)
    x, noise = torch.randn(2, 4000, 1, generator=generator, dtype=torch.float64)
    y = x + noise
    correction = fit_correction(x, lambda x: -(y[:, None] - x - 0.5).square(), generator)
    assert correction.exponents.item() == pytest.approx(0.5, abs=0.05)
    grid = torch.linspace(-2, 2, 5, dtype=torch.float64)[:, None]
    corrected = correction.apply(grid, -(0.3 - grid - 0.5).square())
    expected = -(0.3 - grid[:, 0]).square() / 2
    assert corrected - corrected[2] == pytest.approx(expected - expected[2], abs=0.2)
    assert correction.correlate_with_data(y).max() < 0.05


def test_correction_selects_the_exact_one_of_two_likelihoods():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2000, 1, generator=generator, dtype=torch.float64)
    y = x + torch.randn(2000, 2, generator=generator)
    means = torch.stack([y[:, 0], y.mean(dim=1)], dim=1)[:, None]
    precisions = torch.tensor([1, 2])
    correction = fit_correction(x, lambda x: -precisions * (means - x).square() / 2, generator)
    assert correction.exponents.tolist() == pytest.approx([0, 1], abs=0.15)


def test_residuals_reveal_information_that_a_likelihood_misses():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1000, 1, generator=generator, dtype=torch.float64)
    y = x + torch.randn(1000, 4, generator=generator)
    correction = fit_correction(x, lambda x: -(y[:, None, :1] - x).square() / 2, generator)
    assert correction.exponents.item() == pytest.approx(1, abs=0.15)
    assert correction.correlate_with_data(y) > 0.4
    assert correction.correlate_with_estimates(y.sum(dim=1, keepdim=True) / 5) > 0.4
