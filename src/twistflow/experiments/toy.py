"""The paper's Table 1 and Figure 2."""

from typing import Any

import numpy as np
from scipy.stats import wasserstein_distance

from twistflow.arrays import Array
from twistflow.diagnostics.plots.style import (
    DRAW_COLOR,
    GUIDE_COLOR,
    TRUTH_COLOR,
    apply_style,
    create_panels,
    save_figure,
)
from twistflow.experiments.study import TITLES, Study, format_mean_and_sd, format_table
from twistflow.problems.reference import GridPosterior, sample_mala
from twistflow.problems.toy import NOISE, TOYS, ToyProblem
from twistflow.stats.distributions import compute_marginal_ks

PAIR_COUNT, DRAW_COUNT = 100_000, 20_000
PLOTTED_INDEX = 2  # the median observation
COLORS = {"conditional": "#1b7837", "twist": "#e08214", "auto": DRAW_COLOR}
LIMITS = (-3.6, 3.6)
PANEL_COUNT, BIN_COUNT = 6, 90


def reproduce(study: Study) -> str:
    """Write Figure 2, and return Table 1 as Markdown."""
    rows = []
    with apply_style():
        figure, axes = create_panels(PANEL_COUNT * len(TOYS), PANEL_COUNT)
        for index, (name, toy) in enumerate(TOYS.items()):
            row_axes = axes[PANEL_COUNT * index : PANEL_COUNT * (index + 1)]
            rows += _evaluate_problem(study, name, toy, row_axes)
        save_figure(figure, study.output_directory / "figure2.png")
    return format_table(rows)


def _evaluate_problem(
    study: Study, name: str, toy: ToyProblem, axes: list[Any]
) -> list[dict[str, str]]:
    """Return a table row for each method, and plot the problem's row of the figure on `axes`."""
    x, y = toy.simulate(np.random.default_rng([study.seed, 1]), PAIR_COUNT)
    observations = toy.compute_observations()
    exact = [GridPosterior(toy, value) for value in observations]
    references = [sample_mala(toy, value, DRAW_COUNT, study.seed) for value in observations]
    rows, plotted_draws = [], {}
    for method, title in TITLES.items():
        # The paper does not standardise.
        model = study.fit_or_load(name, method, x, y, standardize=method == "auto")
        draws = model.posterior(observations).sample(DRAW_COUNT, seed=study.seed)
        cases = zip(observations, exact, references, draws, strict=True)
        scores = [_compute_scores(toy, *case) for case in cases]
        summary = {key: format_mean_and_sd([case[key] for case in scores]) for key in scores[0]}
        rows.append({"Problem": name, "Method": title} | summary)
        plotted_draws[method] = draws[PLOTTED_INDEX]
    axes[0].scatter(*x[:4000].T, c=y[:4000], s=2, linewidths=0)
    axes[0].set(title=f"{name}: prior, coloured by y", xlim=LIMITS, ylim=LIMITS)
    _plot_comparison(axes[1:], exact[PLOTTED_INDEX], references[PLOTTED_INDEX], plotted_draws)
    return rows


def _compute_scores(
    toy: ToyProblem, y: float, exact: GridPosterior, reference: Array, draws: Array
) -> dict[str, float]:
    """Return the scores of `draws` (N, 2) against MALA's `reference` draws and the grid."""
    wasserstein = list(map(wasserstein_distance, draws.T, reference.T))
    kolmogorov = compute_marginal_ks(draws, reference)
    return {
        "W1(x1)": wasserstein[0],
        "W1(x2)": wasserstein[1],
        "KS(x1)": kolmogorov[0],
        "KS(x2)": kolmogorov[1],
        "Mean error": float(np.linalg.norm(draws.mean(axis=0) - reference.mean(axis=0))),
        "Covariance error": float(np.linalg.norm(np.cov(draws.T) - np.cov(reference.T))),
        "Misfit / noise": float(np.sqrt(np.mean((toy.forward(draws) - y) ** 2))) / NOISE,
        "Mode weight error": exact.compute_weight_error(draws),
        "Outside 99%": exact.compute_outside_fraction(draws),
    }


def plot_draws_over_exact(
    ax: Any, exact: GridPosterior, draws: Array, title: str, color: str = DRAW_COLOR
) -> None:
    """Plot `draws` (N, 2), and the outline of the exact posterior's 99% region."""
    ax.plot(*draws[:3000].T, ".", color=color, markersize=2, alpha=0.5, mew=0)
    ax.contour(exact.axis, exact.axis, exact.region.T, [0.5], colors=TRUTH_COLOR, linewidths=0.8)
    ax.set(title=title, xlim=LIMITS, ylim=LIMITS, xlabel="x1", ylabel="x2")


def _plot_comparison(
    axes: list[Any], exact: GridPosterior, reference: Array, draws: dict[str, Array]
) -> None:
    """Plot each method's `draws` on its own axes, and then both marginals of all methods."""
    for ax, (method, rows) in zip(axes[:-2], draws.items(), strict=True):
        plot_draws_over_exact(ax, exact, rows, TITLES[method], COLORS[method])
    for column, ax in enumerate(axes[-2:]):
        histogram = np.histogram(reference[:, column], BIN_COUNT, LIMITS, density=True)
        ax.stairs(*histogram, fill=True, color=GUIDE_COLOR, alpha=0.4)
        for method, rows in draws.items():
            histogram = np.histogram(rows[:, column], BIN_COUNT, LIMITS, density=True)
            ax.stairs(*histogram, color=COLORS[method])
        ax.set(title="Marginals; MALA in grey", xlabel=f"x{column + 1}", yticks=[])
