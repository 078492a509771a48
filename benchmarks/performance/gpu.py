"""Training and sampling speed on a GPU.

    python -m benchmarks gpu [unet] [defaults] [--smoke]

`unet` times the paper's U-Net on 64×64 colour images, with our recipe and with the paper's: eager
float32 (with TF32 convolutions, PyTorch's default), AdamW and 100 Euler steps. `defaults` times
whole fits of the default networks. `--smoke` runs the same code at a size that suits a CPU.
"""

import sys
import time
from dataclasses import replace

import numpy as np
import torch

import twistflow
from benchmarks.common import create_parser, print_table
from twistflow.experiments.images import PAPER_CONFIG
from twistflow.problems.photographs import sample_patches
from twistflow.problems.toy import TOYS

SECTIONS = ("unet", "defaults")
SMOKE = "--smoke" in sys.argv
WARM_UP_STEPS, TIMED_STEPS, BATCH_SIZE, DRAW_COUNT = (1, 1, 2, 1) if SMOKE else (20, 60, 32, 512)
PAPER = replace(PAPER_CONFIG, width=8, blocks=1, multipliers=(1, 2)) if SMOKE else PAPER_CONFIG


def read_clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_training(x, y, config, **options):
    """Return the model, its images a second, and the seconds that the warm-up steps took.

    The schedule is called once a step, so it reads the clock.
    """
    steps, times = WARM_UP_STEPS + TIMED_STEPS + 1, {}

    def record_time(progress):
        if (step := round(progress * steps)) in (0, WARM_UP_STEPS, WARM_UP_STEPS + TIMED_STEPS):
            times[step] = read_clock()
        return 0.1

    config = replace(config, schedule=record_time, batch_size=BATCH_SIZE)
    model = twistflow.fit(
        x[2:], y[2:], validation=(x[:2], y[:2]), steps=steps, config=config, **options
    )
    start, warm, end = (times[step] for step in sorted(times))
    return model, BATCH_SIZE * TIMED_STEPS / (end - warm), warm - start


def measure_draw_rate(posterior, count):
    if not SMOKE:
        posterior.sample(count)
    start = read_clock()
    posterior.sample(count)
    return count / (read_clock() - start)


def measure_paper_unet():
    x, _ = sample_patches(40 if SMOKE else 1000, 64, np.random.default_rng(0))
    y = twistflow.ImageOperator("blur-downsample")(x)
    config = replace(PAPER, cuda_graphs=False)
    model, paper_rate, warm_up = time_training(x, y, config, method="twist", standardize=False)
    posterior = model.posterior(y[0], solver="euler", steps=100)
    paper_draw_rate = measure_draw_rate(posterior, max(DRAW_COUNT // 4, 1))
    yield "The paper's", round(paper_rate), 1.0, warm_up, paper_draw_rate, 1.0
    size = {name: getattr(PAPER, name) for name in ("width", "multipliers", "blocks", "patch")}
    for name, options in {
        "Ours, eager": {"cuda_graphs": False},
        "With CUDA graphs": {"cuda_graphs": True},
        "And compiled": {"cuda_graphs": True, "compile": True},
    }.items():
        model, rate, warm_up = time_training(x, y, twistflow.Config(**size, **options))
        draw_rate = measure_draw_rate(model.posterior(y[0], twist=0, steps=11), DRAW_COUNT)
        yield name, round(rate), rate / paper_rate, warm_up, draw_rate, draw_rate / paper_draw_rate


def measure_default_networks():
    rng = np.random.default_rng(0)
    images, _ = sample_patches(40 if SMOKE else 2000, 32, rng)
    blurred = twistflow.ImageOperator("blur-downsample")(images)
    moons = TOYS["two-moons"].simulate(rng, 10_000)
    for name, (x, y), steps, device, cuda_graphs, draw_count in (
        ("Two moons", moons, 2000, "cpu", False, 10_000),
        ("Two moons", moons, 2000, "cuda", False, 10_000),
        ("Two moons", moons, 2000, "cuda", True, 10_000),
        ("32×32 colour", (images, blurred), 500, "cuda", False, 2000),
        ("32×32 colour", (images, blurred), 500, "cuda", True, 2000),
    ):
        config = twistflow.Config(cuda_graphs=cuda_graphs)
        options = {"config": config, "device": None if SMOKE else device, "progress": False}
        twistflow.fit(x[:40], y[:40], steps=8, **options)
        start = read_clock()
        model = twistflow.fit(x, y, steps=8 if SMOKE else steps, **options)
        seconds = read_clock() - start
        draw_rate = measure_draw_rate(model.posterior(y[0]), 2 if SMOKE else draw_count)
        yield name, steps, device, cuda_graphs, seconds, round(draw_rate)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS)
    parser.add_argument("--smoke", action="store_true")
    sections = parser.parse_args().sections or SECTIONS
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{device_name}, PyTorch {torch.__version__}")
    if "defaults" in sections:
        header = ["Problem", "Steps", "Device", "CUDA graphs", "`fit`, s", "Draws a second"]
        print_table(header, measure_default_networks())
    if "unet" in sections:
        header = ["Recipe", "Images a second", "Ratio", "Warm-up, s", "Draws a second", "Ratio"]
        print_table(header, measure_paper_unet())
