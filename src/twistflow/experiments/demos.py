"""The two demonstrations: fit, draw, and check on fresh pairs."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from twistflow.diagnostics.check import check
from twistflow.diagnostics.plots.fields import plot_field
from twistflow.diagnostics.plots.style import apply_style, create_panels, save_figure
from twistflow.diagnostics.report import Report
from twistflow.experiments.toy import plot_draws_over_exact
from twistflow.operators.imaging import ImageOperator
from twistflow.problems.images import PAPER_RANGE
from twistflow.problems.photographs import sample_patches
from twistflow.problems.reference import GridPosterior
from twistflow.problems.toy import NOISE, TOYS
from twistflow.workflows.fit import fit

IMAGE_COUNT, PANEL_COUNT = 4, 6  # the rows and columns of the image demo's figure


def run_demo(kind: str, output_directory: Path, steps: int | None, device: str | None) -> Report:
    """Run the "toy" or "images" demo, and write its figure, model and report."""
    run = _run_toy_demo if kind == "toy" else _run_image_demo
    with apply_style():
        report, figure = run(np.random.default_rng(0), steps, device)
        save_figure(figure, output_directory / "posterior.png")
    report.samples.model.save(output_directory / "model.safetensors")
    report.save(output_directory / "report.html")
    return report


def _run_toy_demo(
    rng: np.random.Generator, steps: int | None, device: str | None
) -> tuple[Report, Figure]:
    toy = TOYS["two-moons"]
    model = fit(
        *toy.simulate(rng, 20_000),
        operator=toy.forward,
        noise=NOISE,
        steps=steps or 2500,
        device=device,
    )
    figure, axes = create_panels(3, 3, (3.0, 2.9))
    for ax, y in zip(axes, toy.compute_observations()[::2], strict=True):
        draws = model.posterior(y).sample(3000, seed=0)
        plot_draws_over_exact(ax, GridPosterior(toy, y), draws, f"y = {y:.2f}")
        ax.set_ylim(-2.4, 2.4)
    figure.suptitle(
        "Draws of x given y = x1² + x2 / 2 + noise, in the outline of the exact posterior's "
        "99% region"
    )
    return check(model, *toy.simulate(rng, 500)), figure


def _run_image_demo(
    rng: np.random.Generator, steps: int | None, device: str | None
) -> tuple[Report, Figure]:
    operator = ImageOperator("lowpass")
    x, groups = sample_patches(4000, 32, rng)
    truth, _ = sample_patches(60, 32, rng, test=True)
    model = fit(
        x,
        operator(x),
        groups=groups,
        operator=operator,
        bounds=PAPER_RANGE,
        steps=steps or 800,
        device=device,
    )
    by_contrast = np.argsort(-truth.std(axis=(2, 3)).mean(axis=1))
    figure, axes = create_panels(IMAGE_COUNT * PANEL_COUNT, PANEL_COUNT, (1.6, 1.6))
    for row, image in enumerate(truth[by_contrast[:IMAGE_COUNT]]):
        draws = model.posterior(operator(image)).sample(16, seed=0)
        panels = {
            "truth": image,
            "observation": operator(image),
            "a draw": draws[0],
            "another": draws[1],
            "mean": draws.mean(axis=0),
        }
        *image_axes, sd_ax = axes[PANEL_COUNT * row : PANEL_COUNT * (row + 1)]
        for ax, (title, values) in zip(image_axes, panels.items(), strict=True):
            plot_field(ax, model.x, values, "" if row else title, PAPER_RANGE)
        plot_field(sd_ax, model.x, draws.std(axis=0), "" if row else "sd", is_magnitude=True)
    return check(model, truth, operator(truth)), figure
