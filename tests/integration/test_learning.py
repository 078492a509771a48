"""The U-Net learns what the Gaussian start cannot."""

import numpy as np
from conftest import fit, unfamiliar_allowed

SIDE, NOISE = 8, 0.5


def simulate_squares(rng, count):
    """A 3×3 square of either sign on a blank grid, seen through strong noise."""
    x = rng.normal(0, 0.05, (count, SIDE, SIDE))
    for field, (row, column) in zip(x, rng.integers(SIDE - 2, size=(count, 2)), strict=True):
        field[row : row + 3, column : column + 3] += rng.choice([-1, 1])
    return x, rng.normal(x, NOISE)


def compute_crps(draws, truth):
    mean_distance = np.abs(draws - np.roll(draws, 1, axis=1)).mean()
    return np.abs(draws - truth[:, None]).mean() - mean_distance / 2


def compute_gray_fraction(draws):
    """The fraction of cells between blank and full, where the prior has none."""
    return np.mean(np.abs(np.abs(draws) - 0.5) < 0.25)


def test_the_unet_beats_the_gaussian_start(rng):
    pairs, validation, (x, y) = (simulate_squares(rng, count) for count in (2000, 20, 60))
    config = {"width": 16, "batch_size": 16}
    models = [fit(*pairs, config, steps=steps, validation=validation) for steps in (0, 160)]
    with unfamiliar_allowed():
        start, learned = (model.posterior(y).sample(9, seed=0) for model in models)
    assert compute_crps(learned, x) < 0.65 * compute_crps(start, x)
    assert compute_gray_fraction(learned) < 0.15 < 0.3 < compute_gray_fraction(start)
    # The range of 9 exact draws holds the truth 8 times in 10.
    covered = (learned.min(axis=1) < x) & (x < learned.max(axis=1))
    assert 0.72 < covered.mean() < 0.92
