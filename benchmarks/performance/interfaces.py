"""The time of each public call on small and large inputs, and the start-up of the commands.

    python -m benchmarks interfaces [CASE ...]

Training is cut to 20 steps, so that the table shows the cost of everything around the steps. The
second column is the first's CPU time less that of those steps; the others are by the clock.
"""

import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import twistflow
from benchmarks.common import measure_seconds, parse_names, run_python, run_twistflow
from benchmarks.tables import record_table
from twistflow.training.stepper import Stepper

# The number of pairs, x's shape and y's.
CASES = {
    "tiny": (200, (2,), (2,)),
    "200-parameters": (20_000, (200,), (100,)),
    "million-pairs": (1_000_000, (5,), (8,)),
    "from-an-image": (2000, (3,), (64, 64)),
    "128x128-colour": (300, (3, 128, 128), (3, 128, 128)),
    "32-cubed": (300, (1, 32, 32, 32), (1, 32, 32, 32)),
}
HEADER = [
    "Case",
    "`fit`",
    "Of that, CPU outside its steps",
    "Save and load",
    "1 draw",
    "100 draws",
    "`log_prob` of 10",
    "`check` of 10",
    "Report",
    "`plot`",
]


def simulate_pairs(count, x_shape, y_shape):
    """Both sides are linear in a few hidden values, with noise."""
    rng = np.random.default_rng(0)
    hidden = rng.standard_normal((count, 4), np.float32)
    for shape in (x_shape, y_shape):
        signal = hidden @ rng.standard_normal((4, np.prod(shape)), np.float32)
        yield (signal + rng.standard_normal(signal.shape, np.float32)).reshape(count, *shape)


def time_calls(name, directory):
    x, y = simulate_pairs(*CASES[name])
    step, steps, fit = Stepper.step, [], twistflow.fit

    def time_step(*arguments):
        steps.append(measure_seconds(lambda: step(*arguments), time.process_time, time_budget=1e-9))

    start_time, cpu = time.perf_counter(), time.process_time()
    with mock.patch.object(Stepper, "step", time_step):
        model = fit(x[10:], y[10:], steps=20, progress=False)
    yield from (time.perf_counter() - start_time, time.process_time() - cpu - sum(steps))
    path, reports = directory / f"{name}.safetensors", []
    np.save(directory / f"{name}.npy", y[0])
    calls = (
        lambda: (model.save(path), twistflow.load(path)),
        lambda: model.posterior(y[0]).sample(1),
        lambda: model.posterior(y[0]).sample(100),
        lambda: model.posterior(y[0], twist=0).log_prob(x[:10]),
        lambda: reports.append(twistflow.check(model, x[:10], y[:10])),
        lambda: reports[0].save(directory / "report.html"),
        lambda: twistflow.plot(model.posterior(y[0])).savefig(directory / "plot.png"),
    )
    yield from (measure_seconds(call, time_budget=0.3) for call in calls)


def time_startup(directory):
    importing = measure_seconds(
        lambda: run_python(["-c", "import torch"], directory), time_budget=10
    )
    yield "`import torch`", importing, 1.0
    for line in ("--help", "sample tiny.safetensors tiny.npy -q -o draws.npy"):
        elapsed = measure_seconds(lambda line=line: run_twistflow(line, directory), time_budget=10)
        yield f"`twistflow {line.split()[0]}`", elapsed, elapsed / importing


if __name__ == "__main__":
    warnings.simplefilter("ignore", twistflow.UnfamiliarObservationWarning)
    with tempfile.TemporaryDirectory() as temporary:
        directory, names = Path(temporary), parse_names(__doc__, CASES)
        rows = ((f"`{name}`", *time_calls(name, directory)) for name in names)
        record_table("interfaces", HEADER, rows)
        if "tiny" in names:
            record_table("startup", ["Command", "Seconds", "Ratio"], time_startup(directory))
