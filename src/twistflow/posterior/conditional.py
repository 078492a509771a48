"""What the posterior and the likelihood share: sampling in chunks for each given row."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import Array, convert_to_input_type
from twistflow.devices import create_generator, with_standard_defaults
from twistflow.errors import InputError, require_count
from twistflow.posterior.samplers.sampler import FlowSampler
from twistflow.reporter import Reporter
from twistflow.spaces.space import Space


@with_standard_defaults
class ConditionalDistribution:
    """A distribution over `space`, given one value of the other variable or a batch of B.

    Attributes:
        given: The conditioning value as the user passed it, which decides the type of results.
        rows, batch_shape: `given` as flat rows, and its leading shape.
        reporter: Shows the progress of long calls.
    """

    reporter = Reporter()

    def __init__(
        self, flow: FlowSampler, space: Space, given: Any, rows: Array, batch_shape: tuple[int, ...]
    ) -> None:
        self.flow, self.space, self.given = flow, space, given
        self.rows, self.batch_shape = rows, batch_shape

    @property
    def batch_size(self) -> int:
        return math.prod(self.batch_shape)

    def sample(self, n: int | Sequence[int], *, seed: int | None = None) -> Any:
        """Return n draws, shaped (n, *shape), or (B, n, *shape) for a batch. n may be a shape."""
        sizes = n if isinstance(n, tuple | list) else [n]
        shape = [require_count("n", size) for size in sizes]
        count = self.batch_size * math.prod(shape)
        try:
            draws = np.empty((count, self.space.size), dtype=self.space.dtype)
        except (MemoryError, ValueError) as error:
            raise InputError(
                f"{count:,} draws of {self.space.size:,} values do not fit in memory."
            ) from error
        for chunk, rows in self.iter_chunks(math.prod(shape), seed):
            draws[chunk] = rows
        values = self.space.unflatten(draws.reshape(*self.batch_shape, *shape, -1))
        return convert_to_input_type(values, self.given)

    def iter_chunks(self, n: int, seed: int | None) -> Iterator[tuple[slice, Array]]:
        """Yield the B × n draws as consecutive slices, each with its flat rows."""
        generator, chunks = create_generator(seed), self.flow.split_chunks(self.batch_size * n, n)
        # The reporter starts a thread, which would slow a small call.
        reporter = self.reporter if len(chunks) > 1 else Reporter()
        for chunk in reporter.track_chunks("Sampling", chunks):
            yield chunk, self._sample_chunk(torch.arange(chunk.start, chunk.stop) // n, generator)

    def _sample_chunk(self, index: Tensor, generator: Generator) -> Array:
        """Return one flat draw in the user's units for each given row in the sorted `index`."""
        raise NotImplementedError
