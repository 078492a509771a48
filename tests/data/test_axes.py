import numpy as np
import pytest

from twistflow.data.axes import choose_y_axes
from twistflow.data.pairs import as_batch, drop_oversized_pairs

COUNT = 600


def choose_axes(x, y, axes=None):
    return choose_y_axes(x, as_batch(y, "y"), y, axes, tests_matrices=True)[0]


def truncate_rows(values, rng, minimum=10):
    return [row[: rng.integers(minimum, len(row) + 1)] for row in values]


def simulate_autoregression(x, noise):
    """The correlation is symmetric about 0, so its average over the pairs shows nothing."""
    for step in range(1, noise.shape[1]):
        noise[:, step] += 0.6 * x * noise[:, step - 1]
    return noise


def simulate_spike(x, noise):
    """The spike's position is uniform, so y alone is exchangeable."""
    noise[np.arange(len(x)), ((x + 1) * 15).astype(int)] += 8
    return noise


@pytest.mark.parametrize(
    ("simulate", "expected"),
    [
        (lambda x, noise: x[:, None] + noise * np.exp(x[:, None]), "s"),
        (lambda x, noise: (noise < x[:, None]).astype(float), "s"),
        (lambda x, noise: noise / noise[::-1], "s"),
        (simulate_autoregression, "t"),
        (simulate_spike, "t"),
        (lambda x, noise: noise + 0.03 * x[:, None] * np.arange(30), "t"),
        (lambda x, noise: noise * np.exp(0.02 * np.arange(30)), "t"),
    ],
)
def test_a_ragged_list_is_a_series_only_if_its_order_matters(simulate, expected, rng):
    x = rng.uniform(-1, 1, COUNT)
    y = truncate_rows(simulate(x, rng.normal(size=(COUNT, 30))), rng, minimum=25)
    assert choose_axes(x, y) == expected
    assert choose_axes(x, y, "s") == "s"


def test_a_matrix_is_read_by_the_axes_along_which_it_is_exchangeable(rng):
    x, noise = rng.normal(size=COUNT), rng.normal(size=(COUNT, 10, 12))
    conditions = noise + x[:, None, None] * np.linspace(0, 1, 10)[:, None]
    assert choose_axes(x, conditions) == "vs"
    assert choose_axes(x, conditions.swapaxes(1, 2)) == "sv"
    assert choose_axes(x, noise + rng.normal(size=(COUNT, 10, 1))) == "ss"
    assert choose_axes(x, noise.cumsum(axis=1).cumsum(axis=2)) is None


def test_the_order_within_groups_is_tested_too(rng):
    x, noise = rng.normal(size=COUNT), rng.normal(size=(COUNT, 2, 12))
    assert choose_axes(x, [truncate_rows(one, rng, 6) for one in noise]) == "ss"
    assert choose_axes(x, [truncate_rows(one, rng, 6) for one in noise.cumsum(axis=2)]) == "st"


def test_parts_of_equal_lengths_stay_paired(rng):
    x, doses = rng.normal(size=COUNT), truncate_rows(rng.normal(size=(COUNT, 20)), rng)
    y = {"dose": doses, "response": [slope * dose for slope, dose in zip(x, doses, strict=True)]}
    assert choose_axes(x, y) == {"dose": "t", "response": "t"}


def test_one_huge_set_does_not_set_the_width_of_every_row(rng):
    y = truncate_rows(rng.normal(size=(2000, 20)), rng)
    y[7] = np.zeros(10_000)
    x, kept, groups, (note,) = drop_oversized_pairs(np.arange(2000), y, np.arange(2000) // 2)
    assert as_batch(kept, "y").shape == (1999, 20)
    assert x.tolist() == [*range(7), *range(8, 2000)]
    assert np.array_equal(groups, x // 2)
    assert "Dropped 1 " in note


def test_a_part_as_long_as_the_groups_has_an_entry_for_each(rng):
    shapes = {"trials": (5, 3), "age": (5,), "site": (2,)}
    y = {name: rng.normal(size=(COUNT, *shape)) for name, shape in shapes.items()}
    assert choose_axes(y["site"], y, {"trials": "ss"}) == {"trials": "ss", "age": "s"}
