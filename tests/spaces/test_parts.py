"""Named parts, sets of any size and series, as spaces see them."""

import numpy as np
import pytest
import torch
from conftest import fit

import twistflow
from twistflow.data.pairs import as_batch
from twistflow.spaces.build import create_space


def fit_space(values, **options):
    batch = as_batch(values, "y")
    space = create_space("y", batch, given=values, **options)
    return space.fit(space.to_valid_rows(batch)[0])


def test_parts_hold_sets_of_any_size(rng):
    sizes = rng.poisson(2, 200)
    y = {
        "first": [rng.normal([5, -5], 2, (size, 2)) for size in sizes],
        "curves": rng.normal(size=(200, 6, 2)),
        "dose": rng.random(200),
        "second": rng.normal(size=(200, 3)),
    }
    space = fit_space(y, axes={"second": "s"})
    assert space.segments == [(2, sizes.max()), (2, 6), (1, 1), (1, 3)]
    first, second = space.parts["first"], space.parts["second"]
    assert (first.sizes_vary, second.sizes_vary) == (True, False)
    large = rng.normal([5, -5], 2, (25, 2))
    observation = {"dose": 0.5, "second": [1.0], "curves": y["curves"][0], "first": large}
    rows, batch_shape = space.to_valid_rows([observation, observation | {"first": []}])
    assert batch_shape == (2,)
    assert first.count_trials(space.split(rows)["first"]).tolist() == [25, 0]
    assert np.array_equal(space.unflatten(rows)["first"][0], large)
    assert np.array_equal(space.unflatten(rows)["curves"][1], observation["curves"])
    encoded = first.to_sets(space.split(space.encode(rows))["first"])[0]
    encoded_singly = first.to_sets(first.encode(first.to_valid_rows(large[:, None])[0]))[..., 0].T
    assert torch.equal(encoded, encoded_singly)
    large[20, 1] = np.nan
    with pytest.raises(twistflow.InputError, match="'first', column 1 'first2' of trial 20"):
        space.to_valid_rows(observation)


def test_sets_whose_sizes_vary_are_never_subsampled(rng):
    sets = [rng.normal(size=(size, 2)) for size in rng.poisson(4, 300)]
    space = fit_space(sets, missing=True)
    rows = space.to_valid_rows(sets)[0]
    masked = space.apply_random_mask(rows, rng)
    assert space.count_trials(masked).tolist() == list(map(len, sets))
    assert np.isnan(masked).sum() > np.isnan(rows).sum()


def test_series_with_missing_entries(rng):
    y = rng.normal(size=(50, 200, 2))
    y[::2, 7, 1] = np.nan
    space = fit_space(y, missing=True)
    assert space.segments == [(2, 200)]
    assert np.array_equal(space.to_valid_rows(y)[0][1, :200], y[1, :, 0])
    assert np.array_equal(space.unflatten(space.to_valid_rows(y)[0]), y, equal_nan=True)


def test_parts_keep_their_names_shapes_and_bounds(rng):
    x = {"rate": rng.uniform(0, 2, 2000), "weights": rng.normal(size=(2000, 2, 3))}
    y = {"u": rng.normal(x["rate"], 0.5), "v": rng.normal(x["weights"][:, 1], 0.1)}
    model = fit(x, y, {"x_units": {"rate": "1/s"}}, bounds={"rate": (0, 2)}, steps=0)
    posterior = model.posterior({"v": torch.tensor([1.0, 0, -1]), "u": 0.0})
    draws = posterior.sample(500, seed=0)
    assert draws["weights"][:, 1].mean(dim=0).tolist() == pytest.approx([1, 0, -1], abs=0.05)
    assert 0 < draws["rate"].min() < 0.02
    assert "rate [1/s]" in str(posterior.summary())
    assert posterior.log_prob({"rate": -0.1, "weights": np.zeros((2, 3))}) == -np.inf
    replicates = model.likelihood({name: part[0] for name, part in x.items()}).sample(200, seed=0)
    assert replicates["v"].mean(axis=0) == pytest.approx(x["weights"][0, 1], abs=0.05)
    with pytest.raises(twistflow.InputError, match="'v'"):
        model.posterior({"u": 0.0})
