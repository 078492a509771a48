"""The pairs file."""

import numpy as np

from twistflow.io.pairs_file import Description, write_pairs
from twistflow.io.reading import read_pairs

X, Y = np.array([[1.5, -2.0], [0.25, 3.0], [7.0, 1e-3]]), np.array([[0.5], [1.25], [-4.0]])


def test_pairs_file_keeps_part_order_and_thousands_of_names(tmp_path):
    names = tuple(f"variable {number}" for number in range(4100))
    batch = {"x": np.ones((3, 4100)), "y": {"z/t": X, "dose": Y[:, 0]}}
    labels = {"x_names": names, "y_axes": {"z/t": "t"}, "y_units": {"dose": ("mg",)}}
    write_pairs(tmp_path / "p.h5", [batch, batch], 6, Description(labels))
    data = read_pairs([tmp_path / "p.h5"])
    assert (list(data.y), data.description.labels) == (["z/t", "dose"], labels)
    assert np.array_equal(data.y["z/t"], np.vstack([X, X]))
