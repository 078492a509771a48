"""`plot`."""

import numpy as np
import pandas as pd
import pytest
from conftest import fit

import twistflow


def test_plot_accepts_draws_refined_draws_and_lists(linear_model, rng):
    posterior = linear_model.posterior([0.0, 0.0])
    draws = posterior.sample(300, seed=0)
    table = pd.DataFrame(draws + np.array([0, 0, 50]), columns=["a", "b", "c"])[["c", "b", "a"]]
    overlay = twistflow.plot([posterior, table], labels=["fit", "MCMC"], variables=["c"], n=300)
    assert [text.get_text() for text in overlay.legends[0].texts] == ["fit", "MCMC"]
    assert overlay.axes[0].get_xlim() == pytest.approx((0, 50), abs=8)
    assert twistflow.plot(table).axes[-1].get_xlabel() == "a"
    refined = posterior.refine(lambda x: posterior.log_prob(x), 100, seed=0)
    assert twistflow.plot(refined).axes[-2].get_xlabel() == "b [s]"
    bars = twistflow.plot({"count": np.repeat([0, 1, 3], [10, 30, 60])}).axes[0].patches
    assert [bar.get_height() for bar in bars] == pytest.approx([0.1, 0.3, 0.6])
    assert len(twistflow.plot(list(rng.random((2, 5, 8, 8)))).axes) == 10
    with pytest.raises(twistflow.InputError, match="2 different names"):
        twistflow.plot([draws, draws], labels=["one"])


def test_plot_uses_names_and_log_axes(rng):
    logs = rng.normal(0, 3, (3000, 2))
    model = fit(
        np.column_stack([np.exp(logs[:, 0]), logs[:, 1]]),
        rng.normal(logs, 3),
        {"x_names": ["rate", "offset"], "x_units": ["1/s", ""]},
        steps=0,
    )
    bottom = twistflow.plot(model.posterior([0.0, 0.0])).axes[-2:]
    assert [(ax.get_xlabel(), ax.get_xscale()) for ax in bottom] == [
        ("rate [1/s]", "log"),
        ("offset", "linear"),
    ]
