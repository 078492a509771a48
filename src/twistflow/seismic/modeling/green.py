"""The analytic wavefield of a point source in a homogeneous plane."""

import numpy as np
from scipy import special

from twistflow.arrays import Array


def compute_transfer_function(travel_times: Array, frequencies: Array, spacing: float) -> Array:
    """Return the ratio (..., F) of a trace's spectrum to the wavelet's, as `WaveSolver` scales it.

    It is spacing² · (i/4) · H₀⁽²⁾(2πf · t), for `travel_times` t (...) in seconds and `frequencies`
    f (F,) in Hz. It is set to 0 at f = 0, where it is singular.
    """
    phases = 2 * np.pi * travel_times[..., None] * frequencies
    is_regular = phases > 0
    phases = np.where(is_regular, phases, 1)
    return spacing**2 * 0.25j * (special.j0(phases) - 1j * special.y0(phases)) * is_regular
