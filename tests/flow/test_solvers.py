"""The ODE solvers, against a closed form."""

import math

import pytest
import torch

from twistflow.flow.solvers import ODE, Solver

GROWTH = ODE(lambda state, t: state * torch.cos(t), clock=lambda t: t, time=lambda p: p)


@pytest.mark.parametrize(("name", "order"), [("euler", 1), ("midpoint", 2), ("multistep", 2)])
def test_a_solver_converges_at_its_order(name, order):
    start = torch.ones(1, 1, dtype=torch.float64)
    coarse, fine = (
        abs(Solver(name, steps).solve(GROWTH, start) - math.exp(math.sin(1)))
        for steps in (256, 512)
    )
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.1)


def test_the_adaptive_solver_meets_its_tolerance():
    assert Solver("adaptive").solve(GROWTH, torch.ones(1, 1)) == pytest.approx(
        math.exp(math.sin(1)), 1e-4
    )
