"""C2ST of the default fit and of `Config(summarise=False)`, on curved or branching posteriors.

    python -m benchmarks branching [NAME ...] [--seed 1] [--steps 2] [--pairs 10000]

Each problem has fewer measurements than parameters. References are exact, by rejection sampling.
"""

import time
import warnings

import numpy as np
import torch
from scipy import stats
from threadpoolctl import threadpool_limits

import twistflow
from benchmarks.c2st import compute_quick_c2st
from benchmarks.common import create_parser
from benchmarks.problems.problem import Problem, make_uniform
from benchmarks.problems.references import DRAW_COUNT
from benchmarks.tables import record_table

MAX_C2ST_INCREASE = 0.02
HEADER = ["Problem", "Default", "`summarise=False`", "Largest increase on one observation"]


def make_problem(name, prior, compute_signal, sd):
    """Return the problem whose y is `compute_signal(x)` with Gaussian noise of `sd`."""

    def sample_by_rejection(y, rng):
        batches = []
        while sum(map(len, batches)) < DRAW_COUNT:
            x = problem.sample_prior(100_000, rng)
            squared_error = (((y - compute_signal(x)) / sd) ** 2).sum(1)
            batches.append(x[squared_error / 2 < rng.exponential(size=len(x))])
        return np.concatenate(batches)[:DRAW_COUNT]

    problem = Problem(
        name,
        10_000,
        prior,
        lambda x, rng: rng.normal(compute_signal(x), sd),
        sample_posterior=sample_by_rejection,
        observation_count=10,
    )
    return problem


def compute_arm_tip(x):
    """The tip of a planar arm of three links on a vertical rail (Ardizzone et al. 2019)."""
    angles, lengths = x[:, 1:].cumsum(1), np.array([0.5, 0.5, 1])
    return np.c_[np.cos(angles) @ lengths, x[:, 0] + np.sin(angles) @ lengths]


def compute_landing(x):
    """A projectile's range from its speed, elevation and launch height: lobs and flat shots tie."""
    speed, elevation, height = x.T
    vertical = speed * np.sin(elevation)
    flight_time = (vertical + np.sqrt(vertical**2 + 2 * 9.81 * height)) / 9.81
    return (speed * np.cos(elevation) * flight_time)[:, None]


def compute_beacon_ranges(x):
    """The distances from a point in space to two beacons, which leave a ring."""
    return np.linalg.norm(x[:, None] - np.array([[-1, 0, 0], [1, 0.5, 0.3]]), axis=2)


BRANCHING = {
    problem.name: problem
    for problem in (
        make_problem(
            "robot_arm",
            {"rail": stats.norm(0, 0.25), **{f"joint_{k}": stats.norm(0, 0.5) for k in range(3)}},
            compute_arm_tip,
            0.04,
        ),
        make_problem(
            "projectile",
            {
                "speed": stats.norm(20, 2),
                "elevation": make_uniform(0.1, 1.45),
                "height": make_uniform(0, 3),
            },
            compute_landing,
            0.5,
        ),
        make_problem("beacons", dict.fromkeys("xyz", stats.norm()), compute_beacon_ranges, 0.08),
    )
}


def score_fit(problem, config, options):
    """Return the C2ST of each observation, and the CPU-seconds of the fit."""
    x, y = problem.simulate_pairs(options.pairs, seed=options.seed)
    start = time.process_time()
    model = twistflow.fit(
        x, y, config=config, seed=options.seed, steps=options.steps, device="cpu", progress=False
    )
    seconds = time.process_time() - start
    draws = [model.posterior(y).sample(DRAW_COUNT // 2, seed=0) for y in problem.get_observations()]
    return np.array(compute_quick_c2st(problem.load_reference(), draws)), seconds


def make_row(problem, options):
    baseline, baseline_seconds = score_fit(problem, twistflow.Config(summarise=False), options)
    scores, seconds = score_fit(problem, twistflow.Config(), options)
    increase = (scores - baseline).max()
    return (
        f"`{problem.name}`",
        *(f"{value:.3f}" for value in (scores.mean(), baseline.mean(), increase)),
        f"{seconds:.0f} and {baseline_seconds:.0f} CPU-seconds",
        "hold" if increase <= MAX_C2ST_INCREASE else "MISS",
    )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", choices=list(BRANCHING))
    parser.add_argument("--seed", type=int, default=0, help="of the training pairs and the fits")
    parser.add_argument("--steps", type=int, help="a fixed number of training steps")
    parser.add_argument("--pairs", type=int, help="the number of training pairs")
    options = parser.parse_args()
    rows = (make_row(BRANCHING[name], options) for name in options.names or BRANCHING)
    is_default = (options.seed, options.steps, options.pairs) == (0, None, None)
    record_table("branching", HEADER, rows, store=is_default)


if __name__ == "__main__":
    warnings.simplefilter("ignore", twistflow.UnfamiliarObservationWarning)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main()
