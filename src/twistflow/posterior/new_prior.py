"""A user's prior as a density of a model's x, and the check that training pairs cover it."""

import itertools
import math
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.data.priors import Prior
from twistflow.devices import create_generator
from twistflow.errors import InputError
from twistflow.likelihood.protocol import LikelihoodModel
from twistflow.posterior.samplers.rejection import RowDistribution
from twistflow.spaces.space import Space

PRIOR_DRAW_COUNT, MIN_DRAW_COUNT = 20_000, 200
POSTERIOR_DRAW_COUNT = 1000
MAX_UNCOVERED_FRACTION = 0.01
MAX_RANK_OFFSET = 0.2  # as a fraction of the draws; see `_extrapolate_column`
WRAPPED_TAIL_MASS = 1e-4  # that is ignored on each side when a prior is wrapped around a circle
MAX_IMAGE_COUNT = 4096


class NewPrior:
    """The prior of `model.posterior(y, prior=...)` or `model.pool(ys, prior=...)`.

    The training pairs cover the points at which their density is higher than at all but two of
    them. A prior may extend beyond those, provided that the posterior does not.

    Args:
        distribution: What `Prior.from_distribution` accepts.
        space: The model's space of x.
        likelihood: It holds the density of x in the `pair_count` training pairs.

    Attributes:
        draws: Rows (N, D) that spread over the covered part of the prior.
    """

    def __init__(
        self, distribution: Any, space: Space, likelihood: LikelihoodModel, pair_count: int
    ) -> None:
        self.prior = Prior.from_distribution(distribution)
        self.space = space
        self._likelihood = likelihood
        self._columns = self._match_columns()

        scores = likelihood.prior.sample(PRIOR_DRAW_COUNT, create_generator(0))
        training_draws = space.decode(likelihood.scores.inverse(scores))
        tail_mass = min(2 / max(pair_count, 1), 0.05)
        self._min_log_density = likelihood.compute_prior_log_density(scores).quantile(tail_mass)
        self._max_uncovered_fraction = MAX_UNCOVERED_FRACTION + 2 * tail_mass
        self._training_range = np.quantile(training_draws, [tail_mass / 2, 1 - tail_mass / 2], 0)
        self._require_same_kinds(training_draws)

        draws = self.prior.sample(PRIOR_DRAW_COUNT, np.random.default_rng(0))[:, self._columns]
        self._wrapping = _PriorWrapping(self.prior, self._columns, space, draws, training_draws)
        draws = self._wrapping.move_to_training_range(draws)
        is_covered = self._is_covered(draws)
        self._is_fully_covered = 1 - is_covered.mean() <= self._max_uncovered_fraction
        self.draws = draws[is_covered]
        is_possible = self.log_density(training_draws).isfinite().numpy()
        if len(self.draws) < MIN_DRAW_COUNT:  # a vague prior has few of its own draws there
            self.draws = training_draws[is_possible]
        if len(self.draws) < MIN_DRAW_COUNT:
            self._raise_uncovered(f"{1 - is_covered.mean():.0%} of this prior", draws[~is_covered])

    def log_density(self, rows: Array) -> Tensor:
        """Return (N,) for rows (N, D) in the user's units."""
        total = np.full(len(rows), -np.inf)
        for image in self._wrapping.list_images(rows):
            total = np.logaddexp(total, self.prior.log_prob(image[:, np.argsort(self._columns)]))
        # A continuous prior gives no probability to a point mass of the training prior.
        for column in np.flatnonzero(~self.prior.discrete[self._columns]).tolist():
            total[np.isin(rows[:, column], self.space.list_atoms(column))] = -np.inf
        return to_float64_tensor(total)

    def require_coverage(self, posterior: RowDistribution) -> None:
        """Raise if the posterior reaches a region that the prior allows and the pairs lack.

        The model's draws end where the pairs do. So each variable is extrapolated outward, by the
        draws' own spacing, and a point counts by its prior density relative to its origin's.
        """
        if self._is_fully_covered:
            return
        draws = posterior.sample(POSTERIOR_DRAW_COUNT, create_generator(0)).astype(np.float64)
        log_density = self.log_density(draws)
        is_uncovered = ~self._is_covered(draws)
        if is_uncovered.mean() > self._max_uncovered_fraction:
            self._raise_uncovered("Part of the posterior under this prior", draws[is_uncovered])
        for column in range(self.space.size):
            moved = draws.copy()
            min_step = float(self.prior.support.integer[self._columns[column]])
            moved[:, column] = _extrapolate_column(draws[:, column], min_step)
            weights = (self.log_density(moved) - log_density).clamp(max=0).exp().nan_to_num()
            weights = weights.numpy() * ~self._is_covered(moved)
            if weights.mean() > self._max_uncovered_fraction:
                self._raise_uncovered("Part of the posterior under this prior", moved[weights > 0])

    def _match_columns(self) -> Array:
        """Return the prior's column for each column of x."""
        space, size = self.space, self.prior.size
        if size != space.size:
            raise InputError(
                f"The prior must be of all of x, which has {space.size} values "
                f"({', '.join(space.names[:20])}), but it has {size}."
            )
        if self.prior.keys is None:
            return np.arange(size)
        return space.to_rows(self.prior.unflatten(np.arange(size)))[0][0].astype(int)

    def _require_same_kinds(self, training_draws: Array) -> None:
        """Raise if the prior is continuous in a variable that has only point masses."""
        for column in np.flatnonzero(self.space.discrete.numpy()).tolist():
            values = training_draws[:, column]
            is_atom = np.isin(values, self.space.list_atoms(column)) | (values % 1 == 0)
            if is_atom.all() and not self.prior.discrete[self._columns[column]]:
                raise InputError(
                    f"'{self.space.names[column]}' is discrete in the training pairs, from "
                    f"{values.min():.3g} to {values.max():.3g}, but its prior is continuous."
                )

    def _is_covered(self, rows: Array) -> Array:
        scores = self._likelihood.scores.forward(self.space.encode(rows))[0]
        is_dense = self._likelihood.compute_prior_log_density(scores) >= self._min_log_density
        return torch.logical_and(
            is_dense, self.space.compute_log_jacobian(rows) > -math.inf
        ).numpy()

    def _raise_uncovered(self, subject: str, uncovered_rows: Array) -> NoReturn:
        low, high = self._training_range
        outside_fractions = ((uncovered_rows < low) | (uncovered_rows > high)).mean(axis=0)
        column = int(outside_fractions.argmax())
        cause = "They lack those combinations of the variables"
        if outside_fractions[column] > 0.25:
            name = self.space.names[column]
            cause = f"In them, '{name}' is from {low[column]:.3g} to {high[column]:.3g}"
        raise InputError(
            f"{subject} lies beyond the training pairs. {cause}. Narrow the prior, or train on a "
            "wider one."
        )


class _PriorWrapping:
    """Maps the model's values of x to the prior's, where either of them is periodic.

    For a periodic x, the density is the sum over all images of a value, one for each period that
    the prior spans. A periodic prior of any other x applies to the period around the training data.
    All rows are (N, D), in the order of x.
    """

    def __init__(
        self, prior: Prior, columns: Array, space: Space, draws: Array, training_draws: Array
    ) -> None:
        low, high = prior.bounds[:, columns]
        x_periods = space.periods.numpy()
        self._is_circular = x_periods > 0
        self._is_windowed = prior.periodic[columns] & ~self._is_circular
        self._periods = np.select(
            [self._is_circular, self._is_windowed], [x_periods, high - low], 1
        )
        centre = (training_draws.min(axis=0) + training_draws.max(axis=0)) / 2
        self._window_starts = centre - self._periods / 2

        spans_one_period = high - low <= self._periods * (1 + 1e-6)
        quantiles = np.quantile(draws, [WRAPPED_TAIL_MASS, 1 - WRAPPED_TAIL_MASS], axis=0)
        low, high = np.where(spans_one_period, (low, high), quantiles)
        counts = np.ceil((high - low) / self._periods - 1e-6).clip(1)
        counts = np.where(self._is_circular, counts, 1)
        if counts.prod() > MAX_IMAGE_COUNT:
            raise InputError(
                f"The prior of '{space.names[counts.argmax()]}' spans {counts.max():,.0f} periods. "
                "Give a periodic variable a prior within one period."
            )
        self._image_counts = counts.astype(int).tolist()
        self._image_starts = (low + high - counts * self._periods) / 2

    def move_to_training_range(self, rows: Array) -> Array:
        """Return the prior's `rows` as values of the model's x."""
        return self._wrap(rows, self._window_starts, self._is_windowed)

    def list_images(self, rows: Array) -> list[Array]:
        """Return the prior's values that correspond to the model's `rows`. NaN stands for none."""
        is_in_window = (self._window_starts <= rows) & (rows <= self._window_starts + self._periods)
        rows = np.where(self._is_windowed & ~is_in_window, np.nan, rows)
        first = self._wrap(rows, self._image_starts, self._is_circular | self._is_windowed)
        turns = itertools.product(*map(range, self._image_counts))
        return [first + self._periods * turn for turn in turns]

    def _wrap(self, rows: Array, starts: Array, selected: Array) -> Array:
        """Move the `selected` columns by whole periods, into the period from `starts`."""
        return (
            rows - np.where(selected, np.floor((rows - starts) / self._periods), 0) * self._periods
        )


def _extrapolate_column(values: Array, min_step: float) -> Array:
    """Move each of `values` (N,) away from the median, by its distance to a random inner one.

    The inner value is within `MAX_RANK_OFFSET` in rank, so that a step has the local scale.
    """
    count = len(values)
    order = np.argsort(values)
    directions = np.where(np.arange(count) < count / 2, -1, 1)
    offsets = np.random.default_rng(0).integers(1, int(MAX_RANK_OFFSET * count), count)
    steps = np.abs(values[order] - values[order[np.arange(count) - directions * offsets]])
    moved = values.copy()
    moved[order] += directions * np.maximum(steps, min_step)
    return moved
