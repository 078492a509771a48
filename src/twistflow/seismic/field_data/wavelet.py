"""Estimation of the source wavelet from recorded direct waves."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize
from scipy.signal import hilbert

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.seismic.field_data.recording import Recording
from twistflow.seismic.modeling.green import compute_transfer_function
from twistflow.seismic.survey import DT, Survey, find_peak_frequency

NEAR_TRACE_COUNT = 12  # of each sampled shot
MIN_DISTANCE_CELLS = 1  # from the source; nearer, the grid's wavefield is not the analytic one
SLOWNESSES = np.linspace(1 / 7000, 1 / 500, 100)  # in s/m, searched before a local refinement
DAMPING = 1e-3  # of the deconvolution, as a fraction of the maximum power
TAPER_PERIODS = (1.0, 1.5)  # after its peak, the wavelet fades out between these times
MIN_EXPLAINED = 0.5


@dataclass(frozen=True)
class WaveletEstimate:
    wavelet: Array  # sampled every DT, in the recording's amplitude units
    velocity: float  # between the sources and the nearest receivers
    explained: float  # the fraction of the energy in the direct wave's time window

    def describe(self) -> str:
        return (
            f"The estimated wavelet has a peak frequency of {find_peak_frequency(self.wavelet):.1f}"
            f" Hz, and peaks at {1000 * _find_peak_time(self.wavelet):.0f} ms. At "
            f"{self.velocity:,.0f} m/s it explains {self.explained:.0%} of the direct wave."
        )


@dataclass(frozen=True)
class NearTraces:
    """Traces (n, samples), and their distances (n,) from the source and from its mirror image."""

    survey: Survey
    traces: Array
    distances: Array
    ghost_distances: Array

    def compute_transfer(self, slowness: float) -> Array:
        """Return a homogeneous medium's transfer functions (n, F), for zero-padded traces."""
        frequencies, spacing = np.fft.rfftfreq(2 * self.traces.shape[1], DT), self.survey.spacing
        transfer = compute_transfer_function(slowness * self.distances, frequencies, spacing)
        if self.survey.free_surface:
            ghost_times = slowness * self.ghost_distances
            transfer -= compute_transfer_function(ghost_times, frequencies, spacing)
        return transfer

    def deconvolve(self, slowness: float) -> tuple[Array, float]:
        """Return the damped least-squares wavelet (samples,), and the norm of its misfit."""
        sample_count, transfer = self.traces.shape[1], self.compute_transfer(slowness)
        spectra, power = np.fft.rfft(self.traces, 2 * sample_count), (np.abs(transfer) ** 2).sum(0)
        spectrum = (transfer.conj() * spectra).sum(axis=0) / (power + DAMPING * power.max())
        misfit = float(np.linalg.norm(spectra - spectrum * transfer))
        return np.fft.irfft(spectrum)[:sample_count], misfit

    def fit_slowness(self) -> float:
        def compute_misfit(slowness: float) -> float:
            return self.deconvolve(slowness)[1]

        best = int(np.argmin(list(map(compute_misfit, SLOWNESSES))))
        bounds = SLOWNESSES[np.clip([best - 1, best + 1], 0, len(SLOWNESSES) - 1)]
        return optimize.minimize_scalar(compute_misfit, bounds=bounds, options={"xatol": 1e-8}).x


def fit_wavelet(recording: Recording) -> WaveletEstimate:
    """Return the wavelet and the homogeneous velocity that best fit the nearest traces.

    A first fit to the whole traces locates the direct wave. The second has reflections muted.
    """
    near, times = _read_near_traces(recording), recording.survey.times
    slowness = near.fit_slowness()
    wavelet = near.deconvolve(slowness)[0]
    distances = near.ghost_distances if recording.survey.free_surface else near.distances
    mute = _compute_taper(wavelet, times - slowness * distances[:, None])
    near = replace(near, traces=near.traces * mute)
    slowness = near.fit_slowness()
    wavelet = near.deconvolve(slowness)[0]
    wavelet = np.trim_zeros(wavelet * _compute_taper(wavelet, times), "b")
    spectra = np.fft.rfft(wavelet, 2 * len(times)) * near.compute_transfer(slowness)
    residuals = near.traces - np.fft.irfft(spectra)[:, : len(times)] * mute
    explained = 1 - (residuals**2).sum() / (near.traces**2).sum()
    if not explained >= MIN_EXPLAINED:
        raise InputError(
            f"No wavelet explains the direct wave in {recording.shots.path}: the best explains "
            f"{max(explained, 0):.0%} of it. Check the depths and --free-surface, and that the "
            "direct wave is not muted. Otherwise give --wavelet."
        )
    return WaveletEstimate(wavelet, 1 / slowness, float(explained))


def _read_near_traces(recording: Recording) -> NearTraces:
    survey, path = recording.survey, recording.shots.path
    if np.isnan(recording.geometry.sources[:, 0]).any():
        raise InputError(f"{path} gives no source depth. --estimate-wavelet needs --source-depth.")
    traces, distances, ghost_distances = [], [], []
    for shot in recording.iter_sampled_shots():
        source = survey.layout.sources[shot.number]
        to_source = np.linalg.norm(shot.positions - source, axis=1)
        order = np.argsort(to_source)
        near = order[to_source[order] >= MIN_DISTANCE_CELLS * survey.spacing][:NEAR_TRACE_COUNT]
        traces += list(shot.traces[near].astype(float))
        distances += list(to_source[near])
        ghost_distances += list(np.linalg.norm(shot.positions[near] - source * [-1, 1], axis=1))
    if len(traces) < 2:
        raise InputError(f"--estimate-wavelet needs 2 live traces, and {path} has {len(traces)}.")
    return NearTraces(survey, np.array(traces), np.array(distances), np.array(ghost_distances))


def _compute_taper(wavelet: Array, times: Array) -> Array:
    """Return weights that fall from 1 to 0 at `times` after the main pulse of `wavelet`."""
    period, peak_time = 1 / find_peak_frequency(wavelet), _find_peak_time(wavelet)
    start, end = (peak_time + periods * period for periods in TAPER_PERIODS)
    return np.sin(np.pi / 2 * ((end - times) / (end - start)).clip(0, 1)) ** 2


def _find_peak_time(wavelet: Array) -> float:
    return DT * float(np.abs(hilbert(wavelet, 2 * len(wavelet)))[: len(wavelet)].argmax())
