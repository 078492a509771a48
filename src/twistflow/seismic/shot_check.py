"""A posterior predictive check: shots modelled through the posterior's draws."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.diagnostics.plots.style import (
    DRAW_COLOR,
    GUIDE_COLOR,
    TRUTH_COLOR,
    apply_style,
    create_panels,
)
from twistflow.diagnostics.report import Report
from twistflow.posterior.model import Model
from twistflow.seismic.modeling.solver import WaveSolver
from twistflow.seismic.problem import parse_problem
from twistflow.seismic.survey import Survey
from twistflow.stats.ensemble import compute_coverage

MIN_RELATIVE_SD = 0.01  # of a trace's maximum; excludes the samples before any arrival


@dataclass(frozen=True)
class ShotCheck:
    """The central shot's noiseless record (receivers, samples), true and through each draw."""

    survey: Survey
    true_record: Array
    sampled_records: Array

    @classmethod
    def from_draws(cls, model: Model, draws: Array, truth: Array) -> "ShotCheck":
        survey, _ = parse_problem(model.problem)
        models = np.concatenate([truth.reshape(1, *survey.shape), draws.reshape(-1, *survey.shape)])
        max_velocity = max(survey.max_velocity, float(models.max()))
        solver = WaveSolver(replace(survey, max_velocity=max_velocity), model.device)
        velocities, shot = (
            solver.to_tensor(models.clip(min=truth.min() / 2)),
            survey.source_count // 2,
        )
        chunks = make_chunks(len(models), truth.size, model.device)
        records = torch.cat([solver.record(velocities[c], shot).cpu() for c in chunks]).numpy()
        return cls(survey, records[0], records[1:])

    @property
    def coverage_by_receiver(self) -> Array:
        """The 90% coverage of each trace's samples."""
        covered = compute_coverage(
            torch.from_numpy(self.sampled_records).transpose(0, 1),
            torch.from_numpy(self.true_record),
        ).numpy()
        sd = self.sampled_records.std(axis=0)
        has_arrived = sd >= MIN_RELATIVE_SD * sd.max(axis=1, keepdims=True)
        return np.average(covered, axis=1, weights=has_arrived)

    def create_figure(self) -> Figure:
        figure, axes = create_panels(2, 2, (4.6, 2.6))
        self.draw(*axes)
        return figure

    def draw(self, band: Any, profile: Any) -> None:
        """Plot one trace with its 90% band on the axes `band`, and the coverage on `profile`."""
        survey = self.survey
        positions = survey.layout.receivers[survey.source_count // 2][:, 1] / 1000
        times = survey.times
        receiver = len(positions) * 3 // 4
        low, high = np.quantile(
            self.sampled_records[:, receiver], [0.05, 0.95], axis=0, method="weibull"
        )
        band.fill_between(
            times, low, high, color=DRAW_COLOR, alpha=0.4, linewidth=0, label="90% of the draws"
        )
        band.plot(
            times, self.true_record[receiver], color=TRUTH_COLOR, linewidth=0.8, label="truth"
        )
        band.set(
            xlabel="time [s]",
            ylabel="amplitude",
            title=f"The central shot, at {positions[receiver]:.2f} km",
        )
        band.legend()
        profile.plot(positions, self.coverage_by_receiver, color=DRAW_COLOR)
        profile.axhline(0.9, color=GUIDE_COLOR, linestyle="--", linewidth=1)
        profile.set(
            xlabel="receiver [km]",
            ylabel="90% coverage",
            ylim=(0, 1.02),
            title="Coverage by receiver",
        )


def with_shot_check(report: Report) -> Report:
    """Return `report` with shots modelled through the draws of its first pairs."""
    samples = report.samples
    checks = [
        ShotCheck.from_draws(samples.model, *pair)
        for pair in zip(samples.examples, samples.pairs.x, strict=False)
    ]
    with apply_style():
        section = (
            "Shot records",
            "Shots modelled through the draws should enclose the true one.",
            [check.create_figure() for check in checks],
        )
    covered = float(np.mean([check.coverage_by_receiver for check in checks]))
    return replace(
        report, metrics=report.metrics | {"shot_coverage_90": covered}, sections=(section,)
    )
