"""How often `check_observation`'s `accuracy` and `check`'s verdict are correct, on a grid.

python -m benchmarks accuracy [--observations N] [--seed S] [PROBLEM ...]
"""

import warnings
from collections import Counter
from functools import partial

import numpy as np
from scipy import special, stats

import twistflow
from benchmarks.common import create_parser, print_table
from benchmarks.tables import record_table

TIMES = np.linspace(0, 3, 12)
# (pair count, training steps) of an adequate and of an undertrained model.
BUDGETS = ((3000, 150), (300, 0))
TEST_PAIR_COUNT, CLASSIFIED_PAIR_COUNT = 500, 100
FAR, BETWEEN, NEAR = "Beyond 1.5× or 0.75 sd", "In between", "Within 1.15× and 0.25 sd"
MODEL_CLASSES = {True: "A fifth or more", False: "Under a fifth"}  # of its posteriors are `FAR`


class NormalMixture:
    """Two components of equal weight and unit sd, with SciPy's interface."""

    @staticmethod
    def rvs(first, second, random_state):
        return random_state.normal(np.where(random_state.random(first.shape) < 0.5, first, second))

    @staticmethod
    def logpdf(y, first, second):
        return np.logaddexp(stats.norm.logpdf(y, first), stats.norm.logpdf(y, second))


# The distribution of y, and its arguments given (a, b), whose prior is uniform on the unit square.
PROBLEMS = {
    "line": (stats.norm, lambda a, b: (a + b * TIMES, 0.2)),
    "decay": (stats.norm, lambda a, b: ((1 + a) * np.exp(-(0.3 + 2 * b) * TIMES), 0.03)),
    "wave": (stats.norm, lambda a, b: ((0.5 + a) * np.sin((1 + 4 * b) * TIMES), 0.2)),
    "two modes": (stats.norm, lambda a, b: (4 * (a - 0.5) ** 2 + b * TIMES, 0.2)),
    "unknown noise": (stats.norm, lambda a, b: (2 * a * TIMES, np.exp(3 * b - 2))),
    "heavy tails": (stats.t, lambda a, b: (2, a + b * TIMES, 0.1)),
    "counts": (stats.poisson, lambda a, b: (np.exp(3 * a + (b - 0.5) * TIMES),)),
    "binary": (stats.bernoulli, lambda a, b: (special.expit(6 * a - 3 + (2 * b - 1) * TIMES),)),
    "hard edge": (stats.expon, lambda a, b: (a + 0 * TIMES, 0.1 + b)),
    "mixture": (NormalMixture, lambda a, b: (5 * a + 0 * TIMES, 5 + 5 * b)),
}


def compute_exact_moments(problem, y):
    family, compute_arguments = problem
    side = (np.arange(200) + 0.5) / 200
    grid = np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
    log_density = getattr(family, "logpmf", None) or family.logpdf
    weights = special.softmax(log_density(y, *compute_arguments(*grid.T[..., None])).sum(axis=1))
    mean = weights @ grid
    return mean, np.sqrt(weights @ (grid - mean) ** 2)


def simulate_y(problem, x, rng):
    family, compute_arguments = problem
    return family.rvs(*compute_arguments(*x.T[..., None]), random_state=rng)


def classify_draws(problem, y, draws):
    mean, sd = compute_exact_moments(problem, y)
    shift = np.abs((draws.mean(axis=0) - mean) / sd).max()
    width = np.exp(np.abs(np.log(draws.std(axis=0) / sd)).max())
    if width > 1.5 or shift > 0.75:
        return FAR
    return NEAR if width < 1.15 and shift < 0.25 else BETWEEN


def score_model(problem, pair_count, steps, observation_count, rng):
    """Return the true fraction of inaccurate posteriors, `check`'s report, and the count of each
    (true class, `accuracy`).
    """
    x = rng.random((pair_count + TEST_PAIR_COUNT, 2))
    y = simulate_y(problem, x, rng)
    options = {"bounds": (0, 1), "steps": steps, "progress": False}
    model = twistflow.fit(x[TEST_PAIR_COUNT:], y[TEST_PAIR_COUNT:], **options)
    check = twistflow.check(model, x[:TEST_PAIR_COUNT], y[:TEST_PAIR_COUNT])
    draws = model.posterior(y[:CLASSIFIED_PAIR_COUNT]).sample(1000, seed=0)
    classes = [classify_draws(problem, *own) for own in zip(y, draws, strict=False)]
    counts = Counter()
    for seed, observed in enumerate(y[:observation_count]):
        simulator = partial(simulate_y, problem)
        report = twistflow.check_observation(model, observed, simulator, seed=seed)
        counts[classify_draws(problem, observed, report.draws), report.accuracy] += 1
    return classes.count(FAR) / len(classes), check, counts


def generate_model_rows(options, totals):
    """Add the count of each (true class, verdict) to `totals`, for posteriors and for models."""
    for name in options.problems:
        rng = np.random.default_rng(options.seed)
        for budget in BUDGETS:
            fraction, check, counts = score_model(
                PROBLEMS[name], *budget, options.observations, rng
            )
            totals.update(counts)
            totals[MODEL_CLASSES[fraction >= 0.2], check.verdict == "calibrated"] += 1
            verdict = f"{check.verdict} ({check.metrics.get('inaccurate_fraction', 0):.2f})"
            errors = counts[FAR, "accurate"], counts[NEAR, "undetermined"]
            yield name, budget[0], fraction, verdict, *errors


def main():
    parser = create_parser(__doc__)
    parser.add_argument("problems", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--observations", type=int, default=10)
    parser.add_argument("--seed", type=int, default=2, help="seeds 0 and 1 guided the design")
    options, totals = parser.parse_args(), Counter()
    store = options == parser.parse_args([])
    header = ["Problem", "Pairs", "Inaccurate", "`check`", "Wrongly approved", "Not approved"]
    print_table(header, generate_model_rows(options, totals))
    verdicts = "accurate", "undetermined", "inaccurate"
    rows = ((kind, *(totals[kind, one] for one in verdicts)) for kind in (NEAR, BETWEEN, FAR))
    record_table("accuracy", ["The posterior's true error", *verdicts], rows, store=store)
    header = ["The model's inaccurate posteriors", "calibrated", "Another verdict"]
    rows = ((kind, totals[kind, True], totals[kind, False]) for kind in MODEL_CLASSES.values())
    record_table("accuracy-models", header, rows, store=store)


if __name__ == "__main__":
    warnings.simplefilter("ignore", twistflow.UnfamiliarObservationWarning)
    main()
