"""Migration of recorded shots, exactly as the training pairs were migrated."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from twistflow.arrays import Array
from twistflow.devices import CPU
from twistflow.errors import InputError
from twistflow.reporter import Reporter
from twistflow.seismic import channels
from twistflow.seismic.field_data.direct_wave import DirectWaveCheck
from twistflow.seismic.field_data.recording import MAX_DEAD_FRACTION, Recording, Shot
from twistflow.seismic.formats.segy_shots import ShotFile
from twistflow.seismic.modeling.migration import ShotMigration, apply_taper, balance_gathers
from twistflow.seismic.modeling.solver import WaveSolver
from twistflow.seismic.problem import parse_problem
from twistflow.seismic.survey import Survey
from twistflow.seismic.velocity.files import VelocityFile

MAX_EXCLUDED_FRACTION = 0.25  # of the shots


@dataclass(frozen=True)
class MigrationOptions:
    """The options of `twistflow migrate` that apply to each window."""

    scale: float = 1.0
    leave_out: bool = False
    background: VelocityFile | None = None
    logs: Path | None = None


def migrate_recording(
    problem: Mapping[str, Any],
    recording: Recording,
    options: MigrationOptions,
    device: torch.device,
    reporter: Reporter,
) -> Array:
    """Return the y of `recording`, for a model whose pairs had the record `problem`."""
    survey, background = parse_problem(problem)
    _check_option("--background", options.background, bool(problem.get("own_backgrounds")))
    _check_option("--logs", options.logs, bool(survey.wells))
    if options.background:
        background = options.background.resample_to_grid(survey, recording.shift or 0.0)
        survey = replace(survey, max_velocity=max(survey.max_velocity, float(background.max())))
    logs = channels.read_logs(options.logs, survey) if options.logs else None
    reporter.log(recording.describe())
    solver = WaveSolver(survey, device)
    check = DirectWaveCheck.from_recording(solver, background, recording, options.scale)
    reporter.log(check.describe())
    gathers = _migrate_shots(recording, check, options.leave_out, reporter)
    return channels.stack_channels(gathers, background if options.background else None, logs)


def warn_on_direct_wave_mismatch(shots: ShotFile, survey: Survey, background: Array) -> None:
    """Warn if `migrate` would reject the middle shot, so that no pairs are simulated in vain."""
    if not shots.has_signal.any():
        return
    recording, solver = Recording(shots, survey), WaveSolver(survey, CPU)
    try:
        check = DirectWaveCheck.from_recording(solver, background, recording, 1.0)
    except InputError as error:
        warnings.warn(str(error), stacklevel=2)
        return
    if shot := recording.read_shot(survey.source_count // 2):
        predicted = solver.record(solver.to_tensor(background)[None], shot.number)[0].numpy()
        if mismatch := check.find_mismatch(check.correct_shot(shot), predicted):
            warnings.warn(
                f"In the middle shot of {shots.path}, {mismatch}. Check --free-surface and the "
                "depths, and give --wavelet or --estimate-wavelet.",
                stacklevel=2,
            )


def _check_option(name: str, value: object, is_required: bool) -> None:
    if is_required != (value is not None):
        raise InputError(f"This model {'needs' if is_required else 'takes no'} {name}.")


def _migrate_shots(
    recording: Recording, check: DirectWaveCheck, leave_out: bool, reporter: Reporter
) -> Array:
    """Return the gathers (offsets, depth, lateral) of the shots that pass `check`."""
    solver, survey = check.solver, check.solver.survey
    background, shot_count = solver.to_tensor(check.background), survey.source_count
    gathers = background.new_zeros(survey.offset_count, *survey.shape)
    flagged: dict[int, str] = {}
    filled_count = 0
    numbers = reporter.track_progress(
        "Migrating", range(shot_count), lambda i: (i + 1) / shot_count
    )
    for number in numbers:
        if len(flagged) > MAX_EXCLUDED_FRACTION * shot_count:
            break
        if (shot := recording.read_shot(number)) is None:
            flagged[number] = f"over {MAX_DEAD_FRACTION:.0%} of its traces are dead or missing"
            continue
        migration = ShotMigration(solver, background, number)
        shot, predicted = check.correct_shot(shot), migration.predicted[0].cpu().numpy()
        if mismatch := check.find_mismatch(shot, predicted):
            flagged[number] = mismatch
            continue
        residual = solver.to_tensor(_interpolate_residual(shot, predicted))
        gathers += migration.adjoint(apply_taper(survey, residual[None]))[0]
        filled_count += len(predicted) - len(shot.receivers)
    if flagged:
        _report_flagged_shots(flagged, recording, leave_out)
    if filled_count:
        warnings.warn(
            f"{filled_count:,} dead or missing traces were filled in from their neighbours.",
            stacklevel=2,
        )
    return balance_gathers(survey, gathers * (shot_count / (shot_count - len(flagged))), background)


def _interpolate_residual(shot: Shot, predicted: Array) -> Array:
    """Return d − d₀ at every receiver, by linear interpolation between the live ones."""
    order, receivers = np.argsort(shot.receivers), np.arange(len(predicted))
    weights = [np.interp(receivers, shot.receivers[order], order == i) for i in range(len(order))]
    return np.column_stack(weights) @ ((shot.traces - predicted[shot.receivers]) * shot.is_recorded)


def _report_flagged_shots(flagged: dict[int, str], recording: Recording, leave_out: bool) -> None:
    """Raise `InputError`, or only warn if `leave_out` allows it. `flagged` holds the causes."""
    survey, path = recording.survey, recording.shots.path
    causes = "".join(
        f"\n  shot {number + 1}, at {survey.layout.sources[number, 1]:g} m: {cause}"
        for number, cause in flagged.items()
    )
    if len(flagged) > MAX_EXCLUDED_FRACTION * survey.source_count:
        raise InputError(
            f"Over {MAX_EXCLUDED_FRACTION:.0%} of the model's {survey.source_count} shots are "
            f"flagged in {path}:{causes}\nTrain for the survey as it was shot: twistflow simulate "
            f"seismic --geometry {path} --estimate-wavelet, with any --free-surface."
        )
    if not leave_out:
        raise InputError(
            f"Some shots of {path} are flagged:{causes}\nRepair them, or give --leave-out."
        )
    warnings.warn(
        f"These shots are left out, though the model was trained with them:{causes}", stacklevel=3
    )
