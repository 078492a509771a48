"""Groups of subjects, against exact posteriors and through the commands."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import fit
from scipy import stats

import twistflow

pytestmark = pytest.mark.filterwarnings("ignore::twistflow.UnfamiliarObservationWarning")
AXES = {"x_axes": {"effect": "s"}, "y_axes": {"trials": "ss", "age": "s"}}


def simulate_study(rng, group_count=None):
    """effect ~ N(mean + age, 1), and each of 1 to 4 trials ~ N(effect, 1), for mean ~ N(0, 1)."""
    mean, age = rng.normal(), rng.normal(size=group_count or rng.integers(3, 9))
    effect = rng.normal(mean + age)
    trials = [rng.normal(one, 1, rng.integers(1, 5)) for one in effect]
    return {"mean": mean, "effect": effect}, {"trials": trials, "age": age}


def simulate_studies(count, rng):
    studies = [simulate_study(rng) for _ in range(count)]
    return [
        {name: [one[name] for one in side] for name in side[0]}
        for side in zip(*studies, strict=True)
    ]


def compute_exact_posterior(y):
    """Return the Gaussian of the mean and then each effect."""
    sizes, count = [len(one) for one in y["trials"]], len(y["age"])
    prior_precision = np.linalg.inv(1 + np.diag([0, *[1] * count]))
    covariance = np.linalg.inv(prior_precision + np.diag([0, *sizes]))
    shift = prior_precision @ np.r_[0, y["age"]] + np.r_[0, list(map(sum, y["trials"]))]
    return stats.multivariate_normal(covariance @ shift, covariance)


@pytest.fixture(scope="module")
def model():
    return fit(*simulate_studies(1500, np.random.default_rng(1)), AXES | {"width": 16}, steps=60)


@pytest.mark.parametrize("group_count", [4, 12])
def test_joint_draws_and_densities_match_the_exact_posterior(model, group_count, rng):
    y = simulate_study(rng, group_count)[1]
    posterior, exact = model.posterior(y), compute_exact_posterior(y)
    draws = posterior.sample(2000, seed=0)
    rows, sd = np.c_[draws["mean"], draws["effect"]], np.sqrt(np.diag(exact.cov))
    assert rows.std(axis=0) == pytest.approx(sd, rel=0.25)
    assert np.abs((rows.mean(axis=0) - exact.mean) / sd).max() < 0.5
    assert np.corrcoef(rows.T)[0, 1:].mean() == pytest.approx(
        (exact.cov / np.outer(sd, sd))[0, 1:].mean(), abs=0.06
    )
    log_probs = posterior.log_prob({name: part[:100] for name, part in draws.items()})
    assert log_probs.mean() == pytest.approx(exact.logpdf(rows[:100]).mean(), abs=0.6)
    assert posterior.summary(2000)["effect[1]"]["mean"] == pytest.approx(rows[:, 2].mean())


def test_a_batch_pads_the_effects_and_a_saved_model_repeats_them(model, rng, tmp_path):
    y = [simulate_study(rng, count)[1] for count in (2, 3)]
    effects = model.posterior(y).sample(5, seed=0)["effect"]
    assert np.isnan(effects).any(axis=1).tolist() == [[False, False, True], [False] * 3]
    model.save(tmp_path / "model")
    again = twistflow.load(tmp_path / "model").posterior(y).sample(5, seed=0)["effect"]
    assert np.array_equal(effects, again, equal_nan=True)


def test_check_tests_the_effects_too(model, rng):
    x, y = simulate_studies(150, rng)
    statistics = twistflow.check(model, x, y, draws=19).statistics
    assert statistics["effect"]["coverage_90"] == pytest.approx(0.9, abs=0.07)
    x["effect"] = [effect + 1 for effect in x["effect"]]
    assert "effect" in " ".join(twistflow.check(model, x, y, draws=19).at_fault)


def test_check_observation_gives_the_simulator_each_groups_effects(model, rng):
    y = simulate_study(rng, 8)[1]

    def simulate(x, rng, age):
        return {
            "trials": [
                rng.normal(one, 1, len(own))
                for one, own in zip(x["effect"], y["trials"], strict=True)
            ]
        }

    report = twistflow.check_observation(model, y, simulate, replicates=199)
    assert (report.verdict, report.source) == ("fits", "simulator")
    y["trials"][2] = np.array([9.0, -9.0])
    report = twistflow.check_observation(model, y, simulate, replicates=199)
    assert report.verdict == "does not fit"
    assert report.mask["trials"].any(axis=1).nonzero()[0].tolist() == [2]


def test_effects_that_do_not_match_the_groups_are_refused_before_training(rng):
    x, y = simulate_studies(30, rng)
    with pytest.raises(twistflow.InputError, match="for each group of y"):
        fit(x | {"effect": np.ones((30, 20))}, y, AXES)
    with pytest.raises(twistflow.InputError, match="Declare its groups"):
        fit(x, y["age"], {"x_axes": AXES["x_axes"]})
    for effect, groups in ((x["effect"], y["trials"]), (np.ones((30, 4)), np.ones((30, 4, 3)))):
        with pytest.raises(twistflow.InputError, match="'effect': 's'"):
            fit(x | {"effect": effect}, groups, {"y_axes": "ss"})


def test_a_long_table_with_a_subject_column_goes_through_the_commands(run, rng):
    def write_table(path, count):
        rows = [
            (study, f"P{subject}", x["mean"], x["effect"][subject], y["age"][subject], trial)
            for study, (x, y) in enumerate(simulate_study(rng, 3) for _ in range(count))
            for subject, trials in enumerate(y["trials"])
            for trial in trials
        ]
        table = pd.DataFrame(rows, columns=["study", "subject", "mean", "effect", "age", "trial"])
        table.sample(frac=1, random_state=0).to_csv(path, index=False)

    write_table("pairs.csv", 200)
    write_table("test.csv", 20)
    columns = "--x mean,effect --y age,trial --by study,subject"
    assert "y_axes='ssv'" in run(f"fit pairs.csv {columns} --steps 4 -o model.safetensors").err
    assert (
        "effect" in run("check model.safetensors test.csv --by study,subject --draws 9 --json").out
    )
    Path("real.csv").write_text("trial,subject,age\n2.5,Ann,0\n-2,Bo,0\n3,Ann,0\n")
    run("sample model.safetensors real.csv --by subject -n 100 -o draws.csv")
    draws = pd.read_csv("draws.csv")
    assert list(draws) == ["mean", "effect[Ann]", "effect[Bo]"]
    assert draws["effect[Ann]"].mean() > 1 > -0.3 > draws["effect[Bo]"].mean()
    assert "--by" in run("sample model.safetensors real.csv -o other.csv", fails=True).err


def test_a_simulator_of_groups_writes_a_pairs_file_that_fit_takes(run):
    Path("study.py").write_text(
        "def simulate(rng):\n"
        "    mean = rng.normal()\n"
        "    effect = rng.normal(mean, 1, rng.integers(2, 5))\n"
        "    y = [rng.normal(one, 1, rng.integers(1, 4)) for one in effect]\n"
        "    return {'mean': mean, 'effect': effect}, y\n"
    )
    run("simulate study:simulate -n 150 --x-axes effect=s --y-axes ss -o pairs.h5")
    assert "125 pairs" in run("fit pairs.h5 --steps 4 -o model.safetensors").err
    run("sample model.safetensors pairs.h5 -n 2 -o draws.npz")
    assert np.load("draws.npz")["effect"].shape == (150, 2, 4)
