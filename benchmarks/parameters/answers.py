"""`pool` and `posterior(prior=...)` beside the exact posterior, on problems with one mode.

python -m benchmarks answers [PROBLEM ...]
"""

import sys
import time
import warnings
from functools import partial

import numpy as np
from scipy import special, stats

import twistflow
from benchmarks.common import parse_names
from benchmarks.diagnostics.observations import PROBLEM
from benchmarks.problems.problem import Problem, make_uniform, split_batch, split_columns
from benchmarks.problems.references import sample_by_importance
from benchmarks.problems.sharp import PROBLEMS
from benchmarks.tables import record_table

NAMES = ("decay", "long_decay", "theophylline", "offset_decay", "few_pairs", "counts")
TRUTH_COUNT, DRAW_COUNT = 20, 1500
# A new prior's offset from the old posterior's mean, and its width, in that posterior's sds.
PRIORS = {"narrower": (0, 1), "shifted": (1, 1.5), "far narrower": (0.5, 0.1)}


def make_counts():
    """A decay seen through Poisson noise, down to half a count."""
    t = np.linspace(0, 5, 80)

    def compute_mean(x):
        return x[:, :1] * np.exp(-x[:, 1:] * t) + 0.5

    return Problem(
        "counts",
        3000,
        {"amount": make_uniform(5, 50), "rate": make_uniform(0.3, 1.5)},
        lambda x, rng: rng.poisson(compute_mean(x)),
        lambda x, y: (
            (y * np.log(compute_mean(x)) - compute_mean(x)).reshape(len(x), -1).sum(axis=1)
        ),
    )


def make_shifted_wald():
    """One response time in seconds: a non-decision time plus a diffusion's first passage."""

    def simulate_y(x, rng):
        drift, threshold, shift = split_columns(x)
        return shift + rng.wald(threshold / drift, threshold**2)

    def log_likelihood(x, y):
        drift, threshold, shift = split_columns(x)
        t = np.maximum(y - shift, 1e-12)
        return (np.log(threshold / t**1.5) - (threshold - drift * t) ** 2 / (2 * t)).sum(1)

    prior = {
        "drift": make_uniform(1, 5),
        "threshold": make_uniform(0.5, 2),
        "shift": make_uniform(0.1, 0.5),
    }
    return Problem("shifted_wald", 10_000, prior, simulate_y, log_likelihood)


def make_zero_inflated():
    """One count, which is a structural zero or else Poisson."""

    def simulate_y(x, rng):
        zero_probability, rate = split_columns(x)
        return np.where(rng.random(rate.shape) < zero_probability, 0, rng.poisson(rate))

    def log_likelihood(x, y):
        zero_probability, rate = split_columns(x)
        poisson = np.exp(y * np.log(rate) - rate - special.gammaln(y + 1))
        return np.log(zero_probability * (y == 0) + (1 - zero_probability) * poisson).sum(1)

    prior = {"zero_probability": make_uniform(0.05, 0.8), "rate": make_uniform(0.5, 15)}
    return Problem("zero_inflated", 10_000, prior, simulate_y, log_likelihood)


TRIAL_PROBLEMS = {problem.name: problem for problem in (make_shifted_wald(), make_zero_inflated())}


def sum_log_likelihoods(problem, points, ys):
    """Of all the observations. One x broadcasts against many y, and one y against many x."""
    if len(each := split_batch(ys)) <= 20:
        return sum(problem.log_likelihood(points, y) for y in each)
    if isinstance(ys, dict):
        ys = {name: part.reshape(len(each), -1) for name, part in ys.items()}
    return np.array([problem.log_likelihood(x[None], ys).sum() for x in points])


def compare_with_exact(problem, posterior, priors, ys, rng):
    """For each variable: the error of the mean in exact sds, the ratio of the sds, and the exact
    probability of the 90% interval. The exact posterior is by importance sampling, with a proposal
    that moves there from the draws.
    """
    draws = posterior.sample_rows(DRAW_COUNT, 0, "compare").astype(float)
    centre, covariance = draws.mean(axis=0), np.cov(draws.T)
    for _ in range(100):
        proposal = stats.multivariate_t(centre, covariance, df=4)
        points = proposal.rvs(DRAW_COUNT, random_state=rng).reshape(DRAW_COUNT, -1)
        log_prior = sum(one.logpdf(column) for one, column in zip(priors, points.T, strict=True))
        points, log_prior = points[np.isfinite(log_prior)], log_prior[np.isfinite(log_prior)]
        log_weights = log_prior + sum_log_likelihoods(problem, points, ys) - proposal.logpdf(points)
        power = 1.0
        while 1 / ((weights := special.softmax(power * log_weights)) ** 2).sum() < len(points) / 4:
            power *= 0.7
        if power == 1:
            break
        centre, covariance = weights @ points, np.cov(points.T, aweights=weights)
    else:
        raise RuntimeError("The exact posterior was not reached.")
    mean = weights @ points
    sd = (weights @ (points - mean) ** 2) ** 0.5
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    inside = weights @ ((low < points) & (points < high))
    return np.abs(draws.mean(axis=0) - mean) / sd, draws.std(axis=0) / sd, inside


def make_pool_case(problem, model, truth, count, rng):
    ys = problem.simulate(np.tile(truth, (count, 1)), rng)
    return lambda: model.pool(ys), list(problem.prior.values()), ys


def make_prior_case(problem, model, truth, change, rng):
    ys = problem.simulate(truth[None], rng)
    (y,), (offset, width) = split_batch(ys), PRIORS[change]
    draws = model.posterior(y).sample_rows(DRAW_COUNT, 0, "compare").astype(float)
    means, sds = draws.mean(axis=0) + offset * draws.std(axis=0), width * draws.std(axis=0)
    priors = [
        stats.truncnorm(*(old.ppf([0.005, 0.995]) - mean) / sd, mean, sd)
        for old, mean, sd in zip(problem.prior.values(), means, sds, strict=True)
    ]
    return lambda: model.posterior(y, prior=priors), priors, ys


def format_answer(problem, label, figures, seconds, truth_count):
    """`seconds` has the CPU time of each truth whose answer was not refused."""
    cells = [f"{value:.2f}" for value in figures]
    timing = [f"{np.median(seconds):.2f} CPU-seconds"] if seconds else []
    refusals = f"{truth_count - len(seconds)} refused"
    return f"`{problem.name}`", label, *cells, *timing, refusals


def generate_answer_rows(problem, model):
    truths = TRUTH_COUNT // 2 if problem.named else TRUTH_COUNT  # covariates make pooling slow
    cases = [(f"pool of {count}", make_pool_case, count) for count in (2, 20, 200)]
    for label, make_case, setting in cases + [
        (f"{one} prior", make_prior_case, one) for one in PRIORS
    ]:
        rng, scores, seconds = np.random.default_rng(4), [], []
        for truth in problem.sample_prior(truths, rng):
            compute_posterior, priors, ys = make_case(problem, model, truth, setting, rng)
            start_time = time.process_time()
            try:
                posterior = compute_posterior()
            except twistflow.InputError as error:
                print(problem.name, label, error, file=sys.stderr)
                continue
            seconds.append(time.process_time() - start_time)
            scores.append(compare_with_exact(problem, posterior, priors, ys, rng))
        error, width, inside = np.swapaxes(scores, 0, 1)
        figures = np.median(width), np.median(error), inside.mean()
        yield format_answer(problem, label, figures, seconds, truths)


def score_pooled_trials(problem, model, trial_count=200):
    """Return the row for `pool` of single trials. Each figure is that of the worst variable."""
    data_rng, reference_rng = np.random.default_rng(4), np.random.default_rng(5)
    scores, seconds = [], []
    for truth in problem.sample_prior(TRUTH_COUNT, data_rng):
        ys = problem.simulate(np.tile(truth, (trial_count, 1)), data_rng)
        start = time.process_time()
        try:
            draws = model.pool(ys).sample(DRAW_COUNT, seed=0)
        except twistflow.InputError as error:
            print(problem.name, error, file=sys.stderr)
            continue
        seconds.append(time.process_time() - start)
        log_likelihood = partial(problem.log_likelihood, y=ys[:, 0])
        exact = sample_by_importance(problem.prior, log_likelihood, reference_rng)
        low, high = np.quantile(draws, [0.05, 0.95], axis=0)
        error = np.abs(draws.mean(0) - exact.mean(0)) / exact.std(0)
        scores.append(
            [error, draws.std(0) / exact.std(0), ((low < exact) & (exact < high)).mean(0)]
        )
    label = f"pool of {trial_count}, worst variable"
    if not scores:
        return format_answer(problem, label, [np.nan] * 3, seconds, TRUTH_COUNT)
    errors, widths, coverages = np.swapaxes(scores, 0, 1)
    width = max(np.median(widths, axis=0), key=lambda ratio: abs(np.log(ratio)))
    figures = width, np.median(errors, axis=0).max(), coverages.mean(0).min()
    return format_answer(problem, label, figures, seconds, TRUTH_COUNT)


def generate_rows(problem):
    if problem.name in TRIAL_PROBLEMS:
        return [score_pooled_trials(problem, problem.fit_default_model())]
    return generate_answer_rows(problem, problem.fit_default_model())


HEADER = ["Problem", "Answer", "Width", "Shift", "90% coverage"]

if __name__ == "__main__":
    warnings.simplefilter("ignore", twistflow.UnfamiliarObservationWarning)
    known = PROBLEMS | TRIAL_PROBLEMS | {one.name: one for one in (PROBLEM, make_counts())}
    names = parse_names(__doc__, known, [*NAMES, *TRIAL_PROBLEMS])
    problems = [known[name] for name in names]
    rows = (row for problem in problems for row in generate_rows(problem))
    record_table("answers", HEADER, rows, key_count=2)
