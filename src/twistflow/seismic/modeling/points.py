"""Sources and receivers between the cells of the grid."""

import numpy as np
import torch
from scipy import special
from torch import Tensor

from twistflow.arrays import Array

HALF_WIDTH, KAISER_SHAPE = 4, 6.31  # Hicks (2002), for wavelengths of 4 or more cells
CELL_TOLERANCE = 1e-3


def is_on_cells(positions: Array) -> bool:
    return bool(np.abs(positions - np.rint(positions)).max() < CELL_TOLERANCE)


class Points:
    """Kaiser-windowed sinc interpolation at `positions` (n, 2), in cells.

    Deepwave's own interpolation treats each point's 64 cells separately. This shares the cells of
    neighbouring points. With a `free_surface`, the wavefield is odd about row 0.

    Attributes:
        cells: (m, 2), the cells with a non-zero weight.
    """

    def __init__(self, positions: Array, free_surface: bool, device: torch.device) -> None:
        self.cells, self._weights = np.rint(positions).astype(int), None
        if is_on_cells(positions) and len(np.unique(self.cells, axis=0)) == len(positions):
            return
        (rows, row_weights), (columns, column_weights) = map(_compute_window, positions.T)
        if free_surface:
            rows, row_weights = np.abs(rows), row_weights * np.sign(rows)
        weights = row_weights[:, :, None] * column_weights[:, None]
        point, row, column = np.nonzero(weights)
        used_cells = np.column_stack([rows[point, row], columns[point, column]])
        self.cells, cell = np.unique(used_cells, axis=0, return_inverse=True)
        matrix = torch.sparse_coo_tensor(
            torch.from_numpy(np.array([point, cell.ravel()])),
            torch.from_numpy(weights[point, row, column]).float(),
            (len(positions), len(self.cells)),
            check_invariants=False,
        )
        self._weights = matrix.coalesce().to(device)

    def gather(self, at_cells: Tensor) -> Tensor:
        """Return the traces (models, n, steps) interpolated from `at_cells` (models, m, steps)."""
        return at_cells if self._weights is None else _multiply_batch(self._weights, at_cells)

    def scatter(self, at_points: Tensor) -> Tensor:
        """Return the transpose of `gather`, applied to traces (models, n, steps)."""
        if self._weights is None:
            return at_points
        return _multiply_batch(self._weights.t().coalesce(), at_points)


def _multiply_batch(matrix: Tensor, batch: Tensor) -> Tensor:
    return torch.stack([torch.sparse.mm(matrix, traces.contiguous()) for traces in batch])


def _compute_window(positions: Array) -> tuple[Array, Array]:
    """Return the cells (n, 8) around `positions` along traces axis, and their weights."""
    cells = np.floor(positions).astype(int)[:, None] + np.arange(1 - HALF_WIDTH, HALF_WIDTH + 1)
    distances = cells - positions[:, None]
    taper = special.i0(KAISER_SHAPE * np.sqrt((1 - (distances / HALF_WIDTH) ** 2).clip(min=0)))
    is_on_cell = np.abs(distances) < CELL_TOLERANCE
    weights = np.sinc(distances) * taper / special.i0(KAISER_SHAPE)
    return cells, np.where(is_on_cell.any(axis=1, keepdims=True), is_on_cell, weights)
