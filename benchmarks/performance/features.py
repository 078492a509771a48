"""CPU-seconds of the calls on a vector model, at a usual size and at ten times that size.

    python -m benchmarks features [PATTERN]

The problem is a growth curve with named parts, a label and ragged trials. Training is cut to 100
steps. A command's time includes its start-up.
"""

import re
import resource
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import twistflow
from benchmarks.common import create_parser, measure_seconds, run_twistflow
from benchmarks.tables import record_table

TIMES = np.linspace(0, 8, 30)
FIT_OPTIONS = {"steps": 100, "progress": False}
PRIOR = {"rate": stats.uniform(0.5, 1.5), "top": stats.uniform(1, 2)}


def simulate_curve(x, rng):
    rate, top = (np.expand_dims(x[name], -1) for name in PRIOR)
    return rng.normal(top / (1 + 20 * np.exp(-rate * TIMES)), 0.1)


def simulate_growth(count, rng):
    x = {name: prior.rvs(count, random_state=rng) for name, prior in PRIOR.items()}
    return x, simulate_curve(x, rng)


def make_calls(scale, directory):
    rng = np.random.default_rng(0)
    (x, y), tests, observed = (simulate_growth(count * scale, rng) for count in (2000, 200, 10))
    model, one = twistflow.fit(x, y, **FIT_OPTIONS), observed[1][0]
    repeats = rng.normal(one, 0.01, (10 * scale, len(one)))
    trials = [rng.normal(top, 1, rng.integers(10, 30) * scale) for top in x["top"][:2000]]
    series = [curve[: rng.integers(10, 31)] for curve in y]
    levels = rng.normal(x["top"][:, None], x["rate"][:, None], (len(y), 4))
    studies = rng.normal(levels[..., None], 1, (len(y), 4, 5))
    labelled = {"top": x["top"][:2000], "fast": x["rate"][:2000] > 1}
    prior = {"rate": stats.beta(2, 2, 0.5, 1.5), "top": stats.beta(2, 2, 1, 2)}
    table = pd.DataFrame(y).add_prefix("t")
    table.assign(**x).to_csv(directory / "pairs.csv", index=False)
    table[: 10 * scale].to_csv(directory / "seen.csv", index=False)
    fit = "fit pairs.csv --x rate,top --y t0:t29 --steps 100 -q --force -o m.safetensors"
    sample = "sample m.safetensors seen.csv -n 1000 --seed 0 -q --force -o draws.csv"
    return {
        "`fit`, 2,000 pairs": lambda: twistflow.fit(x, y, **FIT_OPTIONS),
        "`fit`, a label from 20 ragged trials": lambda: twistflow.fit(
            labelled, trials, **FIT_OPTIONS
        ),
        "`fit`, 2,000 series of 10 to 30 values": lambda: twistflow.fit(x, series, **FIT_OPTIONS),
        "`fit`, 2,000 studies of 4 groups": lambda: twistflow.fit(
            x, studies, config=twistflow.Config(y_axes="ss"), **FIT_OPTIONS
        ),
        "`focus`, 500 simulations": lambda: twistflow.focus(
            PRIOR, simulate_curve, one, simulations=500 * scale, **FIT_OPTIONS
        ),
        "`check`, 200 pairs": lambda: twistflow.check(model, *tests),
        "`check_observation`, 200 replicates": lambda: twistflow.check_observation(
            model, one, replicates=200 * scale
        ),
        "`accuracy`, 1,000 replicates": lambda: twistflow.check_observation(
            model, one, simulate_curve, replicates=1000 * scale
        ),
        "`pool`, 10 observations": lambda: model.pool(repeats).sample(1000),
        "Another prior, 1,000 draws": lambda: model.posterior(one, prior=prior).sample(
            1000 * scale
        ),
        "`summary`, 10 observations": lambda: model.posterior(observed[1]).summary(),
        "`mode`, 1 observation": lambda: model.posterior(observed[1][:scale]).mode(),
        "The likelihood's `log_prob`, 200 pairs": lambda: model.likelihood(tests[0]).log_prob(
            tests[1]
        ),
        "`twistflow fit`, 2,000 rows of CSV": lambda: run_twistflow(fit, directory),
        "`twistflow sample`, 10 rows, to CSV": lambda: run_twistflow(sample, directory),
    }


def read_cpu_clock():
    """Return the CPU-seconds of this process and of the commands that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def time_calls(scale, pattern):
    with tempfile.TemporaryDirectory() as directory:
        return {
            name: measure_seconds(call, read_cpu_clock, 0.1)
            for name, call in make_calls(scale, Path(directory)).items()
            if re.search(pattern, name)
        }


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression of row names")
    pattern = parser.parse_args().pattern
    warnings.simplefilter("ignore")
    usual, large = time_calls(1, pattern), time_calls(10, pattern)
    rows = ((name, usual[name], large[name]) for name in usual)
    record_table("features", ["Call", "CPU-seconds", "At ten times the size"], rows)
