"""The figures of an `ObservationReport`."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from twistflow.arrays import Array
from twistflow.diagnostics.plots.fields import plot_field
from twistflow.diagnostics.plots.marginals import MarginalAxis
from twistflow.diagnostics.plots.replicates import (
    MAX_VARIABLE_COUNT,
    Panel,
    add_legend,
    create_data_panel,
    stack_panels,
)
from twistflow.diagnostics.plots.style import DRAW_COLOR, GUIDE_COLOR, apply_style, format_label
from twistflow.spaces.space import Space


def plot_report(report: Any) -> Figure:
    """Return one figure of the data over its replicates, and the posterior against the prior."""
    title = f"{report.verdict.capitalize()}: tail probability {report.tail_probability:.2g}"
    if report.unfamiliar:
        title += "; unlike the training observations"
    if report.accuracy != "undetermined":
        title += f"; the posterior is {report.accuracy}"
    with apply_style():
        return stack_panels([*create_data_panels(report), create_posterior_panel(report)], title)


def create_data_panels(report: Any) -> list[Panel]:
    faults = np.concatenate([np.zeros(0, int), *(item.columns for item in report.discrepancies)])
    return [
        create_data_panel(part, np.isin(part.columns, faults), report.positions)
        for part in report.comparisons
    ]


def create_posterior_panel(report: Any) -> Panel:
    space = report.posterior.space
    if space.grid:
        return _create_field_panel(space, report.draws)
    return _create_marginal_panel(space, report.draws, report.prior, report.variables)


def format_interval(summary: dict[str, float], prefix: str = "") -> str:
    """Return a median and 90% interval to two digits of its width, or a label's probability.

    `prefix` selects the keys of `summary`: "" for the posterior, or "prior ".
    """
    if prefix + "likeliest" in summary:
        return f"P({summary[prefix + 'likeliest']:g}) = {summary[prefix + 'probability']:.2f}"
    low, median, high = (summary[prefix + key] for key in ("5%", "median", "95%"))
    width, magnitude = abs(high - low), max(abs(low), abs(high))
    spec = "g"
    if width and not all(value.is_integer() for value in (low, median, high)):
        exponent = math.floor(math.log10(width)) - 1
        if 1e-3 <= magnitude < 1e6:
            spec = f".{max(-exponent, 0)}f"
        else:
            spec = f".{math.floor(math.log10(magnitude)) - exponent}e"
    return f"{median:{spec}}  [{low:{spec}}, {high:{spec}}]".replace("-", "−")


def _create_field_panel(space: Space, draws: Array) -> Panel:
    def plot_fields(figure: Any) -> None:
        limits, axes = (draws.min(), draws.max()), figure.subplots(1, 4)
        fields = {"posterior mean": draws.mean(axis=0), "draw 1": draws[0], "draw 2": draws[1]}
        for ax, (title, row) in zip(axes, fields.items(), strict=False):
            plot_field(ax, space, row, title, limits)
        plot_field(axes[3], space, draws.std(axis=0, ddof=1), "posterior sd", is_magnitude=True)

    return Panel(2.0, plot_fields)


def _create_marginal_panel(
    space: Space, draws: Array, prior: Array | None, summaries: dict[str, dict[str, float]]
) -> Panel:
    """Return each marginal at its own scale, above a strip that locates it in the `prior`."""
    shown = np.flatnonzero(space.varies.numpy())[:MAX_VARIABLE_COUNT].tolist() or [0]
    column_count = min(len(shown), 3 if len(shown) in (5, 6, 9) else 4)
    row_count = math.ceil(len(shown) / column_count)
    ratios = [3] if prior is None else [3, 1]

    def plot_marginals(figure: Any) -> None:
        grid = figure.add_gridspec(
            row_count * len(ratios), column_count, height_ratios=ratios * row_count
        )
        for position, index in enumerate(shown):
            row, column = divmod(position, column_count)
            summary = summaries[space.names[index]]
            axis = MarginalAxis.from_variable(space, index, [draws])
            ax = bottom_ax = figure.add_subplot(grid[row * len(ratios), column])
            if prior is not None:
                prior_axis = MarginalAxis.from_variable(space, index, [prior, draws])
                bottom_ax = figure.add_subplot(grid[2 * row + 1, column])
                _plot_prior_strip(bottom_ax, prior_axis, prior[:, index], summary)
                axis = prior_axis if prior_axis.is_discrete else axis
            axis.plot_histogram(ax, draws[:, index], color=DRAW_COLOR, alpha=0.8, label="posterior")
            ax.set_title(format_interval(summary))
            bottom_ax.set_xlabel(format_label(space.captions[index]))
        add_legend(figure)

    return Panel(0.3 + row_count * (1.5 if prior is None else 2.0), plot_marginals)


def _plot_prior_strip(ax: Any, axis: MarginalAxis, prior: Array, summary: dict[str, float]) -> None:
    axis.plot_histogram(ax, prior, color=GUIDE_COLOR, alpha=0.5, label="prior")
    if axis.is_discrete:
        return
    low, high = axis.unwrap(summary["5%"]), axis.unwrap(summary["95%"])
    spans = [(low, high)]
    if low > high:  # an angle's interval crosses the cut
        spans = [(low, axis.limits[1]), (axis.limits[0], high)]
    for span in spans:
        ax.axvspan(*span, color=DRAW_COLOR, alpha=0.7, linewidth=1)
