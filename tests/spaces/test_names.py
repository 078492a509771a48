"""Matching of column names."""

import pytest

from twistflow import InputError
from twistflow.spaces.names import NameIndex


@pytest.mark.parametrize(
    ("labels", "name", "expected_index"),
    [
        (["K", "k"], "k", 1),
        (["rate [1/s]", "rate"], "rate", 1),
        (["Rate", "rate (1/s)"], "rate", 1),
        (["time", " RATE [1/s]"], "rate", 1),
        ([0.5, 1], "1.0", 1),
    ],
)
def test_the_most_exact_match_is_found(labels, name, expected_index):
    assert NameIndex(labels, "y").find(name) == expected_index


def test_an_alias_matches_last():
    index = NameIndex(["runs/x", "X", "runs/y"], "file", aliases=["x", "X", "y"])
    assert (index.find("x"), index.find("y")) == (1, 2)


def test_an_absent_or_ambiguous_name_is_an_error():
    index = NameIndex(["a [m]", "a [s]"], "y")
    with pytest.raises(InputError, match=r"y has no column 'b'; it holds a \[m\], a \[s\]"):
        index.find("b")
    with pytest.raises(InputError, match="more than one column 'a'"):
        index.find("a")
