"""A simulated problem with a cached reference posterior, and helpers for defining one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from benchmarks.common import RESULTS
from benchmarks.problems.references import sample_by_importance

CACHE = RESULTS / "sharp"
OBSERVATION_COUNT = 30


@dataclass(frozen=True)
class Measure:
    """An extra score, `compute(draws, exact, ys)`. Draws are (observation, draw, variable)."""

    name: str
    compute: Callable
    minimum: float = -np.inf
    maximum: float = np.inf


@dataclass(frozen=True)
class Limits:
    """The passing range of the sd ratio, and the largest passing error of the mean in exact sds.

    If `robust`, the median replaces the mean, and half of the 68% interval replaces the sd.
    """

    min_width: float = 0.85
    max_width: float = 1.2
    max_error: float = 0.35
    robust: bool = False


@dataclass(frozen=True)
class Problem:
    """x is (N, variables) here; `simulate(x, rng)` gives an array, a ragged list or a dict.

    One y's reference is `sample_posterior(y, rng)`, or else is sampled with `log_likelihood(x, y)`.
    `observe(rng)` gives the test observations, where they are not simulated from the prior.
    `config` holds keywords for `twistflow.Config`. If `named`, twistflow is given x as a dict.
    `canonicalize(draws)` maps x to the variables that are compared, such as sorted components.
    """

    name: str
    pair_count: int
    prior: dict
    simulate: Callable
    log_likelihood: Callable | None = None
    sample_posterior: Callable | None = None
    observe: Callable | None = None
    measures: tuple[Measure, ...] = ()
    config: dict = field(default_factory=dict)
    bounds: tuple | None = None
    named: bool = False
    max_seconds: float = 90
    limits: Limits = Limits()
    observation_count: int = OBSERVATION_COUNT
    canonicalize: Callable | None = None

    def sample_prior(self, count, rng):
        return np.column_stack([each.rvs(count, random_state=rng) for each in self.prior.values()])

    def simulate_pairs(self, count=None, seed=0):
        """Return (x, y) as `twistflow.fit` takes them."""
        rng = np.random.default_rng([0, seed])
        x = self.sample_prior(count or self.pair_count, rng)
        return dict(zip(self.prior, x.T, strict=True)) if self.named else x, self.simulate(x, rng)

    def get_fit_options(self):
        """Return the other arguments of `twistflow.fit`."""
        import twistflow

        return {"bounds": self.bounds, "config": twistflow.Config(**self.config)}

    def fit_default_model(self):
        import twistflow

        options = self.get_fit_options()
        return twistflow.fit(*self.simulate_pairs(), **options, seed=0, progress=False)

    def get_observations(self):
        rng = np.random.default_rng(1 << 40)  # a stream that no pairs share
        if self.observe:
            return self.observe(rng)
        return split_batch(self.simulate(self.sample_prior(self.observation_count, rng), rng))

    def sample_reference(self, y, rng):
        if self.sample_posterior:
            return self.sample_posterior(y, rng)
        return sample_by_importance(self.prior, lambda x: self.log_likelihood(x, y), rng)

    def load_reference(self):
        """Return each observation's cached reference draws, as (observation, draw, variable)."""
        path = CACHE / f"{self.name}.npy"
        if not path.exists():
            rng = np.random.default_rng(2)
            draws = np.stack([self.sample_reference(y, rng) for y in self.get_observations()])
            CACHE.mkdir(parents=True, exist_ok=True)
            np.save(path, draws)
        return np.load(path)


def split_batch(y):
    if isinstance(y, dict):
        return [dict(zip(y, parts, strict=True)) for parts in zip(*y.values(), strict=True)]
    return list(y)


def make_uniform(low, high):
    return stats.uniform(low, high - low)


def make_log_normal(median, sd):
    return stats.lognorm(sd, scale=median)


def split_columns(x):
    """Return each variable as (N, 1), to broadcast against times or trials."""
    return x.T[:, :, None]


def log_gaussian(y, mean, sd):
    return -(((y - mean) / sd) ** 2 / 2 + np.log(sd)).reshape(len(mean), -1).sum(1)


def center_angles(draws, exact):
    """Return both sets of angles, in (−π, π] about the exact circular mean."""
    centre = stats.circmean(exact, axis=1, keepdims=True)
    return [np.angle(np.exp(1j * (angles - centre))) for angles in (draws, exact)]


def compute_center_and_sd(draws, robust):
    """Return the mean and sd over axis 1, or if `robust` the median and half the 68% interval."""
    if not robust:
        return draws.mean(1), draws.std(1)
    low, median, high = np.quantile(draws, [0.16, 0.5, 0.84], axis=1)
    return median, (high - low) / 2
