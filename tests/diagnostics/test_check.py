"""`check` and its report."""

import io
import json
import math

import numpy as np
import pandas as pd
import pytest
from conftest import fit, scalar_pairs, unfamiliar_allowed

import twistflow


def test_twist_one_is_too_wide_and_default_is_calibrated():
    model, test = fit(*scalar_pairs(5000, 0.1), steps=0), scalar_pairs(500, 0.1, seed=1)
    assert twistflow.check(model, *test, twist=1.0).verdict == "too wide"
    report = twistflow.check(model, *test, simulator=lambda x, rng: rng.normal(x, 0.1))
    assert (report.verdict, report.informative) == ("calibrated", True)
    assert report.metrics["crps"] == pytest.approx(0.0995 / math.sqrt(math.pi), rel=0.1)
    for name in ("spread_skill", "predictive_misfit_ratio"):
        assert report.metrics[name] == pytest.approx(1, abs=0.08)


def test_independent_observation_is_not_informative(rng):
    report = twistflow.check(
        fit(*rng.standard_normal((2, 2000)), steps=0), *rng.standard_normal((2, 500))
    )
    assert (report.verdict, report.informative) == ("calibrated", False)


def test_biased_variable_is_named(linear, linear_model, rng):
    x, y = linear.simulate(rng, 500)
    report = twistflow.check(linear_model, x + np.array([0, 0.5, 0]), y)
    assert (report.verdict, report.at_fault) == ("biased", ["b"])
    assert json.loads(report.to_json())["variables"]["b"]["coverage_90"] < 0.85


def test_training_and_validation_pairs_are_refused(rng, tmp_path):
    x = pd.DataFrame(rng.normal([0, 1000], [1, 0.1], (6000, 2)), columns=["a", "b"])
    y = pd.DataFrame(rng.normal(x, 0.1), columns=["u", "v"])
    model = fit(x[1000:], y[1000:], validation=(x[500:1000], y[500:1000]), steps=0)
    model.save(tmp_path / "model.safetensors")
    model = twistflow.load(tmp_path / "model.safetensors", device="cpu")
    text = x.join(y)[3000:3200].to_csv(float_format="%.4f")
    printed = pd.read_csv(io.StringIO(text))
    for pairs in (
        (x[-200:], y[-200:]),
        (x[-200:].astype("float32"), y[-200:].astype("float32")),
        (printed[["b", "a"]], printed[["v", "u"]]),
        (x[:1200], y[:1200]),
        (x[500:1000], y[500:1000]),
    ):
        with pytest.raises(twistflow.InputError, match="were given to fit"):
            twistflow.check(model, *pairs)
    assert twistflow.check(model, x[:500], y[:500], draws=19).verdict == "calibrated"


@pytest.mark.parametrize("rate", [2, 30, 300])
def test_discrete_pairs_may_recur(rate, rng):
    x = rng.poisson(rate, 3000)
    y = rng.poisson(x + 1.0)
    assert twistflow.check(fit(x[:1000], y[:1000], steps=0), x[1000:], y[1000:], draws=8).pairs


def test_standard_errors_are_clustered_by_group():
    model, (x, y) = fit(*scalar_pairs(500), steps=0), scalar_pairs(25, seed=1)
    independent = twistflow.check(model, x, y)
    near_copies = x.repeat(4) + 1e-6 * np.arange(100)
    labels = [f"run {i // 4}" for i in range(100)]
    grouped = twistflow.check(model, near_copies, y.repeat(4), groups=labels)
    errors = [report.metrics["coverage_50_error"] for report in (independent, grouped)]
    assert errors[1] == pytest.approx(errors[0], rel=0.2)
    assert grouped.verdict == "too few pairs"
    with pytest.raises(twistflow.InputError, match="100 labels"):
        twistflow.check(model, near_copies, y.repeat(4), groups=labels[1:])


@pytest.mark.parametrize("size", [3, 40])
def test_new_groups_are_familiar(size, rng):
    mixing = rng.standard_normal((3, size))
    x = rng.standard_normal((1040, 3))
    y = rng.normal(x[:40].repeat(50, axis=0) @ mixing, 0.1)
    model = fit(x[:40].repeat(50, axis=0), y, groups=np.arange(2000) // 50, steps=0)
    with unfamiliar_allowed():
        new, far = (model.posterior(rng.normal(k * x[40:] @ mixing, 0.1)) for k in (1, 10))
    assert new.unfamiliar.mean() <= 0.01
    assert far.unfamiliar.mean() > 0.8


def test_report_escapes_variable_names(rng, tmp_path):
    x = rng.standard_normal((600, 2))
    y = rng.normal(x, 0.5)
    model = fit(x[100:], y[100:], {"x_names": ["<script>alert(1)</script>", r"$\bad{$"]}, steps=0)
    twistflow.check(model, x[:100] + 1, y[:100], draws=9).save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert page.count("data:image/png") >= 7
    assert "http" not in page.replace("http-equiv", "").split("base64")[0]


@pytest.mark.parametrize("pair_count", [1, 2])
def test_too_few_pairs_raise_an_input_error(pair_count, linear, linear_model, rng):
    with pytest.raises(twistflow.InputError, match="pairs"):
        twistflow.check(linear_model, *linear.simulate(rng, pair_count))
    assert twistflow.check(linear_model, *linear.simulate(rng, 3)).verdict == "too few pairs"


def test_inaccurate_region_is_located(rng, tmp_path):
    """The test pairs' y has an offset of one posterior sd only where the first variable is high."""
    x = rng.standard_normal((3500, 2))
    y = rng.normal(x, 0.1)
    model = fit(x[500:], y[500:], {"x_names": ["a", "b"]}, steps=0)
    x[:500, 1] += 0.11 * (y[:500, 0] > np.quantile(y[:500, 0], 0.8))
    report = twistflow.check(model, x[:500], y[:500])
    assert report.verdict != "calibrated"
    assert report.metrics["inaccurate_fraction"] == pytest.approx(0.2)
    assert "100% of those with a from 0." in report.explanation
    report.save(tmp_path / "report.html")
    assert "<h2>Inaccurate posteriors" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_user_statistic_reveals_a_fault_that_moments_hide(rng):
    """The test pairs have the model's means and covariance, but lie on a circle."""
    model = fit({"point": rng.standard_normal((2000, 2))}, rng.standard_normal(2000), steps=0)
    angles, y = rng.uniform(0, 2 * np.pi, 100), rng.standard_normal(100)
    statistics = {"radius": lambda x: np.linalg.norm(x["point"], axis=1)}
    circle = 1.2 * np.column_stack([np.cos(angles), np.sin(angles)])
    report = twistflow.check(model, {"point": circle}, y, statistics=statistics)
    assert (report.verdict, report.at_fault) == ("too wide", ["radius"])
    assert report.statistics["radius"]["true_mean"] == pytest.approx(1.2)
    assert report.statistics["radius"]["draw_mean"] == pytest.approx((np.pi / 2) ** 0.5, rel=0.05)
    exact = {"point": rng.standard_normal((100, 2))}
    assert twistflow.check(model, exact, y, statistics=statistics).verdict == "calibrated"


@pytest.mark.parametrize(
    ("statistics", "cause"),
    [
        ([np.sum], "must be a dict"),
        ({"sum": np.sum}, r"one number for each x in a batch: shape \(900,\), not \(\)"),
        ({"gap": lambda x: x[:, 0] * np.nan}, "returned NaN"),
    ],
)
def test_invalid_statistics_are_refused(statistics, cause, linear, linear_model, rng):
    with pytest.raises(twistflow.InputError, match=cause):
        twistflow.check(linear_model, *linear.simulate(rng, 9), statistics=statistics)


def test_white_draws_of_a_correlated_field_have_the_wrong_texture(rng, tmp_path):
    x, y = rng.standard_normal((2000, 8, 8)), rng.standard_normal(2000)
    model = fit(x, y, {"width": 8, "blocks": 1}, steps=0, validation=(x[:20], y[:20]))
    white = rng.standard_normal((60, 9, 8))
    smooth = (white[:, 1:] + white[:, :-1]) / 2**0.5
    statistics = {"area": lambda x: (x > 0.5).sum((-1, -2))}
    report = twistflow.check(model, smooth, y[:60], statistics=statistics)
    assert report.verdict == "wrong texture"
    assert "total variation of x" in report.at_fault
    # The mean absolute step is 2 / √π for white noise, and 1 / √2 of that along the smooth axis.
    variation = report.statistics["total variation of x"]
    assert variation["draw_mean"] == pytest.approx(2 / np.pi**0.5, rel=0.05)
    assert variation["true_mean"] == pytest.approx((1 + 0.5**0.5) / np.pi**0.5, rel=0.05)
    assert report.statistics["area"]["draw_mean"] == pytest.approx(64 * 0.3085, rel=0.05)
    report.save(tmp_path / "report.html")
    assert "Draws beside the truth" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_check_command_imports_statistics(linear, linear_model, run, rng, tmp_path):
    linear_model.save("model.safetensors")
    x, y = linear.simulate(rng, 20)
    np.savez("test.npz", x=x, y=y)
    (tmp_path / "derived.py").write_text("STATISTICS = {'total': lambda x: x.sum(-1)}")
    output = run("check model.safetensors test.npz --json --statistics derived:STATISTICS").out
    total = json.loads(output)["statistics"]["total"]
    assert total["true_mean"] == pytest.approx(x.sum(axis=1).mean())


def test_misplaced_arguments_are_named(linear_model):
    y = np.zeros(2)
    with pytest.raises(twistflow.InputError, match=r"model must be a model .* not ndarray"):
        twistflow.check_observation(y, linear_model)
    with pytest.raises(twistflow.InputError, match=r"simulator\(x, rng\), with one x .* \(3,\)"):
        twistflow.check_observation(linear_model, y, lambda count, rng: np.zeros(count))
