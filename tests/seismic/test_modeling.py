"""Wave propagation and migration, against analytic solutions and adjoint tests."""

from dataclasses import replace

import deepwave
import numpy as np
import pytest
import torch
from scipy.signal import hilbert
from scipy.special import hankel2

from twistflow.seismic.geometry import Geometry
from twistflow.seismic.modeling.migration import ShotMigration, apply_taper, balance_gathers
from twistflow.seismic.modeling.solver import COURANT, PML_CELLS, WaveSolver, apply_gain
from twistflow.seismic.survey import DT, Survey
from twistflow.seismic.velocity.geology import Geology

CPU = torch.device("cpu")
SURVEY = Survey((40, 64), 10.0, 15.0, source_count=1, duration=0.8, max_velocity=2400.0)
SPREAD = np.column_stack([np.linspace(7, 16, 12), np.linspace(103, 388, 12)])
OFF_GRID = Survey(
    (30, 40),
    10.0,
    12.0,
    source_count=1,
    duration=0.6,
    geometry=Geometry(np.array([[13.0, 4.0]]), (SPREAD,)),
)


def make_uniform_model():
    return torch.full(SURVEY.shape, 2000.0)


def test_arrivals_in_a_homogeneous_medium():
    solver = WaveSolver(survey := replace(SURVEY, source_depth=200, receiver_depth=200), CPU)
    envelope = np.abs(hilbert(solver.record(make_uniform_model()[None], 0)[0].numpy()))
    distance = np.abs(survey.layout.receivers[0][:, 1] - survey.layout.sources[0, 1])
    far = distance > 100
    assert envelope.argmax(axis=1)[far] * DT == pytest.approx(0.1 + distance[far] / 2000, abs=DT)


def test_the_long_time_step_is_as_accurate_as_a_fine_one():
    model = torch.from_numpy(Geology(SURVEY.shape, 0).generate_model("test", 0))[None]
    long, fine = (
        WaveSolver(replace(SURVEY, max_velocity=5000.0), CPU, finer).record(model, 0)
        for finer in (1, 4)
    )
    assert (long - fine).norm() < 0.005 * fine.norm()


def test_a_flat_reflector_images_at_its_depth():
    solver, layered = WaveSolver(SURVEY, CPU), make_uniform_model()
    layered[25] = 2300
    image = balance_gathers(
        solver.survey,
        ShotMigration(solver, make_uniform_model(), 0).migrate(solver.record(layered[None], 0)),
        make_uniform_model(),
    )[0, 0]
    assert (image[8:, 28:37].argmax(axis=0) + 8 == 25).all()


def test_gathers_focus_at_no_offset_only_in_the_right_background():
    solver, layered = (
        WaveSolver(replace(SURVEY, source_count=5, offset_count=7), CPU),
        make_uniform_model(),
    )
    layered[25] = 2300
    focus = []
    for velocity in (2000.0, 1750.0):
        background, gathers = torch.full(SURVEY.shape, velocity), 0
        for shot in range(5):
            echoes = solver.record(layered[None], shot) - solver.record(
                make_uniform_model()[None], shot
            )
            gathers += ShotMigration(solver, background, shot).adjoint(
                apply_taper(solver.survey, echoes)
            )[0]
        focus.append(gathers[:, 12:, 24:40].square().sum(dim=(1, 2)))
    right, wrong = (energy / energy.sum() for energy in focus)
    assert right.argmax() == 3
    assert right[3] > wrong[3] + 0.02


def test_migration_is_the_adjoint_of_born_modelling(rng):
    solver = WaveSolver(SURVEY, CPU)
    background = make_uniform_model() + 8 * torch.arange(40)[:, None]
    scatter = torch.zeros(SURVEY.shape)
    scatter[6:-3, 3:-3] = torch.from_numpy(rng.normal(0, 30, (31, 58)))
    fine = DT / 8
    source = torch.fft.irfft(torch.fft.rfft(solver.signature), 8 * SURVEY.sample_count) * 8
    born = deepwave.scalar_born(
        background,
        SURVEY.spacing,
        fine,
        dv=scatter,
        source_amplitudes=source[None, None],
        source_locations=torch.from_numpy(solver.get_points(0)[0].cells)[None],
        sc_receiver_locations=torch.from_numpy(solver.get_points(0)[1].cells)[None],
        pml_width=PML_CELLS,
        pml_freq=SURVEY.frequency,
        max_vel=SURVEY.max_velocity,
        courant_number=COURANT,
    )[-1][..., ::8]
    residual = apply_taper(solver.survey, born + solver.sample_noise(born[0], rng) * 4)
    image = ShotMigration(solver, background, 0).adjoint(residual)[0]
    assert float((image * scatter).sum()) == pytest.approx(
        float((born * residual).sum()), rel=0.005
    )


def test_noise_has_its_snr_and_the_wavelets_band(rng):
    solver = WaveSolver(SURVEY, CPU)
    record = solver.record(make_uniform_model()[None], 0)[0]
    noise = solver.sample_noise(record, rng)
    power = torch.fft.rfft(noise).abs().square().sum(dim=0)
    assert 20 * np.log10(float(record.norm() / noise.norm())) == pytest.approx(12, abs=0.01)
    assert power[np.fft.rfftfreq(SURVEY.sample_count, DT) > 45].sum() < 1e-4 * power.sum()


@pytest.mark.parametrize("free_surface", [False, True])
def test_points_between_cells_record_the_greens_function(free_surface):
    survey = replace(OFF_GRID, free_surface=free_surface)
    record = WaveSolver(survey, CPU).record(torch.full((1, 30, 40), 1500.0), 0)[0].numpy()
    k, exact = 2 * np.pi * np.fft.rfftfreq(1024, DT)[1:] / 1500, 0
    for sign in (1, -1)[: 1 + free_surface]:  # the ghost is a negative source above the surface
        distances = np.linalg.norm(SPREAD - [13 * sign, 4], axis=1)
        exact += sign * 0.25j * np.pad(hankel2(0, distances[:, None] * k), ((0, 0), (1, 0)))
    exact = (
        100 * np.fft.irfft(exact * np.fft.rfft(survey.signature, 1024))[:, : survey.sample_count]
    )
    assert np.linalg.norm(record - exact) < 0.03 * np.linalg.norm(exact)


@pytest.mark.parametrize("free_surface", [False, True])
def test_migration_between_cells_is_the_adjoint_of_modelling(rng, free_surface):
    solver = WaveSolver(replace(OFF_GRID, free_surface=free_surface, max_velocity=2400.0), CPU)
    background, scatter = 1500 + 20.0 * torch.arange(30)[:, None].repeat(1, 40), torch.zeros(30, 40)
    scatter[7:-2, 2:-2] = torch.from_numpy(rng.normal(0, 10, (21, 36)))
    up, down = solver.record(torch.stack([background + scatter, background - scatter]), 0)
    residual = apply_taper(solver.survey, born := (up - down)[None] / 2)
    image = ShotMigration(solver, background, 0).adjoint(residual)[0]
    assert float((image * scatter).sum()) == pytest.approx(float((born * residual).sum()), rel=0.01)


def test_a_wavelet_can_be_phase_rotated():
    solver = WaveSolver(SURVEY, CPU)
    rotated = apply_gain(solver.signature.roll(80), 2j).numpy()
    assert rotated == pytest.approx(-2 * hilbert(solver.signature.roll(80)).imag, abs=1e-3)
