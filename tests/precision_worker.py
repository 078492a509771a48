"""The fits of test_precision.py, which a spawned process must be able to import."""

import ctypes

import numpy as np
import torch
from conftest import fit, unfamiliar_allowed

M_PERTURB = -6


def draw_in_each_precision(x_shape, y_shape, config):
    """After a few steps in the default precision, in float32, and untrained."""
    # malloc then fills memory with the low byte's complement, 0xFF: NaN in every float type.
    ctypes.CDLL(None).mallopt(M_PERTURB, 0x100)
    assert torch.empty(10_000).isnan().all()
    rng = np.random.default_rng(0)
    level = rng.standard_normal(40)
    x, y = (
        rng.normal(level.reshape(-1, *[1] * len(shape)), 0.3, (40, *shape))
        for shape in (x_shape, y_shape)
    )

    def draws(bfloat16, steps):
        # This method keeps its last weights; the default could fall back on the Gaussian start.
        options = {"method": "conditional", "steps": steps, "validation": (x[:2], y[:2])}
        model = fit(x, y, config | {"batch_size": 4, "bfloat16": bfloat16}, **options)
        with unfamiliar_allowed():
            return model.posterior(y[:2], steps=4).sample(4, seed=0)

    return draws(None, 8), draws(False, 8), draws(False, 0)
