"""Training on pairs that are not held in memory."""

import h5py
import numpy as np
import pytest
import zarr
from conftest import fit, fit_flow, scalar_pairs

import twistflow


@pytest.mark.parametrize("store", ["memmap", "h5py", "zarr"])
def test_stored_pairs_are_streamed(tmp_path, monkeypatch, store):
    """The pairs are sorted, so statistics from the first rows alone would be wrong."""
    monkeypatch.setattr("twistflow.data.dataset.MAX_IN_MEMORY_VALUES", 100)
    monkeypatch.setattr("twistflow.data.file_reader.WINDOW_VALUES", 2000)
    monkeypatch.setattr("twistflow.data.file_reader.BLOCK_VALUES", 8)
    x, y = scalar_pairs(20_000)
    sides = np.sort(x), y[np.argsort(x)]
    sides[1][5] = np.nan

    def store_array(name, values):
        if store == "h5py":
            return h5py.File(tmp_path / name, "w").create_dataset(name, data=values)
        if store == "zarr":
            return zarr.array(values)
        np.save(tmp_path / name, values)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r")

    with pytest.warns(UserWarning, match="Dropped 1 of 20,000"):
        model = fit(*map(store_array, "xy", sides), steps=8)
    draws = model.posterior(1.0).sample(4000, seed=0)
    assert (draws.mean(), draws.std()) == pytest.approx((0.8, 0.447), abs=0.06)


def test_fit_streams_pairs_from_a_simulator():
    def simulate(rng, n):
        x = rng.standard_normal(n)
        return x, rng.normal(x, 0.5)

    draws = (
        fit_flow(twistflow.Simulator(simulate, batched=True), steps=80)
        .posterior(1.0)
        .sample(4000, seed=0)
    )
    assert (draws.mean(), draws.std()) == pytest.approx((0.8, 0.447), abs=0.03)
