"""The likelihood's density, pooling, a new prior and the mode, against closed forms."""

import pickle
from pathlib import Path

import arviz
import numpy as np
import pytest
import torch
from conftest import fit
from scipy import stats

import twistflow
from twistflow.posterior.samplers import mixture

NOISE = 0.5


def simulate(x, rng):
    """`level` is standard normal, and `scale` is log-uniform over four decades."""
    return rng.normal(np.stack([x["level"], np.log(x["scale"])], axis=-1), NOISE)


def simulate_repeats(count, rng, level=0.5, scale=2.0):
    return simulate({"level": np.full(count, level), "scale": np.full(count, scale)}, rng)


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(1)
    x = {"level": rng.standard_normal(4000), "scale": 10 ** rng.uniform(-2, 2, 4000)}
    return fit(x, simulate(x, rng), bounds={"scale": (0.01, 100)}, steps=100)


def test_the_likelihood_and_its_gradient(model):
    y, level, scale = np.array([0.3, 1.0]), np.array([-0.2, 0.4, 0.9]), np.array([1.5, 3.0, 5.0])
    x = {"level": torch.tensor(level), "scale": torch.tensor(scale)}
    actual = model.likelihood({name: part.requires_grad_() for name, part in x.items()}).log_prob(y)
    mean = np.c_[level, np.log(scale)]
    assert actual.tolist() == pytest.approx(stats.norm.logpdf(y, mean, NOISE).sum(axis=1), abs=0.25)
    actual.sum().backward()
    slopes = np.c_[x["level"].grad, x["scale"].grad * x["scale"].detach()]
    assert slopes == pytest.approx((y - mean) / NOISE**2, rel=0.25, abs=0.25)
    both = model.likelihood({"level": level[:, None], "scale": scale[:, None]}).log_prob([y, -y])
    assert both[:, 0] == pytest.approx(actual.tolist(), abs=1e-4)
    assert model.likelihood(x).sample(5).shape == (3, 5, 2)


def test_gradients_are_finite_at_and_beyond_a_bound(model):
    scale = torch.tensor([0.01, 100.0, -1.0, 500.0], dtype=torch.float64, requires_grad=True)
    actual = model.likelihood({"level": torch.zeros(4), "scale": scale}).log_prob(np.zeros(2))
    assert actual.isfinite().tolist() == [True, True, False, False]
    actual.sum().backward()
    assert scale.grad.isfinite().all()


@pytest.mark.parametrize("count", [2, 30, 500])
def test_pooling_gives_the_conjugate_posterior_or_covers_it(model, count, rng):
    ys, precision = simulate_repeats(count, rng), 1 + count / NOISE**2
    exact = stats.norm(ys[:, 0].sum() / NOISE**2 / precision, precision**-0.5)
    pooled = model.pool(ys)
    draws = pooled.sample(2000, seed=0)["level"]
    claimed_error = (pooled.widening - 1) ** 0.5 * exact.std()
    assert draws.mean() == pytest.approx(exact.mean(), abs=2 * claimed_error + 0.1 * exact.std())
    assert draws.std() / exact.std() == pytest.approx(pooled.widening**0.5, rel=0.12)
    assert (pooled.widening < 1.3**2) == (count < 500)


def test_the_pooled_density_is_normalised(model, rng):
    pooled = model.pool(simulate_repeats(10, rng))
    level, scale = np.meshgrid(np.linspace(-0.5, 1.5, 41), np.linspace(0.5, 4.5, 41))
    density = np.exp(pooled.log_prob({"level": level, "scale": scale}))
    assert density.sum() * 0.05 * 0.1 == pytest.approx(1, abs=0.05)
    assert pooled.mode()["level"] == pytest.approx(level.flat[density.argmax()], abs=0.05)


def test_pooling_reports_conflicting_and_unfamiliar_observations(model, rng):
    with pytest.warns(UserWarning, match="do not agree.*Row 9"):
        model.pool(
            np.r_[simulate_repeats(9, rng, level=-1), simulate_repeats(1, rng, level=2, scale=0.05)]
        )
    with pytest.raises(twistflow.InputError, match="5 of these 5"):
        model.pool(simulate_repeats(5, rng, level=9))
    with pytest.raises(twistflow.InputError, match="a batch"):
        model.pool(np.zeros(2))


@pytest.mark.parametrize(("mean", "sd"), [(1.0, 0.3), (0.5, 0.002)])
def test_a_new_prior_gives_the_conjugate_posterior(model, mean, sd):
    prior = {"scale": stats.lognorm(0.7), "level": stats.norm(mean, sd)}
    draws = model.posterior(np.array([0.4, 0.5]), prior=prior).sample(4000, seed=0)
    for actual, y, (center, width) in (
        (draws["level"], 0.4, (mean, sd)),
        (np.log(draws["scale"]), 0.5, (0, 0.7)),
    ):
        variance = 1 / (width**-2 + NOISE**-2)
        exact = variance * (center / width**2 + y / NOISE**2)
        assert actual.mean() == pytest.approx(exact, abs=0.15 * variance**0.5)
        assert actual.std() == pytest.approx(variance**0.5, rel=0.1)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_posterior_beyond_the_pairs_is_rejected(model):
    for prior, y, cause in (
        ([stats.norm(4, 1), stats.lognorm(0.7)], [3.5, 0], "beyond the training pairs.*'level'"),
        ([stats.norm(), stats.uniform(50, 100)], [0, 4.5], "beyond the training pairs.*'scale'"),
        (stats.norm(), [0, 0], "2 values"),
        ({"level": stats.norm(), "size": stats.lognorm(0.7)}, [0, 0], "scale"),
    ):
        with pytest.raises(twistflow.InputError, match=cause):
            model.posterior(np.array(y, dtype=float), prior=prior)


def test_trials_and_their_number_both_count(rng):
    def simulate_events(x):
        return [rng.normal(mean, 1, rng.poisson(rate)) for rate, mean in x]

    x = np.c_[rng.uniform(5, 25, 1000), rng.standard_normal(1000)]
    model, ys = fit(x, simulate_events(x), steps=0), simulate_events([[12, 0.5]] * 8)
    trials = np.concatenate(ys)
    draws = model.pool(ys).sample(2000, seed=0)
    exact = np.array([len(trials) ** 0.5 / 8, len(trials) ** -0.5])
    assert (draws.mean(axis=0) - [len(trials) / 8, trials.mean()]) / exact == pytest.approx(
        0, abs=1
    )
    assert draws.std(axis=0) / exact == pytest.approx(1.1, abs=0.3)
    point = torch.tensor([12.0, -0.5], requires_grad=True)
    model.likelihood(point).log_prob(trials[:12]).backward()
    assert float(point.grad[1]) == pytest.approx((trials[:12] + 0.5).sum(), rel=0.3)


def test_the_mode_the_frame_and_arviz(linear_model):
    y = np.array([[1.0, -1.0], [-0.5, 2.0]])
    posterior = linear_model.posterior(y)
    frame = posterior.summary(2000).to_frame()
    assert frame.index.tolist() == [(row, name) for row in (0, 1) for name in "abc"]
    mean, sd = (frame[column].to_numpy().reshape(2, 3) for column in ("mean", "sd"))
    assert (posterior.mode() - mean) / sd == pytest.approx(0, abs=0.25)
    table = arviz.summary(linear_model.posterior(y[1]).to_arviz(2000), kind="stats", round_to=6)
    assert (table["mean"].to_numpy(float) - mean[1]) / sd[1] == pytest.approx(0, abs=0.12)


def test_the_command_pools_under_a_new_prior(model, run, rng):
    model.save("model.safetensors")
    np.save("ys.npy", ys := simulate_repeats(4, rng))
    Path("belief.py").write_text(
        "from scipy import stats\np = [stats.norm(0, 0.25), stats.lognorm(1)]"
    )
    run("sample model.safetensors ys.npy --pool --prior belief.py:p -o draws.npz --seed 0")
    draws = np.load("draws.npz")["level"]
    assert draws.shape == (1000,)
    assert draws.mean() == pytest.approx(ys[:, 0].mean() / 2, abs=0.05)


def test_pooled_and_new_prior_posteriors_can_be_pickled(model, rng):
    prior = {"level": stats.norm(1, 0.3), "scale": stats.lognorm(0.7)}
    ys = simulate_repeats(5, rng)
    for posterior in (
        model.pool(ys),
        model.pool(ys, prior=prior),
        model.posterior(ys[0], prior=prior),
    ):
        restored, draws = pickle.loads(pickle.dumps(posterior)), posterior.sample(20, seed=0)
        assert np.array_equal(restored.sample(20, seed=0)["level"], draws["level"])
        assert np.array_equal(restored.log_prob(draws), posterior.log_prob(draws))


def test_a_costly_pool_takes_few_evaluations_and_draws_the_same(model, rng, monkeypatch):
    ys, counts = simulate_repeats(100, rng), []
    expected = model.pool(ys).sample(4000, seed=0)["level"]
    evaluate = mixture.PosteriorTarget.compute_log_likelihood

    def count_evaluations(target, rows):
        counts.append(len(rows) * len(target.observations) / len(ys))
        return evaluate(target, rows)

    monkeypatch.setattr(mixture.PosteriorTarget, "compute_log_likelihood", count_evaluations)
    monkeypatch.setattr(mixture, "MAX_SWEEP_EVALUATIONS", 400 * ys.size)
    actual = model.pool(ys).sample(4000, seed=0)["level"]
    assert sum(counts) < 8000
    assert actual.mean() == pytest.approx(expected.mean(), abs=0.2 * expected.std())
    assert actual.std() == pytest.approx(expected.std(), rel=0.15)


def test_pooling_seven_periodic_variables_is_refused(rng):
    x = rng.uniform(0, 1, (100, 7))
    y = rng.normal(np.sin(2 * np.pi * x), 0.3)
    model = fit(x, y, {"periodic": list(range(7))}, bounds=(0, 1), steps=0)
    with pytest.raises(twistflow.InputError, match="pool takes at most 6 periodic"):
        model.pool(y[:3])
