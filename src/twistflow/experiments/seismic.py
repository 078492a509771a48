"""The paper's Table 3 and Figure 4."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from twistflow.arrays import Array
from twistflow.data.simulation.runner import Job
from twistflow.diagnostics.plots.fields import plot_field
from twistflow.diagnostics.plots.style import apply_style, create_panels, save_figure
from twistflow.experiments.study import TITLES, Study, format_mean_and_sd, format_table
from twistflow.io.reading import PairData
from twistflow.posterior.model import Model
from twistflow.seismic.pairs import create_seismic_jobs
from twistflow.seismic.problem import parse_problem
from twistflow.seismic.shot_check import ShotCheck
from twistflow.seismic.survey import PRESETS
from twistflow.seismic.velocity.files import VelocityFile
from twistflow.seismic.velocity.water import is_water
from twistflow.stats.ensemble import compute_coverage, compute_fair_crps, compute_spread_and_error
from twistflow.stats.images import compute_ssim_map
from twistflow.workflows.config import Config

TEST_COUNT = 64  # calibration needs many velocity models, where the paper scores one
CALIBRATION_DRAW_COUNT = 10
TABLE_TEST_COUNT, TABLE_DRAW_COUNT = 3, 64
QUICK_STEPS, PAPER_STEPS, PAPER_PAIR_COUNT = 4400, 30_000, 800
# Without a Gaussian start, every value of a patch must pass through the U-Net's first level.
PAPER_METHOD_PATCH = 2
PANEL_COUNT = 5  # in a row of the figure


def reproduce(study: Study) -> str:
    """Write Figure 4, and return Table 3 as Markdown."""
    training, test = load_pairs(study)
    truth, labels = test.x[:], training.description.labels
    rtm = labels["y_names"].index("RTM")
    rows, plotted_draws = [], {}
    for method, title in TITLES.items():
        training_y, y, config = training.y, test.y[:], Config(**labels)
        if method != "auto":  # the paper's input is the plain RTM image
            training_y, y = training_y[:][:, rtm], y[:, rtm]
            config = replace(config, y_names=["RTM"], y_axes="hw", patch=PAPER_METHOD_PATCH)
        model = study.fit_or_load(
            "seismic",
            method,
            training.x,
            training_y,
            groups=training.groups,
            steps=PAPER_STEPS if study.paper else QUICK_STEPS,
            config=config,
            problem=training.description.problem,
        )
        table_draws = model.posterior(y[:TABLE_TEST_COUNT]).sample(
            TABLE_DRAW_COUNT, seed=study.seed
        )
        draws = model.posterior(y).sample(CALIBRATION_DRAW_COUNT, seed=study.seed)
        rows.append(
            {"Method": title}
            | compute_reference_scores(table_draws, truth[:TABLE_TEST_COUNT])
            | compute_calibration_scores(model, draws, truth)
        )
        plotted_draws[title] = table_draws[0]
    _save_figure(model, plotted_draws, truth[0], y[0], study.output_directory / "figure4.png")
    return format_table(rows)


def load_pairs(study: Study) -> tuple[PairData, PairData]:
    """Return the training and test pairs, simulating them on the first call."""

    def create_jobs() -> tuple[Job, Job | None]:
        survey = PRESETS["paper" if study.paper else "quick"]
        file = VelocityFile(study.data, study.model_spacing, stretch=True) if study.data else None
        pair_count = PAPER_PAIR_COUNT if study.paper else None
        return create_seismic_jobs(survey, file, pair_count, TEST_COUNT, study.seed, study.device)

    return study.simulate_or_load("pairs", create_jobs)


def compute_reference_scores(draws: Array, truth: Array) -> dict[str, float | str]:
    """Return Table 3's scores in km/s, of each of `draws` (B, K, H, W) and of their mean."""
    data_range = float(np.ptp(truth))

    def compute_errors(estimates: Array) -> dict[str, float]:
        errors = (estimates - truth) / 1000
        similarity = [
            compute_ssim_map(estimate[None], true[None], data_range).mean()
            for estimate, true in zip(estimates, truth, strict=True)
        ]
        return {
            "RMSE": float(np.sqrt(np.mean(errors**2))),
            "MAE": float(np.abs(errors).mean()),
            "SSIM": float(np.mean(similarity)),
        }

    draw_scores = list(map(compute_errors, draws.swapaxes(0, 1)))
    mean_scores = compute_errors(draws.mean(axis=1))
    per_draw = {
        f"{key}, draws": format_mean_and_sd([one[key] for one in draw_scores])
        for key in mean_scores
    }
    return per_draw | {f"{key}, mean": value for key, value in mean_scores.items()}


def compute_calibration_scores(model: Model, draws: Array, truth: Array) -> dict[str, float]:
    """Return the scores of `draws` (B, K, H, W) for `truth` (B, H, W), below the sea floor."""
    is_rock = ~is_water(truth)
    draw_tensor = torch.from_numpy(draws.swapaxes(0, 1)[:, is_rock])[None]
    truth_tensor = torch.from_numpy(truth[is_rock])[None]
    spread, error = compute_spread_and_error(draw_tensor, truth_tensor)
    # Subtract the part of the mean's error that is due to the finite number of draws.
    error = (error - spread / (draws.shape[1] + 1)).mean()
    error /= np.mean((parse_problem(model.problem)[1] - truth)[is_rock] ** 2)
    return {
        "Coverage": float(compute_coverage(draw_tensor, truth_tensor).mean()),
        "CRPS [m/s]": float(compute_fair_crps(draw_tensor, truth_tensor).mean()),
        "RMSE / background's": float(error.sqrt()),
        "Lateral roughness": float(np.abs(np.diff(draws)).mean() / np.abs(np.diff(truth)).mean()),
    }


def _save_figure(model: Model, draws: dict[str, Array], truth: Array, y: Array, path: Path) -> None:
    """Plot one test model and its image, and a row for each method's `draws` (K, H, W)."""
    plot = partial(plot_field, spacing=model.problem["survey"]["spacing"])
    velocity_limits = truth.min(), truth.max()
    sd_limits = 0, 1.5 * max(np.quantile(models.std(axis=0), 0.99) for models in draws.values())
    image = y.reshape(-1, *truth.shape)[model.y.names.index("RTM")]
    amplitude = np.quantile(np.abs(image), 0.99)
    with apply_style():
        figure, axes = create_panels(PANEL_COUNT * (len(draws) + 1), PANEL_COUNT, (3.6, 1.9))
        plot(axes[0], model.x, truth, "truth", velocity_limits)
        image_space = replace(model.x, label="y", units=("",))
        plot(axes[1], image_space, image, "RTM image", (-amplitude, amplitude))
        for ax in axes[2:PANEL_COUNT]:
            ax.remove()
        for row, (title, models) in enumerate(draws.items(), 1):
            mean_ax, sd_ax, error_ax, *shot_axes = axes[PANEL_COUNT * row : PANEL_COUNT * (row + 1)]
            rmse = np.sqrt(((models - truth) ** 2).mean(axis=0))
            plot(mean_ax, model.x, models.mean(axis=0), f"{title}: mean", velocity_limits)
            plot(sd_ax, model.x, models.std(axis=0), "sd", sd_limits, is_magnitude=True)
            plot(error_ax, model.x, rmse, "RMSE", sd_limits, is_magnitude=True)
            ShotCheck.from_draws(model, models, truth).draw(*shot_axes)
        save_figure(figure, path)
