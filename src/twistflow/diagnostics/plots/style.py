"""The colours, settings and layout that all figures share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from twistflow.arrays import Array
from twistflow.io.atomic import PathName, write_atomically

DRAW_COLOR = "#2166ac"
TRUTH_COLOR = "#d6604d"
GUIDE_COLOR = "#888888"
DATA_COLOR = "#1d2329"
PALETTE = (DRAW_COLOR, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#555555", "#8c510a", "#762a83")
MAX_LABEL_LENGTH = 32


@contextmanager
def apply_style() -> Iterator[None]:
    """Apply the library's Matplotlib settings, and restore the caller's on exit."""
    settings: Any = {
        "font.size": 9,
        "axes.titlesize": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "text.usetex": False,
    }
    with mpl.rc_context(settings):
        yield


def format_label(text: str) -> str:
    """Return a user's `text` truncated, and escaped so that it is not parsed as mathtext."""
    if len(text) > MAX_LABEL_LENGTH:
        text = text[: MAX_LABEL_LENGTH - 1] + "…"
    return text.replace("$", r"\$")


def add_axes_grid(figure: Any, count: int, column_count: int) -> list[Any]:
    """Add `count` axes to a figure or subfigure, in at most `column_count` columns."""
    column_count = min(column_count, count)
    row_count = math.ceil(count / column_count)
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def create_panels(
    count: int, column_count: int, panel_size: tuple[float, float] = (2.3, 2.0)
) -> tuple[Figure, list[Any]]:
    """Return a new figure and its `count` axes, each of `panel_size` in inches."""
    width = panel_size[0] * min(column_count, count)
    height = panel_size[1] * math.ceil(count / column_count)
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, add_axes_grid(figure, count, column_count)


def should_use_log_scale(values: Array) -> bool:
    """Return whether `values` are positive, span a factor of over 30, and are right-skewed."""
    low, median, high = np.quantile(values, [0.02, 0.5, 0.98])
    return bool(values.min() > 0 and high > 30 * low and median < (low + high) / 4)


def save_figure(figure: Figure, path: PathName) -> None:
    with write_atomically(path) as temporary:
        figure.savefig(temporary, dpi=110)
