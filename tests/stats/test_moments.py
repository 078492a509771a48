"""Running moments."""

import numpy as np
import pytest

from twistflow.stats.moments import RunningMoments


def test_moments_are_accurate_with_a_large_offset(rng):
    values, moments = (
        1e9 + rng.normal(size=(50, 3)) + 1j * rng.normal(size=(50, 3)),
        RunningMoments(),
    )
    for block in np.split(values, [1, 20]):
        moments.add(block)
    assert moments.mean - 1e9 == pytest.approx(values.mean(axis=0) - 1e9, abs=1e-5)
    assert moments.sd == pytest.approx(values.std(axis=0, ddof=1))
