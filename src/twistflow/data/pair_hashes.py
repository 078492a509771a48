"""Recognising the pairs that a model was fitted to, from hashes instead of the pairs."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.data.pairs import Pairs
from twistflow.errors import InputError
from twistflow.spaces.space import Space

PROJECTION_COUNT = 4  # of x, and as many of y
RESOLUTION = 1 / 512  # in model units: coarser than rounding to float32 or to text
MIN_HASH_COUNT, MAX_HASH_COUNT, STORED_FRACTION = 2048, 2**16, 1 / 16
FALSE_ALARM_RATE = 1e-5


@dataclass(frozen=True, eq=False)
class PairHashes:
    """A sample of the 32-bit hashes of the pairs that occurred exactly once.

    Attributes:
        hashes: The lowest ones, so that any subset of the pairs has a proportional number of them.
        chance: An upper bound on the probability that a new pair has one of `hashes`, since
            discrete pairs recur. It is the Good-Turing estimate from the pairs that occurred twice.
    """

    hashes: Tensor
    chance: float

    @classmethod
    def from_pairs(cls, spaces: tuple[Space, ...], *parts: Pairs) -> "PairHashes":
        """Return the hashes of all `parts`. If `spaces` holds only x's, y is ignored."""
        all_hashes = np.concatenate([hash_pairs(spaces, pairs)[-1] for pairs in parts])
        hashes, counts = np.unique(all_hashes, return_counts=True)
        singletons, doubleton_count = hashes[counts == 1], int((counts == 2).sum())
        stored_count = max(int(STORED_FRACTION * len(singletons)), MIN_HASH_COUNT)
        stored = singletons[: min(stored_count, MAX_HASH_COUNT)]
        chance = 2 * (doubleton_count + 3 * math.sqrt(doubleton_count) + 3) / len(all_hashes)
        return cls(torch.tensor(stored), chance * len(stored) / max(len(singletons), 1))

    def merge(self, other: "PairHashes") -> "PairHashes":
        hashes = torch.cat([self.hashes.cpu(), other.hashes.cpu()]).unique()
        return PairHashes(hashes, self.chance + other.chance)

    def count_seen(self, spaces: tuple[Space, Space], pairs: Pairs) -> int:
        """Return how many of `pairs` have one of these hashes, or 0 if chance explains that."""
        from scipy.special import pdtrc

        count = int(np.isin(self.hashes.cpu().numpy(), hash_pairs(spaces, pairs)).sum())
        if count and pdtrc(count - 1, self.chance * len(pairs)) < FALSE_ALARM_RATE:
            return count
        return 0

    def require_unseen(self, spaces: tuple[Space, Space], pairs: Pairs) -> None:
        if count := self.count_seen(spaces, pairs):
            raise InputError(
                f"At least {count:,} of these {len(pairs):,} pairs were given to fit, for training "
                "or validation, so their scores would be optimistic. Use a test set that fit has "
                "not seen, or simulate new pairs with another seed."
            )


def hash_pairs(spaces: tuple[Space, ...], pairs: Pairs) -> list[Array]:
    """Return hashes (N,) of x and then, if `spaces` also holds y's, of x and y together."""
    state, hashes = np.zeros(len(pairs), np.uint64), []
    for projections in map(_quantize_projections, spaces, (pairs.x, pairs.y)):
        for column in projections.view(np.uint64).T:
            state = (state ^ state >> 32 ^ column) * 0x9E3779B97F4A7C15
        hashes.append((state >> 32).astype(np.uint32).view(np.int32))
    return hashes


def _quantize_projections(space: Space, rows: Array) -> Array:
    """Return (N, `PROJECTION_COUNT`) integers. Rounding every value would be less robust."""
    projections = []
    for chunk in make_chunks(len(rows), space.size):
        encoded = space.encode(rows[chunk]).nan_to_num().double().numpy()
        size = encoded.shape[1]
        phases = np.outer(np.arange(1, size + 1) ** 2, np.arange(1, PROJECTION_COUNT + 1))
        projections.append(np.rint(encoded @ np.cos(phases) / math.sqrt(size) / RESOLUTION))
    return np.concatenate(projections).astype(np.int64)
