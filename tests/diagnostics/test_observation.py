"""`check_observation` detects and locates each kind of misfit, and accepts simulated data."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import fit

import twistflow
from benchmarks.diagnostics import observations
from twistflow.diagnostics.replication.comparisons import create_comparisons
from twistflow.diagnostics.replication.discrepancies import run_monte_carlo_test
from twistflow.spaces.build import create_space

BASIS = np.stack([np.exp(-observations.TIMES), np.ones(len(observations.TIMES))])


def simulate(x, rng):
    return rng.normal(x @ BASIS, observations.NOISE)


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(1)
    x = rng.standard_normal((3000, 2))
    return fit(x, simulate(x, rng), {"x_names": ["<b>amount", "$offset"]}, steps=0)


def run_test(rows, axes=None):
    """Test the first row, with the others as its replicates."""
    space = create_space("y", rows, axes)
    flat = space.flatten(rows)
    parts = create_comparisons(space, flat[0], flat[1:], torch.zeros(len(rows) - 1, 0))
    return run_monte_carlo_test(batch for part in parts for batch in part.compute_statistics())


@pytest.mark.parametrize("case", observations.CASES)
def test_each_fault_of_a_curve_is_named(case, model, rng):
    y, is_faulty = observations.simulate_fault(case, np.array([1.0, -0.5]), rng, simulate)
    report = twistflow.check_observation(model, y, simulate)
    assert report.verdict == ("does not fit" if is_faulty.any() else "fits")
    assert observations.is_fault_located(report, is_faulty) == is_faulty.any()
    assert (report.mask & is_faulty).sum() >= is_faulty.sum() / 2
    assert ("times as noisy" in str(report)) == (case == "twice the noise")


def test_low_noise_and_x_outside_the_prior_do_not_fit(model, rng):
    quiet = twistflow.check_observation(model, rng.normal(BASIS[0], 0.02), simulate)
    assert quiet.discrepancies[0].noise_ratio == pytest.approx(0.4, abs=0.1)
    far = twistflow.check_observation(model, simulate(np.array([9.0, 0]), rng), simulate)
    assert (far.verdict, far.unfamiliar) == ("does not fit", True)


@pytest.mark.parametrize(
    ("sample_rows", "axes"),
    [
        (lambda rng, n: rng.poisson(np.linspace(0.01, 20, 30), (n, 30)), None),
        (lambda rng, n: rng.standard_t(2, (n, 30)).cumsum(axis=1), None),
        (lambda rng, n: rng.lognormal(0, 2, (n, 3)), None),
        (lambda rng, n: rng.exponential(size=(n, 20, 2)), "sv"),
    ],
)
def test_tail_probabilities_are_not_too_small(sample_rows, axes, rng):
    probabilities = np.array([run_test(sample_rows(rng, 100), axes)[0] for _ in range(100)])
    assert (probabilities <= 0.1).mean() <= 0.17
    assert (probabilities <= 0.5).mean() >= 0.2


def test_misfits_are_found_in_every_kind_of_y(rng):
    walk = rng.standard_normal((500, 200)).cumsum(axis=1)
    walk[0, 150] += 6  # far inside the band, but not beside its neighbours
    assert run_test(walk)[1][0].where == "y[150]"
    pair = rng.normal(rng.standard_normal((500, 1)), 0.1, (500, 3))
    pair[0] = 0, 1.5, 0
    assert run_test(pair)[1][0].where == "y2"
    image = rng.standard_normal((300, 2, 16, 16))
    image[0, 1, 4:8, 8:12] += 2.5
    assert [item.where for item in run_test(image)[1]] == ["y2[4:8, 8:12]"]
    trials = rng.standard_normal((500, 100, 2))
    trials[0, :, 1] = (trials[0, :, 0] + trials[0, :, 1]) / 2**0.5
    assert [item.where for item in run_test(trials, "sv")[1]] == ["the correlation of y1 and y2"]


def test_report_is_written_as_html_pdf_and_json(model, rng, tmp_path):
    x = rng.standard_normal((260, 2))
    report = twistflow.check_observation(
        model, simulate(x[0], rng), simulate, (x, simulate(x, rng))
    )
    parsed = json.loads(report.to_json())
    assert (parsed["verdict"], parsed["nearby"]["pairs"]) == ("fits", 200)
    assert parsed["variables"]["$offset"]["median"] == pytest.approx(x[0, 1], abs=0.03)
    distance = np.linalg.norm(x - x[0], axis=1)
    kept = np.linalg.norm(report.nearby.samples.pairs.x - x[0], axis=1)
    assert kept.max() == pytest.approx(np.sort(distance)[199], rel=0.1)
    report.save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;amount" in page
    assert "<b>" not in page
    assert page.count("data:image/png") == 4
    report.save(tmp_path / "figure.pdf")
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")


def test_replicates_keep_the_covariates(rng):
    def simulate_given_covariates(x, rng, dose, times):
        return {"level": rng.normal(x * dose * (1 + times), 0.1)}

    def simulate_with_covariates(x, rng):
        covariates = {"dose": rng.uniform(1, 3), "times": np.arange(8) / 8 + rng.uniform(0, 0.1, 8)}
        return simulate_given_covariates(x, rng, **covariates) | covariates

    x = rng.uniform(1, 2, 600)
    ys = [simulate_with_covariates(one, rng) for one in x]
    model = fit(x, {name: np.array([y[name] for y in ys]) for name in ys[0]}, steps=60)
    y = simulate_with_covariates(1.5, rng)
    y["level"][3] += 1.5  # far less than another dose would change it
    for simulator, source in (
        (simulate_given_covariates, "simulator"),
        (simulate_with_covariates, "learned likelihood"),
    ):
        report = twistflow.check_observation(model, y, simulator, replicates=399)
        assert (report.source, report.at_fault[0]) == (source, "level[3]")
        assert ("was not used" in report.advice) == (simulator is simulate_with_covariates)
        assert [part.space.label for part in report.comparisons] == ["level"]
        assert report.positions["times"] == pytest.approx(y["times"])
    with pytest.raises(twistflow.InputError, match="positions must"):
        twistflow.check_observation(model, y, positions=np.arange(5))


def test_a_covariate_or_a_flag_in_trials_raises_no_alarm(rng):
    x, dose = rng.normal(size=(600, 1)), rng.uniform(-1, 1, (600, 12))
    level = rng.normal(x + 2 * dose, 0.5)
    y = np.stack([dose, level, rng.random(dose.shape) < 0.5 + 0.45 * np.tanh(x)], axis=2)
    model = fit(x[10:], y[10:], {"y_axes": "sv"}, steps=60)
    reports = [twistflow.check_observation(model, one, replicates=399) for one in y[:10]]
    assert sum(report.verdict == "fits" for report in reports) >= 9


def test_bad_input_is_named(model):
    y = BASIS[0]
    for arguments, cause in (
        ((np.stack([y, y]), simulate), "one observation"),
        ((y, lambda x: x), r"\(x, rng\)"),
        ((y, lambda x, rng: x), "must return one y"),
        ((y, lambda x, rng: y * np.nan), "Only 0 of 999"),
        ((y, simulate, y), "tuple"),
    ):
        with pytest.raises(twistflow.InputError, match=cause):
            twistflow.check_observation(model, *arguments)


def test_the_sample_command_writes_the_page(model, run, rng):
    model.save("model.safetensors")
    x = rng.standard_normal((60, 2))
    np.savez("test.npz", x=x, y=simulate(x, rng))
    np.save("y.npy", simulate(x[0], rng) + (np.arange(100) == 40))
    line = "sample model.safetensors y.npy -o draws.npy -n 10 --seed 0 --pairs test.npz"
    assert "--report" in run(line, fails=True).err
    output = run(f"{line} --report page.html").out
    assert "does not fit" in output
    assert "y[40] is" in output
    assert "60 test pairs" in Path("page.html").read_text(encoding="utf-8")
    assert np.load("draws.npy").shape == (10, 2)


@pytest.mark.parametrize("use_simulator", [False, True])
def test_fixed_covariates_in_trials_with_gaps_are_not_tested(use_simulator, rng):
    def simulate_visits(x, rng, time, dose):
        return {"level": rng.normal(x[0] + 2 * time + dose, 0.3)}

    x, time = rng.normal(size=(605, 1)), rng.uniform(0, 1, (605, 10))
    dose = time + rng.uniform(0, 1, time.shape)
    level = rng.normal(x + 2 * time + dose, 0.3)
    y = np.stack([time, dose, np.where(rng.random(time.shape) < 0.2, np.nan, level)], axis=2)
    config = {"y_axes": "sv", "y_names": ["time", "dose", "level"], "missing": True}
    model = fit(x[5:], y[5:], config, steps=0)
    simulator = simulate_visits if use_simulator else None
    for observed in y[:5]:
        report = twistflow.check_observation(model, observed, simulator, replicates=199)
        assert report.at_fault == []
        assert report.source == ("simulator" if use_simulator else "learned likelihood")


def test_simulator_is_seeded_and_its_failures_are_omitted(model, rng):
    def simulate_unreliably(x, rng):
        if rng.random() < 0.1:
            raise ValueError("no convergence")
        return x @ BASIS + observations.NOISE * torch.randn(BASIS.shape[1]).numpy()

    y, reports = simulate(np.zeros(2), rng), []
    for _ in range(2):
        with pytest.warns(UserWarning, match="of 199 calls, first with ValueError: no convergence"):
            reports.append(
                twistflow.check_observation(model, y, simulate_unreliably, replicates=199)
            )
    assert reports[0].replicates == pytest.approx(179, abs=15)
    assert np.array_equal(*(report.comparisons[0].values for report in reports))
    with pytest.raises(twistflow.InputError, match="199 of 199 calls, first with ZeroDivision"):
        twistflow.check_observation(model, y, lambda x, rng: 1 / 0, replicates=199)


def test_rounding_of_fixed_covariates_is_not_a_discrepancy(rng):
    trials = rng.standard_normal((200, 10, 3))
    trials[1:, :, :2] = trials[0, :, :2].astype(np.float32)
    probability, discrepancies = run_test(trials, "sv")
    assert probability > 0.005
    assert discrepancies == []


def test_entry_of_pure_noise_does_not_disable_the_simulator(rng):
    def simulate_ramp(x, rng):
        return rng.normal(x * np.arange(4), 0.3)

    x = rng.standard_normal((500, 1))
    model = fit(x, simulate_ramp(x, rng), steps=0)
    report = twistflow.check_observation(model, np.arange(4.0), simulate_ramp, replicates=199)
    assert report.source == "simulator"
