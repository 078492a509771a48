"""The CUDA path, against the CPU's."""

import numpy as np
import pytest
import torch
from conftest import fit, scalar_pairs, unfamiliar_allowed

import twistflow
from twistflow.seismic.pairs import create_seismic_jobs
from twistflow.seismic.survey import PRESETS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("config", [{}, {"cuda_graphs": True}])
def test_a_model_trained_on_a_gpu_loads_on_a_cpu(tmp_path, config):
    model = fit(*scalar_pairs(20_000), config, method="conditional", steps=500, device=None)
    assert model.device.type == "cuda"
    model.save(tmp_path / "model")
    models = model, twistflow.load(tmp_path / "model", device="cpu")
    on_gpu, on_cpu = (one.posterior(1.0).sample(4000, seed=0) for one in models)
    assert on_gpu == pytest.approx(on_cpu, abs=1e-3)
    assert (on_cpu.mean(), on_cpu.std()) == pytest.approx((0.8, 0.447), abs=0.04)
    assert models[0].posterior(1.0).log_prob(0.8) == pytest.approx(-0.114, abs=0.1)


def test_a_field_trains_checks_and_distills(rng):
    operator = twistflow.ImageOperator("lowpass")
    x = twistflow.ImageOperator("lowpass", keep=0.5)(
        rng.standard_normal((3000, 1, 20, 20), np.float32)
    )
    model = fit(x[200:], operator(x[200:]), operator=operator, steps=100, device="cuda")
    with unfamiliar_allowed():
        student = twistflow.distill(model, x, operator(x), progress=False)
    report = twistflow.check(student, x[:200], operator(x[:200]))
    assert report.metrics["coverage_90"] == pytest.approx(0.9, abs=0.03)


def test_waves_are_the_same_on_a_gpu():
    on_gpu, on_cpu = (
        create_seismic_jobs(PRESETS["quick"], None, 2, 0, 0, device)[0].make_part(0)["y"]
        for device in ("cuda", "cpu")
    )
    assert np.linalg.norm(on_gpu - on_cpu) < 1e-3 * np.linalg.norm(on_cpu)
