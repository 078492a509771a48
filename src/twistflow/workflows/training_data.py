"""From what the user passes to `fit` to validated pairs, their split, and their spaces."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.conditioning.build import create_plain_conditioner
from twistflow.conditioning.conditioner import Conditioner
from twistflow.data.axes import choose_y_axes
from twistflow.data.dataset import Dataset, open_dataset
from twistflow.data.grouping import hash_rows
from twistflow.data.pairs import (
    MIN_PAIR_COUNT,
    Pairs,
    build_pairs,
    compute_validation_count,
    drop_oversized_pairs,
    split_pairs,
)
from twistflow.errors import InputError
from twistflow.operators.pair_source import OperatorPairSource
from twistflow.operators.physics import Misfit, Physics
from twistflow.spaces.build import ByPart, create_space
from twistflow.spaces.groups import Groups
from twistflow.spaces.parts import Parts
from twistflow.spaces.space import Space
from twistflow.spaces.tables import require_same_order, select_columns
from twistflow.spaces.unknowns import infer_support
from twistflow.workflows.config import Config

MAX_CONTEXT_PAIR_COUNT, MAX_CONTEXT_SIZE = 20_000, 256  # of the y that x's transforms may use
MAX_VALIDATION_COUNT = 4000
MAX_VALIDATION_VALUES = 2**21  # unless that is under MIN_LARGE_VALIDATION_COUNT pairs
MIN_LARGE_VALIDATION_COUNT = 256


@dataclass(frozen=True)
class TrainingData:
    """What `fit` trains on.

    Attributes:
        conditioner: At first the plainest one, whose `space` is that of y.
        training_pairs: All of them or, if `source` is streamed, a sample of the `pair_count`.
        excluded_pairs: The validation pairs that came from `source`, which training must skip.
        notes: Sentences for the log, on what x and y were found to be.
        physics, misfit: Those of a known operator.
        operator_source: Simulates new pairs through that operator, where that is possible.
    """

    source: Dataset
    x: Space
    conditioner: Conditioner
    training_pairs: Pairs
    validation_pairs: Pairs
    excluded_pairs: Pairs
    pair_count: int
    dropped_count: int
    notes: list[str]
    physics: Physics | None = None
    misfit: Misfit | None = None
    operator_source: OperatorPairSource | None = None


def prepare_training_data(
    x: Any,
    y: Any,
    *,
    groups: Any,
    validation: tuple[Any, Any] | None,
    bounds: Any,
    standardize: bool,
    truncates: bool,
    config: Config,
    seed: int,
    rng: np.random.Generator,
    allows_summaries: bool = False,
) -> TrainingData:
    """Return the split pairs, and spaces that are fitted to them. The arguments are `fit`'s.

    Args:
        truncates: Whether the flow will be able to keep x within its bounds.
        allows_summaries: Whether y may be summarised, which a y of any size needs.
    """

    def create_y_space(
        batch: Array, axes: ByPart[str] = config.y_axes, has_any_size: bool = False
    ) -> Space:
        labels = axes, config.y_names, config.y_units
        return create_space("y", batch, *labels, config.missing, y, has_any_size)

    require_same_order(x=x, y=y, groups=groups)
    x, y = select_columns(x, config.x_names, "x"), select_columns(y, config.y_names, "y")
    used_x, used_y, groups, size_notes = drop_oversized_pairs(x, y, groups)
    dataset = open_dataset(used_x, used_y, groups, seed, create_y_space)
    x_space = create_space("x", dataset.x, config.x_axes, config.x_names, config.x_units, given=x)
    has_any_size = allows_summaries and not x_space.grid
    y_axes, axis_notes = choose_y_axes(dataset.x, dataset.y, used_y, config.y_axes, has_any_size)
    y_space = create_y_space(dataset.y, y_axes, has_any_size)
    _require_declared_effects(x_space, y_space, config)
    labels = None if groups is None and dataset.reader is None else dataset.groups
    pairs = build_pairs(dataset.x, dataset.y, (x_space, y_space), labels)
    training_pairs, validation_pairs = split_validation(pairs, validation, (x_space, y_space), rng)

    extremes = pairs.x if dataset.extremes is None else x_space.flatten(dataset.extremes)
    x_space, notes = infer_support(
        x_space,
        _select_prior_draws(pairs, groups),
        extremes,
        bounds=bounds,
        categorical=config.categorical,
        periodic=config.periodic,
        constraints=config.constraints,
    )
    conditioner = create_plain_conditioner(y_space.fit(pairs.y, standardize), pairs.y)
    features = _compute_linear_features(conditioner, pairs)
    x_space = x_space.fit(pairs.x, standardize, extremes, features, truncates)

    excluded_pairs = validation_pairs if validation is None else validation_pairs[:0]
    return TrainingData(
        source=dataset,
        x=x_space,
        conditioner=conditioner,
        training_pairs=training_pairs,
        validation_pairs=validation_pairs,
        excluded_pairs=excluded_pairs,
        pair_count=dataset.pair_count - pairs.dropped_count - len(excluded_pairs),
        dropped_count=pairs.dropped_count + dataset.dropped_count,
        notes=[*size_notes, *axis_notes, *notes],
    )


def _require_declared_effects(x_space: Space, y_space: Space, config: Config) -> None:
    """Groups are exchangeable, so a vector with an entry for each could not be matched to them."""
    parts = y_space.split_by_part(np.empty((0, y_space.size)))
    shapes = [
        (part.max_size,) for part, _ in parts if isinstance(part, Groups) and not part.sizes_vary
    ]
    for name, part in x_space.parts.items() if isinstance(x_space, Parts) else ():
        if part.shape[:1] in shapes and name not in (config.x_axes or ()):
            raise InputError(
                f"x['{name}'] has as many entries as y has groups. If it has one for each group, "
                f"declare Config(x_axes={{{name!r}: 's'}}), and otherwise {part.axes!r}."
            )


def _compute_linear_features(conditioner: Conditioner, pairs: Pairs) -> Tensor:
    """Return the features (n, K) of the first pairs, with K = 0 if too many to regress on."""
    rows = pairs.y[:MAX_CONTEXT_PAIR_COUNT]
    if conditioner.linear_size >= min(len(pairs) / 4, MAX_CONTEXT_SIZE):
        return torch.zeros(len(rows), 0)
    return conditioner.compute_context(rows).features[:, : conditioner.linear_size]


def _select_prior_draws(pairs: Pairs, groups: Any) -> Array:
    """Return the rows of x, but only once where one of the user's groups repeats its x."""
    if groups is None:
        return pairs.x
    keys = np.column_stack([pairs.groups, hash_rows(pairs.x)])
    first = np.unique(keys, axis=0, return_index=True)[1]
    return pairs.x if len(first) == len(pairs) else pairs.x[first]


def split_validation(
    pairs: Pairs,
    validation: tuple[Any, Any] | None,
    spaces: tuple[Space, Space],
    rng: np.random.Generator,
) -> tuple[Pairs, Pairs]:
    """Return shuffled (training, validation) pairs: the user's `validation`, or a random split."""
    if len(pairs) < MIN_PAIR_COUNT:
        raise InputError(f"fit needs at least {MIN_PAIR_COUNT} usable pairs, and has {len(pairs)}.")
    if validation is None:
        pair_size = spaces[0].size + spaces[1].size
        max_count = max(MAX_VALIDATION_VALUES // pair_size, MIN_LARGE_VALIDATION_COUNT)
        count = min(compute_validation_count(len(pairs)), max_count, MAX_VALIDATION_COUNT)
        training_pairs, validation_pairs = split_pairs(pairs, count, rng)
    else:
        validation_pairs = build_pairs(*validation, spaces)
        training_pairs = pairs[rng.permutation(len(pairs))]
        validation_pairs = validation_pairs[rng.permutation(len(validation_pairs))]
    if len(training_pairs) < MIN_PAIR_COUNT // 2 or len(validation_pairs) < 2:
        raise InputError(
            f"The split leaves {len(training_pairs)} pairs to train on and "
            f"{len(validation_pairs)} held out; fit needs at least {MIN_PAIR_COUNT // 2} and 2."
        )
    return training_pairs, validation_pairs
