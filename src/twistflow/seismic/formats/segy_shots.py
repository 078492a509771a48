"""Shot records along one straight line, from SEG-Y."""

import math
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import fft

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.errors import InputError
from twistflow.io.segy_layout import RECEIVER_BYTE, SCALAR_BYTE, SOURCE_BYTE
from twistflow.seismic.formats.segy import FIELD, SegyFile

# Trace identification codes: dead and dummy traces; time breaks, sweeps and signatures.
UNUSED_TRACE_CODES = (2, 3, *range(4, 11), *range(18, 23))


class ShotFile(SegyFile):
    """The `*_byte` arguments locate the X coordinates and their scalar in the trace header.

    Attributes:
        direction: The line's unit vector on the map, toward increasing X, or toward increasing Y
            if the line is closer to north than to east.
        zero: The point on the line where that coordinate is 0.
        sources, receivers: (traces, 3) in metres: the depth, the distance from `zero` along the
            line, and the distance across it. The depth is NaN if the headers give none.
        start_times: The time of each trace's first sample, in seconds.
        is_live: Whether each trace is marked as neither dead nor auxiliary.
    """

    def __init__(
        self,
        path: Path,
        source_byte: int = SOURCE_BYTE,
        receiver_byte: int = RECEIVER_BYTE,
        scalar_byte: int = SCALAR_BYTE,
    ) -> None:
        super().__init__(path)
        self.is_live = ~np.isin(self.read_header(FIELD.TraceIdentificationCode), UNUSED_TRACE_CODES)
        self.dt, self.start_times = self.interval / 1e6, self.read_delays() / 1000
        if not self.dt:
            raise InputError(f"{path} gives no sample interval, or two that disagree.")
        if not self.is_live.any():
            raise InputError(f"Every trace of {path} is marked as dead or auxiliary.")
        if self.is_geographic:
            raise InputError(f"{path} has longitudes and latitudes. Project them to metres first.")
        sources = self.read_coordinates(source_byte, scalar_byte)
        receivers = self.read_coordinates(receiver_byte, scalar_byte)
        self.direction, self.zero = _fit_line(sources[self.is_live], receivers[self.is_live])
        axes = np.array([self.direction, self.direction[::-1] * [-1, 1]]).T
        source_depths, receiver_depths = self._read_depths()
        self.sources = np.column_stack([source_depths, (sources - self.zero) @ axes])
        self.receivers = np.column_stack([receiver_depths, (receivers - self.zero) @ axes])
        self._weights = 2.0 ** -self.read_header(FIELD.TraceWeightingFactor).clip(0, 64)
        start_times = self.start_times[self.is_live]
        self.end_time = float(start_times.min()) + self.dt * self.sample_count
        aligned_count = self.sample_count + math.ceil(np.ptp(start_times) / self.dt)
        self.times = start_times.min() + self.dt * np.arange(aligned_count)

    def to_line_distance(self, coordinate: float) -> float:
        """Return the distance from `zero` to where the line's X (or Y) equals `coordinate`."""
        return coordinate / float(self.direction.max())

    def read_aligned_traces(self, indices: Array) -> Array:
        """Return weighted traces (len(indices), len(times)), each shifted by its delay."""
        values = self.read_traces(indices) * self._weights[indices, None]
        if len(self.times) > self.sample_count:
            length = fft.next_fast_len(len(self.times) + 16)
            delays = self.start_times[indices] - self.times[0]
            phases = np.outer(delays, fft.rfftfreq(length, self.dt))
            values = fft.irfft(fft.rfft(values, length) * np.exp(-2j * np.pi * phases), length)
        return values[:, : len(self.times)].astype(np.float32)

    @cached_property
    def has_signal(self) -> Array:
        """Whether each trace is finite and not all zero."""
        chunks = make_chunks(self.trace_count, self.sample_count)
        traces = (self.file.trace.raw[chunk] for chunk in chunks)
        return np.concatenate([np.isfinite(t).all(axis=1) & t.any(axis=1) for t in traces])

    def _read_depths(self) -> list[Array]:
        """Return the depths of sources and receivers below the datum. Elevations count upward."""
        fields = FIELD.SourceDepth, FIELD.SourceSurfaceElevation, FIELD.ReceiverGroupElevation
        source_depths, surface_elevations, receiver_elevations = (
            self.read_scaled_header(field, FIELD.ElevationScalar) * self.unit for field in fields
        )
        return [
            depths if depths[self.is_live].any() else np.full_like(depths, np.nan)
            for depths in (source_depths - surface_elevations, -receiver_elevations)
        ]


def _fit_line(sources: Array, receivers: Array) -> tuple[Array, Array]:
    """Return the principal direction of the points (n, 2), and the line's `zero`."""
    centre = receivers.mean(axis=0)
    centred = np.concatenate([sources - sources.mean(axis=0), receivers - centre])
    if np.abs(centred).max() < 1e-6:
        direction = np.array([1.0, 0.0])
    else:
        direction = np.linalg.eigh(centred.T @ centred)[1][:, -1]
    axis = int(np.abs(direction[1]) > np.abs(direction[0]) + 1e-6)
    direction = direction * np.sign(direction[axis])
    return direction, centre - direction * centre[axis] / direction[axis]
