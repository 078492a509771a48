"""Data frames of any library are read by their labels."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from conftest import fit
from scipy.optimize import Bounds

import twistflow
from twistflow import InputError


def make_data_array(columns):
    return xr.DataArray(list(columns.values()), {"name": list(columns)}, ("name", "pair"))


TABLES = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": pl.DataFrame,
    "lazy": pl.LazyFrame,
    "pyarrow": pa.table,
    "xarray": lambda columns: make_data_array(columns).T,
    "dataset": lambda columns: make_data_array(columns).to_dataset("name"),
    "dict": dict,
    "records": lambda columns: pd.DataFrame(columns).to_dict("records"),
}


def sample_draws(model, y):
    return model.posterior(y).sample(3, seed=0)


@pytest.fixture
def pairs(rng):
    x = rng.normal([0, 10], 1, (300, 2))
    return x, rng.normal(x, 0.1)


@pytest.mark.parametrize("table", [*TABLES.values(), make_data_array], ids=[*TABLES, "transposed"])
def test_observations_are_matched_by_name(linear_model, table):
    given = table({"v": [-1.0, 0.2], "w": [5.0, 5.0], "u": [0.4, 0.1]})
    assert np.array_equal(
        sample_draws(linear_model, given), sample_draws(linear_model, [[0.4, -1], [0.1, 0.2]])
    )
    with pytest.raises(InputError, match="no column 'u'"):
        sample_draws(linear_model, table({"v": [-1.0], "w": [5.0]}))


@pytest.mark.parametrize("kind", ["pandas", "polars", "pyarrow", "xarray"])
def test_names_select_the_columns_of_pairs(pairs, kind):
    x, y = (TABLES[kind](dict(zip("ab", side.T, strict=True))) for side in pairs)
    model = fit(x, y, {"x_names": ["b", "a"]}, steps=0)
    summary = model.posterior({"b": 10.5, "a": -1}).summary()
    assert (summary["a"]["mean"], summary["b"]["mean"]) == pytest.approx((-1, 10.5), abs=0.05)
    with pytest.raises(InputError, match="no column 'c'"):
        fit(x, y, {"x_names": ["b", "c"]})


@pytest.mark.parametrize("labels", [[0, 1], [1, 0], [0.5, 2], [450, 550]])
def test_numeric_labels_are_names_too(pairs, labels):
    y = pd.DataFrame(pairs[1], columns=labels)
    model = fit(pairs[0], y, steps=0)
    assert np.array_equal(sample_draws(model, y.iloc[:2, ::-1]), sample_draws(model, pairs[1][:2]))
    assert np.array_equal(sample_draws(model, y.iloc[0, ::-1]), sample_draws(model, pairs[1][0]))


def test_tables_of_trials_are_matched_by_name(rng):
    x = rng.normal(size=100)
    sets = [rng.normal([one, 9], 1, (rng.integers(2, 6), 2)) for one in x]
    tables = [pd.DataFrame(one, columns=["a", "b"]) for one in sets]
    tables[1::2] = [table[["b", "a"]] for table in tables[1::2]]
    plain, named = (fit(x, y, steps=0) for y in (sets, tables))
    assert np.array_equal(sample_draws(named, tables[:4]), sample_draws(plain, sets[:4]))
    assert np.array_equal(
        sample_draws(named, tables[1].to_dict("list")), sample_draws(plain, sets[1])
    )


def test_rows_in_different_orders_are_rejected(pairs):
    x, y = map(pd.DataFrame, pairs)
    model = fit(x, y.set_axis(range(1000, 1300)), steps=0)
    for call in (
        lambda: fit(x, y[::-1]),
        lambda: fit({"a": x[0], "b": x[1][::-1]}, pairs[1]),
        lambda: fit(x, y, groups=(x[0] > 0)[::-1]),
        lambda: twistflow.check(model, x, y[::-1]),
    ):
        with pytest.raises(InputError, match="same index in different orders"):
            call()


def test_na_is_a_missing_value(pairs):
    y = pd.DataFrame(pairs[1]).convert_dtypes()
    y.iloc[:3, 0] = pd.NA
    with pytest.warns(UserWarning, match="Dropped 3 of 300"):
        fit(pairs[0], y, steps=0)
    model = fit(pairs[0], y.set_axis(["u", "v"], axis=1), {"missing": True}, steps=0)
    assert np.array_equal(
        sample_draws(model, {"u": pd.NA, "v": 10}), sample_draws(model, [np.nan, 10])
    )


def test_sample_accepts_a_shape(linear_model):
    posterior = linear_model.posterior(np.zeros((4, 2)))
    draws = posterior.sample(10, seed=0)
    assert np.array_equal(posterior.sample((2, 5), seed=0), draws.reshape(4, 2, 5, 3))
    assert posterior.sample(()).shape == (4, 3)


def test_bounds_accept_every_format(rng):
    x = rng.uniform([0, -2], [1, 5], (100, 2))
    for bounds in (
        [(0, 1), (-2, 5)],
        ([0, -2], [1, 5]),
        {"x2": (-2, 5), 0: (0, 1)},
        Bounds([0, -2], [1, 5]),
    ):
        assert fit(x, x, bounds=bounds, steps=0).x.limits.tolist() == [[0, -2], [1, 5]]
    with pytest.raises(InputError, match=r"ambiguous.*\{'x1': \(0.0, 1.0\), 'x2': \(2.0, 9.0\)\}"):
        fit(x + np.array([0, 4]), x, bounds=[(0, 1), (2, 9)])
    with pytest.raises(InputError, match="names 'rate', but x has x1, x2"):
        fit(x, x, bounds={"rate": (0, 1)})


def test_heading_may_include_the_models_unit(linear_model):
    x, y = np.array([[0.1, 0.2, 0.3]]), np.zeros(2)
    posterior = linear_model.posterior(y)
    frame = pd.DataFrame(x[:, ::-1], columns=["c", "b (s)", "a [m]"])
    assert posterior.log_prob(frame) == pytest.approx(posterior.log_prob(x))
    with pytest.raises(twistflow.InputError, match="gives 'a' in km, but the model takes m"):
        posterior.log_prob(frame.rename(columns={"a [m]": "a [km]"}))
