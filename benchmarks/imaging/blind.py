"""Blind deblurring of 32×32 phantoms, whose Gaussian kernel's sd is unknown: 200 test images.

    python -m benchmarks blind [--seconds 900] [--pairs]

`fit` is given the images, the widths and the operator or, with --pairs, blurred images in place of
the operator. The model that is told the width is the same model's `field` factor.
"""

import time
import warnings

import numpy as np
import torch

import twistflow
from benchmarks.common import create_parser
from benchmarks.imaging.physics_data import make_phantoms
from benchmarks.tables import record_table
from twistflow.stats.ensemble import compute_coverage, compute_spread_and_error

SIDE, NOISE_SD, WIDTH_RANGE = 32, 0.02, (0.5, 2.0)
TRAINING_COUNT, TEST_COUNT, SCORED_IMAGE_COUNT, DRAW_COUNT = 2000, 200, 40, 9


def apply_blur(image, width):
    """Blur each of `image` (n, SIDE, SIDE) with its own `width` (n,), in pixels."""
    positions = torch.arange(SIDE).to(image)
    taps = torch.exp(-(((positions[:, None] - positions) / width[:, None, None]) ** 2) / 2)
    taps = taps / taps.sum(dim=2, keepdim=True)
    return taps @ image @ taps.mT


def simulate_pairs(count, seed):
    rng = np.random.default_rng([seed, 1])
    images = make_phantoms(count, seed).reshape(count, SIDE, 2, SIDE, 2).mean(axis=(2, 4))
    widths = rng.uniform(*WIDTH_RANGE, count).astype(np.float32)
    blurred = apply_blur(torch.tensor(images), torch.tensor(widths)).numpy()
    return {"image": images, "width": widths}, rng.normal(blurred, NOISE_SD).astype(np.float32)


def compute_rmse(draws, truth):
    """The mean's error, without the part that is due to the number of draws."""
    spread, error = compute_spread_and_error(
        torch.tensor(draws).flatten(2), torch.tensor(truth).flatten(1)
    )
    return float((error - spread / (DRAW_COUNT + 1)).mean().sqrt())


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--seconds", type=float)
    parser.add_argument("--pairs", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", twistflow.UnfamiliarObservationWarning)
    x, y = simulate_pairs(TRAINING_COUNT, 0)
    given = {"y": y} if options.pairs else {"operator": apply_blur, "noise": NOISE_SD}
    start_time = time.process_time()
    model = twistflow.fit(x, max_seconds=options.seconds, **given)
    seconds = time.process_time() - start_time

    x, y = simulate_pairs(TEST_COUNT, 1)
    widths = model.parameters.posterior(y).sample(99, seed=0)["width"]
    coverage = compute_coverage(torch.tensor(widths)[..., None], torch.tensor(x["width"])[:, None])
    rows = [
        ("CPU-minutes", seconds / 60),
        ("The width's 90% coverage", float(coverage.mean())),
        ("The width's RMSE", float(np.sqrt(np.mean((widths.mean(axis=1) - x["width"]) ** 2)))),
    ]
    images, true_widths, y = (part[:SCORED_IMAGE_COUNT] for part in (*x.values(), y))
    blind = model.posterior(y).sample(DRAW_COUNT, seed=0)["image"]
    told_y = model.append_parameters(y.reshape(len(y), -1), true_widths[:, None])
    told = model.field.posterior(told_y).sample(DRAW_COUNT, seed=0)
    blind_error, told_error = (compute_rmse(draws, images) for draws in (blind, told))
    rows += [
        ("RMSE of the blurred input", float(np.sqrt(np.mean((y - images) ** 2)))),
        ("RMSE, blind", blind_error),
        ("RMSE, told the width", told_error),
        ("Their ratio", blind_error / told_error),
    ]
    record_table("blind", ["Measure", "Value"], rows, store=not options.pairs)


if __name__ == "__main__":
    main()
