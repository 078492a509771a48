"""Three problems kept apart from all tuning, to be run once by `sharp --unseen`."""

import numpy as np
from scipy import special, stats

from benchmarks.problems.problem import (
    Problem,
    log_gaussian,
    make_log_normal,
    make_uniform,
    split_columns,
)


def make_spectral_line():
    """Photon counts in 400 channels: a Lorentzian line on a power-law continuum."""
    energy = np.linspace(4, 9, 400)  # keV

    def compute_expected(x):
        height, centre, width, continuum, index = split_columns(x)
        return height / (1 + ((energy - centre) / width) ** 2) + continuum * (energy / 6) ** -index

    def log_likelihood(x, y):
        mean = compute_expected(x)
        return (y * np.log(mean) - mean).sum(1)

    prior = {
        "height": make_log_normal(40, 0.4),
        "centre": make_uniform(6, 7),
        "width": make_log_normal(0.15, 0.3),
        "continuum": make_log_normal(20, 0.4),
        "index": make_uniform(1, 3),
    }
    return Problem(
        "spectral_line",
        10_000,
        prior,
        lambda x, rng: rng.poisson(compute_expected(x)),
        log_likelihood,
    )


def make_psychometric():
    """From 100 to 400 two-alternative trials, each a log contrast and whether it was correct."""

    def compute_hit_probability(level, threshold, spread, lapse):
        return 0.5 + (0.5 - lapse) * special.ndtr((level - threshold) / spread)

    def simulate_session(row, rng):
        levels = rng.uniform(-2.5, 0, rng.integers(100, 401))
        return np.column_stack(
            [levels, rng.random(len(levels)) < compute_hit_probability(levels, *row)]
        )

    def log_likelihood(x, y):
        probability = compute_hit_probability(y[:, 0], *split_columns(x))
        return np.log(np.where(y[:, 1], probability, 1 - probability)).sum(1)

    prior = {
        "threshold": make_uniform(-2, -0.5),
        "spread": make_log_normal(0.3, 0.4),
        "lapse": stats.beta(2, 60, scale=0.5),
    }
    return Problem(
        "psychometric",
        10_000,
        prior,
        lambda x, rng: [simulate_session(row, rng) for row in x],
        log_likelihood,
        config={"y_axes": "sv"},
    )


def make_earthquake(time_sd=0.1, magnitude_sd=0.2):
    """P and S arrival times, in seconds, and log amplitudes at 16 fixed stations, in km."""
    bearing, radius = 2.4 * np.arange(16), 12 * np.sqrt(np.arange(16))  # a sunflower spiral
    sds = {"p": time_sd, "s": 2 * time_sd, "amplitude": magnitude_sd}

    def compute_expected(x):
        east, north, depth, origin, magnitude = split_columns(x)
        offset = np.hypot(east - radius * np.cos(bearing), north - radius * np.sin(bearing))
        distance = np.hypot(offset, depth)
        return {
            "p": origin + distance / 6,
            "s": origin + distance / 3.5,
            "amplitude": magnitude - 1.1 * np.log10(distance) - 0.002 * distance,
        }

    def simulate_y(x, rng):
        return {part: rng.normal(mean, sds[part]) for part, mean in compute_expected(x).items()}

    def log_likelihood(x, y):
        return sum(
            log_gaussian(y[part], mean, sds[part]) for part, mean in compute_expected(x).items()
        )

    prior = {
        "east": make_uniform(-30, 30),
        "north": make_uniform(-30, 30),
        "depth": make_uniform(2, 20),
        "origin": make_uniform(0, 10),
        "magnitude": stats.expon(1, 1 / np.log(10)),  # Gutenberg-Richter, with b = 1
    }
    return Problem("earthquake", 10_000, prior, simulate_y, log_likelihood, named=True)


UNSEEN = {
    problem.name: problem
    for problem in (make_spectral_line(), make_psychometric(), make_earthquake())
}
