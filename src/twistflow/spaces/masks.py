"""Random masks, so that training covers the gaps that later observations may have."""

import math

import numpy as np

from twistflow.arrays import Array

MIN_KEPT_FRACTION = 0.1  # of a series
MAX_BLOCK_FREQUENCY = 4.0  # in cycles over the length of a series
CHANNEL_MASK_PROBABILITY = 0.25
# A mask keeps the entries with the lowest scores. Each kind of score, with its probability:
PATTERNS = {"scattered": 0.3, "head": 0.2, "tail": 0.15, "window": 0.1, "gap": 0.1, "blocks": 0.15}


def sample_series_mask(shape: tuple[int, int, int], rng: np.random.Generator) -> Array:
    """Return a mask, shaped (n, channels, length), that is true for the entries to remove.

    A series loses scattered entries, either end or both, or one or several blocks. The channels of
    an example lose the same entries or different ones, and some may be removed whole.
    """
    row_count, channel_count, length = shape
    mask = _sample_patterns(row_count * channel_count, length, rng).reshape(shape)
    is_shared = rng.random((row_count, 1, 1)) < 0.5
    mask = np.where(is_shared, mask[:, :1], mask)
    is_removed = sample_channel_mask(row_count, channel_count, rng)[..., None]
    # Half of the examples that lose a channel keep the other channels complete.
    is_complete = is_removed.any(axis=1, keepdims=True) & (rng.random((row_count, 1, 1)) < 0.5)
    return is_removed | (mask & ~is_complete)


def sample_channel_mask(row_count: int, channel_count: int, rng: np.random.Generator) -> Array:
    """Return a mask (row_count, channel_count) of the channels to remove, which is never all."""
    ranks = rng.random((row_count, channel_count)).argsort(axis=1)
    kept_counts = rng.integers(1, max(channel_count, 2), (row_count, 1))
    return (ranks >= kept_counts) & (rng.random((row_count, 1)) < CHANNEL_MASK_PROBABILITY)


def _sample_patterns(count: int, length: int, rng: np.random.Generator) -> Array:
    """Return the masks (count, length) of independent series."""
    positions = np.linspace(0, 1, length, dtype=np.float32)
    kinds = rng.choice(list(PATTERNS), count, p=list(PATTERNS.values()))
    kept_fractions = rng.uniform(MIN_KEPT_FRACTION, 1, (count, 1))
    scores = np.empty((count, length), np.float32)
    for kind in PATTERNS:
        scores[kinds == kind] = _sample_scores(kind, kept_fractions[kinds == kind], positions, rng)
    kept_counts = np.ceil(length * kept_fractions).astype(int)
    return scores > np.take_along_axis(np.sort(scores, axis=1), kept_counts - 1, axis=1)


def _sample_scores(
    kind: str, kept_fractions: Array, positions: Array, rng: np.random.Generator
) -> Array:
    """Return scores that broadcast to (count, length), for `kept_fractions` (count, 1)."""
    count = len(kept_fractions)
    offsets = rng.uniform(-0.5, 0.5, (count, 1))  # of a block from the middle, in its free range
    match kind:
        case "scattered":
            return rng.random((count, len(positions)))
        case "head":
            return positions
        case "tail":
            return -positions
        case "window":
            return np.abs(positions - 0.5 - offsets * (1 - kept_fractions))
        case "gap":
            return -np.abs(positions - 0.5 - offsets * kept_fractions)
        case _:
            frequencies = rng.uniform(1, MAX_BLOCK_FREQUENCY, (2, count, 1))
            phases = rng.random((2, count, 1))
            return np.cos(math.tau * (frequencies * positions + phases)).sum(axis=0)
