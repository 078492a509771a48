"""Figures of fields."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from twistflow.arrays import Array
from twistflow.diagnostics.plots.style import DRAW_COLOR, TRUTH_COLOR, create_panels, format_label
from twistflow.spaces.space import Space
from twistflow.storage.state import ModelState

SUMMARY_PANEL_COUNT = 8


def plot_field(
    ax: Any,
    space: Space,
    row: Array,
    title: str,
    limits: Any = None,
    is_magnitude: bool = False,
    spacing: float | None = None,
) -> None:
    """Plot one flat `row` as a line, an image, or a volume's middle slice.

    Three channels are shown as RGB; otherwise the first is shown.

    Args:
        limits: (low, high) of the colour scale.
        is_magnitude: Whether the values are sds or absolute errors.
        spacing: The cell size in metres.
    """
    field = row.reshape(space.layout)
    ax.set_title(format_label(title))
    if field.ndim == 2:
        ax.plot(field[0], color=DRAW_COLOR, linewidth=1)
        ax.set_ylim(limits if limits is not None and limits[0] < limits[1] else None)
        return
    if field.ndim == 4:
        field = field[:, field.shape[1] // 2]
    low, high = (0 if is_magnitude else field.min(), field.max()) if limits is None else limits
    height, width = field.shape[1:]
    options: dict[str, Any] = {
        "aspect": "equal" if 0.2 < height / width < 5 else "auto",
        "interpolation": "nearest",
    }
    if spacing:
        options["extent"] = (0, width * spacing / 1000, height * spacing / 1000, 0)
        ax.set(xlabel="distance [km]", ylabel="depth [km]")
    else:
        ax.set_axis_off()
    if len(field) == 3 and not is_magnitude:
        ax.imshow(np.clip((np.moveaxis(field, 0, -1) - low) / (high - low or 1), 0, 1), **options)
        return
    colormap = "viridis" if spacing and space.label == "x" else "gray"
    values = field.mean(axis=0) if len(field) == 3 else field[0]
    image = ax.imshow(values, "magma" if is_magnitude else colormap, vmin=low, vmax=high, **options)
    if is_magnitude or space.units[0]:
        ax.figure.colorbar(image, ax=ax, shrink=0.7, label=format_label(space.units[0]))


def plot_field_summary(model: ModelState, draws: Array, truth: Array | None, y: Array) -> Figure:
    """Return a figure of flat `y` and `truth`, some `draws`, and their mean, sd and error."""
    space, spacing = model.x, model.problem.get("survey", {}).get("spacing")
    mean, sd = draws.mean(axis=0), draws.std(axis=0, ddof=1)
    reference = draws if truth is None else truth
    fields = {} if truth is None else {"truth": truth}
    magnitudes = {"sd": sd}
    if truth is not None:
        magnitudes["error of the mean"] = np.abs(mean - truth)
    draw_count = SUMMARY_PANEL_COUNT - bool(model.y.grid) - len(fields) - len(magnitudes) - 1
    fields |= {f"draw {index + 1}": draw for index, draw in enumerate(draws[:draw_count])}
    fields["mean"] = mean

    count = bool(model.y.grid) + len(fields) + len(magnitudes)
    is_wide = len(space.grid) == 1 or space.grid[-1] > 1.5 * space.grid[-2]
    figure, axes = create_panels(count, 2 if is_wide else 4, (4.6 if is_wide else 2.3, 2.1))
    if model.y.grid:
        y_limits = np.quantile(np.abs(y), 0.99) * np.array([-1, 1]) if spacing else None
        plot_field(axes.pop(0), model.y, y, "observation", y_limits, spacing=spacing)
    for title, row in fields.items():
        limits = reference.min(), reference.max()
        plot_field(axes.pop(0), space, row, title, limits, spacing=spacing)
    for title, row in magnitudes.items():
        limits = _compute_magnitude_limits(sd)
        plot_field(axes.pop(0), space, row, title, limits, is_magnitude=True, spacing=spacing)
    return figure


def plot_field_comparison(space: Space, samples: dict[str, Array], truth: Array | None) -> Figure:
    """Return a row for each of `samples`, on shared scales: two draws, the mean, sd and error."""
    limits = min(map(np.min, samples.values())), max(map(np.max, samples.values()))
    sds = {label: draws.std(axis=0, ddof=1) for label, draws in samples.items()}
    magnitude_limits = _compute_magnitude_limits(np.stack(list(sds.values())))
    column_count = 4 if truth is None else 5
    figure, axes = create_panels(column_count * len(samples), column_count, (2.3, 2.1))
    for label, draws in samples.items():
        prefix, mean = f"{label}: " if label else "", draws.mean(axis=0)
        for title, row in {"draw 1": draws[0], "draw 2": draws[-1], "mean": mean}.items():
            plot_field(axes.pop(0), space, row, prefix + title, limits)
        magnitudes = {"sd": sds[label]}
        if truth is not None:
            magnitudes["error"] = np.abs(mean - truth)
        for title, row in magnitudes.items():
            plot_field(axes.pop(0), space, row, prefix + title, magnitude_limits, is_magnitude=True)
    return figure


def plot_principal_components(ax: Any, samples: dict[str, Array], truth: Array) -> None:
    """Plot `samples` of flat draws and `truth` on the two principal axes of all the draws."""
    pooled = np.concatenate(list(samples.values())).astype(np.float64)
    mean = pooled.mean(axis=0)
    axes = np.linalg.svd(pooled - mean, full_matrices=False).Vh[:2].T
    for label, draws in samples.items():
        ax.plot(*((draws - mean) @ axes).T, ".", label=label, markersize=5)
    ax.plot(*((truth - mean) @ axes), "+", color=TRUTH_COLOR, markersize=12, mew=2, label="truth")
    ax.set(xlabel="component 1", ylabel="component 2")


def _compute_magnitude_limits(sd: Array) -> tuple[float, float]:
    return 0, 1.5 * float(np.quantile(sd, 0.999))
