"""The position of an image's or a volume's voxels in space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from twistflow.arrays import Array

MILLIMETERS_PER_UNIT = {"nm": 1e-6, "um": 1e-3, "mm": 1.0, "cm": 10.0, "inch": 25.4, "m": 1e3}


@dataclass(frozen=True)
class VoxelGeometry:
    """An affine map from voxel indices to world coordinates.

    Attributes:
        affine: (4, 4). It maps a voxel's three indices to its centre, in `unit`.
        code: NIfTI's code for the coordinates: 1 is the scanner's, 2 another file's, and 4 MNI.
        source_orientation: The file's axis codes, such as "LPS", if it was reoriented when read.
    """

    affine: Array
    unit: str = ""
    code: int = 2
    source_orientation: str | None = None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(np.array(record["affine"], float), record["unit"], record["code"])

    @property
    def record(self) -> dict[str, Any]:
        return {"affine": self.affine.tolist(), "unit": self.unit, "code": self.code}

    @property
    def voxel_size(self) -> Array:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    def compute_center(self, grid: Sequence[int]) -> Array:
        return self.affine[:3] @ [*((np.array(grid) - 1) / 2), 1]

    def to_unit(self, unit: str) -> Self:
        factor = compute_unit_ratio(self.unit, unit)
        return replace(self, affine=np.diag([factor] * 3 + [1]) @ self.affine, unit=unit)

    def transpose(self, order: Sequence[int]) -> Self:
        return replace(self, affine=self.affine[:, [*order, 3]])

    def resample(self, grid: Sequence[int], new_grid: Sequence[int]) -> Self:
        """Return the geometry of `new_grid`, which has the same outer edges as `grid`."""
        steps = np.pad(np.divide(grid, new_grid), (0, 3 - len(grid)), constant_values=1)
        index_map = np.diag([*steps, 1])
        index_map[:3, 3] = (steps - 1) / 2
        return replace(self, affine=self.affine @ index_map)

    def apply_relative_transform(self, other: Self, reference: Self) -> Self:
        """Return the geometry with affine `self.affine @ inv(reference.affine) @ other.affine`."""
        index_map = np.linalg.solve(reference.affine, other.to_unit(reference.unit).affine)
        unit, code = self.unit or reference.unit, self.code or other.code
        geometry = replace(self, affine=self.affine @ index_map, unit=unit, code=code)
        return geometry if unit else geometry.to_unit(other.unit)


def compute_unit_ratio(unit: str, target: str) -> float:
    """Return the length of `unit` in units of `target`. An unknown unit counts as a millimetre."""
    return MILLIMETERS_PER_UNIT.get(unit, 1.0) / MILLIMETERS_PER_UNIT.get(target, 1.0)
