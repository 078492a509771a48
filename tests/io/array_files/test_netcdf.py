"""netCDF input."""

import sys

import numpy as np
import pytest
import xarray

from twistflow import InputError
from twistflow.io.reading import read_pairs

X, Y = np.array([[1.5, -2.0], [0.25, 3.0], [7.0, 1e-3]]), np.array([[0.5], [1.25], [-4.0]])


@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_netcdf_is_decoded_with_names_and_units(tmp_path, engine):
    y = ("run", [0.5, np.nan, -4.0], {"units": "K"})
    stored = xarray.Dataset({"x": (("run", "which"), X), "y": y}, {"which": ["a", "bb"]})
    packing = {"y": {"dtype": "int16", "scale_factor": 0.25, "add_offset": 1.0, "_FillValue": -99}}
    stored.to_netcdf(tmp_path / "p.nc", engine=engine, encoding=packing)
    data = read_pairs([tmp_path / "p.nc"])
    assert np.array_equal(data.x, X)
    assert np.array_equal(data.y, y[1], equal_nan=True)
    assert data.description.labels == {"x_names": ("a", "bb"), "y_units": ("K",)}


def test_unwritten_values_are_nan(tmp_path):
    values = np.array([1, 9.969209968386869e36, 3], np.float32)
    dataset = xarray.Dataset({"x": ("run", values), "y": ("run", [1, 2, 3], {"units": "days"})})
    dataset.to_netcdf(tmp_path / "p.nc", encoding={"x": {"_FillValue": None}})
    data = read_pairs([tmp_path / "p.nc"])
    assert np.array_equal(data.x, [1, np.nan, 3], equal_nan=True)
    assert np.array_equal(data.y, [1, 2, 3])


def test_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "p.nc").touch()
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(InputError, match=r"\[netcdf\]"):
        read_pairs([tmp_path / "p.nc"])
