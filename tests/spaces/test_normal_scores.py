"""Normal scores of priors that lean against, fade before or pile up at a bound."""

import numpy as np
import pytest
import torch
from conftest import fit
from scipy import special, stats

import twistflow


@pytest.mark.parametrize(
    ("prior", "sign"),
    [
        (stats.loguniform(1, 20), 1),
        (stats.loguniform(1, 20), -1),
        (stats.expon(2, 3), 1),
        (stats.expon(2, 3), -1),
    ],
    ids=["falling", "rising", "from a low bound", "to a high bound"],
)
@pytest.mark.usefixtures("short_stages")
def test_a_prior_that_leans_against_a_bound_has_exact_normal_scores(rng, tmp_path, prior, sign):
    x = sign * prior.ppf((rng.permutation(2000) + 0.5) / 2000)
    bounds = sorted(sign * np.array(prior.support()))
    fit(x, rng.normal(size=2000), bounds=bounds, steps=0).save(tmp_path / "model")
    model = twistflow.load(tmp_path / "model")
    scores, encoded = model.conditioner.likelihood.scores, model.x.encode(x[:, None]).double()
    v, log_derivative = scores.forward(encoded.requires_grad_())
    exact = sign * special.ndtri(prior.cdf(sign * x))
    assert np.abs(v.detach().numpy()[:, 0] - exact).mean() < 0.05
    assert torch.allclose(torch.autograd.grad(v.sum(), encoded)[0][:, 0].log(), log_derivative)
    assert torch.allclose(scores.inverse(v), encoded)


@pytest.mark.usefixtures("short_stages")
def test_a_prior_that_fades_before_its_bound_gets_no_probit(rng):
    x = rng.lognormal(0, 0.4, 2000)
    model = fit(x, rng.normal(size=2000), bounds=(0, None), steps=0)
    assert not model.conditioner.likelihood.scores.boxed.any()


@pytest.mark.parametrize(("shape", "has_poles"), [(0.5, True), (1.0, False)])
@pytest.mark.usefixtures("short_stages")
def test_scores_are_standard_where_a_prior_piles_up_at_its_bounds(rng, shape, has_poles):
    x = rng.beta(shape, shape, 2000)
    model = fit(x, rng.normal(size=2000), bounds=(0, 1), steps=0)
    scores = model.conditioner.likelihood.scores
    assert (float(scores.scale) > 1) == has_poles
    assert float(scores.forward(model.x.encode(x[:, None]))[0].std()) == pytest.approx(1, abs=0.05)
