"""How `fit` scales with the length of y, and how closely it keeps `max_seconds`.

    python -m benchmarks limits

Each fit is a new process, whose clock is its CPU time, so that a busy machine does not count.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import torch

from benchmarks.common import create_parser
from benchmarks.tables import record_table
from twistflow import fit

# The number of pairs, the length of y, and the option that limits the fit.
CASES = [
    *((2000, length, "steps", 20) for length in (200, 2000, 20_000)),
    (2000, 2000, "max_seconds", 5),
    (100_000, 200, "max_seconds", 5),
    (100_000, 200, "max_seconds", 50),
]


def measure_fit(pair_count, length, option, value):
    """Fit a noisy sine on a slope, and return a row of the table."""
    torch.set_num_threads(1)
    rng, times = np.random.default_rng(0), np.linspace(0, 1, length, dtype=np.float32)
    x = rng.standard_normal((pair_count, 3), np.float32)
    amplitude, frequency, slope = x.T[..., None]
    y = 0.3 * rng.standard_normal((pair_count, length), np.float32)
    y += amplitude * np.sin((6 + frequency) * times) + slope * times
    start_time = time.process_time()
    with mock.patch("time.monotonic", time.process_time):
        fit(x, y, progress=False, **{option: value})
    seconds = time.process_time() - start_time
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return f"`{option}={value}`", f"{pair_count:,}", f"{length:,}", seconds, memory


if __name__ == "__main__":
    create_parser(__doc__).parse_args()
    header = ["Option", "Pairs", "Length of y", "CPU-seconds", "Peak GB"]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as executor:
        rows = executor.map(measure_fit, *zip(*CASES, strict=True))
        record_table("limits", header, rows, key_count=3)
