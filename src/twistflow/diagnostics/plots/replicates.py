"""Figures of an observation over its replicates, with a panel for each part of y."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from twistflow.arrays import Array
from twistflow.diagnostics.plots.fields import plot_field
from twistflow.diagnostics.plots.marginals import MarginalAxis
from twistflow.diagnostics.plots.style import (
    DATA_COLOR,
    DRAW_COLOR,
    TRUTH_COLOR,
    add_axes_grid,
    format_label,
)
from twistflow.diagnostics.replication.comparison import BAND_LEVELS, Comparison, compute_quantiles
from twistflow.diagnostics.replication.entries import (
    CurveComparison,
    ImageComparison,
    VariableComparison,
)
from twistflow.diagnostics.replication.trials import TrialComparison
from twistflow.spaces.groups import GroupValues

FIGURE_WIDTH = 7.2  # inches: a journal's text width
MAX_CHANNEL_COUNT = 4
MAX_VARIABLE_COUNT = 12
MAX_MARKER_COUNT = 400  # a longer curve is plotted as a line
MAX_BAND_POINT_COUNT = 4000


@dataclass(frozen=True)
class Panel:
    """`plot` fills a subfigure that is `height` inches high."""

    height: float
    plot: Callable[[Any], None]


def stack_panels(panels: list[Panel], title: str = "") -> Figure:
    heights = [panel.height for panel in panels]
    total_height = sum(heights) + (0.25 if title else 0)
    figure = Figure(figsize=(FIGURE_WIDTH, total_height), layout="constrained")
    subfigures = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)
    for panel, subfigure in zip(panels, subfigures.flat, strict=True):
        panel.plot(subfigure)
    if title:
        figure.suptitle(title, x=0.01, ha="left", fontsize=10, fontweight="bold")
    return figure


def add_legend(figure: Any) -> None:
    """Add one legend for all the axes of `figure`."""
    handles = {
        label: handle
        for ax in reversed(figure.axes)
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    figure.legend(handles.values(), handles, loc="outside upper right", ncols=len(handles))


@singledispatch
def create_data_panel(part: Comparison, at_fault: Array, positions: dict[str, Array]) -> Panel:
    """Return the panel of one part of y.

    Args:
        at_fault: True at the entries to mark, shaped as `part.columns`.
        positions: Abscissae by label. A curve uses the first of its length.
    """
    raise NotImplementedError


@create_data_panel.register
def _create_variable_panel(
    part: VariableComparison, at_fault: Array, positions: dict[str, Array]
) -> Panel:
    shown = np.flatnonzero(~part.is_fixed[0] | part.is_fixed.all())

    def plot_variables(figure: Any) -> None:
        for index, ax in zip(shown, add_axes_grid(figure, len(shown), 4), strict=True):
            observed, replicates = part.values[0, 0, index], part.values[1:, 0, index]
            marked = None if np.isnan(observed) else observed
            axis = MarginalAxis.from_values([replicates[~np.isnan(replicates)]], marked)
            axis.plot_histogram(ax, replicates, color=DRAW_COLOR, alpha=0.35, label="replicates")
            color = TRUTH_COLOR if at_fault[0, index] else DATA_COLOR
            ax.axvline(observed, color=color, label="observed")
            ax.set_xlabel(format_label(part.space.captions[index]))
        add_legend(figure)

    return Panel(0.3 + 1.3 * math.ceil(len(shown) / 4), plot_variables)


@create_data_panel.register
def _create_curve_panel(
    part: CurveComparison, at_fault: Array, positions: dict[str, Array]
) -> Panel:
    is_response, length = ~part.is_fixed.all(axis=1) | part.is_fixed.all(), at_fault.shape[1]
    channels = np.flatnonzero(is_response)[
        _select_channels(at_fault[is_response], MAX_CHANNEL_COUNT)
    ]
    label, abscissa = next(
        ((label, values) for label, values in positions.items() if len(values) == length),
        (f"position in {part.space.label}", np.arange(length)),
    )

    def plot_curves(figure: Any) -> None:
        ratios = [2.2, 1] * len(channels)
        axes = figure.subplots(len(ratios), sharex=True, height_ratios=ratios).reshape(-1, 2)
        for channel, (data_ax, residual_ax) in zip(channels, axes, strict=True):
            _plot_curve(data_ax, residual_ax, part, channel, at_fault[channel], abscissa)
        axes[-1, 1].set_xlabel(format_label(label))
        locator = MaxNLocator(integer=not (abscissa % 1).any(), steps=[1, 2, 5, 10])
        axes[-1, 1].xaxis.set_major_locator(locator)
        figure.align_ylabels()
        add_legend(figure)

    return Panel(0.7 + 2.4 * len(channels) ** 0.8, plot_curves)


def _plot_curve(
    data_ax: Any,
    residual_ax: Any,
    part: CurveComparison,
    channel: int,
    at_fault: Array,
    abscissa: Array,
) -> None:
    space, observed, band = part.space, part.values[0, channel], part.band[:, channel]
    scores = np.where(part.is_fixed[channel], np.nan, part.scores[0, channel].numpy())
    indices = abscissa.argsort()[:: math.ceil(len(observed) / MAX_BAND_POINT_COUNT)]
    _plot_band(data_ax.fill_between, abscissa[indices], band[:, indices])
    data_ax.plot(abscissa[indices], band[2, indices], color=DRAW_COLOR, linewidth=0.8)
    residual_ax.axhspan(-1.96, 1.96, color=DRAW_COLOR, alpha=0.18, linewidth=0)
    residual_ax.axhline(0, color=DRAW_COLOR, linewidth=0.8)
    marker_size = float(np.interp(len(observed), [30, MAX_MARKER_COUNT], [4, 1.8]))
    markers = {"marker": "o", "markersize": marker_size, "mew": 0, "linestyle": ""}
    style = markers if len(observed) <= MAX_MARKER_COUNT else {"linewidth": 0.5}
    fault_style = style if at_fault.all() else markers | {"markersize": marker_size + 1.5}
    for ax, values in ((data_ax, observed), (residual_ax, scores)):
        ax.plot(abscissa, values, color=DATA_COLOR, label="observed", **style)
        if at_fault.any():
            points = abscissa[at_fault], values[at_fault]
            ax.plot(*points, color=TRUTH_COLOR, label="at fault", **fault_style)
        ax.margins(x=0.01)
    label = space.label
    if space.grid or space.trial_width:
        label = space.captions[channel]
    elif len(set(space.units)) == 1 and space.units[0]:
        label += f" [{space.units[0]}]"
    data_ax.set_ylabel(format_label(label))
    limit = max(1.15 * np.nanmax(np.abs(scores), initial=0), 3.5)
    residual_ax.set(ylabel="residual [sd]", ylim=(-limit, limit))


@create_data_panel.register
def _create_image_panel(
    part: ImageComparison, at_fault: Array, positions: dict[str, Array]
) -> Panel:
    height, width = part.space.grid[-2:]

    def plot_images(figure: Any) -> None:
        *axes, ax = figure.subplots(1, 4)
        limits = np.quantile(part.values[0], [0.001, 0.999])
        titles = "observed", "a replicate", "replicates' median"
        images = part.values[0], part.values[1], part.band[2]
        for image_ax, title, values in zip(axes, titles, images, strict=True):
            plot_field(image_ax, part.space, values, title, limits)
        # Of a volume or of several channels, show the plane with the largest residual.
        scores = part.scores[0].numpy().reshape(-1, height, width)
        plane = np.abs(scores).max(axis=(1, 2)).argmax()
        image = ax.imshow(scores[plane], "RdBu_r", vmin=-5, vmax=5, aspect=axes[0].get_aspect())
        mask = np.pad(at_fault.reshape(scores.shape)[plane], 1).repeat(4, 0).repeat(4, 1)
        if mask.any():
            extent = (-1.5, width + 0.5, -1.5, height + 0.5)
            ax.contour(
                mask, [0.5], colors=DATA_COLOR, linewidths=0.8, origin="lower", extent=extent
            )
        ax.set(title="residual [sd]", xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5))
        ax.set_axis_off()
        figure.colorbar(image, ax=ax, shrink=0.8)

    return Panel(0.4 + 1.6 * min(max(height / width, 0.5), 1.5), plot_images)


@create_data_panel.register
def _create_trial_panel(
    part: TrialComparison, at_fault: Array, positions: dict[str, Array]
) -> Panel:
    is_response = ~part.is_fixed.all(axis=1) | part.is_fixed.all()
    shown = np.flatnonzero(is_response)[_select_channels(at_fault[is_response], MAX_VARIABLE_COUNT)]

    def plot_distributions(figure: Any) -> None:
        trial_count = part.values.shape[2]
        fractions = (np.arange(trial_count) + 0.5) / trial_count
        # Quantiles, and not sorted values, because gaps give the sets different sizes.
        levels = tuple(np.linspace(0, 1, trial_count))
        for index, ax in zip(shown, add_axes_grid(figure, len(shown), 3), strict=True):
            quantiles = compute_quantiles(part.values[:, index].T, levels).T
            _plot_band(ax.fill_betweenx, fractions, compute_quantiles(quantiles[1:], BAND_LEVELS))
            ax.plot(quantiles[0], fractions, color=DATA_COLOR, label="observed")
            for value in part.values[0, index, at_fault[index]]:
                fraction = np.interp(value, quantiles[0], fractions)
                ax.plot(value, fraction, "o", color=TRUTH_COLOR, label="at fault")
            ax.set_xlabel(format_label(part.space.captions[index]))
            items = "groups" if isinstance(part.space, GroupValues) else "trials"
            ax.set_ylabel(f"fraction of {trial_count:,} {items}")
        add_legend(figure)

    return Panel(0.3 + 2.0 * math.ceil(len(shown) / 3), plot_distributions)


def _plot_band(fill: Callable[..., Any], abscissa: Array, band: Array) -> None:
    style = {"color": DRAW_COLOR, "linewidth": 0}
    fill(abscissa, band[0], band[4], alpha=0.18, label="95% of replicates", **style)
    fill(abscissa, band[1], band[3], alpha=0.3, label="50%", **style)


def _select_channels(at_fault: Array, max_count: int) -> list[int]:
    """Return at most `max_count` row indices of `at_fault` in order, preferring those at fault."""
    return sorted(np.argsort(~at_fault.any(axis=1), stable=True)[:max_count].tolist())
