"""Files modelled to OpenFWI's recipe."""

from pathlib import Path

import deepwave
import h5py
import numpy as np
import pytest
import torch
from scipy.signal import hilbert

from twistflow.io.reading import read_pairs
from twistflow.seismic.problem import parse_problem
from twistflow.seismic.survey import compute_ricker


def write_openfwi(directory, count, side, samples, rng):
    """Two flat layers, modelled with OpenFWI's survey, time step and sign of the source."""
    tops, depths = rng.uniform(1500, 3000, count), rng.integers(side // 3, side // 2, count)
    ratios = np.where(np.arange(side) >= depths[:, None], 1.3, 1)
    models = np.repeat((tops[:, None] * ratios)[:, None, :, None], side, axis=3).astype(np.float32)
    line = torch.column_stack([torch.ones(side, dtype=torch.long), torch.arange(side)])
    wavelet = torch.from_numpy(-compute_ricker(15, 0.001 * np.arange(samples) - 0.072)).float()
    shots = deepwave.scalar(
        torch.from_numpy(models[:, 0]).repeat_interleave(5, dim=0),
        10.0,
        0.001,
        source_amplitudes=wavelet.repeat(5 * count, 1, 1),
        source_locations=line[np.linspace(0, side - 1, 5).round().astype(int), None].repeat(
            count, 1, 1
        ),
        receiver_locations=line.repeat(5 * count, 1, 1),
        pml_freq=15,
    ).receiver_amplitudes
    for kind, values in (("model", models), ("data", shots.unflatten(0, (count, 5)).mT.numpy())):
        (directory / kind).mkdir(parents=True)
        np.save(directory / kind / f"{kind}1.npy", values)
    return tops, depths


def test_openfwi_files_go_straight_to_pairs(run, rng):
    tops, depths = write_openfwi(Path("FlatVel_A"), 5, 36, 500, rng)
    run("simulate openfwi FlatVel_A -o pairs.h5")
    with h5py.File("pairs.h5") as pairs, h5py.File("pairs.test.h5") as test:
        x, y = (np.concatenate([pairs[side], test[side]]) for side in "xy")
    assert np.array_equal(x, np.load("FlatVel_A/model/model1.npy")[:, 0])
    assert y[:, 1, 0, 18] == pytest.approx(tops, rel=0.01)
    # The image of a step is odd about it, so its envelope peaks there.
    assert np.abs(hilbert(y[:, 0, :, 18])).argmax(axis=1) == pytest.approx(depths, abs=3)

    problem = read_pairs([Path("pairs.h5")]).description.problem
    assert parse_problem(problem)[0].layout.sources[:, 1].tolist() == [0, 90, 180, 260, 350]
    run("migrate pairs.h5 FlatVel_A/data/data1.npy -o y.npy")
    assert np.load("y.npy") == pytest.approx(y, rel=1e-4, abs=1e-4 * float(np.abs(y[:, 0]).max()))

    np.save("shuffled.npy", np.load("FlatVel_A/data/data1.npy")[::-1])
    wrong = run("simulate openfwi FlatVel_A/model/model1.npy shuffled.npy -o other.h5", fails=True)
    assert "off those through" in wrong.err
