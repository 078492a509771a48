"""The default method on Table 2's operators, from pairs alone: 100 test patches, 19 draws each.

    python -m benchmarks restoration [OPERATOR...] [--steps N]

The patches are those of `twistflow reproduce images`, which also trains the paper's two methods.
"""

import time
import warnings

import numpy as np
import torch

import twistflow
from benchmarks.common import create_parser
from benchmarks.imaging.physics import DRAW_COUNT, compute_mean_step
from benchmarks.tables import record_table
from twistflow.operators.imaging import KINDS
from twistflow.problems.photographs import sample_patches
from twistflow.stats.ensemble import compute_coverage, compute_fair_crps

TRAINING_COUNT, TEST_COUNT, SIDE = 6000, 100, 32


def score_operator(kind, steps):
    operator, rng = twistflow.ImageOperator(kind), np.random.default_rng(0)
    x, groups = sample_patches(TRAINING_COUNT, SIDE, rng)
    truth = torch.tensor(sample_patches(TEST_COUNT, SIDE, rng, test=True)[0])
    start_time = time.process_time()
    model = twistflow.fit(x, operator(x), groups=groups, steps=steps)
    seconds = time.process_time() - start_time
    draws = model.posterior(operator(truth)).sample(DRAW_COUNT, seed=0)
    flat = draws.flatten(2), truth.flatten(1)
    roughness = compute_mean_step(draws) / compute_mean_step(truth)
    scores = compute_fair_crps(*flat).mean(), compute_coverage(*flat).mean(), roughness
    return f"`{kind}`", steps or "Default", seconds / 60, *map(float, scores)


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("operators", nargs="*", choices=KINDS)
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    warnings.simplefilter("ignore", twistflow.UnfamiliarObservationWarning)
    record_table(
        "restoration",
        ["Operator", "Steps", "CPU-minutes", "CRPS", "Coverage", "Roughness"],
        (score_operator(kind, options.steps) for kind in options.operators or KINDS),
    )
