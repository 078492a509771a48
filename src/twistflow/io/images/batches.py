"""An image file, or a directory of them, as a batch of examples."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from natsort import natsort_keygen, ns

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.io.images.format import ImageFormat
from twistflow.io.images.geometry import VoxelGeometry
from twistflow.io.images.hyperstack import Hyperstack
from twistflow.io.suffixes import IMAGE_SUFFIXES, get_stem, get_suffix
from twistflow.spaces.space import Space

get_natural_sort_key = natsort_keygen(lambda path: path.name, ns.PATH | ns.IGNORECASE)


@dataclass(frozen=True)
class Stack:
    """`count` consecutive examples on `grid` that share a geometry: a volume, or its slices.

    `name` distinguishes it from the other stacks of its batch.
    """

    name: str
    count: int
    grid: tuple[int, ...]
    geometry: VoxelGeometry | None = None


class ImageBatch(ABC):
    """An array (N, channels, *grid) of images.

    Attributes:
        first: The contents of the first file.
        rank: The number of grid axes, 2 or 3.
    """

    shape: tuple[int, ...]

    def __init__(self, path: Path, form: ImageFormat, first_path: Path) -> None:
        self.path, self.first = path, form.read(first_path)
        self.form = replace(form, orientation=form.orientation or self.first.orientation)
        self.dtype, self.rank = self.first.values.dtype, 2

    @property
    @abstractmethod
    def stacks(self) -> list[Stack]:
        """The stacks that have been read so far."""

    @abstractmethod
    def __getitem__(self, rows: slice) -> Array: ...

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[:], dtype)

    @property
    def record(self) -> dict[str, Any]:
        """What a model stores of its training files, to read and write others consistently."""
        geometry = self.first.get_example_geometry(self.rank)
        return {
            "white": self.first.white_level,
            "orientation": self.form.orientation,
            "placement": geometry and geometry.record,
        }

    def assign_axes(self, space: Space) -> None:  # noqa: B027
        """Interpret the axes that the file leaves ambiguous as `space` needs them."""

    def to_model_layout(self, batch: Array, space: Space) -> Array:
        """Return `batch` (n, channels, *grid) as (n, *space.shape)."""
        if batch.shape[1] == _count_channels(space) and batch.ndim - 2 == len(space.grid):
            axis = space.channel_axis
            return batch[:, 0] if axis is None else np.moveaxis(batch, 1, 1 + axis)
        if [n for n in batch.shape[1:] if n > 1] != [n for n in space.layout if n > 1]:
            raise InputError(
                f"{self.path} has (channels, *grid) {batch.shape[1:]}, but the model's "
                f"{space.label} is {space.describe()}."
            )
        return space.unflatten(batch.reshape(len(batch), -1))


class ImageFile(ImageBatch):
    """The slices of one file, or its volumes if it has several."""

    def __init__(self, path: Path, form: ImageFormat) -> None:
        super().__init__(path, form, path)
        values = self.first.values
        if self.first.slice_axis == 0 and values.shape[1:3] == (1, 1):
            # A TIFF series of single planes is one stack, like its pages.
            self.first = replace(self.first, values=values.swapaxes(0, 2))
        self._set_examples(self.first, 3 if min(self.first.slices.shape[:2]) > 1 else 2)

    @property
    def stacks(self) -> list[Stack]:
        count, geometry = len(self._stack.values), self._stack.get_example_geometry(self.rank)
        return [Stack(str(i), len(self) // count, self.shape[2:], geometry) for i in range(count)]

    def __getitem__(self, rows: slice) -> Array:
        return self._examples[rows]

    def assign_axes(self, space: Space) -> None:
        stack, rank = self.first, 3 if len(space.grid) == 3 else 2
        time_count, slice_count, channel_count = stack.slices.shape[:3]
        if channel_count == 1 < time_count == _count_channels(space):
            stack = stack.merge_times_into_channels()
        elif channel_count == 1 < slice_count == _count_channels(space) and rank == 2:
            stack = stack.swap_slices_and_channels()
        elif slice_count == 1 == _count_channels(space) and space.grid and not stack.white_level:
            stack = stack.swap_slices_and_channels()  # tifffile saves 3 or 4 slices as colours
        is_one_vector = not space.grid and stack.values.size == space.size
        self._set_examples(stack, 3 if is_one_vector else rank)

    def to_model_layout(self, batch: Array, space: Space) -> Array:
        examples = super().to_model_layout(batch, space)
        return examples[0] if len(self) == 1 else examples

    def _set_examples(self, stack: Hyperstack, rank: int) -> None:
        self._stack, self.rank, self._examples = stack, rank, stack.to_examples(rank)
        self.shape = self._examples.shape


class ImageDirectory(ImageBatch):
    """The files of a directory in natural order, read on demand.

    Each file is one example: its slices are a volume, and its time points are channels.
    """

    def __init__(self, directory: Path, form: ImageFormat) -> None:
        paths = sorted(path for path in directory.iterdir() if get_suffix(path) in IMAGE_SUFFIXES)
        self.paths = sorted((p for p in paths if p.name[0] != "."), key=get_natural_sort_key)
        if not self.paths:
            raise InputError(f"{directory} holds no images ({', '.join(IMAGE_SUFFIXES)}).")
        super().__init__(directory, form, self.paths[0])
        self.rank = 3 if self.first.slices.shape[1] > 1 else 2
        example = self.first.merge_times_into_channels().to_examples(self.rank)[0]
        self.shape = (len(self.paths), *example.shape)
        self._geometries: dict[Path, VoxelGeometry | None] = {}

    @property
    def stacks(self) -> list[Stack]:
        stems = [get_stem(path) for path in self.paths]
        names = stems if len(set(stems)) == len(stems) else [path.name for path in self.paths]
        return [
            Stack(name, 1, self.shape[2:], self._geometries[path])
            for name, path in zip(names, self.paths, strict=True)
            if path in self._geometries
        ]

    def __getitem__(self, rows: slice) -> Array:
        return np.stack([self._read_example(path) for path in self.paths[rows]])

    def _read_example(self, path: Path) -> Array:
        stack, first_name = self.form.read(path).merge_times_into_channels(), self.paths[0].name
        if (stack.white_level is None) != (self.first.white_level is None):
            raise InputError(
                f"Of {path} and {first_name}, one holds unsigned levels, which are rescaled, and "
                "the other unscaled values. Save them with the same data type."
            )
        values = stack.to_examples(3 if stack.slices.shape[1] > 1 else 2)[0]
        if len(values) == 1 and stack.white_level:  # a grey image among colour ones
            values = values.repeat(self.shape[1], axis=0)
        if values.shape != self.shape[1:]:
            raise InputError(
                f"{path} has (channels, *grid) {values.shape}, but {first_name} has "
                f"{self.shape[1:]}. `twistflow simulate` converts them with --size and --channels."
            )
        self._geometries[path] = stack.get_example_geometry(self.rank)
        return values


def open_image_batch(path: Path, form: ImageFormat) -> ImageBatch:
    return ImageDirectory(path, form) if path.is_dir() else ImageFile(path, form)


def _count_channels(space: Space) -> int:
    return 1 if space.channel_axis is None else space.shape[space.channel_axis]
