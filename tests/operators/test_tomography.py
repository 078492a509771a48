"""The Radon transform."""

import numpy as np
import pytest
import torch
from conftest import fit
from operator_helpers import make_patches

import twistflow
from twistflow import InputError, Radon


def test_radon_of_a_gaussian_is_a_gaussian_at_its_projected_centre():
    u, v = np.meshgrid(np.arange(41) - 20, 15 - np.arange(31))
    angles, offsets = np.array([0, 30, 45, 90, 140.0]), np.arange(51) - 25
    sinogram = Radon(angles, 51)(np.exp(-((u - 6) ** 2 + (v + 3) ** 2) / 18))
    centers = 6 * np.cos(np.radians(angles)) - 3 * np.sin(np.radians(angles))
    expected = np.sqrt(18 * np.pi) * np.exp(-((offsets - centers[:, None]) ** 2) / 18)
    assert sinogram == pytest.approx(expected, abs=0.08)


def test_radon_has_its_transpose_as_gradient_and_takes_angles_by_scan(rng):
    x, angles = torch.tensor(rng.normal(size=(2, 5, 6))), rng.uniform(0, 180, (2, 3))
    assert torch.autograd.gradcheck(lambda x: Radon()(x, angles), x.requires_grad_())
    assert Radon()(x, angles)[1].allclose(Radon(angles[1])(x[1]))


@pytest.mark.parametrize(("size", "circle"), [(64, True), (64, False), (33, True), (30, False)])
def test_radon_matches_scikit_image_with_its_centers(size, circle):
    transform = pytest.importorskip("skimage.transform")
    rows, columns = np.mgrid[:size, :size] / size
    image = np.exp(-((rows - 0.4) ** 2 + (columns - 0.6) ** 2) / 0.005)
    image[np.hypot(rows - 0.5, columns - 0.5) > 0.45] = 0
    theta = np.linspace(0, 180, 7, endpoint=False)
    expected = transform.radon(image, theta, circle=circle).T
    detectors = expected.shape[1]
    actual = Radon(theta, detectors, center=size // 2, detector_center=detectors // 2)(image)
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected)


def test_a_pixel_at_the_center_of_rotation_projects_onto_the_detector_center():
    image = np.zeros((6, 9))
    image[1, 7] = 1
    sinogram = Radon([0, 20, 90, 135], 8, center=(1, 7), detector_center=2)(image)
    assert (np.flatnonzero(sinogram.sum(axis=0) > 1e-9) == [2]).all()


def test_a_saved_model_keeps_its_centers(rng, tmp_path):
    operator = Radon(3, center=4, detector_center=5.5)
    fit(make_patches(rng, 30), operator=operator, noise=0.1, steps=0, method="conditional").save(
        tmp_path / "model"
    )
    assert twistflow.load(tmp_path / "model").physics.operator.function == operator


@pytest.mark.parametrize("options", [{"center": (1, 2, 3)}, {"detector_center": np.nan}])
def test_an_invalid_center_is_refused(options):
    with pytest.raises(InputError, match="center must be"):
        Radon(4, **options)
