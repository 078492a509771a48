"""Time schedules."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from twistflow.flow.schedule import TimeSchedule


@given(st.lists(st.floats(1e-3, 10), min_size=1, max_size=8))
def test_a_schedule_rises_from_0_to_1(widths):
    times = TimeSchedule(tuple(widths), 2.0).compute_time(
        torch.linspace(0, 1, 50, dtype=torch.float64)
    )
    assert (times[0], times[-1]) == (0, 1)
    assert (times.diff() > 0).all()
