"""The contents of an image, TIFF or NIfTI file, with its axes in one standard order."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from twistflow.arrays import Array
from twistflow.io.images.geometry import VoxelGeometry


@dataclass(frozen=True)
class Hyperstack:
    """A time series of multichannel volumes. A 2-D image is a volume of one slice.

    Attributes:
        values: (times, channels, *volume), where a volume has three axes.
        white_level: The value of white, if the values are brightness levels and not a quantity.
        geometry: The position of the volume's three axes in space.
        slice_axis: The volume's axis that indexes slices: 0 in TIFF, and 2 in NIfTI.
        orientation: A NIfTI volume's axis codes, such as "RAS".
    """

    values: Array
    white_level: int | None = None
    geometry: VoxelGeometry | None = None
    slice_axis: int = 0
    orientation: str | None = None

    @property
    def slices(self) -> Array:
        """The values as (times, slices, channels, height, width)."""
        return np.moveaxis(self.values, 2 + self.slice_axis, 1)

    def map_slices(self, function: Callable[[Array], Array]) -> Self:
        """Apply `function` to each slice (channels, height, width)."""
        slices = np.array([list(map(function, volume)) for volume in self.slices])
        return replace(self, values=np.moveaxis(slices, 1, 2 + self.slice_axis))

    def merge_times_into_channels(self) -> Self:
        return replace(self, values=self.values.reshape(1, -1, *self.values.shape[2:]))

    def swap_slices_and_channels(self) -> Self:
        return replace(self, values=self.values.swapaxes(1, 2 + self.slice_axis))

    def to_examples(self, rank: int) -> Array:
        """Return (N, channels, *grid): the volumes if `rank` is 3, and otherwise all slices."""
        return self.values if rank == 3 else self.slices.reshape(-1, *self.slices.shape[2:])

    def get_example_geometry(self, rank: int) -> VoxelGeometry | None:
        """Return the geometry of `to_examples(rank)`. For slices, `slice_axis` comes last."""
        if rank == 3 or self.geometry is None:
            return self.geometry
        return self.geometry.transpose(sorted(range(3), key=lambda i: i == self.slice_axis))
