"""Files of named arrays."""

import os

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.io import savemat

from twistflow import InputError
from twistflow.io.reading import read_pairs

X, Y = np.array([[1.5, -2.0], [0.25, 3.0], [7.0, 1e-3]]), np.array([[0.5], [1.25], [-4.0]])


def write_hdf5(path, transpose=False):
    with h5py.File(path, "w", userblock_size=512) as stored:
        stored["X"], stored["Y"] = (side.T if transpose else side for side in (X, Y))


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("p.npz", lambda path: np.savez(path, x=X, y=Y)),
        ("p.H5", write_hdf5),
        ("v5.mat", lambda path: savemat(path, {"x": X, "y": Y})),
        ("struct.mat", lambda path: savemat(path, {"runs": {"x": X, "y": Y, "by": "me"}})),
        ("dict.pt", lambda path: torch.save({"x": torch.tensor(X), "y": torch.tensor(Y)}, path)),
        ("tuple.pt", lambda path: torch.save((torch.tensor(X), torch.tensor(Y)), path)),
        ("p.parquet", lambda path: pd.DataFrame({"x": list(X), "y": list(Y)}).to_parquet(path)),
        ("v73.mat", lambda path: write_hdf5(path, transpose=True)),
    ],
)
def test_container_formats_give_the_same_pairs(tmp_path, name, write):
    write(tmp_path / name)
    data = read_pairs([tmp_path / name])
    assert np.array_equal(data.x, X)
    assert np.array_equal(data.y, Y)


def test_pytorch_file_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"x": Payload()}, tmp_path / "p.pt")
    with pytest.raises(InputError, match="other than tensors"):
        read_pairs([tmp_path / "p.pt"])
    assert not (tmp_path / "made").exists()
