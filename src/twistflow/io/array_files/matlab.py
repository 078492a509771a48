"""MATLAB files as arrays by path. A struct is a group, and a cell array an array of objects."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from twistflow.arrays import Array
from twistflow.io.stored import LazyArray


def read_matlab_arrays(path: Path) -> dict[str, Any]:
    """Return the variables by path, such as 'runs/x'. Empty ones are omitted."""
    if h5py.is_hdf5(path):  # version 7.3
        variables = _iter_version_7(h5py.File(path))
    else:
        from scipy.io import loadmat, matlab

        try:
            loaded = loadmat(path, spmatrix=False)
        except (matlab.MatReadError, TypeError) as error:
            raise ValueError(error) from error
        variables = _iter_version_5("", {k: v for k, v in loaded.items() if k[:2] != "__"})
    return {name: array for name, array in variables if 0 not in array.shape}


def _iter_version_5(prefix: str, fields: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, np.ndarray) and value.dtype.names:
            # A field of a struct array has one cell for each element.
            members = {key: value[key] for key in value.dtype.names}
            if value.size == 1:
                members = {key: cells.item() for key, cells in members.items()}
            yield from _iter_version_5(f"{prefix}{name}/", members)
        else:
            yield prefix + name, _convert_version_5(value)


def _convert_version_5(value: Any) -> Any:
    if hasattr(value, "tocsr"):
        return _wrap_sparse(value.tocsr())
    # SciPy gives [[None]] for a struct with no fields, and bytes for the header of an object.
    if not isinstance(value, np.ndarray) or (value.size == 1 and value.item() is None):
        return np.empty((0, 0))
    if value.dtype == object:
        return _convert_cells([_convert_version_5(cell) for cell in value.ravel()])
    return value


def _iter_version_7(group: h5py.Group) -> Iterator[tuple[str, Any]]:
    for name, item in group.items():
        if name.startswith("#"):  # the storage of cells and objects
            continue
        if isinstance(item, h5py.Group) and "MATLAB_sparse" not in item.attrs:
            yield from _iter_version_7(item)
        else:
            yield item.name[1:], _convert_version_7(item)


def _convert_version_7(item: Any) -> Any:
    if "MATLAB_sparse" in item.attrs:
        from scipy.sparse import csc_array

        # The attribute is the row count. An all-zero matrix has no `data` and no `ir`.
        shape = int(item.attrs["MATLAB_sparse"]), len(item["jc"]) - 1
        values, rows = (np.asarray(item.get(key, ())) for key in ("data", "ir"))
        return _wrap_sparse(csc_array((_to_complex(values), rows, item["jc"][:]), shape))
    if isinstance(item, h5py.Group) or item.attrs.get("MATLAB_empty"):
        return np.empty((0, 0))
    if h5py.check_ref_dtype(item.dtype):
        return _convert_cells([_convert_version_7(item.file[cell]) for cell in item[:].ravel()])
    if item.attrs.get("MATLAB_class") in (b"char", "char"):
        return np.array(["".join(map(chr, row)) for row in item[:].T])
    # MATLAB stores its axes in reverse order.
    dtype = _to_complex(np.empty(0, item.dtype)).dtype
    return LazyArray(item.shape[::-1], dtype, lambda rows: _to_complex(item[..., rows].T))


def _to_complex(values: Array) -> Array:
    """Convert a compound of `real` and `imag`, and return any other array unchanged."""
    is_compound = values.dtype.names == ("real", "imag")
    return values["real"] + 1j * values["imag"] if is_compound else values


def _wrap_sparse(matrix: Any) -> LazyArray:
    """A sparse matrix may be too large to make dense, and is often not needed."""
    return LazyArray(matrix.shape, matrix.dtype, lambda rows: matrix[rows].toarray())


def _convert_cells(cells: Sequence[Any]) -> Array:
    """MATLAB has only matrices, so cells that are all scalars or all vectors lose their axes."""
    shapes = [cell.shape for cell in cells if 0 not in cell.shape]
    if len(shapes) == len(cells) and all(max(shape, default=1) == 1 for shape in shapes):
        cells = [np.asarray(cell).item() for cell in cells]
    elif all(len(shape) == 2 and 1 in shape for shape in shapes):
        cells = [np.asarray(cell).reshape(-1) for cell in cells]
    return np.fromiter(cells, object, len(cells))
