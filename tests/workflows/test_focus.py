"""`focus`, against posteriors that are known in closed form or on a grid."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import fit, scalar_pairs
from scipy import stats

import twistflow
from twistflow.data.pairs import Pairs
from twistflow.data.priors import Prior
from twistflow.data.simulation.rounds import RoundJob
from twistflow.devices import create_generator
from twistflow.flow.methods import METHODS
from twistflow.posterior.samplers.mixture import PosteriorTarget
from twistflow.workflows.focusing import run as rounds
from twistflow.workflows.focusing.pair_buffer import PairBuffer
from twistflow.workflows.focusing.polynomial import PolynomialLikelihood
from twistflow.workflows.focusing.prior import FocusPrior
from twistflow.workflows.focusing.region import Region, Thinning
from twistflow.workflows.focusing.training import _describe_last_change
from twistflow.workflows.options import FitOptions

QUIET = {"device": "cpu", "progress": False}
MODULE = """
from pathlib import Path
from scipy import stats

prior = {"rate": stats.uniform(0, 4), "count": stats.poisson(3)}
calls = []


def simulator(x, rng):
    calls.append(x)
    if len(calls) == 150:
        raise KeyboardInterrupt
    return rng.normal([x["rate"], [*range(50)][x["count"]]], 0.1)
"""


class OrderedPrior:
    """Two sorted uniform variables, known only by a sampler."""

    def rvs(self, size, random_state):
        return np.sort(random_state.random((size, 2)))


class ExactLikelihood:
    """Stands in for a learned likelihood. `function` maps rows of x to their log likelihood."""

    def __init__(self, space, function):
        self.space, self.function = space, function

    def compute_pooled_log_prob(self, x, rows):
        return torch.from_numpy(self.function(self.space.decode(x)))


def fit_prior(distribution, rng, bounds=None):
    return FocusPrior.fit(Prior.from_distribution(distribution), bounds, twistflow.Config(), rng)


def narrow_region(region, log_likelihood):
    space = region.prior.space
    likelihood, log_prior = (
        ExactLikelihood(space, log_likelihood),
        region.compute_log_neighborhood_prior,
    )
    target = PosteriorTarget(log_prior, likelihood, space, np.zeros((1, 1)))
    return region.narrow(target, create_generator(0))


def test_two_modes_keep_the_weights_that_the_prior_gives_them(tmp_path):
    prior, grid = stats.norm(0.5, 1), np.linspace(-2, 2, 4001)
    exact = prior.pdf(grid) * stats.norm.pdf(1, grid**2, 0.05)
    exact /= exact.sum()
    options = {"simulations": 800, "batched": True, "steps": 150} | QUIET
    model = twistflow.focus(prior, lambda x, rng: rng.normal(x**2, 0.05), 1.0, **options)
    assert model.problem["focus"]["prior_share"] < 0.3

    model.save(tmp_path / "model.safetensors")
    model = twistflow.load(tmp_path / "model.safetensors", device="cpu")
    draws = model.posterior(1.0).sample(2000, seed=0)
    assert (draws > 0).mean() == pytest.approx(exact[grid > 0].sum(), abs=0.07)
    assert np.median(abs(abs(draws) - 1)) == pytest.approx(0.6745 * 0.025, rel=0.25)
    assert model.posterior(1.0).log_prob(1.0) == pytest.approx(np.log(exact[3000] * 1000), abs=0.4)
    with pytest.warns(twistflow.UnfamiliarObservationWarning):
        model.posterior(3.0)


def test_the_command_resumes_and_overwrites_nothing(run, monkeypatch):
    monkeypatch.setattr(RoundJob, "part_size", 8)
    Path("resumed.py").write_text(MODULE)
    Path("y.csv").write_text("1.5,2\n")
    Path("m.safetensors").write_text("mine")
    line = "focus resumed:prior resumed:simulator y.csv -n 200 --steps 4 -o m.safetensors"
    assert "--force" in run(line, fails=True).err
    assert Path("m.safetensors").read_text() == "mine"

    Path("m.safetensors").unlink()
    assert run(line, fails=True).code == 130
    assert "Resuming" in run(line).err
    assert 200 < len(sys.modules.pop("resumed").calls) < 215
    draws = twistflow.load("m.safetensors").posterior([1.5, 2]).sample(500, seed=0)
    assert draws["rate"].mean() == pytest.approx(1.5, abs=0.1)
    assert (draws["count"] == 2).mean() > 0.8
    (later,) = Path("m.rounds").glob("round-1-*.h5")
    assert "not drawn from the prior" in run(f"fit {later} -o other.safetensors", fails=True).err


def test_a_call_that_fails_keeps_its_simulations():
    with pytest.raises(twistflow.InputError, match=r"shape \(3,\)") as caught:
        twistflow.focus(stats.norm([0, 0]), lambda x, rng: rng.normal(x), np.zeros(3), **QUIET)
    directory = Path(caught.value.__notes__[0].split("'")[1])
    assert any(directory.glob("round-0-*.h5"))
    shutil.rmtree(directory)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prior": stats.norm}, "family of distributions"),
        ({"prior": stats.norm(np.zeros(300))}, "up to 256"),
        ({"simulator": lambda x: x}, r"must take \(x, rng\)"),
        ({"simulator": lambda x, rng: 1 / 0}, "ZeroDivisionError"),
        ({"y": np.nan}, "has nan"),
        ({"y": [0.0, 1.0]}, "one observation"),
        ({"simulations": 50}, "simulations"),
        ({"bounds": (0, 1)}, "bounds"),
        ({"workers": 2}, "top level of a module"),
        ({"folder": __file__}, "Cannot keep"),
    ],
)
def test_bad_input_is_refused(changes, message, tmp_path):
    given = {"prior": stats.norm(), "simulator": lambda x, rng: rng.normal(x), "y": 0.0}
    with pytest.raises(twistflow.InputError, match=message):
        twistflow.focus(**given | {"folder": tmp_path} | QUIET | changes)


def test_regions_reach_a_sharp_posterior_of_bounded_and_integer_variables(rng):
    def log_likelihood(rows):  # exponential in each bounded variable, and halving the Poisson mean
        return -30 * rows[:, :3].sum(axis=1) - np.log(2) * rows[:, 3]

    region = Region.from_prior(fit_prior([stats.uniform(np.zeros(3), 1), stats.poisson(4)], rng))
    for _ in range(3):
        region, draws = narrow_region(region, log_likelihood)
    assert region.temperature == 1
    assert draws[:, :3].mean() == pytest.approx(1 / 30, rel=0.1)
    assert draws[:, 3].mean() == pytest.approx(2, abs=0.15)


def test_a_region_of_a_sampled_prior_keeps_its_constraint_and_knows_its_mass(rng):
    prior = fit_prior(OrderedPrior(), rng, bounds=([0, 0], [1, 1]))
    region = Region.from_prior(prior)
    for _ in range(3):
        region, draws = narrow_region(region, lambda x: -(((x - 0.5) / 0.004) ** 2).sum(axis=1) / 2)
    rows = region.sample(2000, create_generator(0))
    assert (rows[:, 0] <= rows[:, 1]).all()
    assert (draws[:, 1] - draws[:, 0]).mean() == pytest.approx(0.008 / np.pi**0.5, rel=0.2)
    acceptance = region.compute_log_acceptance(prior.sample(200_000, create_generator(0))).exp()
    assert np.exp(region.log_mass) == pytest.approx(float(acceptance.mean()), rel=0.3)


def test_thinned_rounds_follow_the_prior_where_their_regions_differ(rng):
    regions = [Region.from_prior(fit_prior(stats.uniform(-5, 10), rng))]
    for center in (-0.5, 0.3):
        region, draws = narrow_region(regions[-1], lambda x, c=center: -16 * (x[:, 0] - c) ** 2)
        regions.append(region)
    x = np.vstack([region.sample(16_000, create_generator(0)) for region in regions])
    thinning = Thinning(regions, [16_000] * 3).with_level_for(draws)
    acceptance = thinning.compute_log_acceptance(x).exp().numpy()
    pooled = np.histogram(x[:, 0], 3, (0.0, 0.7))[0]
    kept = np.histogram(x[:, 0], 3, (0.0, 0.7), weights=acceptance)[0]
    assert pooled.max() > 1.2 * pooled.min()
    assert kept.max() < 1.15 * kept.min()


def test_given_pairs_count_as_the_priors_only_if_they_follow_it(rng):
    prior = fit_prior(stats.norm([0, 0]), rng)
    x = prior.source.sample(500, rng)
    buffers = [PairBuffer.from_batches(rows, x, rng) for rows in (x, 0.7 * x, x[:, [0, 0]])]
    assert [pairs.is_from_prior(prior, rng) for pairs in buffers] == [True, False, False]


@pytest.mark.parametrize(("drift", "expected_count"), [(0.0, 3000), (1.0, 10_000)])
def test_rounds_stop_early_only_once_two_agree(drift, expected_count, monkeypatch, rng):
    def fit_target(run, pairs):
        center, space = drift * len(run.regions) / 4, run.prior.space
        likelihood = ExactLikelihood(space, lambda x: -2 * (x[:, 0] - center) ** 2)
        return PosteriorTarget(run.prior.log_prob, likelihood, space, np.zeros((1, 1)))

    def simulate(x, name, seed, is_focused):
        counts.append(len(x))
        return rounds.RoundResult(x, x, 0, "")

    monkeypatch.setattr(rounds.FocusRun, "_fit_target", fit_target)
    monkeypatch.setattr(FitOptions, "step_scale", 1.0)
    options = FitOptions(
        method=METHODS["auto"], device=torch.device("cpu"), config=twistflow.Config()
    )
    counts = []
    rounds.FocusRun(fit_prior(stats.norm(), rng), options, rng).run_rounds(
        simulate, 10_000, 0.0, None
    )
    assert sum(counts) == expected_count


@pytest.fixture(scope="module")
def scalar_model():
    return fit(*scalar_pairs(1000, noise=0.02), steps=0)


def test_an_initial_model_replaces_the_round_of_the_prior(scalar_model, rng):
    def simulate(x, name, seed, is_focused):
        batches.append(x)
        if is_focused:
            raise StopIteration
        return rounds.RoundResult(x, x, 0, "")

    batches = []
    options = FitOptions(
        method=METHODS["auto"], device=torch.device("cpu"), config=twistflow.Config()
    )
    run = rounds.FocusRun(fit_prior(stats.norm(), rng), options, rng, scalar_model)
    with pytest.raises(StopIteration):
        run.run_rounds(simulate, 2000, 1.0, None)
    assert [len(x) for x in batches] == [rounds.TRIAL_SIZE, 200]
    assert batches[1] == pytest.approx(np.ones(200), abs=0.25)


@pytest.mark.parametrize(
    ("prior", "message"), [(stats.norm(0, 5), "outside the range"), (stats.norm([0, 0]), "shape")]
)
def test_an_initial_model_of_another_prior_is_refused(scalar_model, prior, message):
    with pytest.raises(twistflow.InputError, match=message):
        twistflow.focus(prior, lambda x, rng: x, 1.0, initial_model=scalar_model, **QUIET)


@pytest.mark.parametrize(
    ("shift", "scale", "expected_count"), [(0.2, 1.1, 0), (0.5, 1.0, 1), (0.0, 0.7, 1)]
)
def test_a_change_in_the_last_round_is_reported(scalar_model, shift, scale, expected_count, rng):
    previous = rng.standard_normal((2000, 1))
    messages = _describe_last_change(scalar_model.x, shift + scale * previous, previous)
    assert len(list(messages)) == expected_count


def test_a_stored_warning_is_repeated_after_loading(linear_model, tmp_path):
    problem = {"focus": {"warnings": ["The posterior may be truncated."]}}
    replace(linear_model, problem=problem).save(tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="may be truncated"):
        twistflow.load(tmp_path / "model.safetensors", device="cpu").posterior(np.zeros(2))


def test_a_polynomial_likelihood_finds_multiplicative_noise(rng):
    space, x = fit_prior(stats.norm(), rng).space, rng.normal(size=(3000, 1))
    y = np.column_stack([rng.lognormal(x[:, 0], 0.2), rng.normal(x[:, 0] ** 2, 0.5)])
    likelihood = PolynomialLikelihood.fit(space, Pairs(x, y, np.arange(len(x))))
    grid = np.linspace(0.1, 0.9, 5)
    actual = likelihood.log_prob(space.encode(grid[:, None])[None], np.array([[np.exp(0.5), 0.0]]))
    expected = -(((grid - 0.5) / 0.2) ** 2 + (grid**2 / 0.5) ** 2) / 2
    assert actual[0].numpy() == pytest.approx(expected, abs=0.3)
    draws = likelihood.sample(space.encode(np.full((2000, 1), 0.5)), y[:2000], create_generator(0))
    assert [np.log(draws[:, 0]).std(), draws[:, 1].mean()] == pytest.approx([0.2, 0.25], abs=0.05)
