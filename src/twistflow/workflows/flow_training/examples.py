"""Encoded pairs that a flow trains on: fixed, augmented, or simulated through an operator."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from twistflow.conditioning.conditioner import Conditioner
from twistflow.data.pairs import Pairs
from twistflow.data.sources import MemorySource
from twistflow.flow.batches import EncodedPairs
from twistflow.flow.triangle import Triangle
from twistflow.operators.pair_source import OperatorPairSource
from twistflow.posterior.model import Model
from twistflow.spaces.space import Space

AUGMENTED_PAIR_COUNT = 8192  # that are encoded again for each round of batches
MAX_SIMULATED_VALUES = 2**19  # in the pairs that an operator simulates for each round
MIN_SIMULATED_PAIR_COUNT, MAX_SIMULATED_PAIR_COUNT = 128, 16_384

# Maps the first step of a round of batches to the pairs that the round is sampled from.
type Examples = Callable[[int], list[EncodedPairs]]


def encode_pairs(
    x_space: Space,
    conditioner: Conditioner,
    pairs: Pairs,
    rng: np.random.Generator,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Return the flow's variable u (N, D) and the conditioner's features (N, K), on `device`."""
    x = x_space.encode_for_training(pairs.x, rng)
    context = conditioner.compute_training_context(pairs.y, rng)
    u = conditioner.compute_training_target(x, context)
    return u.to(device), context.features.to(device)


def encode_for_model(model: Model, pairs: Pairs, rng: np.random.Generator) -> EncodedPairs:
    u, features = encode_pairs(model.x, model.conditioner, pairs, rng, model.device)
    return EncodedPairs(model.triangle, u, features)


def create_examples(
    model: Model, pairs: Pairs, rng: np.random.Generator, encoded: list[EncodedPairs] | None = None
) -> Examples:
    """Return the examples of `pairs` in memory. `encoded` holds them, if already encoded."""
    if not model.conditioner.augments:
        fixed = encoded or [encode_for_model(model, pairs, rng)]
        return lambda _: fixed
    seed = int(rng.integers(2**63))

    def augment_pairs(step: int) -> list[EncodedPairs]:
        rng = np.random.default_rng([seed, step])
        sample = pairs[rng.integers(len(pairs), size=AUGMENTED_PAIR_COUNT)]
        return [encode_for_model(model, sample, rng)]

    return augment_pairs


def create_operator_examples(
    model: Model,
    operator_source: OperatorPairSource,
    folds: list[Pairs],
    triangles: list[Triangle],
    rng: np.random.Generator,
) -> Examples:
    """Return fresh pairs of each fold's x, with the triangle that was not fitted to that fold."""
    seed = int(rng.integers(2**63))
    total_count = MAX_SIMULATED_VALUES // (model.x.size + model.y.size)
    total_count = min(max(total_count, MIN_SIMULATED_PAIR_COUNT), MAX_SIMULATED_PAIR_COUNT)
    count = total_count // len(folds) + 1
    sources = [
        operator_source.with_source(MemorySource(fold, seed + index), seed + index)
        for index, fold in enumerate(folds)
    ]

    def simulate_pairs(step: int) -> list[EncodedPairs]:
        rng = np.random.default_rng([seed, step])
        return [
            replace(encode_for_model(model, source.get_batch(step, count), rng), triangle=triangle)
            for source, triangle in zip(sources, triangles, strict=True)
        ]

    return simulate_pairs
