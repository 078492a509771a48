"""Writers of the SEG-Y files that the seismic tests read."""

import warnings
from dataclasses import replace

import numpy as np
import segyio
import torch
from scipy.signal import hilbert

from twistflow.seismic.modeling.migration import apply_taper
from twistflow.seismic.modeling.solver import WaveSolver
from twistflow.seismic.survey import DT

FIELD = segyio.TraceField


def write_segy(path, traces, headers, dt=DT, endian="big"):
    spec = segyio.spec()
    spec.format, spec.tracecount, spec.endian = 5, len(traces), endian
    spec.samples = np.arange(traces.shape[1]) * dt * 1000
    # segyio 1.9.14 calls np.require in a way that NumPy 2.6 deprecates, whatever it is given.
    ignore_deprecations = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
    with ignore_deprecations, segyio.create(path, spec) as file:
        for index, (trace, header) in enumerate(zip(traces, headers, strict=True)):
            file.trace[index] = np.ascontiguousarray(trace, np.float32)
            file.header[index] = header


def write_shots(path, survey, velocity, rng, dead=(), degrees=0):
    """At a sixth of the time step; in 2 ms samples, little-endian, with receivers at byte 181."""
    device = torch.device("cpu")
    coarse, fine = (
        WaveSolver(survey, device),
        WaveSolver(replace(survey, duration=survey.duration + 0.5), device, 6),
    )
    records = [
        fine.record(fine.to_tensor(velocity)[None], shot)[0] for shot in range(survey.source_count)
    ]
    for record in records:
        record[:, : survey.sample_count] += coarse.sample_noise(
            record[:, : survey.sample_count], rng
        )
    traces = 2 * np.fft.irfft(
        np.fft.rfft(apply_taper(fine.survey, torch.cat(records)).numpy()),
        2 * fine.survey.sample_count,
    )
    traces = (hilbert(traces) * np.exp(1j * np.radians(degrees))).real
    traces[list(dead)] = 0
    headers = [
        {
            FIELD.SourceX: round(100 * source[1]),
            FIELD.CDP_X: round(100 * receiver[1]),
            FIELD.SourceGroupScalar: -100,
        }
        for source, spread in zip(survey.layout.sources, survey.layout.receivers, strict=True)
        for receiver in spread
    ]
    write_segy(path, traces, headers, DT / 2, "little")
