"""The density next to a bound."""

import numpy as np
import pytest
import torch

from twistflow.conditioning.conditioner import Context
from twistflow.posterior.density import _compute_capped_log_prob
from twistflow.spaces.normal_scores import NormalScores
from twistflow.spaces.start import GaussianStart


def test_the_density_has_no_spike_at_the_edge_of_a_box():
    start = GaussianStart(
        NormalScores(
            torch.tensor([[0.0], [1.0]]).double(),
            *torch.tensor([[True], [False]]),
            *torch.tensor([[0.0], [1.0]]).double(),
        ),
        torch.zeros(4, 1),
        torch.full((4, 1, 1), 1.1),
    )

    class Standard:
        def log_prob(self, x, context, probes):
            u, log_derivative = context.start.forward(x)
            return log_derivative - u[:, 0] ** 2 / 2

    x, context = (
        torch.tensor([[0.5], [0.99], [0.99999], [1.0]]),
        Context(np.zeros(4), torch.zeros(4), start),
    )
    plain, capped = (
        Standard().log_prob(x, context, None),
        _compute_capped_log_prob(Standard(), x, context, torch.ones(1, 1, 1)),
    )
    assert plain[3] > plain[1] + 1
    assert capped[:2].equal(plain[:2])
    assert capped[2:].tolist() == pytest.approx([float(plain[1])] * 2, abs=0.1)
