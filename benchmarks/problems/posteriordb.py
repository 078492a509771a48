"""Priors and simulators of seven posteriordb models (Magnusson et al. 2025).

Each prior is the Stan model's. A flat prior is truncated to a wide box, and reference draws outside
it are dropped, so the reference stays exact. Each factory takes the published data as a dict.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

from benchmarks.problems.problem import make_uniform, split_columns


@dataclass(frozen=True)
class ProductPrior:
    """Independent `marginals`, restricted to the rows of x for which `is_allowed(x)` holds."""

    marginals: list
    is_allowed: Callable = lambda x: np.ones(len(x), bool)

    @property
    def bounds(self):
        return np.array([each.support() for each in self.marginals], float).T

    def sample(self, count, rng):
        x = np.empty((0, len(self.marginals)))
        while len(x) < count:
            batch = np.column_stack([each.rvs(count, random_state=rng) for each in self.marginals])
            x = np.r_[x, batch[self.is_allowed(batch)]]
        return x[:count]

    def log_prob(self, x):
        """Return the log density of each row of x, up to a constant."""
        total = sum(each.logpdf(values) for each, values in zip(self.marginals, x.T, strict=True))
        return np.where(self.is_allowed(x), total, -np.inf)


class SchoolsPrior:
    """Eight normal effects, then their mean and their sd."""

    hyperprior = ProductPrior([stats.norm(0, 5), stats.halfcauchy(0, 5)])
    bounds = np.c_[np.tile([[-np.inf], [np.inf]], 8), hyperprior.bounds]

    def sample(self, count, rng):
        hyperparameters = self.hyperprior.sample(count, rng)
        return np.c_[rng.normal(*split_columns(hyperparameters), (count, 8)), hyperparameters]

    def log_prob(self, x):
        effects = stats.norm.logpdf(x[:, :8], *split_columns(x[:, 8:]))
        return effects.sum(1) + self.hyperprior.log_prob(x[:, 8:])


@dataclass(frozen=True)
class Model:
    """`variables` are Stan's names for the columns of x, and `simulate(x, rng)` is batched.

    `kind` and `log_offset` are as in `Case`. twistflow is told only whether y is a set of trials.
    """

    variables: list[str]
    prior: ProductPrior | SchoolsPrior
    simulate: Callable
    observation: np.ndarray
    kind: str = "vector"
    log_offset: float | None = None


def make_indexed_names(name, count):
    return [f"{name}[{index}]" for index in range(1, count + 1)]


def make_positive_normal(mean, sd):
    return stats.truncnorm(-mean / sd, np.inf, mean, sd)


def make_eight_schools(data):
    def simulate_y(x, rng):
        return rng.normal(x[:, :8], data["sigma"])

    return Model(
        [*make_indexed_names("theta", 8), "mu", "tau"], SchoolsPrior(), simulate_y, data["y"]
    )


def make_garch(data):
    def simulate_y(x, rng):
        mean, constant, alpha, beta = x.T
        sd, residuals = np.full(len(x), data["sigma1"]), []
        for _ in data["y"]:
            residuals.append(rng.normal(0, sd))
            sd = np.sqrt(constant + alpha * residuals[-1] ** 2 + beta * sd**2)
        return mean[:, None] + np.column_stack(residuals)

    marginals = [make_uniform(0, 10), make_uniform(0, 8), make_uniform(0, 1), make_uniform(0, 1)]
    prior = ProductPrior(marginals, lambda x: x[:, 2] + x[:, 3] < 1)
    return Model(["mu", "alpha0", "alpha1", "beta1"], prior, simulate_y, data["y"], "series")


def make_lynx_hare(data, substep_count=20):
    """Lotka-Volterra with log-normal noise, integrated in logs by fourth-order Runge-Kutta."""

    def simulate_y(x, rng):
        birth, predation, death, conversion = x.T[:4]

        def compute_growth(logs):
            hares, lynxes = np.exp(logs)
            return np.array([birth - predation * lynxes, conversion * hares - death])

        path = [np.log(x.T[4:6])]
        for step in np.diff(data["ts"], prepend=0) / substep_count:
            logs = path[-1]
            for _ in range(substep_count):
                k1 = compute_growth(logs)
                k2 = compute_growth(logs + step / 2 * k1)
                k3 = compute_growth(logs + step / 2 * k2)
                k4 = compute_growth(logs + step * k3)
                logs = logs + step / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            path.append(logs)
        return rng.lognormal(np.moveaxis(path, 2, 0), x[:, None, 6:])

    rates = [make_positive_normal(1, 0.5), make_positive_normal(0.05, 0.05)] * 2
    initial_counts, sds = [stats.lognorm(1, scale=10)] * 2, [stats.lognorm(1, scale=1 / np.e)] * 2
    return Model(
        [
            *make_indexed_names("theta", 4),
            *make_indexed_names("z_init", 2),
            *make_indexed_names("sigma", 2),
        ],
        ProductPrior(rates + initial_counts + sds),
        simulate_y,
        np.vstack([data["y_init"], data["y"]]),
        log_offset=1e-10,
    )


def make_gaussian_mixture(data):
    def simulate_y(x, rng):
        labels = (rng.random((len(x), len(data["y"]))) > x[:, 4:]).astype(int)
        return rng.normal(np.take_along_axis(x, labels, 1), np.take_along_axis(x, labels + 2, 1))

    marginals = [stats.norm(0, 2)] * 2 + [stats.halfnorm(0, 2)] * 2 + [stats.beta(5, 5)]
    prior = ProductPrior(marginals, lambda x: x[:, 0] < x[:, 1])
    variables = [*make_indexed_names("mu", 2), *make_indexed_names("sigma", 2), "theta"]
    return Model(variables, prior, simulate_y, data["y"], "trials")


def make_dogs_power(data):
    """A shock multiplies a dog's probability of the next by a, and an avoidance by b."""
    dog_count, trial_count = data["y"].shape

    def simulate_y(x, rng):
        probability, shocks = np.ones((len(x), dog_count)), []
        for _ in range(trial_count):
            shocks.append(rng.random(probability.shape) < probability)
            probability = probability * np.where(shocks[-1], *split_columns(x))
        return np.stack(shocks, axis=-1).astype(float)

    return Model(
        ["a", "b"], ProductPrior([make_uniform(0, 1)] * 2), simulate_y, data["y"], "trials"
    )


def make_kid_iq(data):
    """Test scores regressed on the mother's schooling and IQ, each divided by two sds."""
    school, iq = (stats.zscore(data[name], ddof=1) / 2 for name in ("mom_hs", "mom_iq"))
    design = np.array([np.ones_like(iq), school, iq, school * iq])

    def simulate_y(x, rng):
        return rng.normal(x[:, :4] @ design, x[:, 4:])

    prior = ProductPrior([make_uniform(0, 200), *[make_uniform(-50, 50)] * 3, make_uniform(0, 60)])
    return Model([*make_indexed_names("beta", 4), "sigma"], prior, simulate_y, data["kid_score"])


def make_hidden_markov(data):
    """Two states with unit noise. x is each state's probability of persisting, then its mean."""

    def simulate_y(x, rng):
        rows, states = np.arange(len(x)), [rng.integers(2, size=len(x))]
        for _ in data["y"][1:]:
            persists = rng.random(len(x)) < x[rows, states[-1]]
            states.append(np.where(persists, states[-1], 1 - states[-1]))
        return rng.normal(np.take_along_axis(x, 2 + np.column_stack(states), 1))

    marginals = [make_uniform(0, 1)] * 2 + [make_positive_normal(3, 1), make_positive_normal(10, 1)]
    prior = ProductPrior(marginals, lambda x: x[:, 2] < x[:, 3])
    variables = ["theta1[1]", "theta2[2]", *make_indexed_names("mu", 2)]
    return Model(variables, prior, simulate_y, data["y"], "series")


# Each model's factory, and its posterior's name in posteriordb: "DATA-MODEL".
MODELS = {
    "eight_schools": (make_eight_schools, "eight_schools-eight_schools_noncentered"),
    "garch": (make_garch, "garch-garch11"),
    "lynx_hare": (make_lynx_hare, "hudson_lynx_hare-lotka_volterra"),
    "gaussian_mixture": (make_gaussian_mixture, "low_dim_gauss_mix-low_dim_gauss_mix"),
    "dogs_power": (make_dogs_power, "dogs-dogs_hierarchical"),
    "kid_iq": (make_kid_iq, "kidiq_with_mom_work-kidscore_interaction_z"),
    "hidden_markov": (make_hidden_markov, "hmm_example-hmm_example"),
}
