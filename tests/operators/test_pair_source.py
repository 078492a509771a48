"""Fresh pairs through an operator."""

import numpy as np
import pytest
from operator_helpers import build_physics, make_patches

from twistflow.data.pairs import Pairs
from twistflow.data.sources import MemorySource
from twistflow.data.symmetries import Symmetries
from twistflow.operators.pair_source import OperatorPairSource


def test_only_the_symmetries_of_the_images_are_used(rng):
    x = make_patches(rng, 600) + np.linspace(0, 3, 8)[:, None]
    rows = x.reshape(600, -1)
    assert Symmetries.infer(rows[100:], rows[:100], (1, 8, 8)).orientations == (
        ((0, 1), ()),
        ((0, 1), (1,)),
    )


def test_a_batch_depends_only_on_the_step_and_has_fresh_noise(rng):
    x = make_patches(rng, 20)
    physics, x_rows, y_rows = build_physics(lambda x: 2 * x, x, 2 * x, 0.1)
    pairs = MemorySource(Pairs(x_rows, y_rows, np.arange(20)), seed=0)
    source = OperatorPairSource(physics, Symmetries((1, 8, 8)), pairs)
    first, other, repeated = (source.get_batch(step, 50) for step in (3, 4, 3))
    assert np.array_equal(first.y, repeated.y)
    assert np.array_equal(first.x, x_rows[first.groups])
    first_noise, other_noise = ((batch.y - 2 * batch.x).ravel() for batch in (first, other))
    assert first_noise.std() == pytest.approx(0.1, rel=0.05)
    assert abs(np.corrcoef(first_noise, other_noise)[0, 1]) < 0.06
