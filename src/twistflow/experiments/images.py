"""The paper's Table 2 and Figure 3."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch

from twistflow.arrays import Array
from twistflow.diagnostics.calibration.samples import compute_component_coverages
from twistflow.diagnostics.plots.fields import plot_field, plot_principal_components
from twistflow.diagnostics.plots.style import apply_style, create_panels, save_figure
from twistflow.experiments.study import TITLES, Study, format_table
from twistflow.operators.imaging import KINDS, ImageOperator
from twistflow.posterior.model import Model
from twistflow.problems.images import (
    MANIFEST_IMAGE_COUNT,
    PAPER_RANGE,
    DegradationJob,
    create_image_jobs,
    open_images,
)
from twistflow.problems.photographs import sample_patches
from twistflow.stats.ensemble import compute_coverage, compute_fair_crps
from twistflow.stats.images import compute_pairwise_rmse
from twistflow.workflows.config import Config

DRAW_COUNT = 19
EPOCHS, BATCH_SIZE = 300, 32
QUICK_STEPS = 1200
CELEBA_CROP = 178
PANEL_COUNT = 7  # in a row of the figure
WITH_OPERATOR_TITLE = "Default, given the operator and bounds"
CAPTION = (
    "Every method trains on the same pairs for the same steps, and only the rows that say so use "
    "the operator. Figures are means over {tests} test images with {draws} draws each; those of "
    "the paper's Table 2 average three test cases."
)


def compute_paper_rate_factor(progress: float) -> float:
    """Return cosine annealing to 0.01 over 100 epochs, which then rises and falls again."""
    return 0.01 + 0.99 * (1 + math.cos(math.pi * int(progress * EPOCHS) / 100)) / 2


PAPER_SOLVER: dict[str, Any] = {"solver": "euler", "steps": 100}
PAPER_CONFIG = Config(
    width=128,
    multipliers=(1, 2, 3, 4),
    blocks=2,
    patch=1,
    batch_size=BATCH_SIZE,
    optimizer="adamw",
    learning_rate=1e-4,
    schedule=compute_paper_rate_factor,
    average=False,
    bfloat16=False,
)


def reproduce(study: Study) -> str:
    """Write Figure 3 for each operator, and return Table 2 as Markdown."""
    rows = []
    for kind in KINDS:
        operator = ImageOperator(kind)
        x, y, groups, truth = _load_pairs(study, operator)
        shared_options: dict[str, Any] = {"groups": groups, "steps": QUICK_STEPS}
        if study.paper:
            steps = EPOCHS * math.ceil(len(x) / BATCH_SIZE)
            shared_options |= {"steps": steps, "config": PAPER_CONFIG}
        # The paper does not standardise.
        runs: list[tuple[str, str, str, dict[str, Any]]] = [
            (title, f"{kind}-pairs", method, {"standardize": method == "auto"})
            for method, title in TITLES.items()
        ]
        operator_options = {"operator": operator, "bounds": PAPER_RANGE}
        runs.append((WITH_OPERATOR_TITLE, kind, "auto", operator_options))
        draws = {}
        for title, name, method, options in runs:
            model = study.fit_or_load(name, method, x, y, **shared_options, **options)
            solver_options = PAPER_SOLVER if study.paper and method != "auto" else {}
            posterior = model.posterior(operator(truth), **solver_options)
            draws[title] = posterior.sample(DRAW_COUNT, seed=study.seed)
            scores = _compute_scores(operator, draws[title], truth)
            rows.append({"Task": kind, "Method": title} | scores)
        plotted_draws = {title: draws[title][0] for title in TITLES.values()}
        path = study.output_directory / f"figure3-{kind}.png"
        _save_figure(model, operator, plotted_draws, truth[0], path)
    return f"{format_table(rows)}\n\n{CAPTION.format(tests=len(truth), draws=DRAW_COUNT)}"


def _compute_scores(operator: ImageOperator, draws: Array, truth: Array) -> dict[str, float]:
    """Return the paper's five scores and three of calibration, for `draws` (B, K, C, H, W)."""
    draw_tensor, truth_tensor = torch.from_numpy(draws), torch.from_numpy(truth)
    components = compute_component_coverages(operator, draw_tensor, truth_tensor)
    flat_draws, flat_truth = draw_tensor.flatten(2), truth_tensor.flatten(1)
    return {
        "D_x": float(np.mean(list(map(compute_pairwise_rmse, draws)))),
        "S_x": float(draws.std(axis=1, ddof=1).mean()),
        "D_r": float(np.mean(list(map(compute_pairwise_rmse, operator.weak(draws))))),
        "I_y": float(components["observed_coverage"].mean()),
        "I_r": float(components["weak_coverage"].mean()),
        "CRPS": float(compute_fair_crps(flat_draws, flat_truth).mean()),
        "Coverage": float(compute_coverage(flat_draws, flat_truth).mean()),
        "Misfit": float(np.sqrt(np.mean((operator(draws) - operator(truth)[:, None]) ** 2))),
    }


def _load_pairs(study: Study, operator: ImageOperator) -> tuple[Any, Any, Any, Array]:
    """Return x, y, their groups, and the test images."""
    side = 64 if study.paper else 32
    source = study.data
    if source is None:
        rng = np.random.default_rng(study.seed)
        x, groups = sample_patches(6000, side, rng)
        return x, operator(x), groups, sample_patches(MANIFEST_IMAGE_COUNT, side, rng, test=True)[0]

    def create_jobs() -> tuple[DegradationJob, DegradationJob]:
        crop = CELEBA_CROP if study.paper and source.is_dir() else None
        images = open_images(source, None, PAPER_RANGE, crop, side if source.is_dir() else None)
        return create_image_jobs(images, operator, 0.0, study.seed)

    training, test = study.simulate_or_load(operator.kind, create_jobs)
    return training.x, training.y, None, test.x[:MANIFEST_IMAGE_COUNT]


def _save_figure(
    model: Model, operator: ImageOperator, draws: dict[str, Array], truth: Array, path: Path
) -> None:
    """Plot one test image, and a row for each method's `draws` (K, C, H, W)."""
    row_count = len(draws) + 1
    sd_limits = (0, max(np.quantile(images.std(axis=0), 0.995) for images in draws.values()))
    with apply_style():
        figure, axes = create_panels(PANEL_COUNT * row_count, PANEL_COUNT, (1.9, 1.7))
        plot_field(axes[0], model.x, truth, "truth", PAPER_RANGE)
        plot_field(axes[1], model.x, operator(truth), "observation", PAPER_RANGE)
        for ax in axes[2:PANEL_COUNT]:
            ax.remove()
        scatter_ax = figure.add_subplot(row_count, PANEL_COUNT, (3, 5))
        flat_draws = {title: images.reshape(len(images), -1) for title, images in draws.items()}
        plot_principal_components(scatter_ax, flat_draws, truth.ravel())
        scatter_ax.legend(loc="center left", bbox_to_anchor=(1, 0.5)).set_in_layout(False)
        remaining_axes = iter(axes[PANEL_COUNT:])
        for title, images in draws.items():
            examples = {
                f"{title}: a draw": images[0],
                "another": images[1],
                "mean": images.mean(axis=0),
            }
            spreads = {
                "sd": images.std(axis=0),
                "RMSE": np.sqrt(((images - truth) ** 2).mean(axis=0)),
                "sd of F(x)": operator(images).std(axis=0),
                "sd of u": operator.weak(images).std(axis=0),
            }
            for name, values in examples.items():
                plot_field(next(remaining_axes), model.x, values, name, PAPER_RANGE)
            for name, values in spreads.items():
                plot_field(
                    next(remaining_axes), model.x, values, name, sd_limits, is_magnitude=True
                )
        save_figure(figure, path)
