"""Inputs that break tools of this kind."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import SMALL_MLP, fit, fit_flow, scalar_pairs

import twistflow
from twistflow import InputError
from twistflow.stats.ensemble import compute_coverage


def test_distant_observations_get_their_own_draws():
    draws = fit(*scalar_pairs(2000, 0.1), steps=0).posterior([-2.0, 2.0]).sample(3000, seed=0)
    assert draws.mean(axis=1) == pytest.approx([-1.98, 1.98], abs=0.03)


@pytest.mark.parametrize(("shift", "scale"), [(1e9, 1), (0, 1e-12)])
def test_draws_shift_and_scale_with_x(shift, scale):
    x, y = scalar_pairs(1000)
    plain, transformed = (
        fit(side, y, steps=8).posterior(0.5).sample(50, seed=0) for side in (x, shift + scale * x)
    )
    assert (transformed - shift) / scale == pytest.approx(plain, abs=1e-3)


def test_a_log_normal_y_is_as_accurate_as_a_normal_one():
    x, y = scalar_pairs(5000)
    draws = fit(x, np.exp(4 * y), steps=0).posterior(np.exp([-4.0, 6.0])).sample(4000, seed=0)
    assert draws.mean(axis=1) == pytest.approx([-0.8, 1.2], abs=0.05)
    assert draws.std(axis=1) == pytest.approx(0.447, rel=0.06)


def test_a_few_huge_outliers_in_y_do_no_harm():
    x, y = scalar_pairs(5000)
    y[:5] = 1e8
    draws = fit_flow(x, y, steps=400).posterior([-1.0, 1.0]).sample(4000, seed=0)
    assert draws.mean(axis=1) == pytest.approx([-0.8, 0.8], abs=0.07)
    assert draws.std(axis=1) == pytest.approx(0.447, rel=0.1)


def test_counts_are_as_accurate(rng):
    x = rng.normal(3, 2, 10_000)
    draws = (
        fit_flow(x, rng.poisson(np.exp(x)), SMALL_MLP, steps=600)
        .posterior([100, 1000])
        .sample(4000, seed=0)
    )
    assert draws.mean(axis=1) == pytest.approx(np.log([100, 1000]), abs=0.015)
    assert draws.std(axis=1) == pytest.approx([0.1, 0.0316], rel=0.12)


def test_rates_over_six_decades(rng):
    logs = rng.uniform(-3, 3, 5000)
    model = fit(10**logs, rng.normal(logs, 0.1), bounds=(0, np.inf), steps=100)
    draws = np.log10(model.posterior(np.arange(-2.5, 3)).sample(2000, seed=0))
    assert draws.mean(axis=1) == pytest.approx(np.arange(-2.5, 3), abs=0.03)
    assert draws.std(axis=1) == pytest.approx(0.1, rel=0.15)


def test_x_exactly_on_a_bound_and_y_far_outside(rng):
    x = rng.uniform(-0.1, 1.1, 2000).clip(0, 1)
    model = fit(x, rng.normal(x, 0.1), bounds=(0, 1), steps=40)
    assert np.isfinite(model.posterior(0.0).log_prob([0.0, 0.1])).all()
    with pytest.warns(twistflow.UnfamiliarObservationWarning):
        draws = model.posterior([1e3, -1e30]).sample(200, seed=0)
    assert 0 <= draws.min() <= draws.max() <= 1


def test_columns_are_matched_by_name(linear_model):
    table = pd.DataFrame({"V ": [-1.0], "note": ["text"], "u": [0.4]})
    assert np.array_equal(
        *(linear_model.posterior(y).sample(3, seed=0) for y in (table, [[0.4, -1.0]]))
    )


def test_ties_are_broken_at_random(rng):
    values = torch.from_numpy(rng.standard_normal((4000, 20, 1)).clip(min=0.5))
    assert compute_coverage(values[:, 1:], values[:, 0]).mean() == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize("count", [8, 19, 64])
def test_coverage_from_few_draws_is_unbiased(rng, count):
    values = torch.from_numpy(rng.standard_normal((8000, count + 1, 1)))
    assert compute_coverage(values[:, 1:], values[:, 0]).mean() == pytest.approx(0.9, abs=0.01)


def test_failed_pairs_are_dropped_and_counted():
    x, y = scalar_pairs(500)
    x[:3], y[3:7] = np.nan, np.inf
    with pytest.warns(UserWarning, match="Dropped 7 of 500"):
        model = fit(x, y, steps=0)
    with pytest.warns(UserWarning, match="Dropped 7 of 500"):
        assert twistflow.check(model, -x, -y, draws=9).dropped == model.history.dropped_count == 7


def test_constant_columns():
    x, y = scalar_pairs(1000)
    model = fit(np.column_stack([x, 0 * x + 7.3]), np.column_stack([0 * y, y]), steps=20)
    draws = model.posterior([0, 1.0]).sample(2000, seed=0)
    assert (draws[:, 1] == 7.3).all()
    assert draws[:, 0].mean() == pytest.approx(0.8, abs=0.08)
    with pytest.warns(twistflow.UnfamiliarObservationWarning):
        model.posterior([3, 1.0])


def test_scalars_keep_both_peaks(rng):
    x = rng.standard_normal(5000)
    draws = (
        fit_flow(x, rng.normal(x**2, 0.1), SMALL_MLP, steps=500).posterior(1.0).sample(4000, seed=0)
    )
    assert draws.shape == (4000,)
    assert [np.mean(np.abs(draws - peak) < 0.2) for peak in (-1, 1)] == pytest.approx(
        [0.5, 0.5], abs=0.07
    )


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (np.ones(50) * 1j, np.ones(50), {}, "complex"),
        (np.ones(50), np.ones(49), {}, r"\(50,\).*\(49,\)"),
        (np.ones(5), np.ones(5), {}, "at least 20.*has 5"),
        (np.ones(50), np.full(50, np.nan), {}, "All 50"),
        (np.arange(50), np.ones(50), {"bounds": (0, 9)}, "0 to 49"),
        (np.arange(50), np.ones(50), {"method": "best"}, "method must be one of"),
        (np.arange(50), np.arange(50), {"operator": lambda x: -9 * x}, "does not explain y"),
        (np.ones(50), np.ones(50), {"groups": np.ones(50)}, "single label"),
        (np.ones(50), np.ones(50), {"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_pairs_get_a_clear_error(x, y, options, message):
    with pytest.raises(InputError, match=message):
        fit(x, y, **options)


@pytest.mark.parametrize(
    ("y", "message"),
    [([[0, 0], [1, np.nan]], "row 1, column 1 'v'"), ([1, 2, 3], r"\(3,\).*\(2,\)")],
)
def test_a_bad_observation_gets_a_clear_error(linear_model, y, message):
    with pytest.raises(InputError, match=message):
        linear_model.posterior(y)


@pytest.mark.usefixtures("short_stages")
def test_every_kind_of_array_gives_the_same_model(rng):
    x = rng.integers(0, 200, (300, 2))
    y = x + rng.integers(0, 50, x.shape)

    def make_strided_view(values):
        view = np.repeat(values, 2, axis=0)[::-1].astype(float)[::-2]
        view.flags.writeable = False
        return view

    kinds = (
        lambda a: a.astype(float),
        lambda a: a.astype(np.uint8),
        make_strided_view,
        pd.DataFrame,
        torch.tensor,
    )
    first, *others = (
        fit(kind(x), kind(y), steps=4).posterior(y[0]).sample(5, seed=0) for kind in kinds
    )
    for draws in others:
        assert draws == pytest.approx(first, rel=1e-6)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_log_prob_without_gradients_and_outside_bounds(rng, mode, tmp_path):
    x = rng.random(500)
    with mode():
        fit(x, rng.normal(x, 0.2), bounds=(0, 1), steps=4).save(tmp_path / "model")
        model = twistflow.load(tmp_path / "model", device="cpu")
        model.posterior(0.5).sample(1)
        inside, outside = model.posterior(0.5).log_prob([0.5, 1.5])
    assert inside == pytest.approx(model.posterior(0.5).log_prob(0.5))
    assert outside == -np.inf


def test_a_diverging_loss_leaves_the_last_good_model():
    with pytest.raises(twistflow.DivergedError, match="diverged") as caught:
        fit_flow(*scalar_pairs(500), {"learning_rate": 1e20}, steps=100)
    draws = caught.value.model.posterior(1.0).sample(4000, seed=0)
    assert (draws.mean(), draws.std()) == pytest.approx((0.8, 0.447), abs=0.08)


def test_a_diverging_solve_is_an_error():
    model = fit_flow(*scalar_pairs(500), steps=0)
    model.network.x_network.last.bias.fill_(3e38)
    with pytest.raises(twistflow.DivergedError, match="solve diverged"):
        model.posterior(0.0).sample(10)


def test_groups_are_never_split(rng):
    """Each x is repeated, so a split within a group would hold out pairs that were trained on."""
    from twistflow.data.pairs import Pairs, split_pairs

    groups = rng.integers(12, size=300)
    training, held_out = split_pairs(Pairs(groups, groups, groups), 50, rng)
    assert len(training) + len(held_out) == 300
    assert not set(training.groups) & set(held_out.groups)
