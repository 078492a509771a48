"""Kills `fit` and `simulate` at random moments, resumes them, and compares with a complete run.

python -m benchmarks faults [KILL_COUNT]
"""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from benchmarks.common import create_parser
from benchmarks.tables import record_table

TWISTFLOW = [sys.executable, "-m", "twistflow"]
SLOW_SIMULATOR = """
import time

def simulate(rng):
    time.sleep(0.002)
    x = rng.normal(size=2)
    return x, x.sum() + rng.normal()
"""


def start_command(line, directory, command=TWISTFLOW):
    return subprocess.Popen(
        [*command, *line.split()], cwd=directory, stderr=subprocess.PIPE, text=True
    )


def wait_for_success(process):
    stderr = process.communicate()[1]
    if process.returncode:
        raise RuntimeError(stderr)
    return stderr


def stop_after_progress(process, directory, signal_number=signal.SIGKILL, delay=0.0, suffix=".*"):
    """Signals the process `delay` seconds after it next writes a checkpoint with that `suffix`."""

    def list_checkpoints():
        files = directory.glob(f"*.partial/**/[!.]*{suffix}")
        return {(path, path.stat().st_mtime_ns) for path in files}

    before = list_checkpoints()
    while process.poll() is None and list_checkpoints() <= before:
        time.sleep(0.02)
    time.sleep(delay)
    process.send_signal(signal_number)
    return process.communicate()[1]


def read_contents(path):
    if path.suffix != ".h5":
        return path.read_bytes()
    with h5py.File(path) as stored:
        return stored["x"][:].tobytes() + stored["y"][:].tobytes()


def run_kill_trials(line, name, directory, kill_count, rng):
    """Kill and resume `line` at least `kill_count` times, and count the identical results."""
    wait_for_success(start_command(f"{line} -o whole-{name}", directory))
    killed, outcomes = 0, []
    while killed < kill_count:
        (directory / name).unlink(missing_ok=True)
        while not (directory / name).exists():
            process = start_command(f"{line} -o {name}", directory)
            stop_after_progress(process, directory, delay=rng.uniform(0, 2))
            killed += process.returncode == -signal.SIGKILL
        if list(directory.glob("*.partial")):  # killed between writing the result and cleanup
            wait_for_success(start_command(f"{line} -o {name}", directory))
        outcomes.append(
            read_contents(directory / name) == read_contents(directory / f"whole-{name}")
        )
    return f"`{line.split()[0]}`", killed, f"{sum(outcomes)} of {len(outcomes)}"


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("kill_count", nargs="?", type=int, default=20)
    kill_count, rng = parser.parse_args().kill_count, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        (directory / "lab.py").write_text(SLOW_SIMULATOR)
        jobs = (
            ("simulate lab:simulate -n 4000", "pairs.h5"),
            ("fit pairs.h5 --steps 3000", "model.safetensors"),
        )
        record_table(
            "faults",
            ["Command", "Kills", "Resumed runs equal to the uninterrupted one"],
            (run_kill_trials(*job, directory, kill_count, rng) for job in jobs),
        )
