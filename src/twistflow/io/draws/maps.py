"""Draws of a field as TIFF, NIfTI or SEG-Y, with maps of their mean and sd in separate files."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.errors import InputError
from twistflow.io.atomic import write_atomically
from twistflow.io.draws.stream import Draws, buffer_on_disk
from twistflow.io.images.batches import Stack
from twistflow.io.images.geometry import VoxelGeometry
from twistflow.io.images.hyperstack import Hyperstack
from twistflow.io.images.nifti import write_nifti
from twistflow.io.suffixes import NIFTI_SUFFIXES, get_suffix, insert_before_suffix
from twistflow.spaces.space import Space
from twistflow.stats.moments import RunningMoments

type Writer = Callable[[Path, Hyperstack, str], None]  # path, values, and a note for the header


@dataclass(frozen=True)
class MapFiles:
    """Three files for each of `stacks`: its draws, their mean and their sd.

    A value is written as `(value - offset) * gain`.
    """

    output: Path
    stacks: Sequence[Stack]
    writer: Writer
    offset: float = 0.0
    gain: float = 1.0

    @classmethod
    def from_observations(
        cls, output: Path, draws: Draws, observed: Sequence[Stack], problem: Mapping[str, Any]
    ) -> "MapFiles":
        """Return TIFF or NIfTI files, aligned with `observed` and scaled as x's training files."""
        from twistflow.io.images.tiff import write_tiff

        grid, count = draws.space.grid, draws.observation_count
        if len(grid) < 2:
            raise InputError(
                f"{output} is a format for images or volumes, but x is {draws.space.describe()}."
            )
        if observed and (len(grid) == 2 or len(observed) >= count):
            stacks = [replace(s, geometry=_derive_geometry(s, grid, problem)) for s in observed]
        elif len(grid) == 3:
            stacks = [Stack(str(i), 1, grid, _get_geometry(problem, "x")) for i in range(count)]
        else:
            stacks = [Stack("0", count, grid, _get_geometry(problem, "x"))]
        writer = write_nifti if get_suffix(output) in NIFTI_SUFFIXES else write_tiff
        if white_level := problem.get("x_files", {}).get("white"):
            low, high = problem["value_range"]
            return cls(output, stacks, writer, offset=low, gain=white_level / (high - low))
        return cls(output, stacks, writer)

    @property
    def paths(self) -> list[Path]:
        return [path for stack in self.stacks for path in self._get_paths(stack)]

    def write(self, draws: Draws) -> None:
        if draws.count < 2:
            raise InputError(f"The sd map of {self.output} needs 2 or more draws.")
        blocks = (
            (_to_channels_first(draws.space, rows) - self.offset) * self.gain
            for _, rows in draws.blocks
        )
        # These formats order the axes differently from the stream of draws.
        leading_shape = draws.observation_count, draws.count
        with buffer_on_disk(blocks, leading_shape, self.output.parent) as values:
            ends = np.cumsum([stack.count for stack in self.stacks])[:-1]
            for stack, stack_values in zip(self.stacks, np.split(values, ends), strict=True):
                self._write_stack(stack, stack_values.swapaxes(0, 1), draws.note)

    def _get_paths(self, stack: Stack) -> list[Path]:
        path = self.output
        if len(self.stacks) > 1:
            path = insert_before_suffix(path, stack.name)
        return [path, insert_before_suffix(path, "mean"), insert_before_suffix(path, "sd")]

    def _write_stack(self, stack: Stack, values: Array, note: str) -> None:
        """Write `values` (draws, observations, channels, *grid). 2-D observations are slices."""
        is_planar = values.ndim == 5
        values = np.moveaxis(values, 1, -1) if is_planar else values[:, 0]
        moments = RunningMoments()
        for block in make_chunks(len(values), values[0].size):
            moments.add(values[block])
        maps = moments.mean[None].astype(values.dtype), moments.sd[None].astype(values.real.dtype)
        notes = note, f"{note}: the mean of {len(values)}", f"{note}: the sd of {len(values)}"
        with contextlib.ExitStack() as files:  # all three files are replaced, or none
            for path, data, text in zip(
                self._get_paths(stack), (values, *maps), notes, strict=True
            ):
                hyperstack = Hyperstack(data, None, stack.geometry, 2 if is_planar else 0)
                self.writer(files.enter_context(write_atomically(path)), hyperstack, text)


def _to_channels_first(space: Space, rows: Array) -> Array:
    values, axis = space.unflatten(rows), space.channel_axis
    return values[:, None] if axis is None else np.moveaxis(values, 1 + axis, 1)


def _get_geometry(problem: Mapping[str, Any], side: str) -> VoxelGeometry | None:
    """Return the geometry of the first training file of `side`, if it had one."""
    record = problem.get(f"{side}_files", {}).get("placement")
    return VoxelGeometry.from_record(record) if record else None


def _derive_geometry(
    observed: Stack, grid: tuple[int, ...], problem: Mapping[str, Any]
) -> VoxelGeometry | None:
    """Return the geometry of x, on `grid`, for the stack `observed`.

    In order of preference, it is: the observation's, composed with the map from the first training
    y to its x; the observation's box, if one grid is a multiple of the other; the first x's.
    """
    x, y = _get_geometry(problem, "x"), _get_geometry(problem, "y")
    if observed.geometry is None:
        return x
    if x and y:
        return observed.geometry.apply_relative_transform(x, y)
    is_multiple = len(observed.grid) == len(grid) and all(
        max(sizes) % min(sizes) == 0 for sizes in zip(observed.grid, grid, strict=True)
    )
    return observed.geometry.resample(observed.grid, grid) if is_multiple else x
