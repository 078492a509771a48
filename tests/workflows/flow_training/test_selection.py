"""Selecting the sampler's settings on validation pairs."""

import numpy as np
from conftest import fit


def test_a_few_observations_with_two_modes_keep_the_solver_steps(rng, monkeypatch):
    """The posterior is N(0, 1), but for the 12% of y near 1, where it is two narrow peaks."""
    monkeypatch.setattr(
        "twistflow.workflows.fit.fit_conditioners", lambda data, *_: [data.conditioner]
    )
    is_bimodal = rng.random(20_000) < 0.12
    x = np.where(is_bimodal, rng.normal(rng.choice([-1, 1], 20_000), 0.1), rng.normal(size=20_000))
    config = {"width": 32, "blocks": 2, "learning_rate": 0.015}
    model = fit(x, rng.normal(is_bimodal, 0.05), config, steps=400)
    decision = model.history.decisions[0]
    assert decision.name == "solver steps"
    assert model.settings.sampling.solver.steps > 6

    def compute_gap_fraction(**options):
        return np.mean(np.abs(model.posterior(1.0, **options).sample(4000, seed=0)) < 0.7)

    expected = compute_gap_fraction(solver="midpoint", steps=32)
    assert abs(compute_gap_fraction() - expected) < abs(compute_gap_fraction(steps=6) - expected)
