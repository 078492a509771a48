import numpy as np
import pandas as pd
import pytest

from twistflow import InputError
from twistflow.data.pairs import as_batch
from twistflow.spaces.build import create_space


def create_y_space(y, axes):
    return create_space("y", as_batch(y, "y"), axes, given=y)


def simulate_groups(sizes, rng):
    return [[rng.normal(size=(size, 2)) for size in own] for own in sizes]


def test_a_row_is_as_wide_as_its_records_and_keeps_its_groups(rng):
    y = simulate_groups([[1, 3, 2], [500, *[1] * 50]], rng)
    space = create_y_space(y, "stc")
    rows, batch_shape = space.to_valid_rows(y)
    assert (batch_shape, rows.shape) == ((2,), (2, 2 * (550 + 50)))
    assert space.count_trials(rows).tolist() == [3, 51]
    padded = space.unflatten(rows)
    for observation, groups in zip(padded, y, strict=True):
        for own, group in zip(observation, groups, strict=False):
            assert np.array_equal(own[: len(group)], group)
            assert np.isnan(own[len(group) :]).all()
    assert np.array_equal(space.to_rows(padded)[0], rows, equal_nan=True)
    assert np.array_equal(space.to_rows(y[0])[0], rows[:1], equal_nan=True)


def test_the_columns_of_each_groups_table_are_matched_by_name(rng):
    y = simulate_groups([[1, 3], [2, 2]], rng)
    tables = [[pd.DataFrame(group, columns=["day", "level"]) for group in own] for own in y]
    space = create_y_space(tables, "stc")
    swapped = [table[["level", "day"]] for table in tables[0]]
    assert np.array_equal(space.to_rows(swapped)[0], space.to_rows(y[0])[0], equal_nan=True)


def test_training_removes_the_same_groups_and_records_from_every_part(rng):
    values = 10.0 * np.arange(5)[:, None] + np.zeros((200, 5, 4))
    y = {"time": values, "level": -values, "age": values[..., 0]}
    space = create_y_space(y, {"time": "st", "level": "st", "age": "s"})
    masked = space.apply_random_mask(space.to_rows(y)[0], rng)
    assert not space.find_invalid(masked).any()
    parts = space.unflatten(masked)
    assert np.array_equal(parts["time"], -parts["level"], equal_nan=True)
    assert np.array_equal(parts["time"][..., 0], parts["age"], equal_nan=True)
    assert set(np.isfinite(parts["age"]).sum(axis=1)) == {1, 2, 3, 4, 5}
    assert set(np.isfinite(parts["time"][:, 0]).sum(axis=1)) == {1, 2, 3, 4}


def test_malformed_groups_and_series_are_refused(rng):
    y = {"visits": simulate_groups([[1, 3], [2, 2, 1]], rng), "age": [[1, 2], [3, 4, 5]]}
    space = create_y_space(y, {"visits": "stc", "age": "s"})
    visits = y["visits"][0]
    with pytest.raises(InputError, match="one entry for each group"):
        space.to_valid_rows({"visits": visits, "age": [1, 2, 3]})
    with pytest.raises(InputError, match=r"list of groups.*\(records, 2\)"):
        space.to_valid_rows({"visits": [np.ones((2, 3))], "age": [1]})
    with pytest.raises(InputError, match="no record"):
        space.to_valid_rows({"visits": [visits[0], []], "age": [1, 2]})
    visits[1][1] = np.nan
    with pytest.raises(InputError, match="NaN before its end"):
        space.to_valid_rows({"visits": visits, "age": [1, 2]})
    with pytest.raises(InputError, match=r"of step 1.*missing=True"):
        create_y_space([[1, 2], [1, 2, 3]], "t").to_valid_rows([1, np.nan, 2])
