"""Access by label to the user's dicts, data frames, rows and xarray arrays."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from twistflow.arrays import Array, get_named_parts, to_real_array
from twistflow.errors import InputError
from twistflow.spaces.names import NameIndex, require_unit


@dataclass(frozen=True)
class TableView:
    """Labelled columns.

    Attributes:
        source: What error messages call the table.
        get_column: Returns the column whose label is at that index.
        unlabeled: The values to read by position, or None for a dict, whose order means nothing.
    """

    source: str
    labels: list[Any]
    get_column: Callable[[int], Any]
    unlabeled: Any = None

    @classmethod
    def from_values(cls, values: Any, source: str = "", names: Sequence[str] = ()) -> Self | None:
        """Return a view of `values`, or None if they have no labels.

        An xarray array's columns lie along the axis that has any of `names`, or else its last.
        """
        values = normalize_table(values)
        if (parts := get_named_parts(values)) is not None:
            return cls(source, list(parts), list(parts.values()).__getitem__)
        if _is_named_tuple(values):
            first = 1 if values._fields[:1] == ("Index",) else 0  # from pandas' itertuples()
            row = values[first:]
            return cls(source, list(values._fields[first:]), row.__getitem__, row)
        if hasattr(values, "indexes") and values.dims:
            axes = [dim for dim in values.dims if dim in values.indexes]
            matching = (dim for dim in axes if any(name in values.indexes[dim] for name in names))
            axis = next(matching, values.dims[-1])
            if axis in axes:
                return cls(source, list(values.indexes[axis]), lambda i: values[{axis: i}], values)
        elif _is_frame(values):
            frame = _collect_frame(values)
            return cls(source, list(frame.columns), lambda i: frame[:, i].to_numpy(), values)
        elif hasattr(values, "iloc"):
            return cls(source, list(values.index), values.iloc.__getitem__, values)
        return None

    @cached_property
    def index(self) -> NameIndex:
        return NameIndex(self.labels, self.source)

    @property
    def has_positional_labels(self) -> bool:
        """Whether the labels are 0, 1, 2, ..., in any order."""
        return set(self.labels) == set(range(len(self.labels)))

    def has_columns(self, names: Sequence[str]) -> bool:
        return all(name in self.index for name in names)

    def read_column(self, name: str, unit: str = "") -> Any:
        """Return the column `name`. If its label states a unit, that must be `unit`."""
        require_unit(self.source, name, self.index.get_name_and_unit(name)[1], unit)
        return self.get_column(self.index.find(name))

    def stack_columns(self, names: Sequence[str], units: Sequence[str] = ()) -> Array:
        """Return the columns `names` along the last axis."""
        columns = [
            to_real_array(self.read_column(name, unit), f"{self.source}'s '{name}'")
            for name, unit in zip(names, units or [""] * len(names), strict=True)
        ]
        shapes = sorted({column.shape for column in columns})
        if len(shapes) > 1:
            raise InputError(
                f"The columns of {self.source} differ in shape: {shapes[0]}, {shapes[1]}."
            )
        return np.stack(columns, axis=-1)


def normalize_table(values: Any) -> Any:
    """Return a lazy, struct or nested table in a form that NumPy reads, and other values as is.

    A lazy frame is collected, and a struct column becomes a frame. A pyarrow table loses the
    columns that hold a pandas index. A list column becomes an array, or a list of arrays that
    differ in length, and a frame with such a column becomes a dict of parts.
    """
    library = type(values).__module__.partition(".")[0]
    if library == "pyarrow":
        values = _normalize_arrow(values)
    elif library == "polars":
        if hasattr(type(values), "collect"):
            values = values.collect()
        elif hasattr(values, "dtype") and hasattr(values.dtype, "fields"):
            values = values.struct.unnest()
    elif library != "pandas":
        return values
    if _is_frame(values):
        frame = _collect_frame(values)
        if len(frame) and any(np.ndim(cell) for cell in frame.row(0)):
            return {name: _stack_lists(frame.get_column(name).to_list()) for name in frame.columns}
    elif library != "pandas" and hasattr(values, "to_numpy") and len(values):
        cells = np.asarray(values)
        if cells.dtype == object and np.ndim(cells[0]):
            return _stack_lists(list(cells))
    return values


def is_list_of_tables(values: Any) -> bool:
    if not isinstance(values, list | tuple) or not values:
        return False
    return TableView.from_values(values[0]) is not None


def get_column_names(batch: Any) -> tuple[str, ...] | None:
    """Return a batch's names for its last axis, or None if it has none but their positions."""
    if is_list_of_tables(batch):
        table = TableView.from_values(batch[0])
    elif getattr(batch, "ndim", None) == 1:
        name = getattr(batch, "name", None)  # that of an HDF5 or zarr array is only its path
        return (name,) if isinstance(name, str) and not name.startswith("/") else None
    else:
        table = TableView.from_values(batch)
    if table is None or table.labels == list(range(len(table.labels))):
        return None
    return tuple(map(str, table.labels))


def select_columns(batch: Any, names: Any, source: str) -> Any:
    """Return the columns `names` of a table that has them. Otherwise they rename it in order."""
    batch = normalize_table(batch)
    parts = get_named_parts(batch)
    if parts is not None:
        if not isinstance(batch, Mapping) and not isinstance(names, Mapping):
            return batch
        part_names = names if isinstance(names, Mapping) else {}
        return {key: select_columns(part, part_names.get(key), key) for key, part in parts.items()}
    if not names or isinstance(names, str | Mapping):
        return batch
    if is_list_of_tables(batch):
        return [select_columns(item, names, source) for item in batch]
    table = TableView.from_values(batch, source, names)
    if table is None:
        return batch
    matches = [table.index.find_all(name) for name in names]
    is_reordered = any(indices not in ([], [index]) for index, indices in enumerate(matches))
    return table.stack_columns(names) if is_reordered or all(matches) else batch


def require_same_order(**batches: Any) -> None:
    """Raise if two batches have the same row labels in different orders: rows pair by position."""
    indexes = [
        (source, part.index if hasattr(part, "iloc") else part.get_index(part.dims[0]))
        for source, batch in batches.items()
        for part in (batch.values() if isinstance(batch, Mapping) else [batch])
        if hasattr(part, "iloc") or (hasattr(part, "indexes") and part.dims)
    ]
    for (source, index), (other_source, other) in itertools.combinations(indexes, 2):
        if not index.equals(other) and len(index) == len(other) and set(index) == set(other):
            raise InputError(
                f"{source} and {other_source} have the same index in different orders. To pair "
                "rows by label, sort both by it; to pair them by position, pass arrays."
            )


def _is_frame(values: Any) -> bool:
    return hasattr(type(values), "columns")


def _is_named_tuple(values: Any) -> bool:
    return isinstance(values, tuple) and hasattr(values, "_fields")


def _collect_frame(values: Any) -> Any:
    import narwhals

    try:
        return narwhals.from_native(values).lazy().collect()
    except (TypeError, narwhals.exceptions.NarwhalsError) as error:
        raise InputError(f"This table cannot be read by its columns: {error}") from error


def _normalize_arrow(values: Any) -> Any:
    import pyarrow

    if isinstance(values, pyarrow.Scalar):
        return values.as_py()
    if isinstance(values, pyarrow.RecordBatch):
        values = pyarrow.Table.from_batches([values])
    if isinstance(values, pyarrow.Table):
        index_columns = (values.schema.pandas_metadata or {}).get("index_columns", [])
        return values.drop_columns([name for name in index_columns if name in values.column_names])
    is_struct = pyarrow.types.is_struct(getattr(values, "type", pyarrow.null()))
    return pyarrow.Table.from_struct_array(values) if is_struct else values


def _stack_lists(cells: list[Any]) -> Any:
    arrays = [np.asarray(cell) for cell in cells]
    return np.stack(arrays) if len({array.shape for array in arrays}) == 1 else arrays
