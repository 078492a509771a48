"""How time and memory grow with ten times the work, and training from a 10 GB pairs file.

python -m benchmarks scale [growth] [streaming]
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import parse_names, print_table, run_twistflow
from benchmarks.tables import record_table
from twistflow.io.pairs_file import Description, write_pairs

X_SIZE, Y_SIZE, PART = 20, 60, 2**17
STEPS = 500, 2500


def write_random_pairs(path, count):
    def generate_parts():
        rng = np.random.default_rng(0)
        for start in range(0, count, PART):
            y = rng.random((min(PART, count - start), Y_SIZE), np.float32)
            yield {"x": y[:, :X_SIZE] ** 2 + 0.1 * rng.random((len(y), X_SIZE), np.float32), "y": y}

    write_pairs(path, generate_parts(), count, Description())


def measure_streaming(directory):
    """The rate comes from the difference between a long run and a short one."""
    for name, count in (
        ("In memory", 10**6),
        ("10 GB, streamed", 31_250_000),
    ):
        write_random_pairs(directory / "pairs.h5", count)
        line = "fit pairs.h5 -q -o model.safetensors --steps"
        (short, _), (long, memory) = (
            run_twistflow(f"{line} {steps}", directory) for steps in STEPS
        )
        yield name, short, (STEPS[1] - STEPS[0]) / (long - short), memory
    (directory / "pairs.h5").unlink()


def measure_growth(directory):
    for count in (1, 200, 2000):
        np.save(directory / f"y{count}.npy", np.random.default_rng(1).normal(2, 0.5, count))
    lines = {
        "`simulate`, 10⁵ pairs": ("simulate ring -q -n {0} -o {0}.h5", 10**5),
        "`fit`, 10⁵ pairs": ("fit {}.h5 -q --steps 200 -o ring.safetensors", 10**5),
        "`sample`, 10⁵ draws": ("sample ring.safetensors y1.npy -q -n {} -o draws.npy", 10**5),
        "`sample`, 200 observations": (
            "sample ring.safetensors y{}.npy -q -n 500 -o draws.npy",
            200,
        ),
    }
    for name, (line, count) in lines.items():
        small, large = (run_twistflow(line.format(size), directory) for size in (count, 10 * count))
        yield name, small[0], large[0], small[1], large[1]


if __name__ == "__main__":
    sections = parse_names(__doc__, ["growth", "streaming"])
    with tempfile.TemporaryDirectory() as temporary:
        if "growth" in sections:
            header = ["Command", "Seconds", "At ten times", "Peak GB", "Peak GB at ten times"]
            record_table("scale", header, measure_growth(Path(temporary)))
        if "streaming" in sections:
            header = ["Pairs", f"Seconds for {STEPS[0]} steps", "Steps a second", "Peak GB"]
            print_table(header, measure_streaming(Path(temporary)))
