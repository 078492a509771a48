"""Super-resolution by 4 from 200 faces of 20 people, tested on one face each of 20 others.

    python -m benchmarks faces DIRECTORY [--steps N] [--picture F]

DIRECTORY is the ORL Database of Faces (AT&T Laboratories Cambridge), which holds s1/1.pgm to
s40/10.pgm. The baseline is the exact posterior of a Gaussian fit to the same faces.
"""

import time
import warnings
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

import twistflow
from benchmarks.common import create_parser
from benchmarks.imaging.physics import DRAW_COUNT, compute_mean_step
from benchmarks.tables import record_table
from twistflow.stats.ensemble import compute_coverage, compute_fair_crps

CROP, FACTOR = (6, 12, 86, 108), 4  # the crop is halved, to 48×40


def load_faces(directory, people, count):
    """Return the first `count` faces (·, 48, 40) of each of `people`, in [0, 1]."""
    paths = (directory / f"s{person}" / f"{i + 1}.pgm" for person in people for i in range(count))
    return np.stack([Image.open(path).crop(CROP).reduce(2) for path in paths]) / np.float32(255)


def downsample_images(x):
    return F.avg_pool2d(x, FACTOR)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--picture")
    options = parser.parse_args()
    warnings.simplefilter("ignore", twistflow.UnfamiliarObservationWarning)
    x, people = load_faces(options.directory, range(1, 21), 10), np.arange(20).repeat(10)
    truth = torch.tensor(load_faces(options.directory, range(21, 41), 1))
    samplers = {
        "Gaussian fit": {"steps": 0, "config": twistflow.Config(summarise=False)},
        "Default": {"steps": options.steps},
    }
    rows, panels = [], [truth]
    for name, settings in samplers.items():
        start_time = time.process_time()
        model = twistflow.fit(
            x, operator=downsample_images, noise=0, bounds=(0, 1), groups=people, **settings
        )
        seconds = time.process_time() - start_time
        draws = model.posterior(downsample_images(truth)).sample(DRAW_COUNT, seed=0)
        flat = draws.flatten(2), truth.flatten(1)
        scores = compute_fair_crps(*flat).mean(), compute_coverage(*flat).mean()
        roughness = compute_mean_step(draws) / compute_mean_step(truth)
        rows.append((name, model.history.steps, seconds / 60, *map(float, (*scores, roughness))))
        panels.append(draws[:, 0])
    header = ["Sampler", "Steps", "CPU-minutes", "CRPS", "Coverage", "Roughness"]
    record_table("faces", header, rows)
    if options.picture:
        montage = torch.cat([torch.cat(list(images[::2]), dim=1) for images in panels])
        Image.fromarray((255 * montage).byte().numpy()).save(options.picture)


if __name__ == "__main__":
    main()
