"""Parallel-beam computed tomography."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from twistflow.arrays import to_float_tensor, to_real_array
from twistflow.chunks import make_chunks
from twistflow.errors import InputError, require_count

VECTOR_LENGTH = 8  # a product with a multiple of this many columns is twice as fast on a CPU


@dataclass(frozen=True)
class Radon:
    """Line integrals, in pixels, from images (..., H, W) to sinograms (..., views, detectors).

    The detector at offset r of the view at angle θ sums along u·cos θ + v·sin θ = r, where u runs
    to the right of the centre of rotation and v upward. Detectors are one pixel apart.

    Attributes:
        angles: In degrees, or a number of views spread evenly over 180°. Leave it out if each scan
            has its own, as the part "angles" of y.
        detectors: By default, enough to span the image's diagonal.
        center: The centre of rotation, as a pixel index (row, column) or one index for both. By
            default it is the middle of the image, ((H − 1) / 2, (W − 1) / 2).
        detector_center: The index of the detector at r = 0. By default, (detectors − 1) / 2.
    """

    angles: Any = None
    detectors: int | None = None
    center: Any = None
    detector_center: float | None = None

    def __post_init__(self) -> None:
        if self.detectors is not None:
            require_count("detectors", self.detectors)
        if (angles := self.angles) is not None:
            if np.ndim(angles) == 0:
                angles = np.linspace(0, 180, require_count("views", angles), endpoint=False)
            if np.ndim(angles) != 1 or not len(angles):
                raise InputError("angles must be a number of views, or a list of degrees.")
            object.__setattr__(self, "angles", tuple(map(float, angles)))
        if self.center is not None:
            center = to_real_array(self.center, "center")
            if center.shape not in ((), (2,)) or not np.isfinite(center).all():
                raise InputError(f"center must be a pixel index or (row, column), not {center}.")
            object.__setattr__(self, "center", tuple(map(float, np.broadcast_to(center, 2))))
        if self.detector_center is not None:
            index = to_real_array(self.detector_center, "detector_center")
            if index.ndim or not np.isfinite(index):
                raise InputError(f"detector_center must be one detector index, not {index}.")
            object.__setattr__(self, "detector_center", float(index))

    def __call__(self, x: Any, angles: Any = None) -> Any:
        """Return the sinograms. `angles` are (views,), or (n, views) for a batch of n images."""
        images = to_float_tensor(x, "x")
        if images.ndim < 2 or images.is_complex():
            raise InputError(f"Radon takes real images (..., H, W), not {tuple(images.shape)}.")
        if angles is None and self.angles is None:
            raise InputError("Give the angles: as Radon(angles), or as the part 'angles' of y.")
        degrees = (
            to_float_tensor(self.angles if angles is None else angles, "angles").detach().cpu()
        )
        if degrees.ndim not in (1, 2) or not degrees.isfinite().all():
            raise InputError("angles must be finite, and shaped (views,) or (n, views).")
        if degrees.ndim == 1:
            result = self._project(images, degrees)
        elif images.ndim == 2 or len(degrees) != len(images):
            raise InputError(
                f"There are {len(degrees)} sets of angles for x of {tuple(images.shape)}."
            )
        else:
            angle_sets, counts = degrees.unique_consecutive(dim=0, return_counts=True)
            result = torch.cat(list(map(self._project, images.split(counts.tolist()), angle_sets)))
        return result if isinstance(x, Tensor) else result.numpy()

    def _project(self, images: Tensor, angles: Tensor) -> Tensor:
        *batch_shape, height, width = images.shape
        detectors = self.detectors or math.ceil(math.hypot(height, width))
        geometry = _Geometry(
            height,
            width,
            detectors,
            self.center or ((height - 1) / 2, (width - 1) / 2),
            (detectors - 1) / 2 if self.detector_center is None else self.detector_center,
        )
        columns, parts = images.reshape(-1, height * width).T, []
        for chunk in make_chunks(len(angles), detectors * max(height, width)):
            matrices = _build_matrices(
                tuple(angles[chunk].tolist()), geometry, images.dtype, images.device
            )
            parts.append(_SparseProduct.apply(columns, *matrices))
        return torch.cat(parts).T.reshape(*batch_shape, len(angles), detectors)


class _Geometry(NamedTuple):
    height: int
    width: int
    detectors: int
    center: tuple[float, float]
    detector_center: float


class _Axis(NamedTuple):
    """An axis of the image. `slope` is the change in r for one pixel along it."""

    length: int
    stride: int
    center: float
    slope: float


class _SparseMatrix(NamedTuple):
    """A matrix in compressed sparse row format."""

    indices: Tensor
    offsets: Tensor
    weights: Tensor


class _SparseProduct(torch.autograd.Function):
    """matrix · columns, whose gradient is the product with the stored transpose."""

    @staticmethod
    def forward(
        context: Any, columns: Tensor, matrix: _SparseMatrix, transpose: _SparseMatrix
    ) -> Tensor:
        context.matrices = transpose, matrix
        indices, offsets, weights = matrix
        count = columns.shape[1]
        table = F.pad(columns.detach(), (0, -count % VECTOR_LENGTH)).contiguous()
        product = F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)
        return product[:, :count]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _SparseProduct.apply(gradient, *context.matrices), None, None


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _build_matrices(
    angles: tuple[float, ...], geometry: _Geometry, dtype: torch.dtype, device: torch.device
) -> tuple[_SparseMatrix, _SparseMatrix]:
    """Return the projection matrix and its transpose, by Joseph's method.

    A ray steps from row to row, or from column to column if it is nearer to horizontal, and
    interpolates between the two pixels that it passes.
    """
    from scipy import sparse

    height, width, detectors, (center_row, center_column), detector_center = geometry
    offsets = np.arange(detectors)[:, None] - detector_center
    indices, weights, counts = [], [], []
    for angle in np.radians(angles):
        rows = _Axis(height, width, center_row, -math.sin(angle))
        columns = _Axis(width, 1, center_column, math.cos(angle))
        along, across = sorted([rows, columns], key=lambda axis: abs(axis.slope))
        steps = np.arange(along.length)
        positions = (offsets - along.slope * (steps - along.center)) / across.slope + across.center
        pixels = np.floor(positions).astype(int)[..., None] + [0, 1]
        is_inside = (pixels >= 0) & (pixels < across.length)
        indices.append((pixels * across.stride + steps[:, None] * along.stride)[is_inside])
        weights.append((1 - np.abs(pixels - positions[..., None]))[is_inside] / abs(across.slope))
        counts.append(is_inside.sum(axis=(1, 2)))
    row_starts = np.r_[0, np.concatenate(counts).cumsum()]
    matrix = sparse.csr_array(
        (np.concatenate(weights), np.concatenate(indices), row_starts),
        shape=(len(row_starts) - 1, height * width),
    )

    def to_tensors(matrix: Any) -> _SparseMatrix:
        return _SparseMatrix(
            indices=torch.from_numpy(matrix.indices).int().to(device),
            offsets=torch.from_numpy(matrix.indptr[:-1]).int().to(device),
            weights=torch.from_numpy(matrix.data).to(dtype).to(device),
        )

    return to_tensors(matrix), to_tensors(matrix.T.tocsr())
