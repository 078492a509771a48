"""Training masks cover the gaps that observations have."""

import numpy as np
import pytest

from twistflow import InputError
from twistflow.data.pairs import as_batch
from twistflow.spaces.build import create_space


def fit_space(values, missing=True):
    """Return the fitted space of y, and the flat rows of `values`."""
    batch = as_batch(values, "y")
    space = create_space("y", batch, missing=missing, given=values)
    rows = space.to_valid_rows(batch)[0]
    return space.fit(rows), rows


@pytest.mark.parametrize("kept", [np.r_[:12], np.r_[28:40], np.r_[14:26], np.r_[:6, 34:40]])
def test_masks_cover_either_end_and_blocks(rng, kept):
    space, rows = fit_space(rng.normal(size=(4000, 40)))
    is_kept = np.isfinite(space.apply_random_mask(rows, rng))
    distances = (is_kept != np.isin(np.arange(40), kept)).sum(axis=1)
    assert (distances <= 4).sum() >= 5
    assert is_kept.any(axis=1).all()
    assert 0.25 < is_kept.all(axis=1).mean() < 0.3


def test_masks_cover_whole_channels_and_parts(rng):
    y = {"series": rng.normal(size=(2000, 30, 2)), "curve": rng.normal(size=(2000, 20))}
    space, rows = fit_space(y)
    masked = space.unflatten(space.apply_random_mask(rows, rng))
    is_nan = np.isnan(masked["series"])
    assert (is_nan[..., 0].all(axis=1) & ~is_nan[..., 1].any(axis=1)).mean() > 0.02
    assert np.isnan(masked["curve"]).all(axis=1).mean() > 0.05


def test_masks_keep_the_patterns_of_the_pairs(rng):
    y = rng.normal(size=(1000, 40))
    y[:, 1::2][::2] = np.nan
    space, rows = fit_space(y)
    is_nan = np.isnan(space.apply_random_mask(rows, rng))
    assert (is_nan == np.isnan(y)).all(axis=1)[::2].mean() > 0.2
    assert not is_nan.all(axis=1).any()


def test_a_pattern_unlike_any_in_training_is_unseen(rng):
    observations = np.where(np.arange(100) < np.array([[3], [12], [100]]), 0.0, np.nan)
    y = rng.normal(size=(500, 100))
    assert fit_space(y)[0].is_unseen(observations).tolist() == [True, False, False]
    y[rng.random(y.shape) < 0.92] = np.nan
    assert fit_space(y)[0].is_unseen(observations).tolist() == [False, False, True]


@pytest.mark.parametrize("shape", [(5,), (30, 2)])
def test_nan_without_the_option_names_the_option(rng, shape):
    y = rng.normal(size=(50, *shape))
    space = fit_space(y, missing=False)[0]
    y[0, 3] = np.nan
    with pytest.raises(InputError, match=r"Config\(missing=True\)"):
        space.to_valid_rows(y[0])
