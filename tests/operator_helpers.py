"""Images and operators that the tests of fields share."""

import numpy as np
from scipy import ndimage
from torch import nn

from twistflow import ImageOperator
from twistflow.operators.physics import Physics
from twistflow.spaces.build import create_space

SMALL = {"width": 8}


TINY = {"width": 8, "batch_size": 4}


def make_patches(rng, count, side=8):
    """Two levels, with smooth borders between them."""
    smooth = ndimage.gaussian_filter(rng.normal(size=(count, side, side)), 1.5, axes=(1, 2))
    return (smooth > 0).astype(np.float32)


def make_blobs(rng, count):
    smooth = ImageOperator("lowpass", keep=0.5)(rng.standard_normal((count, 1, 12, 12)))
    return (2 * smooth).clip(-1, 1).astype(np.float32)


def blur_pixels(x):
    return (2 * x + x.roll(1, -1) + x.roll(1, -2)) / 4


def build_physics(operator, x, y, noise, standardize=True):
    spaces = [create_space(label, batch) for label, batch in (("x", x), ("y", y))]
    rows = [space.flatten(batch) for space, batch in zip(spaces, (x, y), strict=True)]
    fitted = [space.fit(part, standardize) for space, part in zip(spaces, rows, strict=True)]
    return Physics(operator, *fitted, noise=noise), *rows


class NumpyOperator:
    """A NumPy operator, whose back-projection is scaled."""

    def __init__(self, matrix, adjoint_matrix):
        self.matrix, self.adjoint_matrix = matrix, adjoint_matrix

    def A(self, x):
        return np.asarray(x).reshape(len(x), -1) @ self.matrix.T

    def A_adjoint(self, y):
        return (np.asarray(y) @ self.adjoint_matrix).reshape(-1, 5, 5)


class TensorList:
    """A stand-in for the result of a stack in deepinv, which is recognised by its name."""

    def __init__(self, parts):
        self.parts, self.shape = parts, [part.shape for part in parts]

    def __len__(self):
        return len(self.parts)

    def __getitem__(self, index):
        return self.parts[index]


class ZeroNoise(nn.Identity):
    """A stand-in for deepinv's default noise model."""


class MaskPhysics(nn.Module):
    """A stand-in for deepinv's `Inpainting`, which stores any mask that it is called with."""

    def __init__(self, mask, noise_model=None, sensor_model=lambda x: x):
        super().__init__()
        self.register_buffer("mask", mask)
        self.noise_model, self.sensor_model = noise_model or ZeroNoise(), sensor_model

    def A(self, x, mask=None, **kwargs):
        if mask is not None:
            self.mask = mask
        return self.mask * x

    def noise(self, y, **kwargs):
        return self.noise_model(y)

    def sensor(self, y):
        return self.sensor_model(y)
