"""Writers of draws."""

import h5py
import numpy as np

from twistflow.io.draws.stream import Draws
from twistflow.io.draws.writing import make_csv_header, write_draws
from twistflow.io.images.format import ImageFormat
from twistflow.io.overwriting import require_replaceable
from twistflow.spaces.build import create_space


def test_hdf5_holds_thousands_of_variable_names(tmp_path, rng):
    names = [f"variable {number}" for number in range(4100)]
    space = create_space("x", np.zeros((1, 4100)), names=names)
    rows = rng.standard_normal((2, 4100))
    write_draws(tmp_path / "d.h5", Draws(space, (), 2, [(slice(0, 2), rows)]), ImageFormat())
    with h5py.File(tmp_path / "d.h5") as stored:
        assert list(stored.attrs["x_names"]) == names
        assert np.array_equal(stored["x"], rows)


def test_variable_named_observation_keeps_its_own_column(tmp_path):
    space = create_space("x", np.zeros((1, 2)), names=["observation", "observation_"])
    rows = np.array([[0.5, 1.5], [2.5, 3.5]])
    draws = Draws(space, (2,), 1, [(slice(0, 2), rows)])
    for name in ("d.csv", "d.nc"):
        write_draws(tmp_path / name, draws, ImageFormat())
    assert (tmp_path / "d.csv").read_text().split() == [
        "observation__,observation,observation_",
        "0,0.5,1.5",
        "1,2.5,3.5",
    ]
    require_replaceable(tmp_path / "d.csv", (), (), False, make_csv_header(space))
    with h5py.File(tmp_path / "d.nc") as stored:
        columns = [stored[f"posterior/{name}"][0, 0] for name in ("observation__", "observation_")]
    assert np.array_equal(np.transpose(columns), rows)
