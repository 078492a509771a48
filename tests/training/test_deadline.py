"""The limits on a stage's work."""

import pytest

from twistflow.training.deadline import MIN_PAIR_COUNT, Budget, Deadline


@pytest.mark.parametrize(
    ("seconds", "pair_size", "expected"),
    [
        (None, 1, 50_000),
        (None, 100, 10_000),  # few steps alone discard no pairs
        (5, 1, 50_000),
        (5, 100, 1250),
        (5, 10_000, MIN_PAIR_COUNT),
    ],
)
def test_only_a_deadline_scales_the_value_count(seconds, pair_size, expected):
    budget = Budget(step_scale=0.25, deadline=Deadline.from_seconds(seconds))
    assert budget.limit_pairs(pair_size, 50_000, 10**6) == expected
