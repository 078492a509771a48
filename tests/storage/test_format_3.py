"""Models of format 3, with the values that they gave when written. Never rewrite a released one."""

import numpy as np
import pytest
from conftest import unfamiliar_allowed
from storage_helpers import FIXTURES, load_and_resave


@pytest.mark.parametrize("name", ["series", "trials", "spectral"])
def test_a_stored_model_gives_its_stored_values(name, tmp_path):
    with np.load(FIXTURES / "draws-3.npz") as values:
        rows, draws = values[f"{name}.rows"], values[f"{name}.draws"]
        expected_log_likelihood = values[f"{name}.log_likelihood"]
    for model in load_and_resave(name, tmp_path, version=3):
        y = model.y.unflatten(rows[0])
        with unfamiliar_allowed():
            assert model.posterior(y).sample(4, seed=0) == pytest.approx(draws, abs=5e-3)
        log_likelihood = model.likelihood(draws).log_prob(y)
        assert log_likelihood == pytest.approx(expected_log_likelihood, abs=0.02)


@pytest.mark.parametrize("name", ["groups", "ragged", "joint"])
def test_a_stored_model_of_named_parts_gives_its_stored_draws(name, tmp_path):
    for model in load_and_resave(name, tmp_path, version=3):
        with np.load(FIXTURES / "parts-3.npz") as values, unfamiliar_allowed():
            for part, draws in model.posterior(values[f"{name}.y"]).sample(2, seed=0).items():
                assert draws == pytest.approx(values[f"{name}.{part}"], abs=0.02)


@pytest.mark.parametrize("name", ["constrained", "distilled", "direct", "unrolled"])
def test_a_stored_model_gives_its_stored_draws(name, tmp_path):
    for model in load_and_resave(name, tmp_path, version=3):
        with np.load(FIXTURES / "outputs-3.npz") as values, unfamiliar_allowed():
            draws = model.posterior(values[f"{name}.y"]).sample(2, seed=0)
            assert draws == pytest.approx(values[f"{name}.draws"], rel=5e-3, abs=5e-3)
