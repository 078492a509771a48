"""The pairs that `focus` has so far: the user's, and those of each round."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.stats import ks_2samp
from torch import Tensor

from twistflow.arrays import Array, get_named_parts
from twistflow.data.batches import (
    Padding,
    compute_common_template,
    concatenate_batches,
    flatten_batch,
)
from twistflow.data.pairs import as_batch, build_pairs
from twistflow.data.priors import Prior
from twistflow.errors import InputError
from twistflow.spaces.space import Space
from twistflow.workflows.focusing.prior import FocusPrior

REFERENCE_DRAW_COUNT, MAX_CORRELATED_COLUMNS, FALSE_REJECTION_RATE = 10_000, 16, 1e-3


@dataclass(frozen=True)
class PairBuffer:
    """Flat rows of x (n, D), and a batch of y.

    A pair is accepted if its log acceptance probability is at least its `log_uniform` (n,), so
    thinning is deterministic.
    """

    x: Array
    y: Array
    log_uniform: Array

    @classmethod
    def from_batches(cls, x: Array, y: Array, rng: np.random.Generator) -> Self:
        return cls(flatten_batch(x).astype(float), y, -rng.exponential(size=len(x)))

    @classmethod
    def from_user_pairs(
        cls, pairs: Any, prior: FocusPrior, y_space: Space, rng: np.random.Generator
    ) -> Self:
        """Return the user's (x, y), less the pairs that failed or lie outside the prior."""
        if not isinstance(pairs, tuple | list) or len(pairs) != 2:
            raise InputError("pairs must be a tuple (x, y).")
        usable = build_pairs(pairs[0], pairs[1], (prior.space, y_space))
        usable = usable[prior.log_prob(usable.x).isfinite().numpy()]
        if not len(usable):
            raise InputError("No x of the given pairs lies within the prior.")
        return cls.from_batches(usable.x, as_batch(y_space.unflatten(usable.y), "y"), rng)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.x[index], self.y[index], self.log_uniform[index])

    def concatenate(self, other: Self, padding: Padding) -> Self:
        batches = [self.y, other.y]
        return type(self)(
            np.concatenate([self.x, other.x]),
            concatenate_batches(batches, compute_common_template(batches, "y", padding)),
            np.concatenate([self.log_uniform, other.log_uniform]),
        )

    def select(self, log_acceptance: Tensor, min_count: int = 0) -> Self:
        """Return the accepted pairs, and the most nearly accepted ones up to `min_count` in all."""
        margins = log_acceptance.numpy() - self.log_uniform
        is_accepted = margins >= 0
        is_accepted[np.argsort(-margins)[:min_count]] = True
        return self[is_accepted]

    def to_fit_arguments(self, prior: Prior) -> tuple[Any, Any]:
        """Return (x, y) as `fit` takes them."""
        return prior.unflatten(self.x), get_named_parts(self.y) or self.y

    def is_from_prior(self, prior: FocusPrior, rng: np.random.Generator) -> bool:
        """Return whether x passes KS tests against the prior, in marginals, density and ranks."""
        rows = np.vstack([self.x, prior.source.sample(REFERENCE_DRAW_COUNT, rng)])
        ranks = rows.argsort(axis=0).argsort(axis=0) - len(rows) / 2
        ranks = ranks[:, ~prior.source.discrete][:, :MAX_CORRELATED_COLUMNS]
        first, second = np.triu_indices(ranks.shape[1], 1)
        log_densities = prior.log_prob(rows).float().numpy()  # so that a constant density ties
        statistics = np.column_stack([rows, log_densities, ranks[:, first] * ranks[:, second]])
        test = ks_2samp(statistics[: len(self)], statistics[len(self) :], method="asymp")
        return bool(test.pvalue.min() > FALSE_REJECTION_RATE / statistics.shape[1])
