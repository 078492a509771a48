"""The data that `fit` was given: arrays, a file larger than memory, or a simulator."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from twistflow.arrays import Array
from twistflow.data.file_reader import FileReader
from twistflow.data.pairs import Pairs, as_batch, encode_groups, require_same_length
from twistflow.data.simulator_source import SimulatorSource
from twistflow.data.sources import PairSource, SpaceFactory, StreamedSource, WindowReader
from twistflow.errors import InputError
from twistflow.spaces.space import Space

MAX_IN_MEMORY_VALUES = 2**27  # stored pairs with more values than this are streamed
NOMINAL_SIMULATOR_PAIR_COUNT = 100_000  # a simulator trains as long as this many stored pairs


@dataclass(frozen=True)
class Dataset:
    """Pairs in the user's shapes and units.

    Attributes:
        x, y, groups: All the pairs or, if there is a `reader`, a random sample of them.
        pair_count: The number of pairs in the whole dataset.
        reader: Supplies the rest of a file or of a simulator's output.
        extremes: For a file, (2, *x_shape): the minimum and maximum of x over all usable pairs.
        dropped_count: For a file, the number of pairs with NaN or infinity.
        checksum: For a file, the CRC-32 of all its pairs.
    """

    x: Array
    y: Array
    groups: Array
    pair_count: int
    reader: WindowReader | None = None
    extremes: Array | None = None
    dropped_count: int = 0
    checksum: int = 0

    @property
    def is_simulated(self) -> bool:
        return isinstance(self.reader, SimulatorSource)

    def open_stream(
        self,
        spaces: tuple[Space, Space],
        excluded_groups: Array,
        seed: int = 0,
        max_pair_count: int = sys.maxsize,
    ) -> PairSource | None:
        """Return a source of the file's or the simulator's pairs, or None if all are in memory.

        Args:
            spaces: Of x and y, to flatten the pairs.
            excluded_groups: The validation set's groups, which the source omits.
            seed: For sampling batches that are smaller than a window.
            max_pair_count: How many pairs will be used in all. A simulator generates no more.
        """
        reader = self.reader
        if reader is None:
            return None

        def read_window(index: int) -> Pairs:
            x, y, groups = reader.read_window(index, max_pair_count - index * reader.window_size)
            pairs = Pairs(spaces[0].flatten(x), spaces[1].flatten(y), groups)
            return pairs[~np.isin(groups, excluded_groups)]

        return StreamedSource(read_window, reader.window_size, seed)


def open_dataset(x: Any, y: Any, groups: Any, seed: int, create_y_space: SpaceFactory) -> Dataset:
    """Return the dataset of `fit`'s arguments. `x` may be a `SimulatorSource`, without y."""
    if isinstance(x, SimulatorSource):
        if y is not None or groups is not None:
            raise InputError("A simulator generates y itself: pass it alone, as fit(simulator).")
        return Dataset(*x.simulate_sample(seed, create_y_space), NOMINAL_SIMULATOR_PAIR_COUNT, x)
    if y is None:
        raise InputError("fit needs x and y, a simulator, or x with an operator and its noise.")
    if _is_sliceable(x) and _is_sliceable(y) and (_is_stored(x) or _is_stored(y)):
        require_same_length(x, y)
        if math.prod(x.shape) + math.prod(y.shape) > MAX_IN_MEMORY_VALUES:
            return _open_streamed(FileReader(x, y, groups, seed, create_y_space))
    x, y = as_batch(x, "x"), as_batch(y, "y")
    return Dataset(x, y, encode_groups(groups, len(x)), len(x))


def _open_streamed(reader: FileReader) -> Dataset:
    summary = reader.scan()
    pair_count = reader.row_count - summary.dropped_count
    return Dataset(*reader.read_sample(), pair_count, reader, **summary._asdict())


def _is_sliceable(values: Any) -> bool:
    shape = getattr(values, "shape", None)  # that of deepinv's TensorList is a list of shapes
    return isinstance(shape, tuple) and len(shape) > 0 and not hasattr(values, "columns")


def _is_stored(values: Any) -> bool:
    """Return whether `values` is neither a plain array nor a tensor: a memmap, h5py or zarr."""
    return type(values) is not np.ndarray and not hasattr(values, "is_cuda")
