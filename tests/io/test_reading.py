"""Selection and alignment of pairs and observations."""

import h5py
import numpy as np
import pandas as pd
import pytest

from twistflow import InputError
from twistflow.io.images.format import ImageFormat
from twistflow.io.pairs_file import Description, write_pairs
from twistflow.io.reading import ColumnSelection, read_observations, read_pairs
from twistflow.spaces.build import create_space

X, Y = np.array([[1.5, -2.0], [0.25, 3.0], [7.0, 1e-3]]), np.array([[0.5], [1.25], [-4.0]])


def test_empty_rows_keep_two_tables_aligned(tmp_path):
    (tmp_path / "x.csv").write_text("a\n1\n\n3\n4\n5\n")
    (tmp_path / "y.csv").write_text("b\n1\n2\n3\n\n5\n")
    data = read_pairs([tmp_path / "x.csv", tmp_path / "y.csv"])
    assert np.array_equal((data.y - data.x).ravel(), [0, np.nan, 0, np.nan, 0], equal_nan=True)


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_workbook_and_parquet_columns_are_selected_by_name(tmp_path, name):
    table = pd.DataFrame({"site": list("pqp"), "c": Y[:, 0], "a [m]": X[:, 0], "b": X[:, 1]})
    if name == "t.parquet":
        table.to_parquet(tmp_path / name)
    else:
        with pd.ExcelWriter(tmp_path / name) as book:
            pd.DataFrame({"Notes": ["none"]}).to_excel(book, sheet_name="About")
            table.to_excel(book, sheet_name="Runs", startrow=2, startcol=1)
    data = read_pairs([tmp_path / name], ColumnSelection(["a", "b"], ["c"], "site"))
    assert np.array_equal(np.column_stack([data.x, data.y]), np.hstack([X, Y]))
    assert (list(data.groups), data.description.labels["x_units"]) == (list("pqp"), ["m", ""])


def write_table(table, path):
    if path.suffix == ".npy":
        np.save(path, table.to_records(index=False))
    else:
        (table.to_csv if path.suffix == ".csv" else table.to_parquet)(path)
    return path


@pytest.mark.parametrize("suffix", ["csv", "parquet", "npy"])
def test_each_side_may_be_a_table_of_its_own(tmp_path, suffix):
    """A column named x is only one of the variables, and pandas' index is none."""
    x = pd.DataFrame({"x": X[:, 0], "site": [4, 4, 9], "z [m]": X[:, 1]}, index=[7, 3, 5])
    y = pd.DataFrame({"c": Y[:, 0], "d": -Y[:, 0]}, index=x.index)
    paths = [write_table(x, tmp_path / f"x.{suffix}"), write_table(y, tmp_path / f"y.{suffix}")]
    data = read_pairs(paths, ColumnSelection(groups="site"))
    assert np.array_equal(np.hstack([data.x, data.y]), np.hstack([X, Y, -Y]))
    labels = data.description.labels
    assert (labels["x_names"], labels["x_units"]) == (["x", "z"], ["", "m"])
    assert list(map(int, data.groups)) == [4, 4, 9]
    spaces = create_space("x", X, names=["z", "x"]), create_space("y", np.hstack([Y, Y]))
    with pytest.warns(UserWarning, match="first 2 of 3"):
        data = read_pairs(paths, spaces=spaces, max_pair_count=2)
    assert np.array_equal(np.hstack([data.x, data.y]), np.hstack([X[:, ::-1], Y, -Y])[:2])


def test_parquet_sides_with_numbered_and_list_columns(tmp_path):
    pd.DataFrame(X).to_parquet(tmp_path / "x.parquet")
    pd.DataFrame({"curve": list(X), "dose": Y[:, 0]}).to_parquet(tmp_path / "y.parquet")
    data = read_pairs([tmp_path / "x.parquet", tmp_path / "y.parquet"])
    assert np.array_equal(data.x, X)
    assert np.array_equal(np.column_stack([data.y["curve"], data.y["dose"]]), np.hstack([X, Y]))
    assert not data.description.labels


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_observation_must_have_the_models_unit(tmp_path, suffix):
    space = create_space("y", X, names=["a", "b"], units=["m", ""])
    path = write_table(pd.DataFrame(X, columns=["b", "a [km]"]), tmp_path / f"y.{suffix}")
    with pytest.raises(InputError, match="gives 'a' in km"):
        read_observations(path, space, ColumnSelection(), ImageFormat())


def test_operator_pairs_may_omit_the_measurement(tmp_path):
    np.savez(path := tmp_path / "p.npz", x=X, mask=Y, noisy=Y)
    data = read_pairs([path], ColumnSelection(y=["mask"]), settings={"mask": None})
    assert np.array_equal(np.hstack([data.x, data.y["mask"]]), np.hstack([X, Y]))
    assert read_pairs([path], settings={}).y is None
    spaces = create_space("x", X), create_space("y", Y)
    with pytest.raises(InputError, match="no array 'y'"):  # it might be 'noisy'
        read_pairs([path], spaces=spaces, settings={})


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_text_columns_are_skipped_with_a_warning(tmp_path, suffix):
    table = pd.DataFrame({"day": pd.date_range("2024-03-14", periods=3), "a": X[:, 0]})
    path = write_table(table.assign(remark=[None, "ok", "ok"], b=X[:, 1]), tmp_path / f"x.{suffix}")
    with pytest.warns(UserWarning, match="skipped the text columns day, remark"):
        assert np.array_equal(read_pairs([path, path]).x, X)


def test_sole_list_column_needs_no_name(tmp_path):
    pd.DataFrame({"measured": list(X)}).to_parquet(path := tmp_path / "y.parquet")
    space = create_space("y", X, names=["u", "v"])
    assert np.array_equal(
        read_observations(path, space, ColumnSelection(), ImageFormat()).values, X
    )


def test_channels_of_a_curve_may_be_separate_arrays(tmp_path):
    np.savez(path := tmp_path / "y.npz", v=X[:, 1], u=X[:, 0])
    space = create_space("y", X.T[None], "ct", ["u", "v"])
    observed = read_observations(path, space, ColumnSelection(), ImageFormat())
    assert np.array_equal(space.to_array(observed.values), X.T)


def test_pairs_stay_on_disk_unless_they_need_reordering(tmp_path):
    description = Description({"x_names": ["a", "b"], "y_names": ["v", "u"]})
    write_pairs(path := tmp_path / "p.h5", [{"x": X, "y": X}], 3, description)
    spaces = create_space("x", X, names=["a", "b"]), create_space("y", X, names=["u", "v"])
    data = read_pairs([path], spaces=spaces)
    assert isinstance(data.x, h5py.Dataset)
    assert np.array_equal(data.y, X[:, ::-1])
