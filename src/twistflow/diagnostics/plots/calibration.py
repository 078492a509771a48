"""The figures of a `Report`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from twistflow.arrays import Array
from twistflow.diagnostics.calibration.local_errors import LocalErrors
from twistflow.diagnostics.calibration.metrics import compute_central_coverage
from twistflow.diagnostics.calibration.samples import (
    CalibrationSamples,
    create_posterior,
    draw_samples,
)
from twistflow.diagnostics.plots.fields import plot_field_summary, plot_principal_components
from twistflow.diagnostics.plots.marginals import plot_corner
from twistflow.diagnostics.plots.replicates import create_data_panel, stack_panels
from twistflow.diagnostics.plots.style import (
    DRAW_COLOR,
    GUIDE_COLOR,
    TRUTH_COLOR,
    create_panels,
    format_label,
    should_use_log_scale,
)
from twistflow.diagnostics.replication.comparisons import create_comparisons
from twistflow.stats.ensemble import compute_spread_and_error, count_effective_pairs

MAX_PANEL_COUNT = 12
MAX_POINT_COUNT = 200
BIN_COUNT = 10
COVERAGE_LEVELS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
TWISTS = (0.0, 0.1, 0.3, 1.0)

Section = tuple[str, str, list[Figure]]  # a title, a caption and figures


def create_sections(report: Any) -> Iterator[Section]:
    samples, diagnosis = report.samples, report.diagnosis
    is_field = bool(samples.model.x.grid)
    columns = [] if is_field else _select_panels(samples.scoring.names, report.at_fault)
    if is_field:
        yield from _create_field_sections(samples)
    if statistics := samples.statistics | samples.structure:
        yield (
            "Statistics against the truth",
            "The mean of each statistic over the draws, with two sds, against its true value.",
            [_plot_statistics(statistics, report.at_fault)],
        )
    yield (
        "Coverage",
        "How often the truth lies in the draws' central interval, with two standard errors. "
        "Below the diagonal is too narrow, and above it too wide. TARP tests all values jointly, "
        "and should follow the diagonal too.",
        plot_coverage(samples),
    )
    ranks = {samples.scoring.names[index]: samples.values["ranks"][:, index] for index in columns}
    yield (
        "Ranks",
        "The truth's rank among the draws should be uniform. A U shape means too narrow, a peak "
        "too wide, and a slope biased. Likelihood ranks that rise to the right mean that the draws "
        "leave part of y unused.",
        [_plot_ranks(samples, ranks, diagnosis.loss)],
    )
    if diagnosis.local_errors is not None and diagnosis.local_errors.fraction > 0:
        yield (
            "Inaccurate posteriors",
            "The fraction of observations whose posterior is inaccurate, in each fifth of the "
            "posterior means.",
            [_plot_local_errors(samples, diagnosis.local_errors)],
        )
    yield (
        "Predicted against true",
        "The posterior mean, with two sds.",
        [_plot_means(samples, columns)],
    )
    if not is_field:
        yield (
            "Examples",
            "The posteriors of the first pairs, with the truth in red.",
            _plot_corners(samples, columns[:5]),
        )
    if report.replicates is not None and len(report.replicates):
        yield (
            "Posterior predictive",
            "The first observation, and y simulated from its draws.",
            [_plot_replicates(samples, report.replicates)],
        )
    figures = [_plot_loss(samples)]
    if samples.model.has_whole_triangle:
        figures.append(_plot_twist_scores(samples))
    yield (
        "Training and twist",
        "The loss during training, and the score of each route with the same weights. Lower is "
        "better.",
        figures,
    )


def plot_coverage(samples: CalibrationSamples) -> list[Figure]:
    """Return the coverage curves of single values and of TARP."""
    ranks, tarp, groups = samples.values["ranks"], samples.pairwise["tarp"], samples.pairs.groups
    marginal_figure, (marginal_ax,) = create_panels(1, 1, (3.6, 3.0))
    coverage, error = np.transpose(
        [compute_central_coverage(ranks, level, groups) for level in COVERAGE_LEVELS]
    )
    marginal_ax.errorbar(COVERAGE_LEVELS, coverage, 2 * error, fmt="o-", color=DRAW_COLOR, ms=3)
    tarp_figure, (tarp_ax,) = create_panels(1, 1, (3.6, 3.0))
    grid = np.linspace(0, 1, 101)
    band = 2 * np.sqrt(grid * (1 - grid) / count_effective_pairs(tarp, groups))
    tarp_ax.fill_between(grid, grid - band, grid + band, color=GUIDE_COLOR, alpha=0.2, linewidth=0)
    tarp_ax.plot(tarp.sort().values, np.arange(1, len(tarp) + 1) / len(tarp), color=DRAW_COLOR)
    for ax, title in ((marginal_ax, "Single values"), (tarp_ax, "TARP")):
        ax.plot([0, 1], [0, 1], "--", color=GUIDE_COLOR, linewidth=1)
        ax.set(xlabel="nominal level", ylabel="coverage", title=title)
    return [marginal_figure, tarp_figure]


def _select_panels(names: list[str], at_fault: list[str]) -> list[int]:
    """Return the indices of the `names` to plot, those in `at_fault` first."""
    indices = sorted(range(len(names)), key=lambda index: names[index] not in at_fault)
    return indices[:MAX_PANEL_COUNT]


def _create_grid(count: int, height: float) -> tuple[Figure, list[Any]]:
    """Return panels in four columns, which are larger if there are only one or two."""
    return create_panels(count, 4, (2.3, height) if count > 2 else (3.6, 1.35 * height))


def _create_field_sections(samples: CalibrationSamples) -> Iterator[Section]:
    examples = list(zip(samples.examples, samples.pairs.x, samples.pairs.y, strict=False))
    yield (
        "Draws beside the truth",
        "Each draw should have the truth's texture, and the error should be largest where the sd "
        "is.",
        [plot_field_summary(samples.model, *example) for example in examples],
    )
    figure, axes = create_panels(len(examples), 3, (2.8, 2.4))
    for ax, (draws, truth, _) in zip(axes, examples, strict=True):
        plot_principal_components(ax, {"draws": draws}, truth)
    caption = "Each example's draws on their two principal axes, with the truth in red."
    yield "Principal components", caption, [figure]


def _plot_corners(samples: CalibrationSamples, columns: list[int]) -> list[Figure]:
    model, figures = samples.model, []
    shown = np.flatnonzero(samples.scoring.scored.numpy())[columns].tolist()
    for truth, y in zip(samples.pairs.x[:2], samples.pairs.y[:2], strict=True):
        draws = create_posterior(model, samples.sampling, y).sample_rows(1500, 0, "plot")
        figures.append(plot_corner(model.x, {"": draws}, truth, shown))
    return figures


def _plot_ranks(samples: CalibrationSamples, ranks: dict[str, Tensor], loss: Any) -> Figure:
    """Plot `ranks` (N,) by variable, or else all the cells'. `loss` adds the likelihood's."""
    histograms: list[tuple[str, Tensor, Array | None]] = [
        (name, values, samples.pairs.groups) for name, values in ranks.items()
    ]
    if loss is not None:
        histograms.insert(0, ("the likelihood of y", loss.ranks, loss.groups))
    if not ranks:
        histograms.append(("all cells", samples.values["ranks"].flatten(), None))
    figure, axes = _create_grid(len(histograms), 1.7)
    for ax, (name, values, groups) in zip(axes, histograms, strict=True):
        densities, edges = np.histogram(values, BIN_COUNT, (0, 1), density=True)
        ax.stairs(densities, edges, fill=True, color=DRAW_COLOR, alpha=0.7)
        if groups is not None:
            band = 2 * np.sqrt((BIN_COUNT - 1) / count_effective_pairs(values, groups))
            ax.axhspan(max(1 - band, 0), 1 + band, color=GUIDE_COLOR, alpha=0.25, linewidth=0)
        ax.axhline(1, color=GUIDE_COLOR, linewidth=1)
        ax.set(title=format_label(name), xlabel="rank", yticks=[])
    return figure


def _plot_local_errors(samples: CalibrationSamples, errors: LocalErrors) -> Figure:
    means = samples.values["mean"]
    fractions = errors.average_by_bin(means)
    columns = fractions.amax(dim=1).argsort(descending=True)[:4].tolist()
    figure, axes = _create_grid(len(columns), 1.8)
    for ax, column in zip(axes, columns, strict=True):
        edges = np.quantile(means[:, column], np.linspace(0, 1, fractions.shape[1] + 1))
        ax.stairs(fractions[column], edges, fill=True, color=TRUTH_COLOR, alpha=0.7)
        ax.set(xlabel=format_label(samples.scoring.names[column]), ylim=(0, 1))
        if should_use_log_scale(means[:, column].numpy()):
            ax.set_xscale("log")
    axes[0].set_ylabel("inaccurate fraction")
    return figure


def _plot_against_truth(ax: Any, title: str, truth: Array, mean: Array, sd: Array) -> None:
    truth, mean, sd = truth[:MAX_POINT_COUNT], mean[:MAX_POINT_COUNT], sd[:MAX_POINT_COUNT]
    ax.errorbar(truth, mean, 2 * sd, fmt=".", color=DRAW_COLOR, ms=3, elinewidth=0.4, alpha=0.6)
    ends = [truth.min(), truth.max()]
    ax.plot(ends, ends, color=TRUTH_COLOR, linewidth=1)
    ax.set(title=format_label(title), xlabel="true", ylabel="predicted")
    if should_use_log_scale(truth) and mean.min() > 0:
        ax.set(xscale="log", yscale="log", ylim=(ends[0] / 3, ends[1] * 3))


def _plot_means(samples: CalibrationSamples, columns: list[int]) -> Figure:
    """Plot the variables at `columns`, or random cells if there are none."""
    scored = np.flatnonzero(samples.scoring.scored.numpy())
    truth = samples.pairs.x[:, scored]
    mean, sd = samples.values["mean"].numpy(), samples.values["spread"].sqrt().numpy()
    figure, axes = _create_grid(max(len(columns), 1), 2.2)
    if not columns:
        cells = np.random.default_rng(0).integers(truth.size, size=MAX_POINT_COUNT)
        _plot_against_truth(axes[0], "cells", truth.flat[cells], mean.flat[cells], sd.flat[cells])
    for ax, column in zip(axes, columns, strict=False):
        caption = samples.model.x.captions[scored[column]]
        _plot_against_truth(ax, caption, truth[:, column], mean[:, column], sd[:, column])
    return figure


def _plot_statistics(statistics: dict[str, Tensor], at_fault: list[str]) -> Figure:
    names = list(statistics)
    shown = [names[index] for index in _select_panels(names, at_fault)]
    figure, axes = _create_grid(len(shown), 2.2)
    for ax, name in zip(axes, shown, strict=True):
        truth, draws = statistics[name][:, 0], statistics[name][:, 1:]
        sd = compute_spread_and_error(draws, truth)[0].sqrt()
        _plot_against_truth(ax, name, truth.numpy(), draws.mean(dim=1).numpy(), sd.numpy())
    return figure


def _plot_replicates(samples: CalibrationSamples, replicates: Array) -> Figure:
    no_x = torch.zeros(len(replicates), 0)
    parts = create_comparisons(samples.model.y, samples.pairs.y[0], replicates, no_x)
    return stack_panels(
        [create_data_panel(part, np.zeros(part.columns.shape, bool), {}) for part in parts]
    )


def _plot_loss(samples: CalibrationSamples) -> Figure:
    history = samples.model.history
    figure, (ax,) = create_panels(1, 1, (3.6, 2.7))
    steps, training, validation = np.reshape(history.loss_curve, (-1, 3)).T
    ax.plot(steps[1:], training[1:], color=GUIDE_COLOR, label="training")
    ax.plot(steps, validation, color=DRAW_COLOR, label="validation")
    ax.axvline(history.selected_step, color=TRUTH_COLOR, linewidth=1, label="selected")
    ax.set(xlabel="step", ylabel="loss")
    ax.legend()
    return figure


def _plot_twist_scores(samples: CalibrationSamples) -> Figure:
    model, scoring = samples.model, samples.scoring
    # A large field needs few pairs and draws, because the score is a mean over its cells.
    pairs = samples.pairs[: min(max(2**14 // model.x.size, 2), 200)]
    draw_count = min(max(2**16 // model.x.size, 3), 12)
    results = []
    for twist in TWISTS:
        sampling = replace(samples.sampling, twist=twist, inflation=1.0)
        results.append(draw_samples(model, pairs, sampling, scoring, draw_count, 0).values)
    scores = [float(scoring.compute_ratio(item["crps"], results[0]["crps"])) for item in results]
    figure, (ax,) = create_panels(1, 1, (3.6, 2.7))
    ax.plot(TWISTS, scores, "o-", color=DRAW_COLOR)
    for twist, score, values in zip(TWISTS, scores, results, strict=True):
        coverage, _ = compute_central_coverage(values["ranks"], 0.9)
        ax.annotate(f"{coverage:.2f}", (twist, score), (3, 5), textcoords="offset points")
    ax.margins(0.12)
    ax.set(xlabel="twist", ylabel="CRPS, relative to twist 0", title="Labels give the 90% coverage")
    return figure
