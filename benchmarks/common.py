"""Shared by the benchmarks: argument parsing, a cache of results, timing and Markdown tables."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "results"
MAX_PEER_SECONDS = 250  # CPU-seconds, of a peer on a long observation


def create_parser(docstring):
    """Return an argument parser whose help opens with a benchmark's `docstring`."""
    return argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def parse_names(docstring, choices, default=None):
    """Return the `choices` named on the command line, or else `default`, or else all of them."""
    parser = create_parser(docstring)
    parser.add_argument("names", nargs="*", choices=list(choices))
    return parser.parse_args().names or default or list(choices)


def load_or_compute(path, compute):
    """Return the JSON value at `path`, first storing `compute()` there if it is missing."""
    if not path.exists():
        value = compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(value))
    return json.loads(path.read_text())


def measure_seconds(job, clock=time.perf_counter, time_budget=2.0):
    """Return the median time of `job`, over up to five runs within `time_budget` seconds."""
    times = []
    while len(times) < 5 and sum(times) < time_budget:
        start_time = clock()
        job()
        times.append(clock() - start_time)
    return statistics.median(times)


class TimedSimulator:
    """Calls `simulate(x, rng)`, and adds up its CPU-seconds."""

    def __init__(self, simulate):
        self.simulate, self.seconds = simulate, 0.0

    def __call__(self, x, rng):
        start_time = time.process_time()
        y = self.simulate(x, rng)
        self.seconds += time.process_time() - start_time
        return y


def format_cells(row):
    return [f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row]


def format_row(row):
    return f"| {' | '.join(format_cells(row))} |"


def format_header(header):
    return format_row(header) + "\n|" + "---|" * len(header)


def print_table(header, rows):
    """Print each of `rows` as soon as it is computed."""
    print("\n" + format_header(header))
    for row in rows:
        print(format_row(row), flush=True)


def run_python(arguments, directory):
    """Runs Python with these arguments. Returns its seconds and its peak memory in GB."""
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(arguments)} failed")
    return time.perf_counter() - start_time, usage.ru_maxrss / 2**20


def run_twistflow(line, directory):
    return run_python(["-m", "twistflow", *line.split()], directory)
