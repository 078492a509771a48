"""Draws as a stream of blocks, so that they need not fit in memory."""

import contextlib
import math
import tempfile
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from twistflow.arrays import Array
from twistflow.spaces.parts import Parts
from twistflow.spaces.space import Space


@dataclass(frozen=True)
class Draws:
    """`count` draws for each observation.

    Attributes:
        batch_shape: () for one observation, or (observations,).
        blocks: Consecutive (row slice, flat rows), with each observation's draws together.
        labels: Each observation's name, or its row index in a table.
    """

    space: Space
    batch_shape: tuple[int, ...]
    count: int
    blocks: Iterable[tuple[slice, Array]]
    seed: int = 0
    labels: Array | None = None

    @property
    def leading_shape(self) -> tuple[int, ...]:
        return (*self.batch_shape, self.count)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.leading_shape, *self.space.shape)

    @property
    def observation_count(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def observation_labels(self) -> Array:
        return np.arange(self.observation_count) if self.labels is None else self.labels

    @property
    def parts(self) -> dict[str, Space]:
        return self.space.parts if isinstance(self.space, Parts) else {}

    @property
    def note(self) -> str:
        return f"twistflow draws, seed {self.seed}"

    def iter_by_observation(self) -> Iterator[tuple[tuple[Any, ...], Array]]:
        """Yield (index into `leading_shape`, flat rows), with blocks split between observations."""
        for block, rows in self.blocks:
            for observation in range(block.start // self.count, (block.stop - 1) // self.count + 1):
                offset = observation * self.count
                start, stop = max(block.start, offset), min(block.stop, offset + self.count)
                batch_index = (observation,) if self.batch_shape else ()
                index = (*batch_index, slice(start - offset, stop - offset))
                yield index, rows[start - block.start : stop - block.start]

    def fill_empty_rows(self) -> "Draws":
        """Insert NaN for each empty row of the observations' table, so that indices match it."""
        row_indices = self.observation_labels
        if row_indices.dtype.kind != "i" or row_indices[-1] < len(row_indices):
            return self

        def iter_blocks() -> Iterator[tuple[slice, Array]]:
            stop = 0
            for (observation, draw_slice), rows in self.iter_by_observation():
                start = int(row_indices[observation]) * self.count + draw_slice.start
                for gap_start in range(stop, start, self.count):
                    filler = np.full((self.count, self.space.size), np.nan, rows.dtype)
                    yield slice(gap_start, gap_start + self.count), filler
                stop = start + len(rows)
                yield slice(start, stop), rows

        batch_shape = (int(row_indices[-1]) + 1,)
        return replace(self, batch_shape=batch_shape, blocks=iter_blocks(), labels=None)


@contextlib.contextmanager
def buffer_on_disk(
    blocks: Iterable[Array], leading_shape: tuple[int, ...], directory: Path
) -> Iterator[Array]:
    """Yield `blocks`, each (n, ...), as one memory map (*leading_shape, ...) in `directory`."""
    with tempfile.TemporaryFile(dir=directory) as file:
        for block in blocks:
            file.write(block.tobytes())
        file.flush()
        yield np.memmap(file, block.dtype, "r", shape=(*leading_shape, *block.shape[1:]))


def make_unique_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, with underscores appended until it is not in `taken`."""
    while name in taken:
        name += "_"
    return name
