"""Resampling of traces in time, as matrices: traces @ matrix."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from twistflow.arrays import Array
from twistflow.seismic.survey import DT


def build_resampling_matrix(
    times: Array, dt: float, count: int, source_frequency: Callable[[Array], Array] = np.abs
) -> Array:
    """Return the matrix (len(times), count) from samples at `times` to samples `dt` apart.

    The result's spectrum at ω is the trace's at `source_frequency(ω)`.
    """
    step = times[1] - times[0]
    frequencies = source_frequency(2 * np.pi * np.fft.rfftfreq(2 * count, dt))
    # Fading out below both Nyquist frequencies keeps each sample's influence local.
    taper = np.sin(np.pi / 2 * (4 * (1 - frequencies * max(step, dt) / np.pi)).clip(0, 1)) ** 2
    spectra = (
        (times < 1.5 * count * dt)[:, None] * taper * np.exp(-1j * np.outer(times, frequencies))
    )
    return (np.fft.irfft(spectra)[:, :count] * step / dt).astype(np.float32)


@lru_cache(maxsize=12)
def build_inverse_dispersion_matrix(step: float, step_count: int, sample_count: int) -> Array:
    """Return the matrix (steps, samples) from a solve to a record, without time dispersion.

    With a step h, the scheme's frequency ω behaves as the true frequency (2 / h)·sin(ω·h / 2).
    Undoing that (Koene et al. 2018) makes the longest stable step as accurate as a fine one.
    """
    return build_resampling_matrix(
        step * np.arange(step_count),
        DT,
        sample_count,
        lambda omega: 2 / step * np.arcsin((omega * step / 2).clip(max=1)),
    )


@lru_cache(maxsize=12)
def build_dispersion_matrix(step: float, step_count: int, sample_count: int) -> Array:
    """Return the matrix (samples, steps) that adds a solve's time dispersion to the wavelet."""
    return build_resampling_matrix(
        DT * np.arange(sample_count),
        step,
        step_count,
        lambda omega: 2 / step * np.sin(omega * step / 2),
    )
