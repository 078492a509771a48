"""A line that is wider than the model's grid, as overlapping windows of the model's survey."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.errors import InputError
from twistflow.io.draws.writing import Draws
from twistflow.posterior.posterior import Posterior
from twistflow.reporter import Reporter
from twistflow.seismic.field_data.recording import POSITION_TOLERANCE
from twistflow.seismic.formats.segy_shots import ShotFile
from twistflow.seismic.problem import parse_problem
from twistflow.seismic.survey import Survey
from twistflow.spaces.field import Field

MAX_STRIDE = 0.6  # between windows, as a fraction of the grid's width
MEAN_DRAW_COUNT = 32
SHIFTS_KEY = "window_shifts"


def select_window_shifts(
    shots: ShotFile, survey: Survey, origin: float | None, allows_several: bool
) -> list[float]:
    """Return the distance in metres from `origin` of each window to migrate.

    The list is empty if the line is no wider than the grid. A wider line has one window if `origin`
    or the survey's wells locate it. Without wells, `allows_several` selects all its windows.
    """
    shifts = _find_window_shifts(shots, survey, origin)
    if len(shifts) < 2:
        return []
    if allows_several and not survey.wells:
        return shifts
    if origin is not None or survey.wells:
        return [0.0]
    raise InputError(
        f"The line of {shots.path} is wider than the model's grid. Give an output that ends in "
        f".npz for its {len(shifts)} windows, or --origin for one."
    )


def _find_window_shifts(shots: ShotFile, survey: Survey, origin: float | None) -> list[float]:
    """Return shifts that cover the line, at which the file has a shot for each survey source."""
    left = shots.to_line_distance(survey.layout.origin if origin is None else origin)
    file_sources = np.unique(shots.sources[shots.is_live, 1]) - left
    survey_sources = survey.layout.sources[:, 1]
    candidates = file_sources - survey_sources[0]
    expected, tolerance = candidates[:, None] + survey_sources, POSITION_TOLERANCE * survey.spacing
    low, high = file_sources.searchsorted([expected - tolerance, expected + tolerance])
    candidates, width = candidates[(low < high).all(axis=1)], survey.shape[1] * survey.spacing
    shifts = candidates[:1].tolist()
    while shifts and (ahead := candidates[candidates > shifts[-1]]).size:
        if ahead[0] > shifts[-1] + width:
            break
        within_stride = ahead[ahead <= shifts[-1] + MAX_STRIDE * width]
        shifts.append(float(within_stride[-1] if within_stride.size else ahead[0]))
    return shifts


@dataclass(frozen=True)
class Windows:
    """`shifts` are the windows' distances from the model's grid, in metres."""

    shifts: Array
    spacing: float

    @classmethod
    def from_file(cls, path: Path, problem: Mapping[str, Any]) -> Self | None:
        """Return the windows of an .npz file from `migrate`, or None if it has none."""
        with np.load(path) as stored:
            if SHIFTS_KEY not in stored:
                return None
            return cls(stored[SHIFTS_KEY], parse_problem(problem)[0].spacing)

    @property
    def columns(self) -> Array:
        """The first column of each window on the whole line's grid."""
        return np.rint((self.shifts - self.shifts[0]) / self.spacing).astype(int)

    def compute_weights(self, width: int) -> Array:
        """Return Hann weights (windows, width), normalised to sum to 1 at each line column."""
        taper = np.sin(np.pi * (np.arange(width) + 0.5) / width) ** 2
        cells = self.columns[:, None] + np.arange(width)
        return taper / np.bincount(cells.ravel(), np.tile(taper, len(cells)))[cells]

    def sample_line(self, posterior: Posterior, count: int, seed: int) -> Draws:
        """Return `count` draws of the whole line: Σ w·m + Σ √w·(x − m) over the windows.

        The windows' draws x are independent, so √w preserves the variance about their means m.
        """
        assert isinstance(posterior.space, Field)
        height, width = posterior.space.grid
        space = posterior.space.with_grid((height, int(self.columns[-1]) + width))
        weights, rng = self.compute_weights(width)[:, None, None], np.random.default_rng(seed)

        silent_posterior = copy.copy(posterior)
        silent_posterior.reporter = Reporter()  # for chunks, whose progress is the whole line's

        def sample_windows(source: Posterior, draw_count: int) -> Array:
            draws = source.sample(draw_count, seed=int(rng.integers(2**53)))
            return np.asarray(draws).reshape(len(weights), draw_count, height, width)

        def iter_blended_chunks() -> Iterator[tuple[slice, Array]]:
            means = sample_windows(posterior, MEAN_DRAW_COUNT).mean(axis=1, keepdims=True)
            for chunk in posterior.reporter.track_chunks(
                "Sampling", make_chunks(count, space.size)
            ):
                deviations = sample_windows(silent_posterior, chunk.stop - chunk.start) - means
                windows = weights * means + weights**0.5 * deviations
                lines = np.zeros((windows.shape[1], *space.grid), np.float32)
                for column, window in zip(self.columns, windows, strict=True):
                    lines[..., column : column + width] += window
                yield chunk, lines.reshape(len(lines), -1)

        return Draws(space, (), count, iter_blended_chunks(), seed)
