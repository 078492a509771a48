"""A SEG-Y line or volume of velocities in depth."""

from functools import cached_property
from pathlib import Path

import numpy as np
from scipy.spatial import ConvexHull, QhullError

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.seismic.formats.segy import FIELD, SegyFile

MAX_WHOLE_STEP = 200  # a larger sample interval is in thousandths of the unit, by convention
METERS_PER_SECOND = 6  # the code of the trace value's unit


class SegyVolume(SegyFile):
    """(lines, depth, lateral) in m/s, read a line at a time.

    Traces are located by inline and crossline number, or else by CDP X and Y, or by source X and Y,
    on a grid at any angle. If there is no grid they are one line, in the file's order.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.trace_indices = self._arrange_traces()
        self.shape = (len(self.trace_indices), self.sample_count, self.trace_indices.shape[1])
        self._step = self.interval / (1000 if self.interval > MAX_WHOLE_STEP else 1)
        self._tops = self.read_delays()
        self._top = float(self._tops.min())
        if not self._step and self._tops.max() > self._top:
            raise InputError(f"The traces of {path} begin at different depths, but it has no step.")
        is_metric = self.file.header[0][FIELD.TraceValueMeasurementUnit] == METERS_PER_SECOND
        self.velocity_unit = 1.0 if is_metric else self.unit

    def __getitem__(self, lines: slice) -> Array:
        return np.array([self._read_section(indices).T for indices in self.trace_indices[lines]])

    @cached_property
    def spacing(self) -> tuple[float, float]:
        """The cell size (depth, lateral) in metres, or 0 where the headers do not give it."""
        lateral = 0.0
        if self._points is not None and not self.is_geographic and self.shape[2] > 1:
            points = self._points[self.trace_indices[0]]
            path, chord = _measure_path(points), float(np.linalg.norm(points[-1] - points[0]))
            # Rounded coordinates make a straight line zigzag.
            lateral = (chord if chord > 0.99 * path else path) / (len(points) - 1)
        return self._step * self.unit, float(f"{lateral:.4g}")

    def _read_section(self, indices: Array) -> Array:
        """Return traces aligned in depth. A delayed trace is padded with its first value."""
        traces = self.read_traces(indices) * self.velocity_unit
        depths = np.arange(self.sample_count)
        for trace, delay in zip(traces, self._tops[indices] - self._top, strict=True):
            if delay:
                trace[:] = np.interp(depths - delay / self._step, depths, trace)
        return traces

    @cached_property
    def _points(self) -> Array | None:
        candidates = (self.read_coordinates(byte) for byte in (FIELD.CDP_X, FIELD.SourceX))
        return next((points for points in candidates if np.ptp(points, axis=0).any()), None)

    def _arrange_traces(self) -> Array:
        """Return the trace indices (lines, lateral)."""
        inlines, crosslines = map(self.read_header, (FIELD.INLINE_3D, FIELD.CROSSLINE_3D))
        indices, points = self._arrange_on_grid(inlines, crosslines), self._points
        if indices is None and points is not None:
            indices = self._arrange_on_grid(*_find_rows_and_columns(points))
            diagonal = np.linalg.norm(np.ptp(points, axis=0))
            if indices is None and _measure_path(points) > 3 * diagonal:
                raise InputError(
                    f"The {self.trace_count:,} traces of {self.path} neither fill a grid nor "
                    "follow one line."
                )
        return np.arange(self.trace_count)[None] if indices is None else indices

    def _arrange_on_grid(self, *labels: Array) -> Array | None:
        """Return the trace indices on the grid of two `labels`, or None if they form a line."""
        (lines, line), (columns, column) = (
            np.unique(label, return_inverse=True) for label in labels
        )
        shape = len(lines), len(columns)
        cells = shape[0] * shape[1]
        if min(shape) < 2 or 2 * max(shape) > self.trace_count + 1 or cells > 8 * self.trace_count:
            return None
        if not cells == self.trace_count == len(np.unique(line * shape[1] + column)):
            raise InputError(
                f"{self.path} has {self.trace_count:,} traces, which do not fill its {shape[0]} × "
                f"{shape[1]} grid of lines once."
            )
        return np.lexsort((column, line)).reshape(shape)


def _measure_path(points: Array) -> float:
    return float(np.linalg.norm(np.diff(points, axis=0), axis=1).sum())


def _find_rows_and_columns(points: Array) -> tuple[Array, Array]:
    """Return each point's row and column along the minimum-area bounding rectangle.

    Rows run along the side that is closest to the X axis.
    """
    positions = (points - points[0]) @ [1, 1j]
    try:
        corners = positions[ConvexHull(points - points[0]).vertices]
    except QhullError:  # the points are collinear
        return np.zeros(len(points)), np.zeros(len(points))
    angles = (np.angle(corners - np.roll(corners, 1)) + np.pi / 4) % (np.pi / 2) - np.pi / 4
    rotated = np.exp(-1j * angles)[:, None] * corners
    areas = np.ptp(rotated.real, axis=1) * np.ptp(rotated.imag, axis=1)
    positions *= np.exp(-1j * angles[areas.argmin()])
    distances = (np.abs(positions - sample) for sample in positions[:: len(positions) // 9 + 1])
    neighbor_distance = np.median([distance[distance > 0].min() for distance in distances])

    def rank_clusters(values: Array) -> Array:
        ordered = np.sort(values)
        return np.searchsorted(ordered[:-1][np.diff(ordered) > neighbor_distance / 2], values)

    return rank_clusters(positions.imag), rank_clusters(positions.real)
