"""Patches of the colour photographs that ship with scikit-image."""

import numpy as np
import skimage.data

from twistflow.arrays import Array

PHOTOGRAPH_NAMES = ("astronaut", "chelsea", "coffee", "immunohistochemistry", "rocket")
STRIP_COUNT = 5


def sample_patches(
    count: int, side: int, rng: np.random.Generator, test: bool = False
) -> tuple[Array, Array]:
    """Return patches (count, 3, side, side) in [−1, 1], and the index of each one's strip.

    Each photograph is cut into vertical strips, which no patch crosses. The middle ones are used
    only if `test`. Patches of one strip overlap, so `fit` must be given the strips as `groups`.
    """
    strips = []
    for name in PHOTOGRAPH_NAMES:
        own_strips = np.array_split(getattr(skimage.data, name)(), STRIP_COUNT, axis=1)
        test_strip = own_strips.pop(STRIP_COUNT // 2)
        strips += [test_strip] if test else own_strips
    groups = rng.integers(len(strips), size=count)
    patches = np.empty((count, side, side, 3), np.float32)
    for patch, group in zip(patches, groups, strict=True):
        top, left = (rng.integers(n - side + 1) for n in strips[group].shape[:2])
        patch[:] = strips[group][top : top + side, left : left + side][:, :: rng.choice([1, -1])]
    return np.moveaxis(patches, -1, 1) / 127.5 - 1, groups
