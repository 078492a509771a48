"""The spectral start, against SciPy's DCT and against exact Gaussian posteriors."""

import math

import numpy as np
import pytest
import torch
from conftest import fit, unfamiliar_allowed
from operator_helpers import TINY
from scipy import fft, stats

from twistflow.flow.spectral import NOISE_EXPONENT, CosineBasis, fit_spectrum

GRIDS = [(40,), (9, 12), (4, 5, 6)]
NOISE_SD = 0.5


def compute_power(grid):
    frequencies = np.meshgrid(*(np.arange(length) / length for length in grid), indexing="ij")
    return 0.3 / (0.05 + np.sum(np.square(frequencies), axis=0))


def sample_fields(rng, count, grid):
    coefficients = rng.normal(size=(count, *grid)) * np.sqrt(compute_power(grid))
    return fft.idctn(coefficients, axes=range(1, len(grid) + 1), norm="ortho")


def to_rows(fields):
    return torch.from_numpy(fields).float().flatten(1)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_the_basis_is_the_orthonormal_dct(rng, grid):
    fields = rng.normal(size=(5, 2, *grid))
    expected = fft.dctn(fields, axes=range(2, fields.ndim), norm="ortho").reshape(5, -1)
    rows = to_rows(fields)
    assert CosineBasis((2, *grid)).analyze(rows).numpy() == pytest.approx(expected, abs=1e-5)
    basis = CosineBasis.fit(rows, (2, *grid))
    assert torch.allclose(basis.synthesize(basis.analyze(rows)), rows, atol=1e-5)


def test_few_large_fields_give_the_wiener_filter(rng):
    grid = (64, 80)
    x = sample_fields(rng, 24, grid)
    x, y = to_rows(x), to_rows(rng.normal(x, NOISE_SD))
    start = fit_spectrum(x[:16], y[:16], ((1, *grid), (1, *grid)))
    variance = 1 / (1 / compute_power(grid) + NOISE_SD**-2)
    error = (start.predict(y[16:]) - x[16:]).square().mean()
    assert float(error) == pytest.approx(variance.mean(), rel=0.03)
    entropy = np.log(math.tau * math.e * variance).mean() / 2
    log_density = start.log_density(x[16:], y[16:]).mean() / x.shape[1]
    assert float(log_density) == pytest.approx(-entropy, abs=0.015)


@pytest.mark.parametrize(("grid", "larger"), [((20,), (50,)), ((12, 12), (18, 31))], ids=str)
def test_a_larger_grid_keeps_the_spectrum(rng, grid, larger):
    rows = to_rows(sample_fields(rng, 2000, grid))
    start = fit_spectrum(rows, rows[:, :0], ((1, *grid), (0,))).with_grid(larger)
    power = start.spectrum.variance * start.spectrum.noise_sd**2
    assert power.view(larger).numpy() == pytest.approx(compute_power(larger), rel=0.2)


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_colored_noise_gives_the_exact_posterior_and_white_latents(rng, grid):
    x = sample_fields(rng, 3000, grid)
    y = rng.normal(x, NOISE_SD)
    axes = {1: "t", 2: "hw", 3: "dhw"}[len(grid)]
    config = TINY | {"x_axes": axes, "y_axes": axes}
    model = fit(x[20:], y[20:], config, steps=0, validation=(x[:4], y[:4]))
    noise_sd = model.x_fit.spectrum.noise_sd
    expected_ratio = (compute_power(grid).max() / compute_power(grid).min()) ** (NOISE_EXPONENT / 2)
    assert float(noise_sd.max() / noise_sd.min()) == pytest.approx(expected_ratio, rel=0.1)

    variance = 1 / (1 / compute_power(grid) + NOISE_SD**-2)
    expected = stats.norm(variance * fft.dctn(y[4], norm="ortho") / NOISE_SD**2, variance**0.5)
    with unfamiliar_allowed():
        posterior = model.posterior(y[4], twist=0, steps=1)
    draws = posterior.sample(400, seed=0)
    coefficients = fft.dctn(draws, axes=range(1, draws.ndim), norm="ortho")
    assert coefficients.mean(axis=0) == pytest.approx(expected.mean(), abs=0.15)
    assert coefficients.std(axis=0) == pytest.approx(expected.std(), rel=0.2)
    log_prob = expected.logpdf(coefficients[:8]).reshape(8, -1).sum(axis=1)
    assert posterior.log_prob(draws[:8]) == pytest.approx(log_prob, abs=1.5)

    z_x = rng.normal(size=(2, *grid))
    for twist in (0, 0.5):
        transport = model.transport(twist=twist, steps=24)
        assert transport.inverse(*transport.forward(z_x, y[4]))[0] == pytest.approx(z_x, abs=0.02)
