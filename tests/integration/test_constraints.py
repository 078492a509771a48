"""Every route keeps a constraint, with the right density."""

import numpy as np
import pytest
from conftest import fit
from scipy import stats

import twistflow

NOISE_SD = 0.15
OBSERVED = np.array([0.7, 0.35, -0.05])
# The centres of equal cells of the simplex, each of area 1 / 80² in its first two variables.
CELLS = (np.argwhere(np.add.outer(range(80), range(80)) < 80) + 1 / 3) / 80
CELLS = np.vstack([CELLS, CELLS[CELLS.sum(axis=1) < 79 / 80] + 1 / 240])
GRID, CELL_AREA = np.column_stack([CELLS, 1 - CELLS.sum(axis=1)]), 0.5 / 80**2


def simulate(rng, count):
    x = rng.dirichlet([2, 2, 2], count)
    return x, rng.normal(x, NOISE_SD)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("simplex") / "model.safetensors"
    fit(*simulate(np.random.default_rng(0), 3000), steps=200).save(path)
    return twistflow.load(path, device="cpu")


def assert_posterior(posterior, concentration, observations):
    """Draws lie on the simplex, and they and `log_prob` match the exact posterior."""
    log_likelihood = stats.norm(GRID[:, None], NOISE_SD).logpdf(observations).sum(axis=(1, 2))
    exact = np.exp(stats.dirichlet(concentration).logpdf(GRID.T) + log_likelihood)
    exact /= exact.sum()
    draws = posterior.sample(2000, seed=0)
    assert draws.min() >= 0
    assert draws.sum(axis=1) == pytest.approx(1, abs=1e-12)
    mean = exact @ GRID
    sd = np.sqrt(exact @ (GRID - mean) ** 2)
    assert (draws.mean(axis=0) - mean) / sd == pytest.approx(0, abs=0.35)
    assert draws.std(axis=0) / sd == pytest.approx(1, abs=0.2)
    masses = np.exp(posterior.log_prob(GRID)) * CELL_AREA
    assert masses.sum() == pytest.approx(1, abs=0.04)
    assert np.abs(masses - exact).sum() / 2 < 0.2
    assert posterior.log_prob([0.5, 0.3, 0.21]) == -np.inf


def test_the_posterior_keeps_a_simplex(model):
    assert_posterior(model.posterior(OBSERVED), [2, 2, 2], OBSERVED)


def test_a_new_prior_keeps_a_simplex(model):
    posterior = model.posterior(OBSERVED, prior=stats.dirichlet([3, 5, 3]))
    assert_posterior(posterior, [3, 5, 3], OBSERVED)


def test_pool_keeps_a_simplex(model, rng):
    observations = rng.normal([0.5, 0.4, 0.1], NOISE_SD, (4, 3))
    assert_posterior(model.pool(observations), [2, 2, 2], observations)


def test_a_distilled_model_keeps_a_simplex(model, rng):
    student = twistflow.distill(model, *simulate(rng, 2000), steps=100, progress=False)
    assert_posterior(student.posterior(OBSERVED), [2, 2, 2], OBSERVED)


def test_refine_gives_the_evidence_on_a_simplex(model):
    def compute_log_joint(x):
        log_likelihood = stats.norm(x, NOISE_SD).logpdf(OBSERVED).sum(axis=1)
        return stats.dirichlet([2, 2, 2]).logpdf(x.T) + log_likelihood

    refined = model.posterior(OBSERVED).refine(compute_log_joint, 200, seed=0)
    expected = np.log(np.exp(compute_log_joint(GRID)).sum() * CELL_AREA)
    assert refined.log_evidence == pytest.approx(expected, abs=0.05)


def test_fit_reports_an_order_and_draws_keep_it(rng, capsys):
    x = {"mean": np.sort(rng.normal(size=(2000, 3)))}
    model = fit(x, rng.normal(x["mean"], 0.5), steps=0, progress=True)
    assert "mean1 ≤ mean2, mean2 ≤ mean3" in " ".join("".join(capsys.readouterr()).split())
    posterior = model.posterior([0.3, 0.0, 0.1])
    assert np.diff(posterior.sample(2000, seed=0)["mean"]).min() >= 0
    assert posterior.log_prob({"mean": [0.1, 0.0, 0.3]}) == -np.inf


def test_draws_of_a_positive_image_are_positive(rng):
    x = np.exp(0.5 * rng.normal(size=(500, 4, 4)))
    y = rng.normal(x, 0.7)
    posterior = fit(x, y, {"width": 8}, steps=0).posterior(y[0], twist=0)
    assert posterior.sample(200, seed=0).min() > 0
    assert np.isfinite(posterior.log_prob(x[0]))
    assert posterior.log_prob(-x[0]) == -np.inf


@pytest.mark.filterwarnings("ignore::UserWarning")  # so few simulations are not accurate
def test_focus_keeps_a_simplex():
    focused = twistflow.focus(
        stats.dirichlet([2, 2, 2]),
        lambda x, rng: rng.normal(x, NOISE_SD),
        OBSERVED,
        simulations=600,
        steps=4,
        progress=False,
        device="cpu",
    )
    posterior = focused.posterior(OBSERVED)
    draws = posterior.sample(500, seed=0)
    assert draws.min() >= 0
    assert draws.sum(axis=1) == pytest.approx(1, abs=1e-12)
    assert np.exp(posterior.log_prob(GRID)).sum() * CELL_AREA == pytest.approx(1, abs=0.1)
