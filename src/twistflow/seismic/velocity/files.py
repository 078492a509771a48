"""The user's files of velocity models."""

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from twistflow.arrays import Array, to_real_array
from twistflow.data.simulation.runner import get_file_identity
from twistflow.errors import InputError
from twistflow.io.array_files.container import open_container
from twistflow.io.suffixes import SEGY_SUFFIXES
from twistflow.seismic.formats.segy_volume import SegyVolume
from twistflow.seismic.survey import Survey

MIN_STACK_LINES = 10  # a file with this many is split by line, and one with fewer along each line


@dataclass(frozen=True)
class VelocityFile:
    """One section, or a stack or volume of them, in m/s.

    Attributes:
        spacing: The file's cell size (depth, lateral) in metres, if the user gave it.
        stretch: Whether to stretch models that are shallower than the grid.
    """

    path: Path
    spacing: tuple[float, float] | None = None
    stretch: bool = False

    @property
    def lines(self) -> Any:
        """The sections, which are read on demand by slicing."""
        return _open_lines(self.path, *get_file_identity(self.path))

    @property
    def shape(self) -> tuple[int, ...]:
        """(lines, depth, lateral)."""
        return self.lines.shape[0], *self.lines.shape[-2:]

    @property
    def is_segy(self) -> bool:
        return isinstance(self.lines, SegyVolume)

    def read_section(self, line: int) -> Array:
        values = to_real_array(self.lines[line : line + 1], str(self.path)).astype(np.float32)
        if not np.isfinite(values).all():
            raise InputError(
                f"{self.path} holds NaN or infinity in model or line {line} (counting from 0)."
            )
        return values.reshape(values.shape[-2:])

    def resample_to_grid(self, survey: Survey, left: float = 0.0) -> Array:
        """Return the file's only section on the survey's grid, from `left` metres along it."""
        line_count, *grid = self.shape
        is_on_grid = tuple(grid) == survey.shape
        cell_size = (survey.spacing,) * 2 if is_on_grid else self.get_cell_size(survey)
        positions = np.indices(survey.shape) * survey.spacing + np.reshape([0, left], (2, 1, 1))
        cells = positions / np.reshape(cell_size, (2, 1, 1))
        if line_count > 1 or cells.min() < -0.5 or (cells[:, -1, -1] + 0.5 > grid).any():
            raise InputError(
                f"{self.describe(survey)} A starting model must be one section that covers the "
                f"grid, which is {survey.shape[0]}×{survey.shape[1]} at {survey.spacing:g} m, or "
                "else have the shape of --models."
            )
        model = ndimage.map_coordinates(self.read_section(0), cells, order=1, mode="nearest")
        survey.check_velocities(model)
        return model

    def get_cell_size(self, survey: Survey) -> tuple[float, ...]:
        """Return `spacing`, or else that of the SEG-Y headers, or else the survey's."""
        if self.spacing:
            return self.spacing
        header_spacing = self.lines.spacing if self.is_segy else (0, 0)
        return tuple(size or survey.spacing for size in header_spacing)

    def get_native_grid(self) -> tuple[int, ...] | None:
        """Return the grid of a stack of models that need no resampling, and otherwise None."""
        is_stack = not self.is_segy and self.shape[0] >= MIN_STACK_LINES
        return self.shape[1:] if is_stack and self.spacing is None else None

    def describe(self, survey: Survey) -> str:
        line_count, height, width = self.shape
        cell_height, cell_width = self.get_cell_size(survey)
        sections = "1 section" if line_count == 1 else f"{line_count:,} sections"
        is_in_feet = self.is_segy and self.lines.velocity_unit != 1
        units = ", with velocities in ft/s" if is_in_feet else ""
        return (
            f"{self.path.name} has {sections} of {height}×{width} cells, each {cell_height:g} m "
            f"deep and {cell_width:g} m wide{units}."
        )


@lru_cache(maxsize=2)
def _open_lines(path: Path, *identity: object) -> Any:
    """`identity` is part of the cache key, so that a changed file is opened again."""
    if path.suffix.lower() in SEGY_SUFFIXES:
        return SegyVolume(path)
    stored = open_container(path).get_array("x", allow_only_array=True)
    if len(stored.shape) == 2:
        return to_real_array(stored, str(path))[None]
    if len(stored.shape) < 2 or math.prod(stored.shape[1:-2]) != 1:
        raise InputError(
            f"{path} has shape {stored.shape}; velocities are (depth, lateral), or a stack of "
            "such models."
        )
    return stored
