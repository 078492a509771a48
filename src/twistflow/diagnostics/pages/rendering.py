"""Renders a report as one HTML page with embedded images."""

import base64
import io
from typing import Any

import jinja2
from matplotlib.figure import Figure

from twistflow import __version__
from twistflow.diagnostics.plots.calibration import create_sections, plot_coverage
from twistflow.diagnostics.plots.observation import (
    create_data_panels,
    create_posterior_panel,
    format_interval,
)
from twistflow.diagnostics.plots.replicates import stack_panels
from twistflow.diagnostics.plots.style import apply_style

# The label and the interpretation of each metric that the page shows.
METRICS = {
    "coverage_90": ("90% coverage", "should be 0.90"),
    "region_coverage_90": ("90% coverage of region means", "should be 0.90"),
    "observed_coverage_90": ("90% coverage of F(x)", "the part of x that y determines"),
    "weak_coverage_90": ("90% coverage of u", "the part of x that y constrains weakly"),
    "spread_skill": ("Spread / skill", "should be 1; less is overconfident"),
    "likelihood_rank": ("Likelihood rank", "should be 0.50; more if the truth fits y better"),
    "width_factor": ("Width factor", "1 if the draws use all the information in y"),
    "inaccurate_fraction": (
        "Inaccurate posteriors",
        "off by 1.5× or 0.75 sd; 0 unless significant",
    ),
    "disagreement": ("Disagreement of the ensemble", "sd of its members' means, in posterior sds"),
    "tarp_gap": ("TARP gap", "largest distance from the diagonal; should be 0"),
    "crps": ("CRPS", "in x's units; lower is better"),
    "rmse": ("RMSE of the mean", "in x's units"),
    "psnr": ("PSNR of the mean", "in dB"),
    "ssim": ("SSIM of the mean", "1 is identical"),
    "skill_vs_prior": ("Skill against the prior", "the fraction of its CRPS that is removed"),
    "skill_vs_gaussian": (
        "Skill against the Gaussian start",
        "0 if the start suffices",
    ),
    "misfit": ("Misfit of the draws to y", "rms, in y's units"),
    "true_misfit": ("Misfit of the truth to y", "the draws' should match it"),
    "predictive_coverage_90": ("Predictive 90% coverage of y", "should be 0.90 or more"),
    "predictive_misfit_ratio": ("Predictive misfit ratio", "should be 1; more if the draws miss y"),
    "shot_coverage_90": ("90% coverage of shot records", "of the first pairs' central shot"),
    "residual_in_ball_90": ("Residuals in the 90% ball", "0.90 if the likelihood is accurate"),
    "unfamiliar": ("Unfamiliar observations", "about 0.005 if they are like those in training"),
}


def render_check(report: Any) -> str:
    """Return the page of a `Report`."""
    model = report.samples.model
    with apply_style():
        sections = [
            (title, caption, [_encode_figure(figure) for figure in figures])
            for title, caption, figures in (*create_sections(report), *report.sections)
        ]
    return _render_template(
        "check.html",
        report=report,
        model=model,
        captions=dict(zip(model.x.names, model.x.captions, strict=True)),
        metrics=[(*METRICS[key], report.metrics[key]) for key in METRICS if key in report.metrics],
        sections=sections,
    )


def render_observation(report: Any) -> str:
    """Return the page of an `ObservationReport`."""
    model = report.posterior.model
    with apply_style():
        data, posterior = (
            _encode_figure(stack_panels(panels), dpi=200, pixels_per_inch=125)
            for panels in (create_data_panels(report), [create_posterior_panel(report)])
        )
        coverage_figures = plot_coverage(report.nearby.samples) if report.nearby else []
        nearby = [_encode_figure(figure) for figure in coverage_figures]
    return _render_template(
        "observation.html",
        report=report,
        model=model,
        captions=dict(zip(model.x.names, model.x.summary_captions, strict=True)),
        format_interval=format_interval,
        version=__version__,
        data=data,
        posterior=posterior,
        nearby=nearby,
    )


def _render_template(name: str, **values: Any) -> str:
    loader = jinja2.PackageLoader("twistflow.diagnostics.pages", ".")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template(name).render(**values)


def _encode_figure(figure: Figure, dpi: int = 130, pixels_per_inch: int = 100) -> tuple[str, int]:
    """Return `figure` as a base64 PNG at `dpi`, and its display width in CSS pixels."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    width = round(figure.get_figwidth() * pixels_per_inch)
    return base64.b64encode(buffer.getvalue()).decode(), width
