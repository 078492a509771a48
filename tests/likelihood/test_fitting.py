"""The learned likelihood and its Laplace approximation, against closed forms."""

import math
from functools import cache

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from scipy import special, stats

from twistflow.conditioning.laplace import approximate_posteriors
from twistflow.data.pairs import Pairs
from twistflow.likelihood.fitting import fit_likelihood
from twistflow.likelihood.scoring import ObservedLikelihood
from twistflow.spaces.build import create_space
from twistflow.storage.schema import pack, unpack
from twistflow.training.deadline import Budget

VALIDATION_COUNT = 200
TIMES = np.linspace(0, 1, 60)
DESIGN, NOISE, OFFSET = np.stack([TIMES, np.sin(6 * TIMES)]), 0.01, 1e9


class Fitted:
    """A likelihood with its first pairs, which it was not trained on. Results are in x's units."""

    def __init__(self, x, y, step_scale=0.05, axes=None, count=VALIDATION_COUNT):
        x_space, y_space = create_space("x", x), create_space("y", y, axes)
        rows = y_space.flatten(y)
        pairs = Pairs(x, rows, np.arange(len(x)))
        self.likelihood = fit_likelihood(
            x_space.fit(x),
            y_space.fit(rows),
            pairs[count:],
            pairs[:count],
            Budget(step_scale),
            np.random.default_rng(0),
        )
        self.x, self.rows = x[:count], rows[:count]
        self.encoded = self.likelihood.x_space.encode(self.x)

    def log_prob(self):
        return self.likelihood.log_prob(self.encoded[:, None], self.rows)[:, 0].numpy()

    def sample(self):
        return self.likelihood.sample(self.encoded, self.rows, torch.Generator().manual_seed(0))

    def approximate(self, rows, likelihood=None):
        """Return each posterior's mean and covariance, from a search that begins at the prior."""
        likelihood, size = likelihood or self.likelihood, self.x.shape[1]
        guess = torch.zeros(len(rows), size), torch.eye(size).expand(len(rows), -1, -1)
        mean, root, _, _ = approximate_posteriors(likelihood, rows, *guess)
        scale = (likelihood.x_space.scale * likelihood.scores.scale).numpy()
        covariance = (root @ root.mT).numpy() * scale * scale[:, None]
        return likelihood.x_space.decode(likelihood.scores.inverse(mean.double())), covariance


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@cache
def fit_line():
    x = sample_normal(1500, 2)
    return Fitted(x, OFFSET + x @ DESIGN + NOISE * sample_normal(1500, 60, seed=1), 0.02)


@cache
def fit_censored():
    """Three noisy readings of x, by a meter that shows only −1 to 0.5."""
    x = sample_normal(4000, 1)
    return Fitted(x, (x + 0.3 * sample_normal(4000, 3, seed=1)).clip(-1, 0.5), count=1000)


@pytest.mark.parametrize("is_kept", [TIMES >= 0, TIMES < 0.6], ids=["whole", "with a gap"])
def test_a_linear_problem_has_its_exact_posterior(is_kept):
    fitted, design = fit_line(), DESIGN[:, is_kept]
    expected_covariance = np.linalg.inv(design @ design.T / NOISE**2 + np.eye(2))
    expected = (fitted.rows[:, is_kept] - OFFSET) @ design.T @ expected_covariance / NOISE**2
    mean, covariance = fitted.approximate(np.where(is_kept, fitted.rows, np.nan))
    assert np.median(np.abs(mean - expected) / np.diag(expected_covariance) ** 0.5) < 0.2
    assert np.median(covariance, axis=0) == pytest.approx(expected_covariance, rel=0.15)


def test_the_density_is_in_the_units_of_y():
    x = sample_normal(1500, 1)
    y = np.exp(3 * x + np.arange(3) + 0.1 * sample_normal(1500, 3, seed=1))
    fitted = Fitted(x, y, 0.02)
    expected = stats.lognorm.logpdf(fitted.rows, 0.1, scale=np.exp(3 * fitted.x + np.arange(3)))
    assert abs(np.median(fitted.log_prob() - expected.sum(axis=1))) < 0.1


def test_many_draws_are_scored_as_one_is_and_have_gradients():
    fitted = fit_line()
    likelihood, rows = fitted.likelihood, fitted.rows[:5]
    draws = torch.tensor(fitted.x[:5, None] + NOISE * sample_normal(5, 7, 2), requires_grad=True)
    encoded = likelihood.x_space.encode_tensor(draws.flatten(0, 1)).view(5, 7, 2)
    together = likelihood.log_prob(encoded, rows)
    assert torch.allclose(together[:, 3:4], likelihood.log_prob(encoded[:, 3:4], rows), atol=0.02)
    expected = (rows[:, None] - OFFSET - draws.detach().numpy() @ DESIGN) @ DESIGN.T / NOISE**2
    gradient = torch.autograd.grad(together.sum(), draws)[0].numpy()
    assert np.linalg.norm(gradient - expected) < 0.2 * np.linalg.norm(expected)


def test_a_row_does_not_depend_on_its_batch_or_on_storage():
    fitted, tensors = fit_line(), {}
    stored = unpack(pack(fitted.likelihood, "a", tensors), load(save(tensors)))
    together, covariance = fitted.approximate(fitted.rows[:50])
    alone = fitted.approximate(fitted.rows[7:8], stored)[0]
    assert (np.abs(together[7] - alone[0]) / np.diag(covariance[7]) ** 0.5).max() < 0.02


def test_an_autoregression_has_its_exact_posterior():
    """The first channel is AR(1) with weight x / 4, and the second echoes it a step later."""
    x, y = sample_normal(1000, 1).clip(-3.9, 3.9), sample_normal(1000, 2, 100, seed=1)
    for t in range(1, 100):
        y[:, 0, t] += x[:, 0] / 4 * y[:, 0, t - 1]
        y[:, 1, t] += y[:, 0, t - 1] / 2
    fitted = Fitted(x, y, axes="ct")
    before, after = y[:VALIDATION_COUNT, 0, :-1] / 4, y[:VALIDATION_COUNT, 0, 1:]
    precision = np.square(before).sum(axis=1) + 1
    mean, covariance = fitted.approximate(fitted.rows)
    errors = (mean[:, 0] - (before * after).sum(axis=1) / precision) * precision**0.5
    assert np.median(np.abs(errors)) < 0.3
    assert np.median((covariance[:, 0, 0] * precision) ** 0.5) == pytest.approx(1, abs=0.15)


def test_volatility_follows_the_past():
    """ARCH(1), whose weight is a function of x."""
    x, y = sample_normal(1000, 1), sample_normal(1000, 50, seed=1)
    weight, variance = 0.8 * special.ndtr(x[:, 0]), np.ones((1000, 50))
    for t in range(1, 50):
        variance[:, t] += weight * y[:, t - 1] ** 2
        y[:, t] *= variance[:, t] ** 0.5
    expected = stats.norm.logpdf(y, scale=variance**0.5).sum(axis=1)[:VALIDATION_COUNT]
    independent = stats.norm.logpdf(y, scale=y.std(axis=1, keepdims=True)).sum(axis=1)
    assert expected.mean() - independent[:VALIDATION_COUNT].mean() > 1
    assert np.mean(expected - Fitted(x, y).log_prob()) < 0.3


def test_trials_from_a_mixture():
    x = sample_normal(1000, 1)
    signs = np.sign(sample_normal(1000, 40, seed=2))
    fitted = Fitted(x, 3 * signs + x * (signs > 0) + sample_normal(1000, 40, seed=1), axes="s")
    densities = stats.norm.pdf(fitted.rows, -3) + stats.norm.pdf(fitted.rows, 3 + fitted.x)
    assert np.mean(np.log(densities / 2).sum(axis=1) - fitted.log_prob()) < 0.3
    together = fitted.likelihood.compute_pooled_log_prob(fitted.encoded[:3], fitted.rows[:4])
    each = fitted.likelihood.log_prob(fitted.encoded[:3].expand(4, -1, -1), fitted.rows[:4])
    assert together.tolist() == pytest.approx(each.sum(dim=0).tolist(), abs=0.01)


def test_a_stationary_field_is_modelled_by_its_spectrum():
    x, frequencies = sample_normal(600, 1), np.hypot(*np.meshgrid(*[np.fft.fftfreq(8, 1 / 8)] * 2))
    amplitudes = (1 + frequencies) ** (-1 - 0.2 * x[:, :, None])
    noise = sample_normal(600, 8, 8, seed=1)
    fitted = Fitted(x, np.fft.ifft2(np.fft.fft2(noise) * amplitudes).real)
    expected = (stats.norm.logpdf(noise) - np.log(amplitudes)).sum(axis=(1, 2))
    assert np.mean(expected[:VALIDATION_COUNT] - fitted.log_prob()) < 0.5
    assert fitted.sample().std() == pytest.approx(fitted.rows.std(), rel=0.1)


def test_columns_that_help_only_beside_others_are_covariates():
    x, y = sample_normal(2000, 3), sample_normal(2000, 80, seed=1)
    y[:, 0] = x[:, 0] + y[:, 1] + 0.1 * y[:, 0]
    y[:, 2] = x[:, 1] * y[:, 3] + 0.1 * y[:, 2]
    y[:, 5] = np.tanh(x[:, 2]) * y[:, 4] + y[:, 5] / np.cosh(x[:, 2])
    y[:, 6] = 7
    fitted = Fitted(x, y, 0.1)
    is_covariate = fitted.likelihood.get_covariate_mask(80)
    assert np.flatnonzero(~is_covariate).tolist() == [0, 2, 5]
    assert fitted.likelihood.context_indices.tolist() == [1, 3, 4]
    assert (fitted.sample() == fitted.rows)[:, is_covariate].all()
    covariance = fitted.approximate(fitted.rows)[1]
    assert np.median(covariance[:, 0, 0] ** 0.5) == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize(
    "y", [np.ones((400, 3)), sample_normal(400, 50, seed=1)], ids=["flat", "noise"]
)
def test_an_uninformative_observation_leaves_the_prior(y):
    mean, covariance = Fitted(sample_normal(400, 2), y).approximate(y[:3])
    assert np.abs(mean).mean() < 0.3
    assert covariance.diagonal(0, 1, 2) ** 0.5 == pytest.approx(1, abs=0.1)


def test_a_censored_reading_has_the_probability_of_its_tail():
    fitted = fit_censored()
    scores = (fitted.rows - fitted.x) / 0.3
    sides = (fitted.rows == 0.5) * 1 - (fitted.rows == -1)
    inside = stats.norm.logpdf(scores) - math.log(0.3)
    expected = np.where(sides == 0, inside, special.log_ndtr(-sides * scores)).sum(axis=1)
    assert np.abs(fitted.log_prob() - expected).mean() < 0.2
    assert (fitted.sample().min(), fitted.sample().max()) == (-1, 0.5)


def test_the_score_is_the_gradient_and_the_information_its_variance():
    fitted = fit_censored()
    likelihood = fitted.likelihood
    v = likelihood.scores.forward(fitted.encoded)[0].requires_grad_()
    total = likelihood.log_prob(likelihood.scores.inverse(v)[:, None], fitted.rows).sum()
    (gradient,) = torch.autograd.grad(total, v)
    observed = ObservedLikelihood.from_rows(likelihood, fitted.rows)
    _, score, information, distance = observed.compute_derivatives(v.detach())
    # A finite difference may straddle a kink of the network, and a large distance widens the noise.
    is_close = torch.isclose(score, gradient, rtol=0.02, atol=0.05)
    assert is_close[distance < 2].float().mean() > 0.99
    assert float(information.mean()) == pytest.approx(float(score.square().mean()), rel=0.25)


def test_counts_flags_and_excess_zeros_have_probabilities_and_are_drawn_as_such(rng):
    x = sample_normal(4000, 1)
    rate, chance = np.exp(1 + x / 2), special.ndtr(x)
    counts = rng.poisson(rate, (4000, 2))
    y = np.c_[counts[:, 0], counts[:, 1] * (rng.random(4000) < 0.6), rng.random((4000, 1)) < chance]
    fitted = Fitted(x, y.astype(float))
    masses = stats.poisson.pmf(y[:, :2], rate) * [1, 0.6] + [0, 0.4] * (y[:, :2] == 0)
    expected = np.log(masses).sum(axis=1) + stats.bernoulli.logpmf(y[:, 2], chance[:, 0])
    assert np.abs(fitted.log_prob() - expected[:VALIDATION_COUNT]).mean() < 0.15
    draws = fitted.sample()
    assert (draws == draws.round()).all()
    assert (draws.min(), draws[:, 2].max()) == (0, 1)
    assert (draws == 0).mean(axis=0) == pytest.approx((y == 0).mean(axis=0), abs=0.1)


def test_whitening_inverts():
    fitted = fit_line()
    noise = fitted.likelihood.whiten(fitted.encoded, fitted.rows)
    assert (float(noise.mean()), float(noise.std())) == pytest.approx((0, 1), abs=0.05)
    rows = fitted.likelihood.unwhiten(fitted.encoded[:5], noise[:5], fitted.rows[5:10])
    assert rows - OFFSET == pytest.approx(fitted.rows[:5] - OFFSET, abs=NOISE / 100)
