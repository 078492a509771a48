"""Saving and loading models, and corrupt model files."""

import errno
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
from conftest import fit

import twistflow
from twistflow import InputError


def rewrite_metadata(path, change):
    with safetensors.safe_open(path, "pt") as stored:
        record = json.loads(stored.metadata()["twistflow"])
    change(record)
    return safetensors.torch.save(
        safetensors.torch.load_file(path), {"twistflow": json.dumps(record)}
    )


def test_non_default_model_round_trips(rng, tmp_path):
    x = rng.random((300, 2))
    model = fit(
        x,
        np.exp(9 * x),
        {"width": 24, "blocks": 1},
        method="twist",
        latent_scale=0.3,
        bounds=(0, [1, np.inf]),
        steps=8,
    )
    model.save(tmp_path / "model")
    loaded = twistflow.load(tmp_path / "model", device="cpu")
    assert np.array_equal(
        *(one.posterior([50.0, 9.0]).sample(9, seed=1) for one in (model, loaded))
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.read_bytes()[:-100], "truncated"),
        (lambda path: b"\x80\x04cos\nsystem\n", "not a twistflow model"),
        (lambda path: (2**60).to_bytes(8, "little") + b"{}", "not a twistflow model"),
        (lambda path: safetensors.torch.save({}), "not a twistflow model"),
        (lambda path: rewrite_metadata(path, lambda r: r.update(format_version=99)), "Upgrade"),
        (lambda path: rewrite_metadata(path, lambda r: r["x"].update(shape=[10**12])), "corrupt"),
        (
            lambda path: rewrite_metadata(
                path, lambda r: r["settings"]["architecture"]["x"].update(width=10**7)
            ),
            "corrupt",
        ),
        (
            lambda path: rewrite_metadata(
                path, lambda r: r["settings"]["architecture"]["x"].update(blocks=10**9)
            ),
            "blocks",
        ),
        (
            lambda path: rewrite_metadata(
                path, lambda r: r["settings"]["sampling"]["solver"].update(steps=10**12)
            ),
            "steps",
        ),
    ],
)
def test_corrupt_model_file_is_rejected(linear_model, tmp_path, damage, message):
    linear_model.save(tmp_path / "good")
    (tmp_path / "bad").write_bytes(damage(tmp_path / "good"))
    with pytest.raises(InputError, match=message):
        twistflow.load(tmp_path / "bad")


def test_failed_write_keeps_the_previous_file(linear_model, tmp_path, monkeypatch):
    def write_until_full(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "model").write_text("previous")
    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    with pytest.raises(OSError, match="No space"):
        linear_model.save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]
