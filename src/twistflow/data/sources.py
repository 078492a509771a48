"""The protocols through which training gets its pairs: from memory, or a window at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from twistflow.arrays import Array
from twistflow.data.pairs import Pairs
from twistflow.spaces.space import Space

WINDOW_VALUES = 2**23

SpaceFactory = Callable[[Array], Space]  # from a batch (N, *shape) to its space


class PairSource(Protocol):
    """Supplies training pairs: from memory, a file, a simulator, an operator or a teacher."""

    def get_batch(self, step: int, batch_size: int) -> Pairs:
        """Return about `batch_size` pairs, as flat rows in the user's units.

        The result depends only on the source's seed and the arguments, never on earlier calls, so
        that a resumed run sees the same data.
        """


@dataclass(frozen=True)
class MemorySource:
    """Samples `pairs` uniformly, with replacement."""

    pairs: Pairs
    seed: int

    def get_batch(self, step: int, batch_size: int) -> Pairs:
        rng = np.random.default_rng([self.seed, step])
        return self.pairs[rng.integers(len(self.pairs), size=batch_size)]


class StreamedSource:
    """Samples a file or a simulator that is held in memory one window at a time.

    Args:
        read_window: Returns the window with a given index, of about `window_size` pairs.
        window_size: The number of pairs that are served from each window. A batch of this size is
            the whole window.
    """

    def __init__(self, read_window: Callable[[int], Pairs], window_size: int, seed: int) -> None:
        self._read_window = read_window
        self._window_size = window_size
        self._seed = seed
        self._cache: dict[int, Pairs] = {}

    def get_batch(self, step: int, batch_size: int) -> Pairs:
        index = step // math.ceil(self._window_size / batch_size)
        if batch_size == self._window_size:
            return self._read_window(index)
        if index not in self._cache:
            self._cache = {index: self._read_window(index)}
        return MemorySource(self._cache[index], self._seed).get_batch(step, batch_size)


class Window(NamedTuple):
    """Usable pairs in the user's shapes: x (N, *x_shape), y (N, *y_shape) and groups (N,)."""

    x: Array
    y: Array
    groups: Array


class WindowReader(Protocol):
    """A file or a simulator. `window_size` is the number of pairs in a full window."""

    window_size: int

    def read_window(self, index: int, required_count: int) -> Window:
        """Return window `index`. It may be shortened to `required_count` pairs."""
