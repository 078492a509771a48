"""The acquisition parameters, in metres and seconds."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from twistflow.arrays import Array, to_real_array
from twistflow.errors import InputError, require_count
from twistflow.io.array_files.container import open_container
from twistflow.seismic.geometry import Geometry

DT = 0.004  # the sample interval of every record
WATER_VELOCITY = 1500.0
MIN_VELOCITY, MAX_VELOCITY = 100.0, 10_000.0  # a velocity outside this range is not in m/s
MIN_CELLS_PER_WAVELENGTH = 5  # at the peak frequency and the minimum velocity
MAX_FREQUENCY = 40.0  # a Ricker wavelet reaches three times its peak, and Nyquist is 125 Hz
MIN_GRID_SIDE = 16
MAX_CELL_COUNT = 2**22
MAX_SPACING = 1000.0
MAX_DURATION = 30.0
MAX_OFFSET_COUNT = 65


@dataclass(frozen=True)
class Survey:
    """A 2-D survey on a regular grid. The defaults are the paper's.

    Attributes:
        shape: The grid's cell counts (depth, lateral). Cells are `spacing` apart.
        frequency: The peak frequency of the Ricker wavelet, or of `wavelet` if that is given.
        wavelet: The source signature, sampled every DT.
        receiver_count: 0 means one for each cell.
        source_depth: If None, two cells above the sea floor.
        receiver_depth: If None, one cell below the surface.
        snr: The ratio of each shot's energy to that of its noise, in dB.
        water_depth, max_velocity: Set from the velocity models by `with_velocity_range`.
        geometry: If None, sources and receivers are evenly spaced.
        free_surface: Whether depth 0 reflects, as the sea surface does.
        offset_count: The number of subsurface offsets in y. With 1, y is the RTM image.
        wells: The distances of the well logs from the grid's left edge.
    """

    shape: tuple[int, ...] = (256, 512)
    spacing: float = 12.5
    frequency: float = 15.0
    wavelet: tuple[float, ...] = ()
    source_count: int = 64
    receiver_count: int = 0
    source_depth: float | None = None
    receiver_depth: float | None = None
    duration: float = 3.2
    snr: float = 12.0
    water_depth: float = 0.0
    max_velocity: float = 4500.0
    geometry: Geometry | None = None
    free_surface: bool = False
    offset_count: int = 1
    wells: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if min(self.shape) < MIN_GRID_SIDE or math.prod(self.shape) > MAX_CELL_COUNT:
            raise InputError(
                f"The grid {self.shape} must have {MIN_GRID_SIDE} or more cells a side, and at "
                f"most {MAX_CELL_COUNT:,} in all."
            )
        _require_positive("spacing", self.spacing, MAX_SPACING)
        _require_positive("frequency", self.frequency, MAX_FREQUENCY)
        _require_positive("duration", self.duration, MAX_DURATION)
        if self.duration < 4 / self.frequency:
            raise InputError(
                f"At {self.frequency:g} Hz, duration must be at least {4 / self.frequency:.2g} s, "
                f"not {self.duration:g} s."
            )
        if math.isnan(self.snr):
            raise InputError("snr must be a number of dB, not NaN.")
        self._check_positions("source", self.source_count, 1, self.source_depth)
        self._check_positions("receiver", self.receiver_count, 0, self.receiver_depth)
        count = require_count("offsets", self.offset_count)
        if count % 2 == 0 or count > MAX_OFFSET_COUNT:
            raise InputError(f"offsets must be odd, and at most {MAX_OFFSET_COUNT}, not {count}.")
        if self.free_surface and self.layout.positions[:, 0].min() < self.spacing / 100:
            raise InputError(
                "On a free surface the pressure is 0, so sources and receivers must lie below "
                "it. Give --source-depth and --receiver-depth."
            )

    def with_options(self, **options: Any) -> Self:
        """Return a copy with the `options` that are not None. A wavelet sets the frequency too."""
        if wavelet := options.get("wavelet"):
            options["frequency"] = find_peak_frequency(np.array(wavelet))
        changes = {name: value for name, value in options.items() if value is not None}
        return replace(self, **changes)

    def with_velocity_range(self, minimum: float, maximum: float, water_depth: float) -> Self:
        """Return this survey for models with that range of velocities, after checking the range."""
        self.check_velocities(np.array([minimum, maximum]))
        return replace(self, water_depth=water_depth, max_velocity=maximum)

    def check_velocities(self, velocities: Array) -> None:
        """Raise `InputError` unless `velocities` are in m/s, and the grid resolves their waves."""
        minimum, maximum = velocities.min(), velocities.max()
        if not MIN_VELOCITY <= minimum <= maximum <= MAX_VELOCITY:
            is_km = 0 < minimum <= maximum < 20
            hint = " They look like km/s: multiply them by 1000." if is_km else ""
            raise InputError(
                f"The velocities run from {minimum:g} to {maximum:g}, and must be in m/s, from "
                f"{MIN_VELOCITY:g} to {MAX_VELOCITY:g}.{hint}"
            )
        cell_count = minimum / self.frequency / self.spacing
        if cell_count < MIN_CELLS_PER_WAVELENGTH:
            raise InputError(
                f"At {self.frequency:g} Hz and {minimum:g} m/s a wavelength is {cell_count:.1f} "
                f"cells of {self.spacing:g} m, and must be {MIN_CELLS_PER_WAVELENGTH} or more. "
                "Lower the frequency or the spacing."
            )

    def describe(self) -> str:
        surface = "a free" if self.free_surface else "an absorbing"
        return (
            f"The survey has {self.layout.describe()}, and records {self.duration:g} s. The grid "
            f"is {self.shape[0]}×{self.shape[1]} at {self.spacing:g} m, with --origin "
            f"{self.layout.origin:.10g} and {surface} surface."
        )

    @property
    def max_depth(self) -> float:
        return (self.shape[0] - 1) * self.spacing

    @property
    def width(self) -> float:
        return (self.shape[1] - 1) * self.spacing

    @property
    def sample_count(self) -> int:
        return round(self.duration / DT)

    @property
    def times(self) -> Array:
        return DT * np.arange(self.sample_count)

    @property
    def min_resolved_velocity(self) -> float:
        return MIN_CELLS_PER_WAVELENGTH * self.frequency * self.spacing

    @property
    def offset_step(self) -> int:
        """The cells between consecutive half-offsets: a quarter of a wavelength in water."""
        return max(round(WATER_VELOCITY / self.frequency / self.spacing / 4), 1)

    @property
    def signature(self) -> Array:
        """The source wavelet at `times`."""
        if self.wavelet:
            return np.pad(self.wavelet, (0, self.sample_count))[: self.sample_count]
        return compute_ricker(self.frequency, self.times - 1.5 / self.frequency)

    @cached_property
    def layout(self) -> Geometry:
        """The geometry, with default depths where it has none."""
        above_sea_floor = max(self.water_depth - 2 * self.spacing, self.spacing)
        source_depth = above_sea_floor if self.source_depth is None else self.source_depth
        receiver_depth = self.spacing if self.receiver_depth is None else self.receiver_depth
        if self.geometry:
            return self.geometry.fill_depths(source_depth, receiver_depth)
        sources = self._make_even_positions(self.source_count, source_depth)
        receivers = self._make_even_positions(self.receiver_count or self.shape[1], receiver_depth)
        return Geometry(sources, (receivers,) * self.source_count)

    def _make_even_positions(self, count: int, depth: float) -> Array:
        columns = ((np.arange(count) + 0.5) * self.shape[1] / count).astype(int)
        # The ghost of a free surface depends on the exact depth.
        row = depth / self.spacing if self.free_surface else round(depth / self.spacing)
        return np.column_stack([np.full(count, row), columns]) * self.spacing

    def _check_positions(self, kind: str, count: int, min_count: int, depth: float | None) -> None:
        if require_count(f"{kind}s", count, min_count) > self.shape[1] and self.geometry is None:
            raise InputError(f"{count} {kind}s do not fit on a grid {self.shape[1]} cells wide.")
        if depth is not None and not 0 <= depth <= self.max_depth:
            raise InputError(
                f"A {kind} at a depth of {depth:g} m is off the grid, which runs from 0 to "
                f"{self.max_depth:g} m."
            )


def _require_positive(name: str, value: float, maximum: float) -> None:
    if not 0 < value <= maximum:
        raise InputError(f"{name} must be above 0 and at most {maximum:g}, not {value:g}.")


PRESETS = {
    "paper": Survey(offset_count=7),
    "quick": Survey((64, 128), 25.0, 7.5, source_count=8, duration=2.0, offset_count=7),
}


def compute_ricker(frequency: float, times: Array) -> Array:
    """Return the Ricker wavelet with that peak `frequency`, centred on time 0."""
    phase = (np.pi * frequency * times) ** 2
    return (1 - 2 * phase) * np.exp(-phase)


def find_peak_frequency(wavelet: Array) -> float:
    """Return the positive frequency, in Hz, at which a `wavelet` sampled every DT is strongest."""
    spectrum = np.abs(np.fft.rfft(wavelet, 8192))
    return float(np.fft.rfftfreq(8192, DT)[1 + spectrum[1:].argmax()])


def read_wavelet(path: Path) -> tuple[float, ...]:
    stored = open_container(path).get_array("wavelet", allow_only_array=True)
    values = to_real_array(stored, str(path)).squeeze()
    if values.ndim != 1 or not np.isfinite(values).all() or not values.any():
        raise InputError(
            f"{path} must hold one finite, non-zero trace; it has shape {values.shape}."
        )
    return tuple(map(float, values))
