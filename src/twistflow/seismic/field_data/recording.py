"""The traces of a file of shots, matched to a survey's sources and receivers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.seismic.field_data.geometry import is_on_grid, read_geometry, require_unique_traces
from twistflow.seismic.formats.segy_shots import ShotFile
from twistflow.seismic.geometry import format_range
from twistflow.seismic.modeling.resampling import build_resampling_matrix
from twistflow.seismic.survey import DT, Survey

POSITION_TOLERANCE = 0.25  # in cells, between a recorded position and the survey's
MAX_DEAD_FRACTION = 0.25  # of a shot's traces
SAMPLED_SHOT_COUNT = 5


@dataclass(frozen=True)
class Shot:
    """The live traces of the survey's shot `number`.

    Attributes:
        receivers: (n,), the index of each trace among the shot's receivers in the survey.
        positions: (n, 2), the positions of those receivers.
        traces: (n, samples), at the survey's times.
        is_recorded: (n, samples), false before a trace's delay.
    """

    number: int
    receivers: Array
    positions: Array
    traces: Array
    is_recorded: Array


class Recording:
    """Matches each trace of `shots` to the nearest source and receiver of `survey`.

    Args:
        origin: The map coordinate of the grid's left edge. The default is the survey's.
        shift: For a window of a longer line, its distance from `origin` in metres. Traces that
            match nothing are then ignored, and otherwise they are an error.
        source_depth, receiver_depth: Replace the depths in the headers, and must be the survey's.
    """

    def __init__(
        self,
        shots: ShotFile,
        survey: Survey,
        origin: float | None = None,
        shift: float | None = None,
        source_depth: float | None = None,
        receiver_depth: float | None = None,
    ) -> None:
        self.shots, self.survey, self.shift = shots, survey, shift
        layout = survey.layout
        self._check_depth("source", source_depth, layout.sources)
        self._check_depth("receiver", receiver_depth, layout.all_receivers)
        left = shots.to_line_distance(layout.origin if origin is None else origin) + (shift or 0)
        is_used = shots.is_live
        if survey.geometry:  # select traces and depths as `read_survey` did
            source_depth = survey.source_depth if source_depth is None else source_depth
            receiver_depth = survey.receiver_depth if receiver_depth is None else receiver_depth
            if (is_inside := is_used & is_on_grid(shots, survey, left)).any():
                is_used = is_inside & shots.has_signal
        if not is_used.any():
            raise InputError(f"Every trace of {shots.path} is zero.")
        traces = np.flatnonzero(is_used)
        sources = self._match_positions("source", traces, shots.sources, layout.sources, left)
        receivers = np.full_like(sources, -1)
        for number in np.unique(sources[sources >= 0]):
            in_shot, spread = sources == number, layout.receivers[number]
            receivers[in_shot] = self._match_positions(
                "receiver", traces[in_shot], shots.receivers, spread, left
            )
        is_matched = receivers >= 0
        self._traces = traces[is_matched]
        self._sources, self._receivers = sources[is_matched], receivers[is_matched]
        self.geometry = read_geometry(shots, self._traces, left, source_depth, receiver_depth)
        require_unique_traces(shots, self._sources, self._receivers)
        if shots.end_time < survey.duration - DT:
            raise InputError(
                f"{shots.path} ends at {shots.end_time:g} s, but the model's survey records "
                f"{survey.duration:g} s."
            )
        self._to_samples = build_resampling_matrix(shots.times, DT, survey.sample_count)

    def read_shot(self, number: int) -> Shot | None:
        """Return the shot, or None if over MAX_DEAD_FRACTION of its traces are dead or missing."""
        is_live = (self._sources == number) & self.shots.has_signal[self._traces]
        traces, receivers = self._traces[is_live], self._receivers[is_live]
        spread = self.survey.layout.receivers[number]
        if len(traces) < (1 - MAX_DEAD_FRACTION) * len(spread):
            return None
        start_times = self.shots.start_times[traces, None]
        is_recorded = (start_times <= 0) | (self.survey.times > start_times + 2 * DT)
        values = self.shots.read_aligned_traces(traces) @ self._to_samples
        return Shot(number, receivers, spread[receivers], values, is_recorded)

    def iter_sampled_shots(self) -> Iterator[Shot]:
        """Yield the usable shots among SAMPLED_SHOT_COUNT that are evenly spaced along the line."""
        numbers = np.linspace(0, self.survey.source_count - 1, SAMPLED_SHOT_COUNT)
        return filter(None, map(self.read_shot, np.unique(numbers.round().astype(int))))

    def describe(self) -> str:
        return (
            f"{self.shots.path.name} has {self.geometry.describe()}; sampled every "
            f"{1000 * self.shots.dt:g} ms, to {self.shots.end_time:g} s."
        )

    def _check_depth(self, kind: str, depth: float | None, positions: Array) -> None:
        # Without a geometry, the survey's depths are rounded to cells.
        tolerance = (POSITION_TOLERANCE if self.survey.geometry else 0.5) * self.survey.spacing
        if depth is not None and not np.abs(positions[:, 0] - depth).max() <= tolerance:
            raise InputError(
                f"--{kind}-depth is {depth:g} m, but the model was trained with {kind}s "
                f"{format_range(positions[:, 0])} m deep. Simulate pairs for this depth."
            )

    def _match_positions(
        self, kind: str, traces: Array, file_positions: Array, survey_positions: Array, left: float
    ) -> Array:
        """Return the index into `survey_positions` of each of `traces`, or −1 if none is close."""
        actual, expected = file_positions[traces, 1] - left, survey_positions[:, 1]
        distances, nearest = KDTree(expected[:, None]).query(actual[:, None])
        is_unmatched = distances > POSITION_TOLERANCE * self.survey.spacing
        if is_unmatched.any() and self.shift is None:
            worst = int(distances.argmax())
            raise InputError(
                f"The geometry does not match: trace {traces[worst] + 1} of {self.shots.path} has "
                f"its {kind} at {actual[worst]:g} m, and the nearest of the model's "
                f"{len(expected)} {kind}s, from {expected[0]:g} to {expected[-1]:g} m, is at "
                f"{expected[nearest[worst]]:g} m. Check --origin and --{kind}-byte, or train for "
                f"this survey: twistflow simulate seismic --geometry {self.shots.path}"
            )
        return np.where(is_unmatched, -1, nearest)
