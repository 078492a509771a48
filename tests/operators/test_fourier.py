"""The k-space operator."""

import numpy as np
import pytest
from conftest import fit
from operator_helpers import SMALL, make_patches

from twistflow import InputError, KSpace


def test_k_space_is_centred_orthonormal_and_masked(rng):
    x, mask = rng.normal(size=(2, 6, 7)), rng.random((2, 6, 7)) < 0.5
    coils = np.exp(1j * rng.normal(size=(3, 6, 7)))
    assert KSpace()(x)[:, 3, 3] == pytest.approx(x.sum(axis=(1, 2)) / 42**0.5)
    assert np.linalg.norm(KSpace()(x)) == pytest.approx(np.linalg.norm(x))
    assert KSpace()(x, mask, coils)[:, 1] == pytest.approx(mask * KSpace()(x * coils[1]))


@pytest.mark.parametrize("shape", [(6,), (1, 6), (1, 1, 6), (6, 1, 6)], ids=str)
def test_a_column_mask_keeps_whole_columns(rng, shape):
    x, mask = rng.normal(size=(6, 6, 6)), rng.random(shape) < 0.5
    assert KSpace()(x, mask) == pytest.approx(KSpace()(x) * mask)
    coils = rng.normal(size=(6, 6, 6))
    assert KSpace()(x, mask, coils)[:, 1] == pytest.approx(KSpace()(x * coils[1]) * mask)


@pytest.mark.parametrize("shape", [(1, 6, 1), (5,), (4, 6)], ids=str)
def test_a_mask_that_does_not_match_the_columns_is_refused(rng, shape):
    with pytest.raises(InputError, match="column mask"):
        KSpace()(rng.normal(size=(2, 6, 6)), np.ones(shape))


@pytest.mark.parametrize("shape", [(8,), (1, 8)], ids=str)
def test_each_scan_has_its_own_column_mask_when_the_batch_size_is_the_height(rng, shape):
    x, masks = make_patches(rng, 40), rng.random((40, *shape)) < 0.6
    model = fit(
        x, {"mask": masks}, SMALL, operator=KSpace(), noise=0, steps=0, method="conditional"
    )
    y = model.complete_observations(x[:8], {"mask": masks[:8]}, rng)
    assert y["y"] == pytest.approx(KSpace()(x[:8]) * masks[:8].reshape(8, 1, 8), abs=1e-5)
