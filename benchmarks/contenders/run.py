"""Trains one sampler on one core, and stores its draws and its CPU-seconds.

    python -m benchmarks.contenders.run METHOD CASE PAIRS [SEED]

The `sbibm` benchmark calls this, in the environment that the method needs.
"""

import os
import sys
import time
import warnings

import numpy as np

from benchmarks.common import RESULTS
from benchmarks.contenders.cases import make_case

CACHE = RESULTS / "contest"
DRAW_COUNT, LONG_DRAW_COUNT = 5000, 2000
TIMED_METHODS = ("twistflow", "nsf")  # whose models the `speed` benchmark reads


def get_result_path(method, name, pairs, seed=0, suffix=".npz"):
    return CACHE / f"{method}-{name}-{pairs}-{seed}{suffix}"


def get_trainer(method):
    """Return a function from a case and a seed to an object with `sample(y, count)`."""
    if method in ("coupling", "matching"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # JAX uses every available core
        from benchmarks.contenders.bayesflow_peer import BayesFlow

        return lambda case, seed: BayesFlow(method, case, seed)
    if method in ("nsf", "fmpe"):
        from benchmarks.contenders.sbi_peer import Sbi

        return lambda case, seed: Sbi(method, case, seed)
    from benchmarks.contenders.twistflow_defaults import Twistflow

    return Twistflow


def main(method, name, pairs, seed=0):
    case, train = make_case(name, int(pairs), int(seed)), get_trainer(method)
    start_time = time.process_time()
    sampler = train(case, int(seed))
    seconds = time.process_time() - start_time
    count = LONG_DRAW_COUNT if case.is_long else DRAW_COUNT
    print(f"Trained in {seconds:.0f} CPU-seconds.", flush=True)
    draws = np.stack([sampler.sample(y, count) for y in case.observations])
    CACHE.mkdir(parents=True, exist_ok=True)
    if method in TIMED_METHODS:
        sampler.save(get_result_path(method, name, pairs, seed, ".model"))
    np.savez(get_result_path(method, name, pairs, seed), draws=draws, seconds=seconds)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(*sys.argv[1:])
