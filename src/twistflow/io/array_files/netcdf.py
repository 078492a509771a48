"""netCDF files as arrays by name, decoded by xarray according to the CF conventions."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from twistflow.errors import import_extra
from twistflow.io.stored import LazyArray, StoredArray

# netCDF's value for floats that were never written. xarray masks only a declared fill value.
DEFAULT_FILL_VALUE = 9.969209968386869e36


def read_netcdf_arrays(path: Path) -> dict[str, StoredArray]:
    """Return the variables by name. A last axis with a text coordinate names its entries."""
    xarray = import_extra("xarray", "netcdf")
    dataset = xarray.open_dataset(path, decode_cf=False, cache=False)
    for variable in dataset.variables.values():
        if variable.dtype.kind == "f":
            variable.attrs.setdefault("_FillValue", variable.dtype.type(DEFAULT_FILL_VALUE))
    with warnings.catch_warnings(action="ignore", category=xarray.SerializationWarning):
        dataset = xarray.decode_cf(
            dataset, decode_times=False, decode_timedelta=False, decode_coords=False
        )
    names = dataset.data_vars if len(dataset.data_vars) == 1 else dataset.variables
    return {name: _convert_variable(dataset[name]) for name in names}


def _convert_variable(variable: Any) -> StoredArray:
    names = units = None
    if variable.ndim == 2 and variable[variable.dims[-1]].dtype.kind in "OSU":
        names = tuple(variable[variable.dims[-1]].values.astype(str).tolist())
    if variable.ndim <= 1 and variable.attrs.get("units"):
        units = (str(variable.attrs["units"]),)
    if variable.dtype.kind in "OSU":
        return StoredArray(variable.values.astype(str))
    if not variable.ndim:
        return StoredArray(variable.values, names, units)
    values = LazyArray(variable.shape, variable.dtype, lambda rows: np.asarray(variable[rows]))
    return StoredArray(values, names, units)
