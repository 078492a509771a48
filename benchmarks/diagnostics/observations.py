"""How often `check_observation` is right, on a decay curve of 100 points with known faults.

python -m benchmarks observations

A cell counts the runs that say "does not fit", and in brackets those that name the faulty entries.
"""

import numpy as np

import twistflow
from benchmarks.common import create_parser
from benchmarks.problems.problem import Problem, log_gaussian, make_uniform
from benchmarks.tables import record_table

PAIR_COUNT, RUN_COUNT, NOISE = 5000, 100, 0.05
TIMES = np.linspace(0, 5, 100)
LOW, HIGH = np.array([0.3, 1.0, -0.5]), np.array([2.0, 3.0, 0.5])
CASES = ("right data", "a term that the simulator lacks", "twice the noise", "one outlier of 6 sd")


def compute_curve(x):
    rate, amount, offset = np.moveaxis(x[..., None], -2, 0)
    return amount * np.exp(-rate * TIMES) + offset


def simulate_y(x, rng):
    return rng.normal(compute_curve(x), NOISE)


PROBLEM = Problem(
    "offset_decay",
    PAIR_COUNT,
    dict(zip(("rate", "amount", "offset"), map(make_uniform, LOW, HIGH), strict=True)),
    simulate_y,
    lambda x, y: log_gaussian(y, compute_curve(x), NOISE),
    config={"x_names": ["rate", "amount", "offset"]},
)


def simulate_fault(case, x, rng, simulate=simulate_y):
    """Return y with the fault `case`, and a mask of the faulty entries."""
    y, index = simulate(x, rng), rng.integers(len(TIMES))
    match case:
        case "a term that the simulator lacks":  # a bump, 3 sd high
            bump = np.exp(-((TIMES - rng.uniform(1, 4)) ** 2) / (2 * 0.2**2))
            return y + 3 * NOISE * bump, bump > 0.3
        case "twice the noise":
            return rng.normal(y, 3**0.5 * NOISE), np.ones(len(y), bool)
        case "one outlier of 6 sd":
            at = np.arange(len(y)) == index
            return y + 6 * NOISE * rng.choice([-1, 1]) * at, at
    return y, np.zeros(len(y), bool)


def is_fault_located(report, is_faulty):
    """Return whether most entries of the first discrepancy are faulty."""
    return bool(report.discrepancies) and is_faulty[report.discrepancies[0].columns].mean() >= 0.5


def count_detections(model, case, rng):
    counts = np.zeros((2, 2), int)
    for seed in range(RUN_COUNT):
        y, is_faulty = simulate_fault(case, rng.uniform(LOW, HIGH), rng)
        for count, simulator in zip(counts, (simulate_y, None), strict=True):
            report = twistflow.check_observation(model, y, simulator, seed=seed)
            count += report.verdict == "does not fit", is_fault_located(report, is_faulty)
    return case.capitalize(), *(f"{detected} ({located})" for detected, located in counts)


if __name__ == "__main__":
    create_parser(__doc__).parse_args()
    model, rng = PROBLEM.fit_default_model(), np.random.default_rng(0)
    header = ["y has", "With the simulator", "With the learned likelihood"]
    record_table("observations", header, (count_detections(model, case, rng) for case in CASES))
