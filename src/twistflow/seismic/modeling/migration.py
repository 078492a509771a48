"""Reverse-time migration to subsurface-offset gathers."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from twistflow.arrays import Array
from twistflow.seismic.modeling.solver import WaveSolver
from twistflow.seismic.survey import DT, WATER_VELOCITY, Survey


class ShotMigration:
    """One shot in a `background` model (depth, lateral), solved once for any number of records.

    Attributes:
        predicted: d₀, the background's record (1, receivers, samples).
    """

    def __init__(self, solver: WaveSolver, background: Tensor, shot: int) -> None:
        self.solver, self.background, self.shot = solver, background, shot
        self._max_shift = solver.survey.offset_count // 2 * solver.survey.offset_step
        self._snapshots = self._allocate_padded(solver.snapshot_count)

        def store_snapshot(index: int, wavefields: Tensor) -> None:
            self._get_shifted(self._snapshots[index], 0).copy_(wavefields[0])

        self.predicted = solver.record(background[None], shot, store_snapshot)

    def migrate(self, records: Tensor) -> Tensor:
        """Return the gathers Jᵀ(d − d₀) of each of the `records` d (n, receivers, samples)."""
        return self.adjoint(apply_taper(self.solver.survey, records - self.predicted))

    def adjoint(self, residuals: Tensor) -> Tensor:
        """Return the gathers (n, offsets, depth, lateral) of `residuals` r (n, receivers, samples).

        At the half-offset h,

            Jᵀ·r = −2 / v³ · Σₜ u(x − h, t) · w(x + h, T − t),

        where u is the background's wavefield and the source of w is r″ reversed in time. By
        reciprocity w is a forward solve, so only u is stored.
        """
        solver, survey = self.solver, self.solver.survey
        source_traces = F.pad((residuals @ solver.to_samples.T.flip(1)).diff(n=2), (1, 1))
        gathers = self.background.new_zeros(len(residuals), survey.offset_count, *survey.shape)
        shifts = range(-self._max_shift, self._max_shift + 1, survey.offset_step)
        padded = self._allocate_padded(len(residuals))
        views = [self._get_shifted(padded, shift) for shift in shifts]

        def correlate_snapshot(index: int, wavefields: Tensor) -> None:
            self._get_shifted(padded, 0).copy_(wavefields)
            for image, view, shift in zip(gathers.unbind(dim=1), views, shifts, strict=True):
                image.addcmul_(view, self._get_shifted(self._snapshots[-1 - index], -shift))

        receivers = solver.get_points(self.shot)[1]
        solver.propagate(self.background[None], receivers, source_traces, correlate_snapshot)
        return gathers * (-2 * solver.stride / solver.step**2 / self.background**3)

    def _allocate_padded(self, count: int) -> Tensor:
        height, width = self.background.shape
        return self.background.new_zeros(count, height, width + 2 * self._max_shift)

    def _get_shifted(self, padded: Tensor, shift: int) -> Tensor:
        return padded.narrow(-1, self._max_shift + shift, self.background.shape[1])


def apply_taper(survey: Survey, traces: Tensor) -> Tensor:
    """Return `traces` faded out over the last two periods. An abrupt end migrates into a ring."""
    remaining = torch.arange(survey.sample_count - 1, -1, -1, device=traces.device) * DT
    return traces * ((remaining * survey.frequency / 2).clamp(max=1) * math.pi / 2).sin() ** 2


def balance_gathers(survey: Survey, gathers: Tensor, background: Tensor) -> Array:
    """Return the mean over shots of summed `gathers` (..., depth, lateral), ready to be y.

    The water, which holds the source artefacts, is muted. A gain of depth × velocity² compensates
    for geometric spreading.
    """
    depth = torch.arange(survey.shape[0], device=gathers.device)[:, None] * survey.spacing
    mute = ((depth - survey.water_depth) / survey.spacing + 1).clamp(0, 4) / 4
    balanced = gathers * mute * depth * (background / WATER_VELOCITY) ** 2
    return (balanced / survey.source_count).cpu().numpy()
