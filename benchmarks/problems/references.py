"""Reference posterior samplers that use the exact likelihood and no part of twistflow.

`prior` maps each variable to a frozen scipy distribution, and `log_likelihood` maps x of shape
(N, variables) to (N,). Each sampler returns draws of shape (`DRAW_COUNT`, variables).
"""

import numpy as np
from scipy import optimize, special, stats

DRAW_COUNT = 10_000


def convert_normal_scores(prior, z):
    """Return the x whose marginal prior quantiles are those of the standard normal scores `z`."""
    levels = special.ndtr(z.clip(-7, 7)).T
    return np.column_stack([each.ppf(u) for each, u in zip(prior.values(), levels, strict=True)])


def compute_effective_size(log_weights):
    return 1 / (special.softmax(log_weights) ** 2).sum()


def fit_laplace(prior, compute_residuals, initial_x):
    """Return the mean and covariance of the Laplace approximation, in the prior's normal scores.

    `compute_residuals(x)` returns standardised Gaussian residuals of shape (N, values).
    """
    levels = [each.cdf(value) for each, value in zip(prior.values(), initial_x, strict=True)]

    def stack_residuals(z):
        return np.c_[compute_residuals(convert_normal_scores(prior, z)), z]

    def compute_jacobian(z, step=1e-6):
        values = stack_residuals(np.r_[z[None], z + step * np.eye(len(z))])
        return (values[1:] - values[0]).T / step

    initial_z = special.ndtri(np.clip(levels, 0.01, 0.99))
    fit = optimize.least_squares(lambda z: stack_residuals(z[None])[0], initial_z, compute_jacobian)
    return fit.x, np.linalg.inv(fit.jac.T @ fit.jac)


def sample_by_importance(
    prior,
    log_likelihood,
    rng,
    batch_size=1000,
    initial_moments=None,
    min_effective_size=DRAW_COUNT / 2,
):
    """Adaptive importance sampling of a unimodal posterior, in the prior's normal scores.

    A Student-t proposal moves from `initial_moments` (by default the prior's) to the posterior by
    matching the moments of tempered weights. It is then fixed until the effective sample size
    exceeds `min_effective_size`.
    """

    def sample_proposal(mean, covariance):
        proposal = stats.multivariate_t(mean, covariance, df=4)
        z = proposal.rvs(batch_size, random_state=rng).reshape(batch_size, -1)
        x = convert_normal_scores(prior, z)
        return z, x, log_likelihood(x) - (z**2).sum(1) / 2 - proposal.logpdf(z)

    moments = initial_moments or (np.zeros(len(prior)), np.eye(len(prior)))
    untempered_count = 0
    for _ in range(100):
        z, _, log_weights = sample_proposal(*moments)
        power, min_size = 1.0, np.isfinite(log_weights).sum() / 10
        while compute_effective_size(power * log_weights) < min_size:
            power *= 0.7
        weights = special.softmax(power * log_weights)
        moments = weights @ z, np.cov(z.T, aweights=weights)
        untempered_count += power == 1
        if untempered_count == 3:
            break
    x, log_weights = np.empty((0, len(prior))), np.empty(0)
    for _ in range(200):
        _, batch, batch_log_weights = sample_proposal(*moments)
        x, log_weights = np.r_[x, batch], np.r_[log_weights, batch_log_weights]
        effective_size = compute_effective_size(log_weights)
        if effective_size > min_effective_size:
            return rng.choice(x, DRAW_COUNT, p=special.softmax(log_weights))
    raise RuntimeError(f"The effective sample size is only {effective_size:.0f}.")


def sample_by_smc(prior, log_likelihood, rng, particle_count=DRAW_COUNT, sweep_count=12):
    """Tempered sequential Monte Carlo with differential-evolution moves, for several modes.

    Each stage keeps half of the effective sample size, then runs `sweep_count` Metropolis sweeps.
    Returns `particle_count` draws.
    """
    z = rng.standard_normal((particle_count, len(prior)))
    values, temperature = log_likelihood(convert_normal_scores(prior, z)), 0.0
    while temperature < 1:
        increment = 1 - temperature
        while compute_effective_size(increment * values) < np.isfinite(values).sum() / 2:
            increment *= 0.9
        temperature = min(temperature + increment + 1e-12, 1)
        indices = rng.choice(particle_count, particle_count, p=special.softmax(increment * values))
        z, values = z[indices], values[indices]
        for _ in range(sweep_count):
            scales = rng.choice([0.05, 0.15, 0.4, 1], (particle_count, 1))
            proposed = z + scales * (rng.permutation(z) - rng.permutation(z))
            proposed_values = log_likelihood(convert_normal_scores(prior, proposed))
            log_ratio = temperature * (proposed_values - values) + (z**2 - proposed**2).sum(1) / 2
            accepted = -rng.exponential(size=particle_count) < log_ratio
            z[accepted], values[accepted] = proposed[accepted], proposed_values[accepted]
    return convert_normal_scores(prior, z)
