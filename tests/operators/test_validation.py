"""An operator is accepted only if its residuals are noise."""

import numpy as np
import pytest
from operator_helpers import build_physics, make_patches
from scipy import ndimage

from twistflow import InputError
from twistflow.operators.physics import Physics
from twistflow.operators.validation import is_noise_as_stated, validate_operator
from twistflow.spaces.build import create_space


def validate_pairs(operator, x, y, noise=None):
    sides = [(create_space(label, rows), rows) for label, rows in (("x", x), ("y", y))]
    rows = [space.flatten(batch) for space, batch in sides]
    spaces = [space.fit(own) for (space, _), own in zip(sides, rows, strict=True)]
    return validate_operator(Physics(operator, *spaces), *rows, noise)


def blur(sd):
    return lambda x: ndimage.gaussian_filter(np.asarray(x), sd, axes=(1, 2))


WRONG_OPERATORS = {
    "gain": lambda x: 0.8 * x,
    "offset": lambda x: x + 0.2,
    "order": lambda x: x[:, [1, 0, 2]],
    "curvature": lambda x: x + 0.2 * (x**2 - 1),
    "one variable": lambda x: x * [1, 1, 0.8],
}


OBSERVERS = {
    "Gaussian": lambda x, rng: rng.normal(x, 0.2),
    "heavy": lambda x, rng: x + 0.1 * rng.standard_t(2, x.shape),
    "growing": lambda x, rng: rng.normal(x, 0.3 * np.abs(x)),
    "rounded down": lambda x, rng: np.floor(64 * x) / 64,
}


NOISES = {
    "as stated": lambda rng, shape: rng.normal(size=shape),
    "correlated": lambda rng, shape: 2 * ndimage.uniform_filter1d(rng.normal(size=shape), 4),
    "heavy": lambda rng, shape: rng.laplace(0, 0.5**0.5, shape),
    "by scan": lambda rng, shape: rng.normal(0, rng.choice([0.3, 1.38], (shape[0], 1, 1)), shape),
}


@pytest.mark.parametrize("operator", WRONG_OPERATORS.values(), ids=WRONG_OPERATORS)
def test_a_wrong_operator_is_refused(rng, operator):
    x = rng.standard_normal((300, 3))
    with pytest.raises(InputError, match="predicted from x"):
        validate_pairs(operator, x, rng.normal(x, 0.2))


@pytest.mark.parametrize("count", [20, 300])
@pytest.mark.parametrize("observe", OBSERVERS.values(), ids=OBSERVERS)
def test_the_right_operator_is_accepted_under_any_noise(rng, observe, count):
    x = rng.standard_normal((count, 3))
    y = observe(x, rng)
    misfit = validate_pairs(lambda x: x, np.tile(x, (2, 1)), np.tile(y, (2, 1)))
    assert misfit.rms == pytest.approx(np.sqrt(np.mean((y - x) ** 2)))


def test_a_wrong_blur_is_detected_from_few_images(rng):
    x = rng.standard_normal((20, 24, 24))
    y = rng.normal(blur(1.0)(x), 0.05)
    assert validate_pairs(blur(1.0), x, y).rms == pytest.approx(0.05, rel=0.05)
    with pytest.raises(InputError, match="predicted from x"):
        validate_pairs(blur(1.3), x, y)


@pytest.mark.parametrize("kind", NOISES)
def test_only_the_stated_noise_passes_the_noise_test(rng, kind):
    x = make_patches(rng, 300, 12)
    y = x + 0.1 * NOISES[kind](rng, x.shape)
    assert is_noise_as_stated(*build_physics(lambda x: 1 * x, x, y, 0.1)) == (kind == "as stated")
