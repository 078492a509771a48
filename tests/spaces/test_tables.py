"""Rows, structs, lazy frames and list columns are read by name."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from conftest import fit

from twistflow import InputError
from twistflow.spaces.build import create_space

COLUMNS = {"v": [-1.0, 0.2], "u": [0.4, 0.1]}
EXPECTED = [[0.4, -1.0], [0.1, 0.2]]
CONVERSIONS = {
    "pyarrow from pandas": lambda frame: pa.Table.from_pandas(frame),
    "pyarrow batch": lambda frame: pa.RecordBatch.from_pandas(frame),
    "pyarrow struct": lambda frame: pa.array(frame.to_dict("records")),
    "polars struct": lambda frame: pl.DataFrame(frame.to_dict("list")).to_struct(),
    "polars lazy": lambda frame: pl.LazyFrame(frame.to_dict("list")),
    "itertuples": lambda frame: list(frame.itertuples()),
}


@pytest.fixture
def space():
    return create_space("y", np.zeros((1, 2)), names=["u", "v"])


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_batch_is_read_by_name(space, convert):
    assert space.to_array(convert(pd.DataFrame(COLUMNS, index=[7, 3]))).tolist() == EXPECTED


def test_a_row_is_read_by_name(space):
    frame = pd.DataFrame(COLUMNS, index=[7, 3])
    struct = pa.array(frame.to_dict("records"))[0]
    for row in (next(frame.itertuples()), next(frame.itertuples(index=False)), struct):
        assert space.to_array(row).tolist() == EXPECTED[0]
    with pytest.raises(InputError, match="no column 'u'"):
        space.to_array(next(frame.rename(columns={"u": "w"}).itertuples()))


def test_the_index_of_a_row_is_no_variable():
    row = next(pd.DataFrame(EXPECTED, index=[7, 3]).itertuples())
    assert create_space("y", np.zeros((1, 2))).to_array(row).tolist() == EXPECTED[0]


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_fit_takes_the_names_and_no_index(rng, convert):
    x = pd.DataFrame(rng.normal([0, 10], 1, (30, 2)), rng.permutation(30), ["a", "b"])
    model = fit(convert(x), rng.normal(x, 0.1), steps=0)
    assert model.x.names == ("a", "b")
    assert model.x.offset.tolist() == pytest.approx(x.mean().tolist(), abs=0.02)


@pytest.mark.parametrize("create_frame", [pl.DataFrame, pa.table, pd.DataFrame])
def test_list_columns_are_parts(rng, create_frame):
    x = rng.normal(size=30)
    y = {"curve": rng.normal(x[:, None], 1, (30, 3)), "dose": rng.random(30)}
    frame = create_frame({name: values.tolist() for name, values in y.items()})
    model = fit(x, frame, steps=0)
    assert {name: part.shape for name, part in model.y.parts.items()} == {"curve": (3,), "dose": ()}
    assert np.array_equal(model.y.to_rows(frame)[0], np.column_stack([y["curve"], y["dose"]]))


def test_a_list_series_is_a_batch(space):
    assert space.to_array(pl.Series(EXPECTED)).tolist() == EXPECTED
    trials = create_space("y", np.zeros((1, 2)), axes="s")
    padded = trials.to_array(pl.Series([[1.0], [2.0, 3.0]]))
    assert np.array_equal(padded, [[1, np.nan], [2, 3]], equal_nan=True)
