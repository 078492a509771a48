"""MATLAB input, in versions 5 and 7.3."""

import h5py
import numpy as np
import pytest
from scipy import sparse
from scipy.io import savemat

from twistflow.io.reading import read_pairs

X, Y = np.array([[1.5, -2.0], [0.25, 3.0], [7.0, 1e-3]]), np.array([[0.5], [1.25], [-4.0]])


@pytest.mark.parametrize("version", [5, 7.3])
def test_cell_arrays_are_groups_and_sets_of_trials(tmp_path, version):
    path, sets, sites = (
        tmp_path / "p.mat",
        [[1.0], [2.0, 3.0], [4.0, 5.0]],
        ["Bern", "Chur", "Bern"],
    )
    if version == 5:
        cells = {"y": np.fromiter(map(np.array, sets), object), "groups": np.array(sites, object)}
        savemat(path, {"x": X[:, 0]} | cells)
    else:
        with h5py.File(path, "w", userblock_size=512) as stored:
            stored["x"] = X[:, :1]
            codes = [np.array([[ord(letter)] for letter in site], np.uint16) for site in sites]
            for name, cells, kind in (
                ("y", np.fromiter(sets, object), "double"),
                ("groups", codes, "char"),
            ):
                made = [
                    stored.create_dataset(f"#refs#/{name}{i}", data=np.reshape(cell, (-1, 1)))
                    for i, cell in enumerate(cells)
                ]
                for one in made:
                    one.attrs["MATLAB_class"] = np.bytes_(kind)
                stored.create_dataset(name, data=[[one.ref for one in made]], dtype=h5py.ref_dtype)
    data = read_pairs([path])
    assert np.array_equal(data.x, X[:, 0])
    assert np.array_equal(data.y, [[1, np.nan], [2, 3], [4, 5]], equal_nan=True)
    assert (list(data.groups), data.description.labels) == (sites, {"y_axes": "?"})


def write_sparse(group, name, matrix):
    """Version 7.3 stores compressed columns in a group, with the row count as an attribute."""
    matrix, stored = sparse.csc_array(matrix), group.create_group(name)
    stored.attrs["MATLAB_sparse"] = np.uint64(matrix.shape[0])
    stored["jc"] = matrix.indptr.astype(np.uint64)
    if matrix.nnz:
        stored["data"], stored["ir"] = matrix.data, matrix.indices.astype(np.uint64)


@pytest.mark.parametrize("version", [5, 7.3])
def test_sparse_and_empty_variables(tmp_path, version):
    """The Jacobian would take 80 GB if it were made dense."""
    x_path, y_path, jacobian = tmp_path / "x.mat", tmp_path / "y.mat", sparse.eye_array(10**5)
    if version == 5:
        savemat(x_path, {"theta": sparse.csc_array(X), "options": {}, "unused": np.empty((0, 0))})
        cells = np.fromiter([jacobian.tocsc(), {}, "text"], object)
        savemat(y_path, {"y": Y, "log": {"jacobian": jacobian, "options": {}}, "cells": cells})
    else:
        with h5py.File(x_path, "w", userblock_size=512) as stored:
            write_sparse(stored, "theta", X)
            stored.create_group("options").attrs["MATLAB_class"] = np.bytes_("struct")
            stored.create_dataset("unused", data=[0, 0]).attrs["MATLAB_empty"] = 1
        with h5py.File(y_path, "w", userblock_size=512) as stored:
            stored["y"] = Y.T
            write_sparse(stored, "jacobian", jacobian)
            write_sparse(stored, "zeros", np.zeros((2, 2)))
    data = read_pairs([x_path, y_path])
    assert np.array_equal(data.x, X)
    assert np.array_equal(data.x[1:], X[1:])
    assert np.array_equal(data.y, Y)
