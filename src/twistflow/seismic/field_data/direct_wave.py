"""The comparison of recorded direct waves with those that the survey predicts."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.signal import hilbert

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.seismic.field_data.recording import Recording, Shot
from twistflow.seismic.modeling.solver import WaveSolver, apply_gain
from twistflow.seismic.survey import DT, WATER_VELOCITY

NEAR_TRACE_COUNT = 4
ROCK_VELOCITY_FACTORS = (0.75, 1.2)  # perturbations of the background
MAX_GAIN_ERROR = 0.3
MIN_EXPLAINED_RATIO = 0.75  # to the lowest explained fraction of any perturbed background
MAX_TRAINED_PHASE = np.radians(30)
MAX_CORRECTED_PHASE = np.radians(45)
GAIN_RESOLUTION = 0.03


class Match(NamedTuple):
    """recorded ≈ gain × predicted, where the angle of `gain` is a phase rotation."""

    gain: complex
    explained: float  # the fraction of the recorded energy, with a phase of up to MAX_TRAINED_PHASE


@dataclass(frozen=True)
class DirectWaveCheck:
    """The test of each shot's direct wave, and the correction of the shots' common gain.

    In shallow water the sea-floor reflection overlaps the direct wave. The tolerances therefore
    come from noisy records through perturbed backgrounds.

    Attributes:
        scale: The user's factor on the recorded traces.
        gain: The median gain of the sampled shots, or None if no direct wave was recorded.
        gain_uncertainty: The maximum |gain − 1| of the perturbed backgrounds.
        min_explained: Their minimum explained fraction.
        corrects_gain: Whether `gain` is significant, and is divided out of each shot.
    """

    solver: WaveSolver
    background: Array
    scale: float
    gain: complex | None = None
    gain_uncertainty: float = 0.0
    min_explained: float = 1.0
    corrects_gain: bool = False

    @classmethod
    def from_recording(
        cls, solver: WaveSolver, background: Array, recording: Recording, scale: float
    ) -> Self:
        """Measure a few shots. Raise `InputError` if their gain is too far from 1."""
        check = cls(solver, background, scale)
        matches, references = check._match_sampled_shots(recording)
        if not matches:
            return check
        uncertainty = max(abs(reference.gain - 1) for reference in references)
        min_explained = min(reference.explained for reference in references)
        gains = np.array([match.gain for match in matches])
        gain = complex(np.median(gains.real), np.median(gains.imag))
        is_consistent = np.median(np.abs(gains - gain)) < uncertainty + GAIN_RESOLUTION
        is_significant = abs(gain - 1) > 2 * uncertainty + GAIN_RESOLUTION
        corrects = is_consistent and is_significant and abs(np.angle(gain)) < MAX_CORRECTED_PHASE
        check = cls(solver, background, scale, gain, uncertainty, min_explained, bool(corrects))
        ratio = float(np.copysign(abs(gain), gain.real))
        # If any shot has a valid gain, the others are bad shots and the scale is right.
        if not any(map(check._is_valid_gain, [ratio, *gains.real])):
            explained = float(np.median([match.explained for match in matches]))
            raise InputError(check._explain_gain(recording, ratio, explained))
        return check

    def describe(self) -> str:
        if self.gain is None:
            return "The direct wave was not recorded, so the wavelet cannot be checked."
        action = "Both are corrected." if self.corrects_gain else "It is left as it is."
        return (
            f"The direct wave is {abs(self.gain):.2f} times the survey's, with a phase of "
            f"{np.angle(self.gain, deg=True):+.0f}°; geology and noise could make "
            f"{self.gain_uncertainty:.0%} of a difference. {action}"
        )

    def correct_shot(self, shot: Shot) -> Shot:
        traces = self.scale * shot.traces
        if self.gain and self.corrects_gain:
            traces = apply_gain(torch.from_numpy(traces), 1 / self.gain).numpy()
        return replace(shot, traces=traces)

    def find_mismatch(self, shot: Shot, predicted: Array) -> str | None:
        """Return why a corrected `shot` does not match the background's record, or None."""
        if (match := self._match_shot(shot, predicted)) is None:
            return None
        if match.explained < MIN_EXPLAINED_RATIO * self.min_explained:
            return f"the background's direct wave explains {match.explained:.0%} of its own"
        if not self._is_valid_gain(match.gain.real):
            return f"its direct wave is {match.gain.real:.3g} times the background's"
        return None

    def _is_valid_gain(self, gain: float) -> bool:
        return abs(gain - 1) < min(MAX_GAIN_ERROR + self.gain_uncertainty, 0.9)

    def _explain_gain(self, recording: Recording, ratio: float, explained: float) -> str:
        """Return the error message. It suggests a scale only if the waveforms match."""
        path = recording.shots.path
        remedy = "check the depths and the free surface, and simulate with --estimate-wavelet."
        if explained < MIN_EXPLAINED_RATIO * self.min_explained:
            return (
                f"The direct wave in {path} has another waveform than that of the model's survey, "
                f"which explains {explained:.0%} of it. No --scale corrects that: {remedy}"
            )
        return (
            f"The direct wave in {path} is {ratio:.3g} times that of the model's survey. If only "
            f"the gain or polarity differs, give --scale {self.scale / (ratio or np.nan):.4g} to "
            f"migrate. Otherwise {remedy}"
        )

    def _match_sampled_shots(self, recording: Recording) -> tuple[list[Match], list[Match]]:
        """Return the matches of recorded shots, and those of the perturbed backgrounds' records."""
        solver, rng = self.solver, np.random.default_rng(0)
        models = solver.to_tensor(self._perturb_background())
        matches: list[Match] = []
        references: list[Match] = []
        for shot in recording.iter_sampled_shots():
            records = solver.record(models, shot.number)
            for record in records[1:]:
                record += solver.sample_noise(record, rng)
            predicted, *perturbed = records.cpu().numpy()
            if match := self._match_shot(self.correct_shot(shot), predicted):
                matches.append(match)
                shots = (replace(shot, traces=record[shot.receivers]) for record in perturbed)
                references += filter(None, (self._match_shot(s, predicted) for s in shots))
        return matches, references

    def _perturb_background(self) -> Array:
        """Return the background, then one with deep water, then those with other rock velocities.

        At sea the rock begins below the water and the instruments, and on land at the surface.
        """
        survey = self.solver.survey
        models = np.repeat(self.background[None], 2 + len(ROCK_VELOCITY_FACTORS), axis=0)
        top_row = 0
        if survey.water_depth > 0:
            below_instruments = survey.layout.positions[:, 0].max() + 2 * survey.spacing
            top_row = round(max(survey.water_depth, below_instruments) / survey.spacing)
            models[1] = 0.99 * self.background[0]
        models[2:, top_row:] *= np.array(ROCK_VELOCITY_FACTORS, np.float32)[:, None, None]
        return models.clip(min(0.99 * WATER_VELOCITY, self.background.min()), survey.max_velocity)

    def _match_shot(self, shot: Shot, predicted: Array) -> Match | None:
        """Fit the nearest traces until just after their peak. Return None if that is unrecorded."""
        survey = self.solver.survey
        source = survey.layout.sources[shot.number]
        distances = np.linalg.norm(shot.positions - source, axis=1)
        near = np.argsort(distances)[:NEAR_TRACE_COUNT]
        velocity = self.background[*np.rint(source / survey.spacing).astype(int)]
        peak_time = DT * np.abs(hilbert(survey.signature)).argmax()
        end_times = distances[near, None] / velocity + peak_time + 0.3 / survey.frequency
        is_direct, expected = survey.times < end_times, predicted[shot.receivers[near]]
        window = is_direct & shot.is_recorded[near]
        if (expected[window] ** 2).sum() <= 0.5 * (expected[is_direct] ** 2).sum():
            return None
        actual = shot.traces[near][window].astype(float)
        analytic = hilbert(expected.astype(float), 2 * survey.sample_count)
        analytic = analytic[:, : survey.sample_count][window]
        real, imag = np.linalg.lstsq(np.column_stack([analytic.real, -analytic.imag]), actual)[0]
        phase = np.angle(complex(abs(real), imag * np.sign(real)))
        waveform = (analytic * np.exp(1j * phase.clip(-MAX_TRAINED_PHASE, MAX_TRAINED_PHASE))).real
        energies = (actual @ actual) * (waveform @ waveform)
        return Match(complex(real, imag), float((actual @ waveform) ** 2 / (energies or np.inf)))
