"""Values on a grid: a trace, an image or a volume."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_numeric_array
from twistflow.errors import InputError
from twistflow.spaces.space import Space

GRID_AXES = "dhwt"
MIN_POSITIVE = float(np.finfo(np.float32).tiny)  # the bound of a field that is never 0


@dataclass(frozen=True, eq=False)
class Field(Space):
    """A channel's cells share one name and scale. Bounds clip, as pixels often lie on them."""

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(n for n, axis in zip(self.shape, self.axes, strict=True) if axis in GRID_AXES)

    @property
    def channel_axis(self) -> int | None:
        return self.axes.index("c") if "c" in self.axes else None

    @property
    def summary_captions(self) -> list[str]:
        return [f"{caption} (average)" for caption in self.captions]

    def describe(self) -> str:
        count = len(self.names)
        if self.axes.replace("c", "") == "t":
            return f"{count if count > 1 else 'a'} series of {self.grid[0]} values"
        channels = "1 channel" if count == 1 else f"{count} channels"
        order = ", channels last" if self.axes.endswith("c") else ""
        return f"a {'×'.join(map(str, self.grid))} field of {channels}{order}"

    def describe_column(self, column: int, width: int | None = None) -> str:
        channel, *position = map(int, np.unravel_index(column, self.layout))
        return f"channel {channel} at {tuple(position)}"

    def make_shape_error(self, shape: tuple[int, ...], suffix: str = "") -> InputError:
        if self.channel_axis == 0 and self.shape[0] == 1 and len(shape) == len(self.grid):
            suffix += f". Add the channel axis, as in {self.label}[None]"
        return super().make_shape_error(shape, suffix)

    @cached_property
    def without_constants(self) -> Self:
        """This space, without fixing the cells that were constant in training."""
        return replace(self, constant=torch.full((self.size,), math.nan, dtype=torch.float64))

    def with_grid(self, grid: tuple[int, ...]) -> Self:
        """Return the same channels, with their scales and their widest bounds, on `grid`."""
        lengths = iter(grid)
        axes = zip(self.shape, self.axes, strict=True)
        shape = tuple(next(lengths) if axis in GRID_AXES else n for n, axis in axes)

        def resize(values: Tensor, reduce: Callable[..., Tensor] = torch.amin) -> Tensor:
            by_channel = reduce(values.unflatten(-1, (len(self.names), -1)), dim=-1)
            return by_channel.repeat_interleave(math.prod(grid), dim=-1)

        transforms = tuple(
            replace(transform, **{name: resize(values) for name, values in vars(transform).items()})
            for transform in self.transforms
        )
        limits = torch.stack([resize(self.limits[0]), resize(self.limits[1], torch.amax)])
        return replace(self, shape=shape, limits=limits, transforms=transforms).without_constants


class ComplexField(Field):
    """A flat row holds the real parts of all channels, and then the imaginary parts.

    `shape` is that of the complex array. `names` and `dtype` are those of the two real parts.
    """

    is_complex = True

    @property
    def size(self) -> int:
        return 2 * math.prod(self.shape)

    def describe(self) -> str:
        count = len(self.names) // 2
        channels = f" of {count} channels" if count > 1 else ""
        return f"a complex {'×'.join(map(str, self.grid))} field{channels}"

    def to_array(self, values: Any) -> Array:
        return to_numeric_array(values, self.label)

    def flatten(self, batch: Array) -> Array:
        rows = super().flatten(batch)
        return np.concatenate([rows.real, rows.imag], axis=1)

    def unflatten(self, rows: Array) -> Any:
        real, imaginary = np.split(rows, 2, axis=-1)
        if rows.dtype == bool:  # a mask marks an entry if it marks either part
            return super().unflatten(real | imaginary)
        return super().unflatten(real + np.complex64(1j) * imaginary)
