"""Acoustic modelling with Deepwave's constant-density propagator."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import deepwave
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from twistflow.arrays import Array
from twistflow.seismic.modeling.points import HALF_WIDTH, Points, is_on_cells
from twistflow.seismic.modeling.resampling import (
    build_dispersion_matrix,
    build_inverse_dispersion_matrix,
)
from twistflow.seismic.survey import DT, Survey

PML_CELLS = 10
MIN_STEPS_PER_PERIOD = 20  # at the peak frequency
COURANT = 0.85  # the fourth-order scheme is stable up to 0.866

type SnapshotCallback = Callable[[int, Tensor], None]  # takes (index, wavefields)


class WaveSolver:
    """Solves the wave equation for one shot of `survey` at a time.

    Attributes:
        step: The longest time step that is stable at `survey.max_velocity`, over `refinement`.
        stride: The number of steps between snapshots of the wavefield.
        to_samples: The matrix (steps, samples) from a solve's traces to a record's.
    """

    def __init__(self, survey: Survey, device: torch.device, refinement: int = 1) -> None:
        self.survey, self.device = survey, device
        stable_step = COURANT * survey.spacing / math.sqrt(2) / survey.max_velocity
        accurate_step = max(DT, 1 / (MIN_STEPS_PER_PERIOD * survey.frequency))
        self.step = min(stable_step, accurate_step) / refinement
        # The product of two wavefields holds up to about six times the peak frequency.
        self.stride = max(int(1 / (6 * survey.frequency * self.step)), 1)
        self.snapshot_count = math.ceil((survey.duration + 8 * DT) / self.step / self.stride) + 1
        timing = self.step, (self.snapshot_count - 1) * self.stride + 1, survey.sample_count
        self.to_samples = self.to_tensor(build_inverse_dispersion_matrix(*timing))
        self.signature = self.to_tensor(survey.signature)
        self._source = self.signature @ self.to_tensor(build_dispersion_matrix(*timing))
        self._points: dict[int, tuple[Points, ...]] = {}
        positions = survey.layout.positions / survey.spacing
        # The grid is padded for each point's interpolation window. Deepwave puts a free surface
        # one cell above its first row.
        self._margin = 0 if is_on_cells(positions) else HALF_WIDTH
        self._top_margin = -1 if survey.free_surface else self._margin

    def to_tensor(self, values: Array) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)

    def get_points(self, shot: int) -> tuple[Points, ...]:
        """Return the shot's source and its receivers."""
        survey, layout = self.survey, self.survey.layout
        if shot not in self._points:
            self._points[shot] = tuple(
                Points(positions / survey.spacing, survey.free_surface, self.device)
                for positions in (layout.sources[[shot]], layout.receivers[shot])
            )
        return self._points[shot]

    def record(
        self, velocities: Tensor, shot: int, on_snapshot: SnapshotCallback | None = None
    ) -> Tensor:
        """Return the noiseless records (n, receivers, samples) of models (n, depth, lateral)."""
        source, receivers = self.get_points(shot)
        traces = self._source.repeat(len(velocities), 1, 1)
        locations = self._get_locations(receivers, len(velocities))
        result = self.propagate(
            velocities, source, traces, on_snapshot, receiver_locations=locations
        )
        return receivers.gather(result.receiver_amplitudes) @ self.to_samples

    def propagate(
        self,
        velocities: Tensor,
        sources: Points,
        traces: Tensor,
        on_snapshot: SnapshotCallback | None,
        **options: Any,
    ) -> Any:
        """Return Deepwave's result for source `traces` (n, sources, steps), in 1 or n models."""
        survey, margin, top_margin = self.survey, self._margin, self._top_margin
        padded = F.pad(velocities, (margin, margin, top_margin, margin), "replicate")

        def forward_snapshot(state: Any) -> None:
            assert on_snapshot is not None
            wavefields = state.get_wavefield("wavefield_0")
            if margin or top_margin:
                wavefields = F.pad(wavefields, (-margin, -margin, -top_margin, -margin))
            on_snapshot(state.step // self.stride, wavefields)

        with warnings.catch_warnings():
            # The survey applies its own limit before any work.
            warnings.filterwarnings("ignore", "At least six grid cells per wavelength")
            return deepwave.scalar(
                padded.squeeze(0),
                survey.spacing,
                self.step,
                source_amplitudes=sources.scatter(traces),
                source_locations=self._get_locations(sources, len(traces)),
                boundary=["free" if survey.free_surface else "pml", "pml", "pml", "pml"],
                pml_width=[0 if survey.free_surface else PML_CELLS, *[PML_CELLS] * 3],
                pml_freq=survey.frequency,
                max_vel=survey.max_velocity,
                courant_number=COURANT + 0.001,
                forward_callback=on_snapshot and forward_snapshot,
                callback_frequency=self.stride,
                **options,
            )

    def _get_locations(self, points: Points, count: int) -> Tensor:
        cells = points.cells + np.array([self._top_margin, self._margin])
        return torch.from_numpy(cells).to(self.device).repeat(count, 1, 1)

    def sample_noise(self, record: Tensor, rng: np.random.Generator) -> Tensor:
        """Return noise for one `record`: white, filtered by the wavelet, at the survey's SNR."""
        white = self.to_tensor(rng.standard_normal(record.shape, np.float32))
        spectrum = torch.fft.rfft(white) * torch.fft.rfft(self.signature)
        noise = torch.fft.irfft(spectrum, white.shape[-1])
        scale = (record.square().sum() / noise.square().sum()).sqrt()
        return noise * scale * 10 ** (-self.survey.snr / 20)


def apply_gain(traces: Tensor, gain: complex) -> Tensor:
    """Return `traces` (..., samples) scaled by |gain|, with their phase rotated by its angle."""
    sample_count = traces.shape[-1]
    return torch.fft.irfft(gain * torch.fft.rfft(traces, 2 * sample_count))[..., :sample_count]
