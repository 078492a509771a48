"""The channels of a seismic y: gathers, then optionally a starting model and well logs."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from twistflow.arrays import Array, to_real_array
from twistflow.errors import InputError
from twistflow.io.array_files.container import open_container
from twistflow.io.suffixes import get_suffix
from twistflow.io.tabular.table import TABLE_SUFFIXES, read_table
from twistflow.seismic.survey import MAX_VELOCITY, MIN_VELOCITY, Survey

LOG_RELATIVE_SD = 0.03  # between a log and the velocity at seismic frequencies
FOREIGN_UNITS = r"ft|feet|km|s/"  # "s/" is the slowness of a sonic log


def build_labels(survey: Survey, has_background: bool) -> dict[str, Any]:
    """Return the names, units and axes of x and y, as `Config` takes them."""
    steps = np.arange(survey.offset_count) - survey.offset_count // 2
    offsets = 2 * survey.offset_step * survey.spacing * steps
    names = [f"offset {offset:g} m" if offset else "RTM" for offset in offsets]
    if has_background:
        names.append("background")
    if survey.wells:
        names.append("well logs")
    labels = {"x_names": ["velocity"], "x_units": ["m/s"], "y_names": names}
    return labels | ({"y_axes": "chw"} if len(names) > 1 else {})


def stack_channels(gathers: Array, background: Array | None, logs: Array | None) -> Array:
    """Return one y (channels, depth, lateral), without its first axis if there is one channel."""
    extra_channels = [channel[None] for channel in (background, logs) if channel is not None]
    y = np.concatenate([gathers, *extra_channels], dtype=np.float32)
    return y[0] if len(y) == 1 else y


def get_well_columns(survey: Survey) -> list[int]:
    """Return the grid column of each well. Raise `InputError` if one is off the grid."""
    for well in survey.wells:
        if not 0 <= well <= survey.width:
            raise InputError(f"A well at {well:g} m is off the grid, from 0 to {survey.width:g} m.")
    return [round(well / survey.spacing) for well in survey.wells]


def simulate_logs(survey: Survey, model: Array, rng: np.random.Generator) -> Array | None:
    """Return the channel of noisy logs of `model`, each over a random interval and 0 elsewhere."""
    if not survey.wells:
        return None
    channel = np.zeros_like(model)
    for column in get_well_columns(survey):
        top, bottom = (len(model) * rng.uniform([-0.2, 0.4], [0.4, 1.4]).clip(0, 1)).astype(int)
        errors = rng.normal(1, LOG_RELATIVE_SD, bottom - top)
        channel[top:bottom, column] = errors * model[top:bottom, column]
    return channel


def read_logs(path: Path, survey: Survey) -> Array:
    """Return the channel of logs (depth, lateral), averaged in each cell and 0 where there is none.

    The file has a column of depths in metres, and then a column of m/s for each well.
    """
    if get_suffix(path) in TABLE_SUFFIXES:
        values = _read_log_table(path)
    else:
        stored = open_container(path).get_array("logs", allow_only_array=True)
        values = to_real_array(stored, str(path))
    if values.ndim != 2 or values.shape[1] != 1 + len(survey.wells):
        raise InputError(
            f"{path} has shape {values.shape}. It must have a column of depths in metres, and then "
            f"one of velocities for each of the model's {len(survey.wells)} wells."
        )
    is_depthless = ~np.isfinite(values[:, 0]) & ~np.isnan(values[:, 1:]).all(axis=1)
    if is_depthless.any():
        raise InputError(
            f"Data row {is_depthless.argmax() + 1} of {path} has velocities, but no depth in its "
            "first column."
        )
    channel, rows = np.zeros(survey.shape, np.float32), np.rint(values[:, 0] / survey.spacing)
    for column, log in zip(get_well_columns(survey), values[:, 1:].T, strict=True):
        is_used = ~np.isnan(log) & (rows >= 0) & (rows < len(channel))
        velocities, cells = log[is_used], rows[is_used].astype(int)
        invalid = velocities[(velocities < MIN_VELOCITY) | (velocities > MAX_VELOCITY)]
        if invalid.size:
            raise InputError(
                f"{path} has a velocity of {invalid[0]:g}. Give m/s, and leave gaps empty."
            )
        if not velocities.size:
            raise InputError(
                f"The log of the well at {column * survey.spacing:g} m in {path} has no value from "
                f"0 to {survey.max_depth:g} m. The first column must be the depth in metres."
            )
        counts = np.bincount(cells, minlength=len(channel))
        channel[:, column] = np.bincount(cells, velocities, len(channel)) / counts.clip(min=1)
    return channel


def _read_log_table(path: Path) -> Array:
    """Return the numeric columns of a table. A column of remarks is ignored."""
    table = read_table(path, ("depth",))
    names = [name for name in table.list_columns(()) if not table.is_text(name)]
    if not names:
        raise InputError(f"{path} has no column of numbers.")
    columns = table.read_columns(names)
    for name, unit in zip(names, columns.units or (), strict=True):
        if re.search(FOREIGN_UNITS, unit, re.IGNORECASE):
            raise InputError(f"Column '{name}' of {path} is in {unit}. Give metres and m/s.")
    return columns.values
