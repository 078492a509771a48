"""Reading one side of the pairs, x or y, from an open source."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from twistflow.arrays import Array, is_nested, to_numeric_array, to_real_array
from twistflow.errors import InputError
from twistflow.io.array_files.container import Container
from twistflow.io.images.batches import ImageBatch
from twistflow.io.long_tables import NestedRowSets, RowSets
from twistflow.io.matching import SideRequest, list_default_names, match_parts
from twistflow.io.sources import Source
from twistflow.io.stored import StoredArray
from twistflow.io.tabular.table import Table
from twistflow.spaces.build import UNDECIDED_AXIS
from twistflow.spaces.groups import Groups, GroupValues
from twistflow.spaces.space import Space


@dataclass
class Side:
    """The values of x or of y.

    Attributes:
        values: An array, or a dict of arrays.
        labels: The names, units and axes that the file states, keyed as in `Config`.
        row_indices: If each example is one row of a table, the index of that row.
        row_counts: The lengths of the arrays that were loaded, before truncation.
    """

    values: Any = None
    labels: dict[str, Any] = field(default_factory=dict)
    row_indices: Array | None = None
    row_counts: set[int] = field(default_factory=set)


def read_side(
    source: Source,
    request: SideRequest,
    row_sets: RowSets | None,
    max_row_count: int | None = None,
    is_observation: bool = False,
) -> Side:
    """Read one side: as it is stored, or in the order and shape of `request.space`.

    Args:
        row_sets: Which rows are the trials of one example, if `--by` was given.
        max_row_count: With a space, the maximum number of examples to load. If it is None, pairs
            that are stored in the model's layout stay on disk.
        is_observation: Whether a table's empty cell is an error, unless the space allows it.
    """
    side, space = Side(), request.space
    if space is None:
        return _read_as_stored(source, request, row_sets)

    def load_rows(stored: Any) -> Array:
        side.row_counts.update(stored.shape[:1])
        rows = stored[:max_row_count] if stored.shape else stored
        return (
            rows if is_nested(rows) else to_numeric_array(rows, f"{space.label} in {source.path}")
        )

    may_stream = max_row_count is None and not is_observation
    if isinstance(source, ImageBatch):
        source.assign_axes(space)
        is_streamed = may_stream and space.channel_axis == 0 and source.shape[1:] == space.shape
        side.values = source if is_streamed else source.to_model_layout(load_rows(source), space)
        return side
    source, parts = match_parts(source, request, space)
    if isinstance(source, Container) and not row_sets and not _is_tabular(source, parts):
        values = [_read_array_part(source, *part, load_rows, may_stream) for part in parts]
    else:
        require_complete = is_observation and len(parts) == 1
        columns = [(p, _read_table_part(source, p, names, require_complete)) for p, names in parts]
        row_count = len(columns[0][1])
        if row_sets or (row_count > 1 and all(_has_example_rows(*pair) for pair in columns)):
            values = [load_rows(_group_rows(part, rows, row_sets)) for part, rows in columns]
            side.row_indices = source.row_indices if isinstance(source, Table) else None
        else:  # the whole table is one example
            one_set = RowSets(np.zeros(row_count, int), source.path)
            values = [_group_rows(part, rows, one_set)[0] for part, rows in columns]
    if parts[0][0] is space:
        side.values = values[0]
    else:
        side.values = {part.label: own for (part, _), own in zip(parts, values, strict=True)}
    return side


def _read_as_stored(source: Source, request: SideRequest, row_sets: RowSets | None) -> Side:
    stored = StoredArray(source) if isinstance(source, ImageBatch) else _read_names(source, request)
    labels: dict[str, Any] = {}
    if isinstance(stored, dict):
        if row_sets:
            raise InputError("--by needs columns of one number per row.")
        values: Any = {name: _get_rows(part, source) for name, part in stored.items()}
        for name, part in stored.items():
            for kind, label in part.labels.items():
                labels.setdefault(kind, {})[name] = label
    else:
        values, labels = _get_rows(stored, source), stored.labels
    if isinstance(row_sets, NestedRowSets):
        values, labels = _nest_columns(
            to_real_array(values, request.side), labels, request, row_sets
        )
    elif row_sets and request.side == "x":
        values = row_sets.get_shared_values(to_real_array(values, "x"), "x")
    elif row_sets:
        values = row_sets.stack_sets(to_real_array(values, "y"))
        labels["axes"] = f"{UNDECIDED_AXIS}v"[: values.ndim - 1]
    return Side(values, {f"{request.side}_{kind}": label for kind, label in labels.items()})


def _nest_columns(
    rows: Array, labels: dict[str, Any], request: SideRequest, row_sets: NestedRowSets
) -> tuple[Any, dict[str, Any]]:
    """Return the values and labels of one side, from the `rows` of a table with two levels.

    If a column of x differs between the groups of a pair, x has a named part for each column.
    """
    if request.side == "y":
        return row_sets.nest_groups(rows), labels
    if row_sets.has_shared_values(rows) or "names" not in labels:
        return row_sets.get_shared_values(rows, "x"), labels
    parts, axes = {}, {}
    for name, column in zip(labels["names"], rows.reshape(len(rows), -1).T, strict=True):
        if row_sets.has_shared_values(column):
            parts[name] = row_sets.get_shared_values(column, name)
        else:
            parts[name], axes[name] = row_sets.get_group_values(column, f"'{name}'"), "s"
    units = zip(labels["names"], labels.get("units") or (), strict=False)
    return parts, {"axes": axes, "units": {name: [unit] for name, unit in units}}


def _read_names(
    source: Table | Container, request: SideRequest
) -> StoredArray | dict[str, StoredArray]:
    """Read the requested names: columns as one array, and other arrays as named parts."""
    names = source.headings.expand_ranges(request.names) or list_default_names(source, request)
    is_named = bool(request.names) or (source.is_table and source.has_header)
    if isinstance(source, Table) or (len(names) > 1 and source.are_columns(names)):
        columns = source.read_columns(names)
        return columns if is_named else StoredArray(columns.values)
    if len(names) > 1:
        return source.read_arrays(names)
    if group := source.open_group(names[0]):
        return group.read_arrays(list(group.arrays))
    stored = source.read_array(names[0])
    if is_named and names[0].casefold() != request.side and len(stored.values.shape) == 1:
        column = source.read_columns(names)  # a scalar variable takes the name of its array
        return stored._replace(
            names=stored.names or column.names, units=stored.units or column.units
        )
    return stored


def _get_rows(stored: StoredArray, source: Source) -> Any:
    """MATLAB saves a list of N numbers as a matrix (1, N)."""
    values, is_matlab = stored.values, isinstance(source, Container) and source.is_matlab
    is_row_vector = is_matlab and len(values.shape) == 2 and values.shape[0] == 1
    return np.asarray(values)[0] if is_row_vector else values


def _is_tabular(source: Container, parts: list[tuple[Space, list[str]]]) -> bool:
    return source.is_table and all(source.are_columns(names) for _, names in parts)


def _read_array_part(
    source: Container,
    part: Space,
    names: list[str],
    load_rows: Callable[[Any], Array],
    may_stream: bool,
) -> Any:
    """Return the arrays `names`, which are in the order of `part.names`, in `part`'s layout."""
    keys = part.names if len(names) == len(part.names) else names
    if len(names) == 1:
        stored = source.read_array(names[0])
    elif source.are_columns(names) and not part.grid:
        stored = source.read_columns(names)._replace(names=keys)
    else:
        return {
            key: load_rows(source.get_array(name)) for key, name in zip(keys, names, strict=True)
        }
    values = stored.values
    if source.is_matlab and len(values.shape) == 2 and 1 in values.shape:
        # MATLAB has neither scalars nor one-dimensional arrays.
        values = np.asarray(values)
        if values.size == part.size:
            values = values.reshape(part.shape)
        elif not part.shape or part.axes == "s":
            values = values.ravel()
    is_in_order = stored.names is None or tuple(stored.names) == part.names
    if may_stream and is_in_order and values.shape[1:] == part.shape and part.shape:
        part.reorder_columns(np.asarray(values[:1]), stored.names, stored.units, source.path)
        return values  # the call above only compares the units
    return part.reorder_columns(load_rows(values), stored.names, stored.units, source.path)


def _read_table_part(
    source: Table | Container, part: Space, names: list[str], require_complete: bool
) -> Array:
    """Return the columns (rows, len(names)), after checking their units and empty cells."""
    rows, _, units, _ = source.read_columns(names)
    if len(names) == len(part.names):
        part.reorder_columns(rows[:0], part.names, units, source.path)  # compares the units
    if require_complete and isinstance(source, Table) and not part.missing:
        invalid = np.argwhere(~np.isfinite(rows))
        if len(invalid) and _has_example_rows(part, rows):
            row, column = invalid[0].tolist()
            cause = "is not a finite number, and the model was fitted without --missing"
            raise source.make_cell_error(row, source.headings.find(names[column]), cause)
    return rows


def _has_example_rows(part: Space, rows: Array) -> bool:
    """Return whether each of `rows` (rows, columns) is a whole example of `part`."""
    return rows.shape[1] == part.size and not part.trial_width


def _group_rows(part: Space, rows: Array, row_sets: RowSets | None) -> Array:
    """Return a batch (examples, *part.shape), with one example for each row or each set."""
    if row_sets is None:
        return rows.reshape(len(rows), *part.shape)
    if isinstance(part, Groups | GroupValues):
        if not isinstance(row_sets, NestedRowSets):
            raise InputError("The model takes groups. Name the column of their labels with --by.")
        if rows.shape[1] != part.trial_width:
            raise part.make_shape_error(rows.shape)
        records = rows.reshape(len(rows), *part.record_shape)
        if isinstance(part, Groups):
            return row_sets.nest_groups(records)
        return row_sets.get_group_values(records, f"'{part.label}'")
    if _has_example_rows(part, rows):
        return row_sets.get_shared_values(rows, f"'{part.label}'").reshape(-1, *part.shape)
    batch = row_sets.stack_sets(rows)
    if batch.shape[2] == 1 and len(part.shape) <= 1:
        batch = batch[..., 0]
    elif part.axes == "ct" and batch.shape[1:] != part.shape:
        batch = batch.swapaxes(1, 2)
    elif batch[0].size == part.size and batch.ndim <= len(part.shape):
        batch = batch.reshape(len(batch), *part.shape)
    if not part.is_valid_shape(batch.shape[1:]):
        raise part.make_shape_error(rows.shape)
    return batch
