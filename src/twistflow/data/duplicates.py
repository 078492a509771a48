"""Distinguishing a simulator that replays its pairs from a discrete one that repeats by chance."""

import hashlib
import math
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np

from twistflow.arrays import Array
from twistflow.data.batches import flatten_batch
from twistflow.errors import InputError

SIGNATURE_PAIR_COUNT = 100
MAX_SURPRISAL = 20.0  # in nats: the false-alarm rate is about one run in a billion
MAX_IDENTICAL_COUNT = 20  # a run is stopped once this many first pairs are all identical
MAX_IDENTICAL_INTEGER_COUNT = 300  # likewise, if x is integer-valued


class CallSignature(NamedTuple):
    """Hashes of the first pairs of some consecutive calls, and the first call's probes."""

    hashes: list[str]
    x_is_integer: bool
    batched: bool
    generator_probes: tuple[float, ...]

    @classmethod
    def from_pairs(
        cls, x: Array, y: Array, batched: bool, generator_probes: tuple[float, ...]
    ) -> "CallSignature":
        x, y = flatten_batch(x[:SIGNATURE_PAIR_COUNT]), flatten_batch(y[:SIGNATURE_PAIR_COUNT])
        rows = np.hstack([x, y], dtype=np.float64)[np.isfinite(x).all(axis=1)]
        hashes = [hashlib.blake2b(row[~np.isnan(row)], digest_size=8).hexdigest() for row in rows]
        return cls(hashes, bool((np.nan_to_num(x) % 1 == 0).all()), batched, generator_probes)


class DuplicateDetector:
    """Raises when a sequence of pairs repeats an earlier sequence for longer than chance allows.

    A repeated pair of frequency p adds −log p to the surprisal, so common pairs add little.
    """

    def __init__(self) -> None:
        self._hashes: list[str] = []
        self._counts: Counter[str] = Counter()
        self._first_indices: dict[str, int] = {}
        self._generator_probes: set[float] = set()
        self._expected_index: int | None = None  # of the pair that would extend the repetition
        self._surprisal = 0.0

    def check(self, signature: CallSignature) -> None:
        """Add the pairs. Raise on duplicates, and warn if a global generator was reseeded."""
        batch_start = len(self._hashes)
        max_count = MAX_IDENTICAL_INTEGER_COUNT if signature.x_is_integer else MAX_IDENTICAL_COUNT
        for pair_hash in signature.hashes:
            # Within one batch, a simulator may repeat itself by design.
            self._add(pair_hash, batch_start if signature.batched else len(self._hashes))
            count = len(self._hashes)
            all_identical = self._counts[pair_hash] == count >= max_count
            if all_identical or self._surprisal > MAX_SURPRISAL + math.log(count):
                raise InputError(
                    "The simulator returns duplicate pairs. It must not seed a generator of its "
                    "own, as in np.random.seed(0): draw from the `rng` that it is given."
                )
        if self._generator_probes.intersection(signature.generator_probes):
            warnings.warn(
                "The simulator re-seeds a global generator, so whatever it draws from that is the "
                "same in every pair. Noise must come from the `rng` that it is given.",
                stacklevel=1,
            )
        self._generator_probes.update(signature.generator_probes)

    def _add(self, pair_hash: str, earlier_count: int) -> None:
        """Append a pair. A repetition can start only from the first `earlier_count` pairs."""
        first_index = self._first_indices.setdefault(pair_hash, len(self._hashes))
        self._hashes.append(pair_hash)
        self._counts[pair_hash] += 1
        if self._expected_index is not None and self._hashes[self._expected_index] == pair_hash:
            self._surprisal -= math.log(self._counts[pair_hash] / len(self._hashes))
            self._expected_index += 1
        else:
            self._surprisal = 0.0
            self._expected_index = first_index + 1 if first_index < earlier_count else None
