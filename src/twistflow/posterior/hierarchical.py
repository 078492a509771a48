"""The joint posterior of a population and of each group's effects, by the chain rule:

p(population, effects | y) = p(population | y) · Π p(a group's effects | population, its data)
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import Array, get_named_parts
from twistflow.chunks import make_chunks
from twistflow.conditioning.conditioner import Context
from twistflow.conditioning.effects import EffectConditioner, GroupData
from twistflow.data.pairs import as_batch
from twistflow.devices import with_standard_defaults
from twistflow.errors import InputError
from twistflow.posterior.density import compute_log_prob
from twistflow.posterior.posterior import Posterior
from twistflow.posterior.samplers.sampler import Sampler
from twistflow.spaces.groups import Groups
from twistflow.spaces.masked import count_up_to_last
from twistflow.spaces.parts import Parts
from twistflow.spaces.space import Space
from twistflow.spaces.vector import Vector


@dataclass(frozen=True, eq=False, kw_only=True)
class HierarchicalSpace(Parts):
    """The population's variables, and then each part of `effects` for a number of groups.

    It describes draws, and has no transforms. A group that an observation lacks has NaN.

    Attributes:
        effect_columns: (groups, effects.size), the column of each variable of each group.
    """

    population: Space
    effects: Space
    effect_columns: Array

    @classmethod
    def create(cls, population: Space, effects: Space, group_labels: Sequence[object]) -> Self:
        group_count = len(group_labels)
        members = [part for part, _ in population.split_by_part(np.empty((0, population.size)))]
        columns, start = [], population.size
        for part, _ in effects.split_by_part(np.empty((0, effects.size))):
            names = tuple(f"{name}[{i}]" for i in group_labels for name in part.names)
            labels = (group_count, *part.shape), "s" + part.axes, names, part.units * group_count
            members.append(Vector(part.label, *labels, True, part.dtype))
            columns.append(start + np.arange(len(names)).reshape(group_count, -1))
            start += len(names)
        effect_columns = np.hstack(columns)
        sources = np.arange(start)  # each column's index in the two spaces side by side
        sources[effect_columns] = population.size + np.arange(effects.size)

        def list_columns(kind: str) -> tuple[int, ...]:
            own = effect_columns[:, list(getattr(effects, kind))]
            return *getattr(population, kind), *own.ravel().tolist()

        joined: dict[str, Any] = vars(Parts.from_members("x", tuple(members))) | {
            "limits": torch.cat([population.limits, effects.limits], dim=1)[:, sources.tolist()],
            "constant": torch.cat([population.constant, effects.constant])[sources.tolist()],
            "periodic": list_columns("periodic"),
            "categorical": list_columns("categorical"),
        }
        return cls(**joined, population=population, effects=effects, effect_columns=effect_columns)

    def join(self, population: Array, effects: Array) -> Array:
        """Return flat rows, from those of the `population` (n, D) and `effects` (n, groups, K)."""
        rows = np.empty((len(population), self.size), self.dtype)
        rows[:, : self.population.size], rows[:, self.effect_columns] = population, effects
        return rows

    def list_atoms(self, column: int) -> list[float]:
        if column < self.population.size:
            return self.population.list_atoms(column)
        return self.effects.list_atoms(int(np.nonzero(self.effect_columns == column)[1][0]))

    def find_invalid(self, rows: Array) -> Array:
        return np.isinf(rows) | (np.isnan(rows) & (np.arange(self.size) < self.population.size))


class EffectSampler:
    """Draws the effects of the groups of n observations, given draws of the population.

    Args:
        sampler: That of the model of one group's effects.
        y: The space of `rows`, the flat observations (n, M).
        is_selected: (n, G), the groups to draw for. By default, all.
    """

    def __init__(
        self, sampler: Sampler, y: Space, rows: Array, is_selected: Array | None = None
    ) -> None:
        assert isinstance(sampler.flow.conditioner, EffectConditioner)
        self._sampler, self._conditioner = sampler, sampler.flow.conditioner
        groups = GroupData.from_rows(y, rows, is_selected)
        self._features = self._conditioner.encoder.encode_groups(groups)
        self._slots = np.full((len(rows), groups.group_indices.max() + 1), -1)
        self._slots[groups.row_indices, groups.group_indices] = np.arange(len(self._features))

    def create_space(self) -> HierarchicalSpace:
        population, group_count = self._conditioner.encoder.population, self._slots.shape[1]
        return HierarchicalSpace.create(population, self._sampler.flow.x, range(group_count))

    def sample(self, population: Array, index: Array, generator: Generator) -> Array:
        """Return effects (m, G, K) for the draws `population` (m, D) of observations `index`."""
        space = self._sampler.flow.x
        effects = np.full((len(index), self._slots.shape[1], space.size), np.nan, space.dtype)
        for draws, groups, context in self._iter_contexts(population, index):
            effects[draws, groups] = self._sampler.sample(
                context, torch.arange(len(draws)), generator
            )
        return effects

    def log_prob(
        self, effects: Array, population: Array, index: Array, generator: Generator
    ) -> Tensor:
        """Return the log density (m,) of what `sample` returns."""
        self._sampler.require_density("log_prob")
        total = torch.zeros(len(index), dtype=torch.float64)
        for draws, groups, context in self._iter_contexts(population, index):
            rows = effects[draws, groups]
            if np.isnan(rows).any():
                raise InputError("x has NaN for the effects of a group that y has.")
            terms = compute_log_prob(self._sampler, rows, context, np.arange(len(rows)), generator)
            total.index_add_(0, torch.from_numpy(draws), terms.double())
        return total

    def _iter_contexts(
        self, population: Array, index: Array
    ) -> Iterator[tuple[Array, Array, Context]]:
        """Yield chunks of draws and of group indices, with the context of each such pair."""
        encoded = self._conditioner.encoder.encode_population(population)
        all_draws, all_groups = np.nonzero(self._slots[index] >= 0)
        for chunk in make_chunks(len(all_draws), 4 * self._conditioner.size):
            draws, groups = all_draws[chunk], all_groups[chunk]
            features = encoded[draws], self._features[self._slots[index[draws], groups]]
            yield draws, groups, self._conditioner.compute_context(torch.cat(features, 1).numpy())


@with_standard_defaults
class HierarchicalPosterior(Posterior):
    """A draw is the population's variables, and then each group's effects given those.

    Attributes:
        population: The marginal posterior of the population's variables.
    """

    space: HierarchicalSpace

    def __init__(self, population: Posterior, effect_sampler: Sampler) -> None:
        vars(self).update(vars(population))
        self.population = population
        self._effects = EffectSampler(effect_sampler, population.model.y, population.rows)
        self.space = self._effects.create_space()

    def compute_row_log_prob(self, rows: Array, index: Array, generator: Generator) -> Tensor:
        population, effects = (
            rows[:, : self.population.space.size],
            rows[:, self.space.effect_columns],
        )
        log_prob = self.population.compute_row_log_prob(population, index, generator)
        return log_prob + self._effects.log_prob(effects, population, index, generator)

    def mode(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError("The joint mode of a hierarchy is degenerate. Use posterior.population.")

    def refine(self, *arguments: Any, **options: Any) -> NoReturn:
        raise InputError("refine takes only the population's variables: use posterior.population.")

    def _sample_chunk(self, index: Tensor, generator: Generator) -> Array:
        population = self.population._sample_chunk(index, generator)
        return self.space.join(
            population, self._effects.sample(population, index.numpy(), generator)
        )


def read_effects(names: Sequence[str], x: Any, y: Space, rows: Array) -> dict[str, Array]:
    """Return the parts `names` of the user's batch `x`, each (N, groups, ...) and padded with NaN.

    Raises unless they have one entry for each group of the flat `rows` (N, M) of `y`.
    """
    grouped = [(part, own) for part, own in y.split_by_part(rows) if isinstance(part, Groups)]
    if not grouped:
        raise InputError(
            f"'{names[0]}' has one entry for each group of y, but y is {y.describe()}. Declare its "
            "groups with y_axes: 'ss', 'ssv', 'st' or 'stc'."
        )
    counts, parts, effects = grouped[0][0].count_trials(grouped[0][1]), get_named_parts(x) or {}, {}
    for name in names:
        batch = as_batch(parts[name], f"x['{name}']") if name in parts else np.empty(0)
        is_matched = batch.ndim in (2, 3) and len(batch) == len(rows)
        if is_matched:  # the others are failed simulations
            sizes = count_up_to_last(~np.isnan(np.atleast_3d(batch)).all(axis=2))
            is_matched = bool(np.mean(sizes == counts) > 0.5)
        if not is_matched:
            raise InputError(f"x['{name}'] must hold one number or vector for each group of y.")
        padding = [(0, 0), (0, max(counts.max() - batch.shape[1], 0)), (0, 0)][: batch.ndim]
        effects[name] = np.pad(batch.astype(float), padding, constant_values=np.nan)[
            :, : counts.max()
        ]
    return effects
