"""The posterior predictive test of one observation."""

from dataclasses import dataclass

import numpy as np

from twistflow.arrays import Array
from twistflow.diagnostics.replication.comparison import (
    Comparison,
    find_fixed_entries,
    is_integer_valued,
)
from twistflow.diagnostics.replication.comparisons import create_comparisons
from twistflow.diagnostics.replication.discrepancies import Discrepancy, run_monte_carlo_test
from twistflow.diagnostics.replication.replicators import Replicator
from twistflow.errors import InputError
from twistflow.posterior.model import Model
from twistflow.spaces.space import Space

MIN_VALID_COUNT = 99
JITTER_SD = 2e-4  # in y's model units
LEARNED_TOLERANCE = 0.2  # the error allowed in a learned likelihood's mean, in noise sds


@dataclass(frozen=True)
class PredictiveTest:
    """The flat replicates `y` (R, M), the draws `x` (R, D) behind them, and the test's result."""

    x: Array
    y: Array
    comparisons: list[Comparison]
    tail_probability: float
    discrepancies: list[Discrepancy]


def run_predictive_test(
    model: Model,
    replicator: Replicator,
    observed: Array,
    draws: Array,
    replicate_count: int,
    rng: np.random.Generator,
) -> PredictiveTest:
    """Test the flat row `observed` against replicates, two from each of the flat `draws`."""
    x = draws[np.arange(replicate_count) // 2 % len(draws)]
    y = replicator.simulate(x, observed[None].repeat(replicate_count, axis=0), rng)
    is_valid = ~model.y.find_invalid(y).any(axis=1)
    x, y = x[is_valid], y[is_valid]
    if len(y) < MIN_VALID_COUNT:
        raise InputError(
            f"Only {len(y)} of {replicate_count:,} replicates from the {replicator.source} are "
            f"finite, and the test needs {MIN_VALID_COUNT}."
        )
    tolerance = LEARNED_TOLERANCE if replicator.is_learned else 0.0
    jittered = _add_jitter(model.y, observed, y, rng)
    comparisons = create_comparisons(model.y, *jittered, model.x.encode(x), tolerance)
    tail_probability, discrepancies = run_monte_carlo_test(
        batch
        for part in comparisons
        if not part.is_fixed.all()
        for batch in part.compute_statistics()
    )
    return PredictiveTest(x, y, comparisons, tail_probability, discrepancies)


def _add_jitter(
    space: Space, observed: Array, replicates: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return both with slight noise, so that a noiseless y does not fail on rounding errors."""
    if space.trial_width:
        return observed, replicates
    encoded = space.encode(observed[None])
    sd = np.abs(space.decode(encoded + JITTER_SD) - space.decode(encoded))
    rows = np.concatenate([observed[None], replicates]).astype(space.dtype)
    is_continuous = ~is_integer_valued(rows) & ~find_fixed_entries(rows)
    rows += np.where(is_continuous, sd, 0) * rng.standard_normal(rows.shape, np.float32)
    return rows[0], rows[1:]
