"""The structure of one x or one y, and conversion between the user's values and flat rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from twistflow.arrays import Array, to_real_array
from twistflow.errors import InputError
from twistflow.spaces.tables import TableView

MAX_SHORT_SIZE = 32  # a longer y of the wrong shape may be a series of another length


@dataclass(frozen=True, eq=False)
class Schema:
    """Inside the library an example is one flat row of D values, channels first.

    Attributes:
        label: "x", "y", or the name of a part.
        shape: The shape of one example, as the user has it.
        axes: A letter for each axis of `shape`, as in `Config.x_axes`.
        names, units: One for each variable or channel.
        named: Whether the names are the user's.
        dtype: The dtype of a flat row, which is always real.
    """

    label: str
    shape: tuple[int, ...]
    axes: str
    names: tuple[str, ...]
    units: tuple[str, ...]
    named: bool
    dtype: str

    missing = False  # whether any entry may be NaN
    shares_size = False  # whether training must truncate this part as it does y's other such parts
    is_complex: ClassVar[bool] = False

    # Shape

    @property
    def size(self) -> int:
        """D, the number of values in a flat row."""
        return math.prod(self.shape)

    @property
    def array_dtype(self) -> str:
        """The dtype of the user's arrays."""
        return np.result_type(self.dtype, np.complex64).name if self.is_complex else self.dtype

    @property
    def grid(self) -> tuple[int, ...]:
        return ()

    @property
    def layout(self) -> tuple[int, ...]:
        """The shape that a flat row unflattens to, with its variables or channels first."""
        return (len(self.names), *self.grid)

    @property
    def segments(self) -> list[tuple[int, int]]:
        """The (channel count, length) of each consecutive part of a flat row."""
        return [(len(self.names), math.prod(self.grid))] if self.grid else [(1, self.size)]

    @property
    def channel_axis(self) -> int | None:
        """The axis of one example that is moved to the front of its flat row, if any."""
        return None

    def flatten(self, batch: Array) -> Array:
        """(N, *shape) to (N, D)."""
        if self.channel_axis is not None:
            batch = np.moveaxis(batch, 1 + self.channel_axis, 1)
        return batch.reshape(len(batch), math.prod(batch.shape[1:]))

    def unflatten(self, rows: Array) -> Any:
        """(..., D) to (..., *shape)."""
        batch_shape = rows.shape[:-1]
        shape = list(self.get_padded_shape(self.count_extra_trials(rows.shape[-1])))
        if self.channel_axis is None:
            return rows.reshape((*batch_shape, *shape))
        shape.insert(0, shape.pop(self.channel_axis))
        first_axis = len(batch_shape)
        channels_first = rows.reshape(*batch_shape, *shape)
        return np.moveaxis(channels_first, first_axis, first_axis + self.channel_axis)

    def split_by_part(self, rows: Array) -> Sequence[tuple[Any, Array]]:
        """Return each named part with its flat rows. Without parts, that is (self, rows)."""
        return [(self, rows)]

    # Names

    @property
    def captions(self) -> list[str]:
        pairs = zip(self.names, self.units, strict=True)
        return [f"{name} [{unit}]" if unit else name for name, unit in pairs]

    @property
    def summary_captions(self) -> list[str]:
        """The captions for a table with one row for each name."""
        return self.captions

    def describe(self) -> str:
        raise NotImplementedError

    def describe_column(self, column: int, width: int | None = None) -> str:
        """Name a column of a flat row of `width` values, in the user's terms."""
        raise NotImplementedError

    def find_columns(self, name: str | int, option: str) -> list[int]:
        """Return the columns of the variable or channel that `option` gives by name or index."""
        indices = range(len(self.names))
        if name not in self.names and (isinstance(name, str) or name not in indices):
            raise InputError(
                f"{option} names {name!r}, but {self.label} has {', '.join(self.names[:20])}."
            )
        index = self.names.index(name) if isinstance(name, str) else int(name)
        length = self.size // len(self.names)
        return list(range(index * length, (index + 1) * length))

    # Rows that hold more trials than any in training, and so are wider than D

    @property
    def trial_width(self) -> int:
        """The number of values that one more trial adds to a row; 0 if there are no trials."""
        return 0

    def count_extra_trials(self, width: int) -> int:
        """Return how many trials a row of `width` values holds beyond those in `shape`."""
        return max(width - self.size, 0) // max(self.trial_width, 1)

    def get_padded_shape(self, extra_count: int) -> tuple[int, ...]:
        return self.shape

    def pad_trials(self, rows: Array, extra_count: int) -> Array:
        """Pad rows with NaN to `extra_count` trials beyond those in `shape`."""
        return rows

    # The user's values

    def to_array(self, values: Any) -> Array:
        """Return an array, table or dict as an array (..., *shape). The shape is not checked."""
        if self.named and self.channel_axis is not None:
            table = TableView.from_values(values, self.label, self.names)
            if table is not None and any(name in table.index for name in self.names):
                channels_last = table.stack_columns(self.names, self.units)
                return np.moveaxis(channels_last, -1, self.channel_axis - len(self.shape))
        return to_real_array(values, self.label)

    def reorder_columns(self, table: Array, names: Any, units: Any, source: object) -> Array:
        """Put values from `source`, whose last axis may have `names` and `units`, in this order."""
        return table

    def to_rows(self, values: Any) -> tuple[Array, tuple[int, ...]]:
        """Return values (..., *shape) as flat rows (n, D), and the leading shape."""
        array = self.to_array(values)
        if array.ndim == 0 and self.size == 1:
            array = array.reshape(self.shape)
        batch_shape = array.shape[: max(array.ndim - len(self.shape), 0)]
        shape = array.shape[len(batch_shape) :]
        if not self.is_valid_shape(shape):
            raise self.make_shape_error(array.shape)
        return self.flatten(array.reshape((math.prod(batch_shape), *shape))), batch_shape

    def to_valid_rows(self, values: Any) -> tuple[Array, tuple[int, ...]]:
        """As `to_rows`, but raise `InputError` at the first invalid value."""
        rows, batch_shape = self.to_rows(values)
        is_invalid = self.find_invalid(rows)
        if not is_invalid.any():
            return rows, batch_shape
        row, column = np.argwhere(is_invalid)[0].tolist()
        raise InputError(
            f"{self.label} has {rows[row, column]} in row {row}, "
            f"{self.describe_column(column, rows.shape[1])} (counting from 0). "
            + self._explain_invalid(rows[row], column)
        )

    def to_batch_rows(self, values: Any) -> tuple[Array, tuple[int, ...]]:
        """As `to_valid_rows`, for one example or a non-empty batch with one leading axis."""
        rows, batch_shape = self.to_valid_rows(values)
        if len(batch_shape) > 1 or not len(rows):
            raise self.make_shape_error((*batch_shape, *self.shape))
        return rows, batch_shape

    def is_valid_shape(self, shape: tuple[int, ...]) -> bool:
        """Whether one example may have this shape."""
        return shape == self.get_padded_shape(self.count_extra_trials(math.prod(shape)))

    def find_invalid(self, rows: Array) -> Array:
        """Return a mask, shaped as `rows`, of the values that the model cannot take."""
        return ~np.isfinite(rows)

    def make_shape_error(self, shape: tuple[int, ...], suffix: str = "") -> InputError:
        batch = ", ".join(["B", *map(str, self.shape)])
        is_series = self.axes in ("t", "tc") or (self.axes == "v" and not self.named)
        if self.label == "y" and is_series and self.size > MAX_SHORT_SIZE and not suffix:
            suffix = ". For any length, fit a list of series with Config(y_axes='t') or 'tc'"
        return InputError(
            f"{self.label} has shape {shape}, but the model takes one shaped {self.shape} "
            f"or a batch shaped ({batch}){suffix}."
        )

    def _explain_invalid(self, row: Array, column: int) -> str:
        if np.isinf(row[column]) or self.label == "x" or len(self.grid) > 1:
            return "Values must be finite."
        if np.isnan(row).all():
            return "An observation needs at least one value that is not NaN."
        return "For NaN to mark a missing entry, fit with Config(missing=True), or --missing."
