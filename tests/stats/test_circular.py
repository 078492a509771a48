"""Scores of periodic variables."""

import math

import numpy as np
import pytest
import torch
from conftest import fit

from twistflow.diagnostics.plots.marginals import MarginalAxis
from twistflow.stats.circular import align_periodic_draws
from twistflow.stats.ensemble import compute_coverage, compute_fair_crps


def test_angle_is_scored_on_its_circle(rng):
    """Truths next to the cut, where draws on its other side are near and not a turn away."""
    x = rng.uniform(-np.pi, np.pi, 100)
    y = rng.normal(np.column_stack([np.cos(x), np.sin(x)]), 0.1)
    space = fit(x, y, {"periodic": [0]}, bounds=(-np.pi, np.pi), steps=0).x
    members = (rng.normal(0, 0.1, (400, 20, 1)) % (2 * np.pi)) - np.pi
    truth = torch.from_numpy(members[:, 0])
    draws = torch.from_numpy(align_periodic_draws(space, members[:, 1:], members[:, 0]))
    assert compute_fair_crps(draws, truth).mean() == pytest.approx(
        0.1 / math.sqrt(math.pi), rel=0.1
    )
    assert compute_coverage(draws, truth).mean() == pytest.approx(0.9, abs=0.04)
    assert np.ptp(MarginalAxis.from_variable(space, 0, [members[:, 0]]).limits) < 1
