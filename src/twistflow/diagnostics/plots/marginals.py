"""Histograms of single variables, and corner plots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullFormatter

from twistflow.arrays import Array
from twistflow.diagnostics.plots.style import (
    PALETTE,
    TRUTH_COLOR,
    format_label,
    should_use_log_scale,
)
from twistflow.spaces.space import Space

BIN_COUNT = 40
MAX_VARIABLE_COUNT = 8
MAX_POINT_COUNT = 3000


@dataclass(frozen=True)
class MarginalAxis:
    """An axis that spans several samples of one variable.

    Attributes:
        is_discrete: Whether the values are a few integers, which get a bar each.
        circle: (low, period), if the values are angles that are unwrapped across the cut.
    """

    limits: tuple[float, float]
    is_log: bool = False
    is_discrete: bool = False
    circle: tuple[float, float] | None = None

    @classmethod
    def from_variable(
        cls, space: Space, column: int, samples: list[Array], truth: Array | None = None
    ) -> "MarginalAxis":
        """Return the axis for one `column` of `samples` of flat rows, and of the row `truth`."""

        def create_axis(samples: list[Array], truth: Array | None) -> "MarginalAxis":
            marked = None if truth is None else truth[column]
            return cls.from_values([rows[:, column] for rows in samples], marked)

        axis = create_axis(samples, truth)
        if column not in space.periodic:
            return axis
        pooled = np.concatenate(samples)
        mean = space.wrapping.compute_mean(pooled)
        unwrapped = create_axis(
            [space.wrapping.unwrap(rows, mean) for rows in samples],
            None if truth is None else space.wrapping.unwrap(truth, mean),
        )
        is_narrower = (
            space.wrapping.unwrap(pooled, mean)[:, column].std() <= 0.8 * pooled[:, column].std()
        )
        if unwrapped.is_log or not is_narrower:
            return axis
        circle = float(space.limits[0, column]), float(space.periods[column])
        return replace(unwrapped, circle=circle)

    @classmethod
    def from_values(cls, samples: list[Array], marked: float | None = None) -> Self:
        """Return the axis that spans the central 99.8% of each of `samples`, and `marked`."""
        samples = [values.astype(np.float64) for values in samples if len(values)] or [np.zeros(1)]
        pooled = np.concatenate(samples)
        is_log = should_use_log_scale(pooled)
        ends = [end for values in samples for end in np.quantile(values, [0.001, 0.999]).tolist()]
        if marked is not None and (marked > 0 or not is_log):
            ends.append(float(marked))
        low, high = min(ends), max(ends)
        if not (pooled % 1).any() and high - low <= BIN_COUNT:
            return cls((np.floor(low) - 0.7, np.ceil(high) + 0.7), is_discrete=True)
        if is_log:
            return cls((low / 1.3, high * 1.3), is_log=True)
        margin = 0.06 * (high - low) or 0.05 * abs(low) or 1.0
        return cls((low - margin, high + margin))

    def unwrap(self, values: Any) -> Any:
        if self.circle is None:
            return values
        period = self.circle[1]
        return values - period * np.round((values - np.mean(self.limits)) / period)

    def apply(self, ax: Any, side: str = "x") -> None:
        """Set the scale, limits and ticks of the "x" or "y" `side` of `ax`."""
        ax.set(**{f"{side}scale": "log" if self.is_log else "linear", f"{side}lim": self.limits})
        axis = getattr(ax, f"{side}axis")
        if self.is_log:
            axis.set_minor_formatter(NullFormatter())
        else:
            min_ticks = 1 if self.is_discrete else 2
            axis.set_major_locator(
                MaxNLocator(4, integer=self.is_discrete, min_n_ticks=min_ticks, steps=[1, 2, 5, 10])
            )
        if self.circle is not None:
            low, period = self.circle
            axis.set_major_formatter(
                lambda value, _: f"{low + (value - low) % period:.3g}".replace("-", "−")
            )

    def plot_histogram(
        self, ax: Any, values: Array, index: int = 0, overlay_count: int = 1, **style: Any
    ) -> None:
        """Plot the relative frequencies of `values`, as number `index` of `overlay_count`."""
        self.apply(ax)
        ax.set_yticks([])
        ax.spines["left"].set_visible(False)
        if self.is_discrete:
            levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
            width = 0.8 / overlay_count
            ax.bar(levels - 0.4 + width * index, counts / len(values), width, align="edge", **style)
            return
        spacing: Any = np.geomspace if self.is_log else np.linspace
        edges = spacing(*self.limits, BIN_COUNT + 1)
        frequencies = np.histogram(self.unwrap(values), edges)[0] / len(values)
        if overlay_count > 1:  # opaque histograms would hide each other
            ax.stairs(frequencies, edges, color=style["color"], linewidth=1.2)
            style["alpha"] = 0.15
        ax.stairs(frequencies, edges, fill=True, **style)

    def add_jitter(self, values: Array, rng: np.random.Generator) -> Array:
        """Return positions for a scatter plot, in which equal integers do not coincide."""
        if self.is_discrete:
            return values + rng.uniform(-0.3, 0.3, len(values))
        return self.unwrap(values)


def plot_corner(
    space: Space, samples: dict[str, Array], truth: Array | None, columns: Sequence[int] = ()
) -> Figure:
    """Return a corner plot of `samples` of flat draws, by label. `columns` default to 8."""
    columns = columns or range(min(space.size, MAX_VARIABLE_COUNT))
    count, rng = len(columns), np.random.default_rng(0)
    side = min(1.4 * count + 1.6, 11)
    figure = Figure(figsize=(side, side))
    # Fixed margins: Matplotlib's automatic layout takes seconds for this many axes.
    low, high = 0.85 / side, 1 - 0.4 / side
    grid = figure.add_gridspec(
        count, count, left=low, bottom=low, right=high, top=high, wspace=0.12, hspace=0.12
    )
    axes = [MarginalAxis.from_variable(space, i, list(samples.values()), truth) for i in columns]
    for i, j in np.transpose(np.tril_indices(count)).tolist():
        ax = figure.add_subplot(grid[i, j])
        x_axis, y_axis, x_column, y_column = axes[j], axes[i], columns[j], columns[i]
        for index, (draws, color) in enumerate(zip(samples.values(), PALETTE, strict=False)):
            if i == j:
                values = draws[:, x_column]
                x_axis.plot_histogram(ax, values, index, len(samples), color=color, alpha=0.7)
            else:
                shown = draws[:: math.ceil(len(draws) * len(samples) / MAX_POINT_COUNT)]
                x = x_axis.add_jitter(shown[:, x_column], rng)
                y = y_axis.add_jitter(shown[:, y_column], rng)
                ax.plot(x, y, ".", color=color, markersize=2.5, alpha=0.35, mew=0)
        if i != j:
            x_axis.apply(ax)
            y_axis.apply(ax, "y")
            ax.set_ylabel(format_label(space.captions[y_column]) if j == 0 else "")
            ax.tick_params(labelleft=j == 0)
        if truth is not None and i == j:
            ax.axvline(x_axis.unwrap(truth[x_column]), color=TRUTH_COLOR)
        elif truth is not None:
            point = x_axis.unwrap(truth[x_column]), y_axis.unwrap(truth[y_column])
            ax.plot(*point, "+", color=TRUTH_COLOR, markersize=12, mew=2)
        ax.tick_params("x", labelbottom=i == count - 1, labelrotation=45 if count > 3 else 0)
        ax.set_xlabel(format_label(space.captions[x_column]) if i == count - 1 else "")
    if any(samples):
        patches = [Patch(color=color, alpha=0.6) for color in PALETTE[: len(samples)]]
        figure.legend(patches, list(map(format_label, samples)), loc="upper right")
    if count < space.size:
        figure.suptitle(f"{count} of {space.size} variables")
    return figure
