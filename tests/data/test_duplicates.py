"""A reseeded generator is detected, and repeats by chance are accepted."""

import numpy as np
import pytest
from conftest import fit

from twistflow.data.duplicates import CallSignature, DuplicateDetector

# ruff: noqa: NPY002


def test_a_reseeded_global_generator_gives_a_warning():
    def simulate(rng):
        np.random.seed(0)
        return (x := rng.normal()), x + np.random.normal()

    with pytest.warns(UserWarning, match="re-seeds"):
        fit(simulate, steps=0, method="conditional")


@pytest.mark.parametrize(
    "probabilities", [[0.5, 0.5], [0.9, 0.1], np.full(3000, 1 / 3000)], ids=len
)
def test_a_discrete_simulator_may_repeat(rng, probabilities):
    duplicates = DuplicateDetector()
    for x in rng.choice(len(probabilities), (100, 100), p=probabilities):
        duplicates.check(CallSignature.from_pairs(x, x % 3, False, ()))
