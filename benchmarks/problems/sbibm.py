"""Ten tasks of the sbibm benchmark (Lueckmann et al. 2021, MIT licence).

The simulators are written from the tasks' definitions, and their constants are drawn again from the
tasks' seeds, since sbibm stores them as pickles. Observations and reference draws are read from
sbibm's wheel, which is downloaded but never installed. Fresh observations are simulated, and their
references are sampled with each task's log-likelihood, which maps x (N, D) and one y to (N,).
"""

import bz2
import io
import subprocess
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from scipy import special, stats
from scipy.integrate import solve_ivp
from scipy.linalg import toeplitz

from benchmarks.common import RESULTS
from benchmarks.problems.problem import log_gaussian, make_uniform
from benchmarks.problems.references import sample_by_importance, sample_by_smc

WHEEL = RESULTS / "sbibm-1.1.0-py2.py3-none-any.whl"
PUBLISHED_NUMBERS, FRESH_COUNT = range(6, 11), 5
FRESH_SEED = 1 << 40  # a stream that no training pairs share
# Duplicate reference draws raise a C2ST, so both samplers run longer than by default.
DEFAULT_SAMPLER = partial(sample_by_smc, sweep_count=100)
ODE_SAMPLER = partial(sample_by_importance, batch_size=2000, min_effective_size=50_000)


def read_wheel_member(member):
    if not WHEEL.exists():
        download = ["download", "--quiet", "--no-deps", "sbibm==1.1.0", "--dest", RESULTS]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with zipfile.ZipFile(WHEEL) as wheel:
        return wheel.read(f"sbibm/tasks/{member}")


def compute_moon_center(x):
    return np.c_[0.25 - np.abs(x[:, 0] + x[:, 1]) / np.sqrt(2), (x[:, 1] - x[:, 0]) / np.sqrt(2)]


def simulate_two_moons(x, rng):
    angle, radius = rng.uniform(-np.pi / 2, np.pi / 2, len(x)), rng.normal(0.1, 0.01, len(x))
    return compute_moon_center(x) + np.c_[radius * np.cos(angle), radius * np.sin(angle)]


def log_likelihood_two_moons(x, y):
    offset = y - compute_moon_center(x)
    radius = np.hypot(*offset.T)
    return np.where(offset[:, 0] > 0, log_gaussian(0.1, radius, 0.01) - np.log(radius), -np.inf)


def simulate_gaussian_mixture(x, rng):
    return rng.normal(x, rng.choice([1.0, 0.1], (len(x), 1)))


def log_likelihood_gaussian_mixture(x, y):
    return np.logaddexp(log_gaussian(y, x, 1.0), log_gaussian(y, x, 0.1))


def simulate_gaussian_linear(x, rng):
    return rng.normal(x, np.sqrt(0.1))


def log_likelihood_gaussian_linear(x, y):
    return log_gaussian(y, x, np.sqrt(0.1))


@cache
def make_glm_design():
    """An offset, and the last nine values of a white-noise stimulus."""
    stimulus = np.random.RandomState(42).standard_normal(100).astype(np.float32)
    return np.c_[np.ones(100), toeplitz(stimulus, np.zeros(9))]


def make_glm_covariance():
    difference = np.eye(9) - np.eye(9, k=-1)
    smoothness = difference @ difference + np.diag(np.sqrt(np.arange(9) / 9))
    precision = np.zeros((10, 10))
    precision[0, 0], precision[1:, 1:] = 0.5, smoothness.T @ smoothness
    return np.linalg.inv(precision)


def simulate_bernoulli_glm_raw(x, rng):
    design = make_glm_design()
    return rng.random((len(x), len(design))) < special.expit(x @ design.T)


def simulate_bernoulli_glm(x, rng):
    return simulate_bernoulli_glm_raw(x, rng) @ make_glm_design()


def log_likelihood_bernoulli_glm(x, y):
    return x @ y - np.logaddexp(0, x @ make_glm_design().T).sum(axis=1)


def log_likelihood_bernoulli_glm_raw(x, y):
    return log_likelihood_bernoulli_glm(x, y @ make_glm_design())


def compute_slcp_covariance(x):
    sds, correlation = x[:, 2:4] ** 2, np.tanh(x[:, 4])
    covariance = sds[:, :, None] * sds[:, None] * np.where(np.eye(2), 1, correlation[:, None, None])
    return covariance + 1e-6 * np.eye(2)


def simulate_slcp(x, rng):
    root = np.linalg.cholesky(compute_slcp_covariance(x))
    return (x[:, None, :2] + rng.standard_normal((len(x), 4, 2)) @ root.mT).reshape(len(x), 8)


def log_likelihood_slcp(x, y):
    (a, b), (_, c) = compute_slcp_covariance(x).transpose(1, 2, 0)
    u, v = y.reshape(4, 2).T[..., None] - x.T[:2, None]
    determinant = a * c - b**2
    squares = (c * u**2 - 2 * b * u * v + a * v**2).sum(axis=0) / determinant
    return -squares / 2 - 2 * np.log(determinant)


@cache
def make_distractors():
    """The means and scale factors of 20 Student-t components, and the order of y's columns."""
    rng, size = np.random.RandomState(42), 92
    means = 15 * rng.normal(size=(20, size))
    roots = [
        3 * (np.tril(rng.normal(size=(size, size))) + np.diag(np.exp(rng.normal(size=size))))
        for _ in means
    ]
    return means, roots, rng.permutation(size + 8)


def simulate_slcp_distractors(x, rng):
    means, roots, order = make_distractors()
    components = rng.integers(len(means), size=len(x))
    noise = np.stack([roots[k] @ rng.standard_normal(means.shape[1]) for k in components])
    noise = means[components] + noise / np.sqrt(rng.chisquare(2, (len(x), 1)) / 2)
    return np.c_[simulate_slcp(x, rng), noise][:, order]


def log_likelihood_slcp_distractors(x, y):
    return log_likelihood_slcp(x, y[make_distractors()[2].argsort()[:8]])


def integrate_populations(growth, start, interval, count):
    """Two populations u at ten evenly spaced times from 0, as (count, 2, 10).

    `growth(*u)` is d log u / dt. In logs, a population that nearly dies out keeps its accuracy.
    """

    def compute_derivative(_, logs):
        return np.concatenate(growth(*np.exp(logs).reshape(2, count)))

    times, logs = interval * np.arange(10), np.log(start).repeat(count)
    solution = solve_ivp(
        compute_derivative, times[[0, -1]], logs, "DOP853", times, rtol=1e-9, atol=1e-9
    )
    return np.exp(solution.y).reshape(2, count, 10).swapaxes(0, 1)


def compute_log_populations(x):
    alpha, beta, gamma, delta = x.T

    def compute_growth(prey, predators):
        return alpha - beta * predators, delta * prey - gamma

    u = integrate_populations(compute_growth, [30, 1], 2.1, len(x)).reshape(len(x), 20)
    return np.log(u.clip(1e-10, 1e4))


def simulate_lotka_volterra(x, rng):
    return rng.lognormal(compute_log_populations(x), 0.1)


def log_likelihood_lotka_volterra(x, y):
    return log_gaussian(np.log(y), compute_log_populations(x), 0.1)


def compute_infected_fractions(x):
    beta, gamma = x.T

    def compute_growth(susceptible, infected):
        return -beta * infected, beta * susceptible - gamma

    return integrate_populations(compute_growth, [1 - 1e-6, 1e-6], 17, len(x))[:, 1]


def simulate_sir(x, rng):
    return rng.binomial(1000, compute_infected_fractions(x))


def log_likelihood_sir(x, y):
    return stats.binom.logpmf(y, 1000, compute_infected_fractions(x)).sum(axis=1)


@dataclass(frozen=True)
class Task:
    """The prior is uniform on ±`bound`, or else a centred Gaussian of that `covariance`.

    Given a `median`, that Gaussian is of log(x / median). A `variant` of a task observes it another
    way, and shares its published reference draws.
    """

    name: str
    simulate: Callable
    log_likelihood: Callable
    size: int
    bound: float | None = None
    covariance: np.ndarray | None = None
    median: np.ndarray | None = None
    variant: str = ""
    sampler: Callable = DEFAULT_SAMPLER

    @property
    def bounds(self):
        if self.median is not None:
            return 0, np.inf
        return self.bound and (-self.bound, self.bound)

    def simulate_pairs(self, count, seed=0):
        rng = np.random.default_rng(seed)
        if self.bound:
            x = rng.uniform(*self.bounds, (count, self.size))
        else:
            x = rng.multivariate_normal(np.zeros(self.size), self.covariance, count)
            x = x if self.median is None else self.median * np.exp(x)
        return x.astype(np.float32), self.simulate(x, rng).astype(np.float32)

    def get_observations(self):
        """Return sbibm's observations `PUBLISHED_NUMBERS`, then `FRESH_COUNT` simulated ones."""
        published = [self.load_observation(number) for number in PUBLISHED_NUMBERS]
        return np.r_[published, self.simulate_pairs(FRESH_COUNT, FRESH_SEED)[1]]

    def sample_reference(self, y):
        """Return exact posterior draws. The sampler's variables are independent under the prior."""
        factor = make_uniform(*self.bounds) if self.bound else stats.norm()

        def to_parameters(z):
            x = z if self.bound else z @ np.linalg.cholesky(self.covariance).T
            return x if self.median is None else self.median * np.exp(x)

        def log_likelihood(z):
            return self.log_likelihood(to_parameters(z), y.astype(float))

        prior = dict.fromkeys(range(self.size), factor)
        return to_parameters(self.sampler(prior, log_likelihood, np.random.default_rng(2)))

    def load_references(self):
        """Return the cached reference draws of `get_observations`, as (observation, draw, D)."""
        path = RESULTS / "sbibm" / f"{self.name}.npy"
        if not path.exists():
            published = [self.load_reference(number) for number in PUBLISHED_NUMBERS]
            fresh = [self.sample_reference(y) for y in self.get_observations()[len(published) :]]
            path.parent.mkdir(exist_ok=True)
            np.save(path, np.float32(published + fresh))
        return np.load(path)

    def load_observation(self, number):
        return self._read_table(number, f"observation{self.variant}.csv")

    def load_reference(self, number):
        return self._read_table(number, "reference_posterior_samples.csv.bz2")

    def _read_table(self, number, name):
        data = read_wheel_member(
            f"{self.name.removesuffix(self.variant)}/files/num_observation_{number}/{name}"
        )
        text = bz2.decompress(data) if name.endswith(".bz2") else data
        return np.loadtxt(io.BytesIO(text), delimiter=",", skiprows=1, dtype=np.float32)


TASKS = {
    task.name: task
    for task in (
        Task("two_moons", simulate_two_moons, log_likelihood_two_moons, 2, bound=1.0),
        Task(
            "gaussian_mixture",
            simulate_gaussian_mixture,
            log_likelihood_gaussian_mixture,
            2,
            bound=10.0,
        ),
        Task(
            "gaussian_linear",
            simulate_gaussian_linear,
            log_likelihood_gaussian_linear,
            10,
            covariance=0.1 * np.eye(10),
        ),
        Task(
            "gaussian_linear_uniform",
            simulate_gaussian_linear,
            log_likelihood_gaussian_linear,
            10,
            bound=1.0,
        ),
        Task(
            "bernoulli_glm",
            simulate_bernoulli_glm,
            log_likelihood_bernoulli_glm,
            10,
            covariance=make_glm_covariance(),
        ),
        Task("slcp", simulate_slcp, log_likelihood_slcp, 5, bound=3.0),
        Task(
            "lotka_volterra",
            simulate_lotka_volterra,
            log_likelihood_lotka_volterra,
            4,
            covariance=0.25 * np.eye(4),
            median=np.exp([-0.125, -3, -0.125, -3]),
            sampler=ODE_SAMPLER,
        ),
        Task(
            "sir",
            simulate_sir,
            log_likelihood_sir,
            2,
            covariance=np.diag([0.5, 0.2]) ** 2,
            median=np.array([0.4, 0.125]),
            sampler=ODE_SAMPLER,
        ),
        Task(
            "slcp_distractors",
            simulate_slcp_distractors,
            log_likelihood_slcp_distractors,
            5,
            bound=3.0,
            variant="_distractors",
        ),
        Task(
            "bernoulli_glm_raw",
            simulate_bernoulli_glm_raw,
            log_likelihood_bernoulli_glm_raw,
            10,
            covariance=make_glm_covariance(),
            variant="_raw",
        ),
    )
}
