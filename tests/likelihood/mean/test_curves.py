"""The initial mean of a block, against the noiseless signal."""

import torch

from twistflow.likelihood.mean.curves import Curves
from twistflow.training.deadline import Budget

TIMES, NOISE, TEST_COUNT = torch.linspace(0, 1, 96), 0.05, 100


def fit_curves(compute_signal, step_scale):
    """Return the curves, and their rms error on new x in noise sds."""
    generator = torch.Generator().manual_seed(0)
    x = 3.4 * torch.rand(2000, 4, generator=generator) - 1.7
    signal = compute_signal(*x.T[..., None])
    values = signal + NOISE * torch.randn(signal.shape, generator=generator)
    curves = Curves.fit(
        x[TEST_COUNT:], values[TEST_COUNT:, None], torch.zeros(1), Budget(step_scale)
    )
    corrections = torch.zeros(1, TEST_COUNT, curves.mean_basis.shape[1])
    parameters = curves.compute_parameters(x[:TEST_COUNT])
    mean = curves.predict_mean(parameters, corrections, torch.arange(len(TIMES)))[0]
    return curves, float((mean - signal[:TEST_COUNT]).square().mean().sqrt() / NOISE)


def test_narrow_peaks_that_move_are_fitted_within_the_noise():
    def compute_signal(first, second, height, slope):
        centers = 0.25 + 0.08 * first, 0.7 + 0.08 * second
        peaks = [1 / (1 + ((TIMES - center) / 0.03) ** 2) for center in centers]
        return peaks[0] + (1 + 0.3 * height) * peaks[1] + 0.1 * slope * TIMES

    curves, error = fit_curves(compute_signal, step_scale=0.2)
    assert curves.network is not None
    assert error < 0.6


def test_a_linear_mean_keeps_the_regression():
    curves, error = fit_curves(lambda a, b, c, d: a + b * TIMES + c * TIMES**2, step_scale=0.05)
    assert curves.network is None
    assert error < 0.1
