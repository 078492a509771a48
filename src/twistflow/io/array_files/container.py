"""One interface to all files of named arrays. Nothing is read until it is needed."""

import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from twistflow.arrays import Array, is_ragged, stack_padded, to_numeric_array, to_real_array
from twistflow.errors import InputError, import_extra
from twistflow.io.array_files.matlab import read_matlab_arrays
from twistflow.io.array_files.netcdf import read_netcdf_arrays
from twistflow.io.headings import Headings
from twistflow.io.pairs_file import Description, escape_name, read_description, unescape_name
from twistflow.io.stored import StoredArray
from twistflow.spaces.build import UNDECIDED_AXIS


@dataclass(frozen=True)
class Container:
    """A file of named arrays.

    Attributes:
        arrays: Keyed by path: 'y/dose' is in the group, struct or dict y.
        is_table: Whether the arrays are the columns of one table, as in Parquet.
        index_names: The columns of such a table that are its row index.
    """

    path: Path
    arrays: Mapping[str, StoredArray]
    description: Description = field(default_factory=Description)
    is_table: bool = False
    index_names: Sequence[str] = ()

    @cached_property
    def headings(self) -> Headings:
        return Headings(self._paths, self.path, "column" if self.is_table else "array")

    @property
    def has_header(self) -> bool:
        """False if the names are the numbers that pandas gives to unnamed columns."""
        names = self.list_columns(())
        return names != [str(index) for index in range(len(names))]

    @property
    def is_matlab(self) -> bool:
        return self.path.suffix.lower() == ".mat"

    def list_columns(self, excluded: Sequence[str]) -> list[str]:
        return self.headings.list_names([*excluded, *self.index_names, "groups"])

    def get_array(self, name: str, allow_only_array: bool = False) -> Any:
        """Return the array `name`. With `allow_only_array`, a sole array may have any name."""
        if allow_only_array and len(self.arrays) == 1:
            name = next(iter(self.arrays))
        return self.read_array(name).values

    def get_shape(self, name: str) -> tuple[int, ...]:
        return self.read_array(name).values.shape

    def open_group(self, name: str) -> "Container | None":
        """Return the members of the group `name`, or None if it is an array."""
        group = self._find_path(name)
        if group in self.arrays:
            return None
        paths = (path.rpartition("/") for path in self.arrays)
        members = {
            key: self.arrays[f"{group}/{key}"] for parent, _, key in paths if parent == group
        }
        return Container(self.path, members)

    def read_array(self, name: str) -> StoredArray:
        """A list of arrays is stacked, and padded with NaN as sets of trials if it is ragged."""
        if (group := self.open_group(name)) is not None:
            raise InputError(f"In {self.path}, '{name}' is a group of {', '.join(group.arrays)}.")
        stored, label = self.arrays[self._find_path(name)], f"'{name}' in {self.path}"
        if stored.values.dtype != object or len(stored.values.shape) != 1 or not len(stored.values):
            return stored
        rows = [to_real_array(row, label) for row in stored.values[:]]
        if not is_ragged(rows):
            return stored._replace(values=np.stack(rows))
        padded = stack_padded(rows, label)
        return stored._replace(values=padded, axes=f"{UNDECIDED_AXIS}v"[: padded.ndim - 1])

    def read_arrays(self, names: Sequence[str]) -> dict[str, StoredArray]:
        """Return the arrays, keyed by the file's spelling of their names."""
        return {_get_leaf_name(self._find_path(name)): self.read_array(name) for name in names}

    def read_columns(self, names: Sequence[str]) -> StoredArray:
        """Return arrays of one number per row as the columns of one array (rows, len(names))."""
        columns, stored_names, units = [], [], []
        for name in names:
            stored = self.read_array(name)
            path, unit = self.headings.get_name_and_unit(self._respell_name(name))
            columns.append(to_real_array(stored.values, name).ravel())
            stored_names.append(_get_leaf_name(path))
            units.append(unit or (stored.units[0] if stored.units else ""))
        if len({len(column) for column in columns}) > 1:
            raise InputError(f"In {self.path}, {', '.join(names)} must have the same length.")
        return StoredArray(np.column_stack(columns), stored_names, units)

    def are_columns(self, names: Sequence[str]) -> bool:
        """Return whether each array has one number per row. MATLAB's vectors have two axes."""
        shapes = map(self.get_shape, names)
        return all(
            len(shape) == 1 or (len(shape) == 2 and 1 in shape and not self.is_table)
            for shape in shapes
        )

    def is_text(self, name: str) -> bool:
        """Return whether the column `name` holds strings or dates."""
        values = self.arrays[self._find_path(name)].values
        if values.dtype == object:
            return any(isinstance(value, str | date) for value in values)
        return values.dtype.kind in "SUM"

    def read_labels(self, name: str) -> Array:
        if self.open_group(name) is not None:
            raise InputError(f"In {self.path}, '{name}' is a group, and not an array of labels.")
        return np.asarray(self.arrays[self._find_path(name)].values).ravel()

    @cached_property
    def _paths(self) -> list[str]:
        groups = dict.fromkeys(path.rpartition("/")[0] for path in self.arrays if "/" in path)
        return [*self.arrays, *groups]

    def _respell_name(self, name: str) -> str:
        """Return the form of `name` that the file has: 'a/b' may be one name, and 'a.b' a path."""
        forms = name, escape_name(name), name.replace(".", "/")
        return next((form for form in forms if form in self.headings), name)

    def _find_path(self, name: str) -> str:
        if name in self.arrays:
            return name
        return self._paths[self.headings.find(self._respell_name(name))]


def open_container(path: Path) -> Container:
    suffix = path.suffix.lower()
    try:
        return OPENERS.get(suffix, _open_numpy)(path)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds Python objects or is not NumPy" if "pickle" in str(error) else error
        raise InputError(f"{path} cannot be read as a {suffix} file: {cause}.") from error


def _get_leaf_name(path: str) -> str:
    return unescape_name(path.rpartition("/")[2])


def _wrap_arrays(arrays: Mapping[str, Any]) -> dict[str, StoredArray]:
    return {name: StoredArray(values) for name, values in arrays.items()}


def _open_numpy(path: Path) -> Container:
    loaded = np.load(path, mmap_mode="r")
    if not isinstance(loaded, np.ndarray):
        return Container(path, _wrap_arrays(loaded))
    if not loaded.dtype.names:
        return Container(path, {"": StoredArray(loaded)})
    fields = {name: loaded[name] for name in loaded.dtype.names}
    return Container(path, _wrap_arrays(fields), is_table=True)


def _open_hdf5(path: Path) -> Container:
    def iter_datasets(group: h5py.Group) -> Iterator[h5py.Dataset]:
        for item in group.values():
            if isinstance(item, h5py.Dataset):
                yield item
            elif isinstance(item, h5py.Group) and item.id not in visited:
                visited.add(item.id)
                yield from iter_datasets(item)

    file = h5py.File(path)
    visited, description = {file["/"].id}, read_description(file, path)
    arrays = {
        dataset.name[1:]: StoredArray(dataset, **description.get_labels(dataset.name[1:]))
        for dataset in iter_datasets(file)
    }
    return Container(path, arrays, description)


def _open_pytorch(path: Path) -> Container:
    """Open a tensor, a list of tensors, a tuple (x, y), or dicts of those. No code is run."""
    import torch

    def iter_arrays(name: str, value: Any) -> Iterator[tuple[str, Array]]:
        if isinstance(value, Mapping):
            for key, member in value.items():
                yield from iter_arrays(f"{name}/{key}".lstrip("/"), member)
        elif isinstance(value, torch.Tensor):
            yield name, to_numeric_array(value, f"'{name}' in {path}")
        elif isinstance(value, list | tuple):
            yield name, _to_object_array(value)

    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, IndexError, KeyError) as error:
        raise InputError(
            f"{path} is not a PyTorch file, or holds objects other than tensors, lists and dicts."
        ) from error
    if isinstance(loaded, tuple) and len(loaded) == 2:
        loaded = {"x": loaded[0], "y": loaded[1]}
    return Container(path, _wrap_arrays(dict(iter_arrays("", loaded))))


def _open_parquet(path: Path) -> Container:
    table, arrays = import_extra("pyarrow.parquet", "parquet").read_table(path), {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        values = column.to_numpy()
        if values.dtype == object:
            values = _to_object_array(column.to_pylist())
        arrays[escape_name(name)] = StoredArray(values)
    # pandas lists the columns that store its index by name, and a range index as a dict.
    index = (table.schema.pandas_metadata or {}).get("index_columns", ())
    index_names = [name for name in index if isinstance(name, str)]
    return Container(path, arrays, is_table=True, index_names=index_names)


def _to_object_array(values: Sequence[Any]) -> Array:
    return np.fromiter((np.nan if item is None else item for item in values), object, len(values))


OPENERS: dict[str, Callable[[Path], Container]] = {
    ".npy": _open_numpy,
    ".npz": _open_numpy,
    ".h5": _open_hdf5,
    ".hdf5": _open_hdf5,
    ".mat": lambda path: Container(path, _wrap_arrays(read_matlab_arrays(path))),
    ".nc": lambda path: Container(path, read_netcdf_arrays(path)),
    ".pt": _open_pytorch,
    ".pth": _open_pytorch,
    ".parquet": _open_parquet,
}
