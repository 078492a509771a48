"""Unknowns that are discrete, mixed or periodic, and the prior's edges, against closed forms."""

import numpy as np
import pytest
import torch
from conftest import fit, fit_flow
from scipy import special, stats

import twistflow
from twistflow.data.grouping import group_equal_rows

SMALL = {"width": 32, "blocks": 2, "batch_size": 248}


def save_and_load(model, directory):
    model.save(directory / "model")
    return twistflow.load(directory / "model", device="cpu")


def test_counts_are_drawn_whole_with_their_probabilities(rng, tmp_path):
    x, counts = rng.poisson(2, 5000), np.arange(12)
    model = save_and_load(fit_flow(x, rng.normal(x, 1), SMALL, steps=300), tmp_path)
    posterior = model.posterior(0.5)
    expected = special.softmax(stats.poisson(2).logpmf(counts) + stats.norm(counts).logpdf(0.5))
    frequencies = (posterior.sample(32_000, seed=0)[:, None] == counts).mean(axis=0)
    assert frequencies.sum() == pytest.approx(1)
    assert frequencies == pytest.approx(expected, abs=0.05)
    assert np.exp(posterior.log_prob(counts)) == pytest.approx(frequencies, abs=0.02)
    assert posterior.log_prob([-1, 0.5]).tolist() == [-np.inf] * 2


@pytest.mark.parametrize("slab", [stats.norm(), stats.halfnorm()], ids=["inside", "on a bound"])
def test_an_absent_effect_keeps_its_probability(rng, slab):
    x = slab.rvs(6000, random_state=rng) * rng.integers(2, size=6000)
    posterior = fit_flow(x, rng.normal(x, 0.5), SMALL, steps=300).posterior(0.7)
    grid, likelihood = (np.arange(-400, 400) + 0.5) / 100, stats.norm(0.7, 0.5)
    evidence = likelihood.pdf(0), slab.pdf(grid) @ likelihood.pdf(grid) / 100
    absent = posterior.summary().probabilities["x"][0]
    assert absent == pytest.approx(evidence[0] / sum(evidence), abs=0.05)
    assert np.exp(posterior.log_prob(0)) == pytest.approx(absent, abs=0.025)
    assert np.exp(posterior.log_prob(grid)).sum() / 100 == pytest.approx(1 - absent, abs=0.025)
    refined = posterior.refine(
        lambda x: np.where(x == 0, 0, slab.logpdf(x)) + likelihood.logpdf(x), 100, seed=0
    )
    assert refined.log_evidence == pytest.approx(np.log(sum(evidence)), abs=0.04)


def test_categories_get_probabilities(rng, tmp_path):
    labels, means, index = (
        np.float32([-3, 0.1, 40]),
        np.array([0, 2, 1]),
        rng.integers(3, size=6000),
    )
    x = {"model": labels[index], "level": rng.normal(size=6000)}
    y = rng.normal(np.column_stack([means[index], x["level"]]), 1)
    model = save_and_load(fit_flow(x, y, {"categorical": ["model"]}, steps=600), tmp_path)
    posterior, expected = model.posterior([0.4, 0]), special.softmax(stats.norm(means).logpdf(0.4))
    summary = posterior.summary()
    assert list(summary["model"]) == labels.tolist()
    assert list(summary["model"].values()) == pytest.approx(expected, abs=0.05)
    assert f"P(model = 40) = {summary['model'][40]:.3f}" in str(summary)
    actual = posterior.log_prob({"model": [-3, 0.1, 40, 1], "level": np.zeros(4)})
    assert np.exp(actual) / stats.norm(0, 0.5**0.5).pdf(0) == pytest.approx(
        [*expected, 0], abs=0.07
    )


def test_an_angle_wraps(rng, tmp_path):
    x = rng.uniform(-180, 180, 3000)  # half of these lie outside the bounds
    y = rng.normal(np.column_stack([np.cos(np.radians(x)), np.sin(np.radians(x))]), 0.3)
    model = save_and_load(fit(x, y, SMALL | {"periodic": [0]}, bounds=(0, 360), steps=40), tmp_path)
    posterior, grid = model.posterior([1, 0]), np.arange(0.5, 360)
    draws, summary = posterior.sample(2000, seed=0), posterior.summary()["x"]
    assert 0 <= draws.min() < 1 < 359 < draws.max() <= 360
    assert min(summary["mean"], 360 - summary["mean"]) < 6
    assert (summary["5%"], summary["95%"]) == pytest.approx((331, 29), abs=6)
    density = np.exp(posterior.log_prob(grid))
    assert density.sum() == pytest.approx(1, abs=0.03)
    assert np.exp(posterior.log_prob(grid - 720)) == pytest.approx(density, abs=1e-5)
    with pytest.raises(twistflow.InputError, match="must span one period"):
        fit(x, y, {"periodic": [0]})


@pytest.mark.parametrize(
    ("prior", "sign", "limits"),
    [
        (stats.gamma(2), 1, (0, np.inf)),
        (stats.gamma(2), -1, (-np.inf, 0)),
        (stats.beta(2, 4), 1, (0, 1)),
        (stats.beta(0.5, 0.5), 1, (0, 1)),
        (stats.beta(0.3, 0.3), 1, (0, 1)),
        (stats.norm(8), 1, (-np.inf, np.inf)),
        (stats.norm(0.5, 0.05), 1, (-np.inf, np.inf)),
    ],
)
def test_a_sign_or_a_fraction_that_all_pairs_keep_is_kept(rng, prior, sign, limits):
    x = sign * prior.rvs(2000, random_state=rng)
    assert tuple(fit(x, rng.normal(x), steps=0).x.limits[:, 0].tolist()) == limits


def test_draws_keep_within_edges_that_fit_reports(rng, capsys):
    x = {"a": rng.uniform(-np.pi, np.pi, 3000), "b": rng.random(3000)}
    y = rng.normal(np.column_stack([x["a"], x["b"]]), 0.5)
    model = fit(x, y, bounds={"b": (None, None)}, steps=0, progress=True)
    draws = model.posterior([3.0, 1.0]).sample(2000, seed=0)
    assert 3.13 < draws["a"].max() < 3.16
    assert draws["b"].max() > 1
    assert "is bounded, so draws have 'a' in [-3.1" in " ".join(
        "".join(capsys.readouterr()).split()
    )


def test_equal_x_are_one_group_unless_x_is_discrete(rng):
    for source in (rng.normal(size=(50, 1)), rng.integers(256, size=(50, 9)), rng.random((5, 900))):
        assert group_equal_rows(np.tile(source, (20, 1))).tolist() == 20 * [*range(len(source))]
    spike = rng.normal(size=(2000, 2)) * rng.integers(2, size=(2000, 2))
    counts, one_hot = rng.poisson(30, (2000, 2)), np.eye(30)[rng.integers(30, size=2000)]
    for x in (spike, counts, one_hot, rng.choice([0.1, 0.25, 7], (2000, 1))):
        assert len(set(group_equal_rows(x))) == 2000


def test_log_prob_of_a_field_leaves_out_its_constant_cells(rng):
    x = rng.normal(size=(3000, 4, 4))
    x[:, 0] = 2.0
    y = rng.normal(x, 1)
    posterior = fit(x[5:], y[5:], {"width": 8}, validation=(x[:5], y[:5]), steps=4).posterior(
        y[:5], twist=0
    )
    expected = stats.norm(y[:5, 1:] / 2, 0.5**0.5).logpdf(x[:5, 1:]).sum(axis=(1, 2))
    assert posterior.log_prob(x[:5]) == pytest.approx(expected, abs=0.7)


@pytest.mark.filterwarnings("ignore:The weights are degenerate")
def test_refine_keeps_its_chunks_within_memory(linear_model, monkeypatch):
    monkeypatch.setattr("twistflow.posterior.refinement.MAX_MEMORY_BYTES", 2**23)
    monkeypatch.setattr("twistflow.nn.mlp.MLP.is_idle", False)
    saved, peaks = [], []
    posterior = linear_model.posterior([0.0, 0.0], steps=12)

    def log_joint(x):
        peaks.append(sum(saved))
        saved.clear()
        return -(x**2).sum(axis=1)

    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.nbytes) or t, lambda t: t
    ):
        posterior.refine(log_joint, 100, seed=0)
    assert 2**22 < max(peaks) < 1.5 * 2**23
