"""The default fit against exact, narrow posteriors, on one thread.

    python -m benchmarks sharp [NAME ...] [--check] [--seed 1] [--unseen | --general | --held-out]

Width is the sd over the exact one, and shift is the mean's error in exact sds. Each is the median
over the observations, for the worst variable. A printed row ends with the problem's other measures
and its missed targets. Exact draws are cached in results/sharp, but fits are not.
"""

import time
import traceback
import warnings

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import twistflow
from benchmarks.common import create_parser
from benchmarks.problems.general import GENERAL
from benchmarks.problems.held_out import HELD_OUT
from benchmarks.problems.problem import center_angles, compute_center_and_sd
from benchmarks.problems.sharp import PROBLEMS
from benchmarks.problems.unseen import UNSEEN
from benchmarks.tables import record_table

DRAW_COUNT, CHECK_PAIR_COUNT = 2000, 500
HEADER = ["Problem", "Pairs", "Width", "Shift", "CPU-seconds"]
SUITES = {"narrow": PROBLEMS, "unseen": UNSEEN, "general": GENERAL, "held-out": HELD_OUT}


def sample_model(model, problem, y, seed):
    draws = model.posterior(y).sample(DRAW_COUNT, seed=seed)
    return np.column_stack([draws[name] for name in problem.prior]) if problem.named else draws


def compare_moments(problem, draws, exact):
    """Yield the width and the error of each variable that is neither categorical nor constant."""
    if problem.canonicalize:
        draws, exact = problem.canonicalize(draws), problem.canonicalize(exact)
    for column, label in enumerate(problem.prior if problem.named else range(draws.shape[-1])):
        actual, expected = draws[..., column], exact[..., column]
        if label in problem.config.get("categorical", ()) or not np.ptp(expected, axis=1).any():
            continue
        if label in problem.config.get("periodic", ()):
            actual, expected = center_angles(actual, expected)
        centre, sd = compute_center_and_sd(actual, problem.limits.robust)
        exact_centre, exact_sd = compute_center_and_sd(expected, problem.limits.robust)
        yield np.median(sd / exact_sd), np.median(np.abs(centre - exact_centre) / exact_sd)


def score_draws(problem, draws, seconds):
    """Return the cells from "Width" on, for `draws` (observation, draw, variable)."""
    exact, ys, limits = problem.load_reference(), problem.get_observations(), problem.limits
    width, error, holds = None, None, {"time": seconds <= problem.max_seconds}
    if comparisons := list(compare_moments(problem, draws, exact)):
        widths, errors = np.array(comparisons).T
        width = widths[np.maximum(widths / limits.max_width, limits.min_width / widths).argmax()]
        error = errors.max()
        holds |= {
            "width": limits.min_width <= width <= limits.max_width,
            "error": error <= limits.max_error,
        }
    extra_measures = []
    for measure in problem.measures:
        value = measure.compute(draws, exact, ys)
        extra_measures.append(f"{measure.name} {value:.2%}")
        holds[measure.name] = measure.minimum <= value <= measure.maximum
    missed = ", ".join(name for name, passed in holds.items() if not passed)
    return (
        *(f"{value:.2f}" if comparisons else "" for value in (width, error)),
        f"{seconds:.0f}",
        "; ".join(extra_measures),
        f"MISS: {missed}" if missed else "hold",
    )


def run_problem(problem, options):
    x, y = problem.simulate_pairs(seed=options.seed)
    settings = {"seed": options.seed, "steps": options.steps, "device": "cpu", "progress": False}
    start_time = time.process_time()
    model = twistflow.fit(x, y, **problem.get_fit_options(), **settings)
    seconds = time.process_time() - start_time
    draws = [
        sample_model(model, problem, y, seed) for seed, y in enumerate(problem.get_observations())
    ]
    yield from score_draws(problem, np.array(draws, float), seconds)
    if options.check:
        report = twistflow.check(
            model, *problem.simulate_pairs(CHECK_PAIR_COUNT, seed=options.seed + 1)
        )
        yield from (report.verdict, report.metrics.get("likelihood_rank"))


def make_row(problem, options):
    """A problem that fails is reported, and the rest still run."""
    cells = [f"`{problem.name}`", f"{problem.pair_count:,}"]
    try:
        cells.extend(run_problem(problem, options))
    except Exception as error:
        traceback.print_exc()
        cells += [f"FAILED: {type(error).__name__}", "", ""]
    return cells


def main():
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROBLEMS))
    suites = parser.add_mutually_exclusive_group()
    for name in list(SUITES)[1:]:
        suites.add_argument(
            f"--{name}",
            action="store_const",
            dest="suite",
            const=name,
            help=", ".join(SUITES[name]),
        )
    parser.set_defaults(suite="narrow")
    parser.add_argument("--check", action="store_true", help="also check the model on new pairs")
    parser.add_argument("--seed", type=int, default=0, help="of the training pairs and the fit")
    parser.add_argument("--steps", type=int, help="a fixed number of training steps")
    options = parser.parse_args()
    problems = SUITES[options.suite]
    if unknown := set(options.names) - set(problems):
        parser.error(f"no problem named {', '.join(unknown)}; choose from {', '.join(problems)}")
    rows = (make_row(problems[name], options) for name in options.names or problems)
    is_default = options.seed == 0 and options.steps is None
    record_table(f"sharp-{options.suite}", HEADER, rows, store=is_default)


if __name__ == "__main__":
    warnings.simplefilter("ignore", twistflow.UnfamiliarObservationWarning)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main()
