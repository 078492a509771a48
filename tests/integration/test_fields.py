"""Fields as x or y, from `fit` to draws and checks."""

import json

import numpy as np
import pytest
import torch
from conftest import fit, unfamiliar_allowed
from operator_helpers import TINY, make_blobs
from PIL import Image
from scipy import stats
from torch import nn

import twistflow
from twistflow import InputError
from twistflow.experiments.images import PAPER_CONFIG, compute_paper_rate_factor
from twistflow.nn.fields import JointUNet


@pytest.mark.parametrize(
    ("x_shape", "y_shape", "axes"),
    [
        ((37, 51), (37, 51), {}),
        ((70, 70), (3,), {}),
        ((9, 11, 3), (9, 11, 3), {}),
        ((1, 20, 20), (1, 5, 5), {}),
        ((2, 5, 7, 6), (1, 5, 7, 6), {}),
        ((33,), (2, 33), {"x_axes": "t", "y_axes": "ct"}),
        ((2,), (500,), {"y_axes": "t"}),
        ((2,), (13, 13), {}),
    ],
)
def test_every_pairing_trains_samples_and_reloads(x_shape, y_shape, axes, rng, tmp_path):
    """x is its level plus a little noise, and y tells the level."""
    level = rng.standard_normal(30)
    x, y = (
        rng.normal(level.reshape(-1, *[1] * len(shape)), 0.05, (30, *shape))
        for shape in (x_shape, y_shape)
    )
    model = fit(x, y, TINY | axes, steps=4, validation=(x[:2], y[:2]))
    model.save(tmp_path / "model")
    with unfamiliar_allowed():
        models = model, twistflow.load(tmp_path / "model", device="cpu")
        draws, reloaded = (one.posterior(y[:2]).sample(3, seed=0) for one in models)
    assert draws.shape == (2, 3, *x_shape)
    assert draws.reshape(2, -1).mean(axis=1) == pytest.approx(level[:2], abs=0.07)
    assert np.array_equal(draws, reloaded)


def test_an_encoder_locates_a_pulse(rng):
    def simulate_trace(x):
        return rng.normal(np.exp(-(((np.linspace(0, 1, 128) - x[:, None]) / 0.02) ** 2)), 0.1)

    x = rng.uniform(0.1, 0.9, 3000)
    model = fit(x, simulate_trace(x), {"y_axes": "t"}, steps=500)
    with unfamiliar_allowed():
        assert model.posterior(simulate_trace(x[:5])).sample(50, seed=0).mean(
            axis=1
        ) == pytest.approx(x[:5], abs=0.03)
    assert model.likelihood(0.5).sample(20, seed=0).mean(axis=0).argmax() in (63, 64)


class CustomNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.SiLU(), nn.Linear(8, 2))

    def forward(self, x_t, y_s, t, s):
        return self.layers(torch.column_stack([x_t, y_s, t, s])).chunk(2, dim=1)


@pytest.mark.parametrize(
    ("name", "create_module"), [("network", CustomNetwork), ("encoder", lambda: nn.Linear(1, 3))]
)
def test_a_custom_module_is_passed_to_load_again(name, create_module, rng, tmp_path):
    model = fit(*rng.standard_normal((2, 200)), {name: create_module()}, steps=8)
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match=f"load\\(path, {name}="):
        twistflow.load(tmp_path / "model")
    reloaded = twistflow.load(tmp_path / "model", device="cpu", **{name: create_module()})
    assert np.array_equal(*(one.posterior(0.1).sample(5, seed=0) for one in (model, reloaded)))


def test_the_papers_network_and_schedule():
    size = {
        name: getattr(PAPER_CONFIG, name) for name in ("width", "multipliers", "blocks", "patch")
    }
    with torch.device("meta"):
        network = JointUNet((3, 64, 64), (3, 64, 64), **size)
    assert sum(weight.numel() for weight in network.parameters()) == pytest.approx(83e6, rel=0.03)
    assert [
        compute_paper_rate_factor(epoch / 300 + 1e-9) for epoch in (0, 100, 200)
    ] == pytest.approx([1, 0.01, 1])


def test_region_means_reveal_wrong_correlations_and_a_mask_limits_the_check(rng):
    x, y = rng.standard_normal((3000, 8, 8)), rng.standard_normal(3000)
    model = fit(x, y, TINY, steps=0, validation=(x[:20], y[:20]))
    assert (
        twistflow.check(model, (x[:150] + x[150:300, :1, :1]) / 2**0.5, y[:150]).verdict
        == "wrong correlations"
    )
    left = np.broadcast_to(np.arange(8) < 4, (8, 8))
    wider = rng.standard_normal((150, 8, 8)) * np.where(left, 1, 2)
    assert [
        twistflow.check(model, wider, y[:150], mask=mask).verdict for mask in (left, ~left)
    ] == ["calibrated", "too narrow"]


def test_a_directory_of_mixed_images_end_to_end(run, tmp_path, rng):
    (tmp_path / "faces").mkdir()
    levels = np.rint((make_blobs(rng, 40)[:, 0] + 1) * 127.5).astype(np.uint8)
    for number, grey in enumerate(levels):
        kinds = (
            Image.fromarray(grey),
            Image.fromarray(grey).convert("RGBA"),
            Image.fromarray(grey.astype(np.uint16) * 257),
        )
        kinds[number % 3].save(tmp_path / "faces" / f"{number:02}.PNG")
    assert "01.PNG" in run("simulate images faces -o pairs.h5", fails=True).err
    run("simulate images faces --channels 1 --range 0 255 --operator blur-mask -o pairs.h5")
    from twistflow.io.reading import read_pairs

    test = read_pairs([tmp_path / "pairs.test.h5"])
    assert test.x[:][:, 0] == pytest.approx(levels[36:], abs=1e-3)
    assert (tmp_path / "pairs.manifest.txt").read_text().split() == [
        f"{n}.PNG" for n in range(36, 40)
    ]
    run("fit pairs.h5 -o model.safetensors --steps 12 --width 8")
    Image.fromarray(np.rint(test.y[0, 0]).astype(np.uint8)).save("seen.png")
    for output in ("draws.png", "draws.npy"):
        run(f"sample model.safetensors seen.png -n 4 --seed 0 -o {output}")
    assert np.asarray(Image.open("draws.png"))[:12, :12] == pytest.approx(
        np.load("draws.npy")[0, 0], abs=0.51
    )
    report = json.loads(run("check model.safetensors pairs.test.h5 -o report.html --json").out)
    assert report["metrics"]["psnr"] > 0
    # The spread of four images' errors is itself uncertain by a fifth.
    np.save("more.npy", np.rint((make_blobs(rng, 60) + 1) * 127.5))
    report = json.loads(run("check model.safetensors more.npy --draws 8 --json").out)
    assert report["metrics"]["spread_skill"] == pytest.approx(1, abs=0.2)


def test_bfloat16_trains_and_keeps_a_float32_state(rng, monkeypatch):
    """The GPU's precision, on any CPU."""
    monkeypatch.setattr(
        "twistflow.workflows.flow_training.train.has_fast_bfloat16", lambda device: True
    )
    x = make_blobs(rng, 60)
    model = fit(x, x[:, 0, 0, :2], TINY, method="conditional", steps=4)
    with unfamiliar_allowed():
        posterior = model.posterior(x[0, 0, 0, :2], steps=2)
    assert model.network.autocasts
    lowered, model.network.autocasts = posterior.sample(2, seed=0), False
    assert 0 < np.abs(lowered - posterior.sample(2, seed=0)).max() < 0.01


@pytest.mark.parametrize("shape", [(2, 9), (2, 5, 5), (1, 3, 3, 3)])
def test_log_prob_of_a_field_is_the_gaussians(rng, shape):
    x = rng.standard_normal((4000, *shape))
    y = rng.normal(x, 1.0)
    config = TINY | {"x_axes": "ct" if len(shape) == 2 else None}
    model = fit(x[20:], y[20:], config, steps=4, validation=(x[:20], y[:20]))
    expected = stats.norm(y[0] / 2, 0.5**0.5)
    points = expected.rvs((20, *shape), random_state=0)
    with unfamiliar_allowed():
        actual = model.posterior(y[0], twist=0, steps=2).log_prob(points)
    assert actual.mean() == pytest.approx(expected.logpdf(points).sum() / 20, abs=0.6)


def test_a_summary_has_the_maps_of_the_draws(rng):
    x = rng.normal(size=(60, 2, 5, 4))
    y = x + rng.normal(size=x.shape)
    posterior = fit(x, y, {"x_axes": "chw"}, steps=0).posterior(y[:3])
    draws, summaries = posterior.sample(30, seed=0), posterior.summary(30)
    for own, summary in zip(draws, summaries, strict=True):
        assert summary.mean == pytest.approx(own.mean(axis=0), abs=1e-5)
        assert summary.sd == pytest.approx(own.std(axis=0, ddof=1), abs=1e-5)
        assert summary.table[:, 0] == pytest.approx(own.mean(axis=(0, 2, 3)), abs=1e-5)
