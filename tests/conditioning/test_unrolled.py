"""Models with an unrolled estimator."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import fit, unfamiliar_allowed
from operator_helpers import SMALL, blur_pixels, make_patches

import twistflow
from twistflow import InputError, KSpace
from twistflow.conditioning.unrolled import UnrolledConditioner
from twistflow.flow.routes import Edge
from twistflow.flow.solvers import Solver
from twistflow.posterior.samplers.sampler import FlowSampler
from twistflow.posterior.samplers.wrappers import DataConsistencySampler


@pytest.fixture(scope="module")
def deblurrer():
    x = make_patches(np.random.default_rng(0), 300)
    return fit(x, config=SMALL, operator=blur_pixels, noise=0.02, steps=30, bounds=(0, 1))


def test_a_model_of_patches_restores_a_larger_image(deblurrer, rng):
    x = make_patches(rng, 4, 22)[:, :19]
    y = rng.normal(blur_pixels(torch.tensor(x)), 0.02)
    with unfamiliar_allowed():
        draws = deblurrer.posterior(y).sample(10, seed=0)
    assert draws.shape == (4, 10, 19, 22)
    assert np.std(draws.mean(axis=1) - x) < 0.5 * np.std(y - x)
    assert np.std(blur_pixels(torch.tensor(draws)).numpy() - y[:, None]) == pytest.approx(
        0.02, rel=0.2
    )
    with pytest.raises(InputError, match="at least the tile size"):
        deblurrer.posterior(y[0, :5])


def test_a_larger_scan_is_checked_too(deblurrer, rng):
    y = rng.normal(blur_pixels(torch.tensor(make_patches(rng, 1, 12)[0])), 0.02)
    y[7, 9] = 3
    report = twistflow.check_observation(deblurrer, y, replicates=199)
    assert (report.verdict, report.mask.shape, report.mask[7, 9]) == (
        "does not fit",
        (12, 12),
        True,
    )


def test_a_cell_beyond_a_bound_stays_on_it_unless_y_contradicts_that(deblurrer, rng):
    x = make_patches(rng, 6).reshape(6, 64)
    y = rng.normal(blur_pixels(torch.tensor(x).view(6, 8, 8)), 0.02).reshape(6, 64)
    drawn = np.where(x == 0, -0.3, 0.99)
    drawn[0, x[0].argmax()] = -0.3  # the flow's mistake

    class FixedSampler(FlowSampler):
        def solve(self, *_):
            return deblurrer.x.encode(drawn)

    context = deblurrer.conditioner.compute_context(y)
    context = replace(context, start=replace(context.start, log_sd=torch.zeros(6, 64)))
    sampler = DataConsistencySampler(FixedSampler(**vars(deblurrer.build_flow())), 1.0)
    actual = sampler.sample(context, torch.arange(6), torch.Generator().manual_seed(0))
    assert (actual[1:][x[1:] == 0] == 0).all()
    assert actual[0, x[0].argmax()] > 0.8


def test_a_model_is_saved_without_its_operator(deblurrer, rng, tmp_path):
    deblurrer.save(path := tmp_path / "model")
    y = rng.normal(blur_pixels(torch.tensor(make_patches(rng, 2))), 0.02)
    models = deblurrer, twistflow.load(path, operator=blur_pixels)
    assert np.array_equal(*(model.posterior(y).sample(3, seed=0) for model in models))
    with pytest.raises(InputError, match="Pass it again"):
        twistflow.load(path)
    with pytest.raises(InputError, match="not the one"):
        twistflow.load(path, operator=lambda x: 2 * x)


def test_the_reverse_direction_uses_the_operator(deblurrer, rng):
    x = make_patches(rng, 1)[0]
    errors = deblurrer.likelihood(x).sample(50, seed=0) - blur_pixels(torch.tensor(x)).numpy()
    assert [errors.mean(), errors.std()] == pytest.approx([0, 0.02], abs=0.002)


def test_complex_scans_with_their_own_mask_and_noise(rng, tmp_path):
    x = make_patches(rng, 130) * np.exp(1j * rng.uniform(0, 6, (130, 1, 1))).astype(np.complex64)
    settings = {"mask": rng.random(x.shape) < 0.7, "sd": rng.uniform(0.01, 0.1, 130)}
    noise = settings["sd"][:, None, None] * (rng.normal(size=(*x.shape, 2)) @ [1, 1j])
    y = {"kspace": settings["mask"] * (KSpace()(x) + noise)} | settings
    training, test_scans = (
        {name: part[rows] for name, part in y.items()} for rows in np.s_[10:, :10]
    )
    fit(x[10:], training, SMALL, operator=KSpace(), noise="sd", steps=8).save(tmp_path / "model")
    model = twistflow.load(tmp_path / "model")
    with unfamiliar_allowed():
        draws = model.posterior(test_scans).sample(8, seed=0)
    residuals = (KSpace()(draws) - test_scans["kspace"][:, None]) / test_scans["sd"][
        :, None, None, None
    ]
    misfits = np.sqrt(
        np.mean(np.abs(residuals) ** 2 / 2, (1, 2, 3), where=test_scans["mask"][:, None])
    )
    assert misfits == pytest.approx(np.ones(10), abs=0.3)
    report = twistflow.check(model, x[:10], test_scans)
    assert report.metrics["predictive_misfit_ratio"] == pytest.approx(1, abs=0.15)


def test_a_file_gives_the_parts_of_a_scan_by_name(run, rng):
    x, mask = make_patches(rng, 60), rng.random((60, 8, 8)) < 0.7
    model = fit(x[10:], {"mask": mask[10:]}, SMALL, operator=KSpace(), noise=0.05, steps=0)
    model.save("m.safetensors")
    y = KSpace()(x[:10], mask[:10])
    np.savez("scan.npz", y=y[0], mask=mask[0])
    np.savez("clean.npz", x=x[:10], mask=mask[:10])
    np.savez("misnamed.npz", x=x[:10], mask=mask[:10], kspace=y)
    run("sample m.safetensors scan.npz -n 3 -o d.npy")
    assert np.load("d.npy").shape == (3, 8, 8)
    assert '"pairs": 10' in run("check m.safetensors clean.npz --json").out
    assert "kspace" in run("check m.safetensors misnamed.npz", fails=True).err


def test_a_constant_cell_is_kept_unless_y_contradicts_it(rng):
    x = make_patches(rng, 100)
    x[:, :3, :3] = 0
    model = fit(x, config=SMALL, operator=blur_pixels, noise=0.02, steps=8)
    assert isinstance(model.conditioner, UnrolledConditioner)
    x[1, :3, :3] = 1
    with unfamiliar_allowed():
        draws = model.posterior(rng.normal(blur_pixels(torch.tensor(x[:2])), 0.02)).sample(
            8, seed=0
        )
    assert (draws[0, :, :3, :3] == 0).all()
    assert draws[1, :, :3, :3].mean() == pytest.approx(1, abs=0.1)


def test_cells_on_a_bound_are_learned_beyond_it(deblurrer, rng):
    x = make_patches(rng, 2).reshape(2, 64)
    x[:, :4] = 0.5
    conditioner, encoded = deblurrer.conditioner, deblurrer.x.encode(x)
    context = conditioner.compute_context(x)
    targets = context.start.inverse(conditioner.compute_training_target(encoded, context))
    unclipped = deblurrer.x.decode(targets, clip=False)
    assert (unclipped[x == 0] < -1e-3).all()
    assert (unclipped[x == 1] > 1 + 1e-3).all()
    assert unclipped[:, :4] == pytest.approx(0.5, abs=1e-4)


def test_guidance_changes_the_draws_and_is_stored(deblurrer, rng, tmp_path):
    y, draws = blur_pixels(torch.tensor(make_patches(rng, 1)))[0].numpy(), []
    for guidance in (0.0, 0.3):
        sampling = replace(deblurrer.settings.sampling, guidance=guidance)
        model = replace(deblurrer, settings=replace(deblurrer.settings, sampling=sampling))
        model.save(tmp_path / "model")
        with unfamiliar_allowed():
            stored = twistflow.load(tmp_path / "model", operator=blur_pixels)
            draws.append(stored.posterior(y).sample(2, seed=0))
    assert 0 < np.std(draws[1] - draws[0]) < 0.3 * np.std(draws[0])


def test_a_restart_ranges_from_the_identity_to_a_new_draw(deblurrer, rng):
    x = make_patches(rng, 16).reshape(16, 64)
    y = rng.normal(blur_pixels(torch.tensor(x).view(16, 8, 8)), 0.02).reshape(16, 64)
    context, generator = deblurrer.conditioner.compute_context(y), torch.Generator().manual_seed(0)
    edge = Edge.create_bottom(deblurrer.triangle, context.features)
    noises = torch.randn(2, 16, 64, generator=generator)
    u = edge.generate(noises[0], Solver("multistep", 8))
    slight, full = (edge.restart(u, noises[1], fraction, Solver()) for fraction in (0.01, 1.0))
    assert (slight - u).abs().max() < 0.01
    torch.testing.assert_close(full, edge.generate(noises[1], Solver()))
