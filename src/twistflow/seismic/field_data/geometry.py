"""The survey that the headers of a file of shots describe."""

import math
import warnings
from dataclasses import replace

import numpy as np

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.seismic.formats.segy_shots import ShotFile
from twistflow.seismic.geometry import Geometry
from twistflow.seismic.survey import DT, MIN_GRID_SIDE, Survey

# The maximum distance from the line is this fraction of the longest offset, plus one cell. That is
# a feathering angle of 11°, which shortens a streamer by 2% along the line.
MAX_FEATHERING = 0.2


def read_survey(shots: ShotFile, survey: Survey, origin: float | None, keeps_shape: bool) -> Survey:
    """Return `survey` with the geometry of `shots`, and at most their duration.

    Args:
        origin: The map coordinate of the grid's left edge, or None to fit it to the shots.
        keeps_shape: Whether to keep the survey's width. Otherwise the grid just spans the shots.
    """
    # A file whose traces are all zero gives only a geometry.
    is_used = shots.is_live & shots.has_signal if shots.has_signal.any() else shots.is_live
    sources, receivers = shots.sources[is_used], shots.receivers[is_used]
    _check_line(shots, sources, receivers, survey.spacing)
    distances = np.concatenate([sources[:, 1], receivers[:, 1]])
    first, last = distances.min(), distances.max()
    if origin is not None:
        left = shots.to_line_distance(origin)
    elif keeps_shape and 0 <= first <= last <= survey.width:
        left = 0.0
    else:
        left = survey.spacing * math.floor(first / survey.spacing + 1e-6)
    if not keeps_shape:
        column_count = max(math.ceil((last - left) / survey.spacing - 1e-6) + 1, MIN_GRID_SIDE)
        survey = replace(survey, shape=(survey.shape[0], column_count))
    is_inside = is_on_grid(shots, survey, left) & is_used
    if not is_inside.any():
        raise InputError(
            f"No trace of {shots.path} lies on the grid: they run from {first - left:,.0f} "
            f"to {last - left:,.0f} m from its left edge. Check --origin."
        )
    if outside_count := int(is_used.sum() - is_inside.sum()):
        warnings.warn(
            f"{outside_count:,} of the {is_used.sum():,} traces of {shots.path} lie beyond the "
            "grid, and are left out. Without --shape and --origin, the grid holds them all.",
            stacklevel=2,
        )
    geometry = read_geometry(shots, is_inside, left, survey.source_depth, survey.receiver_depth)
    depths = geometry.positions[:, 0]
    if (invalid := depths[(depths < 0) | (depths > survey.max_depth)]).size:
        raise InputError(
            f"By its elevations (bytes 41 to 52, upward from the datum), {shots.path} has a source "
            f"or receiver at a depth of {invalid[0]:g} m, and the grid runs from 0 to "
            f"{survey.max_depth:g} m. Give --source-depth and --receiver-depth."
        )
    duration = min(survey.duration, DT * math.floor(shots.end_time / DT + 1e-6))
    return replace(survey, geometry=geometry, source_count=len(geometry.sources), duration=duration)


def read_geometry(
    shots: ShotFile,
    traces: Array,
    left: float,
    source_depth: float | None,
    receiver_depth: float | None,
) -> Geometry:
    """Return the geometry of `traces` (indices or a mask), grouped into shots by source position.

    `left` is the line distance of the grid's left edge. A depth that is given replaces the file's.
    """
    sources = shots.sources[traces, :2] - [0, left]
    receivers = shots.receivers[traces, :2] - [0, left]
    for positions, depth in ((sources, source_depth), (receivers, receiver_depth)):
        if depth is not None:
            positions[:, 0] = depth
    order = np.lexsort((receivers[:, 1], sources[:, 1]))
    first_traces = np.unique(sources[order, 1], return_index=True)[1]
    spreads = tuple(np.split(receivers[order], first_traces[1:]))
    corner, direction = (shots.zero + left * shots.direction).tolist(), shots.direction.tolist()
    return Geometry(sources[order][first_traces], spreads, tuple(corner), tuple(direction))


def is_on_grid(shots: ShotFile, survey: Survey, left: float) -> Array:
    """Return whether each trace's source and receiver are on the grid that begins at `left`."""
    cells = (np.array([shots.sources[:, 1], shots.receivers[:, 1]]) - left) / survey.spacing
    return ((cells > -1e-3) & (cells < survey.shape[1] - 1 + 1e-3)).all(axis=0)


def require_unique_traces(shots: ShotFile, sources: Array, receivers: Array) -> None:
    if len(np.unique(sources + 1j * receivers)) < len(sources):
        raise InputError(f"{shots.path} has more than one trace for the same source and receiver.")


def _check_line(shots: ShotFile, sources: Array, receivers: Array, spacing: float) -> None:
    offsets = receivers[:, 1] - sources[:, 1]
    if not offsets.any() or not np.ptp(receivers[:, 1]):
        raise InputError(
            f"The headers of {shots.path} put every receiver at its source, or all at one "
            "position. Check --source-byte and --receiver-byte."
        )
    crossline_distance = max(np.abs(sources[:, 2]).max(), np.abs(receivers[:, 2]).max())
    if crossline_distance > MAX_FEATHERING * np.abs(offsets).max() + spacing:
        raise InputError(
            f"{shots.path} has sources or receivers {crossline_distance:,.0f} m to the side of its "
            "line. The imaging is 2-D: give it one straight line."
        )
    require_unique_traces(shots, sources[:, 1], receivers[:, 1])
