"""Random windows of stored arrays that are larger than memory."""

import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from twistflow.arrays import Array, make_slices
from twistflow.data.grouping import label_equal_rows
from twistflow.data.pairs import as_batch, encode_groups, find_usable_rows, report_dropped
from twistflow.data.sources import WINDOW_VALUES, SpaceFactory, Window

BLOCK_VALUES = 2**14
MIN_BLOCK_COUNT = 256  # in a window


class FileSummary(NamedTuple):
    """The results of one pass over a file. See `Dataset`."""

    extremes: Array
    dropped_count: int
    checksum: int


class FileReader:
    """Reads randomly chosen blocks of consecutive rows, which disks and HDF5 do efficiently.

    `x` and `y` are arrays that support slicing, such as memmaps and h5py or zarr datasets.
    """

    def __init__(self, x: Any, y: Any, groups: Any, seed: int, create_y_space: SpaceFactory):
        self._x, self._y = x, y
        self._seed = seed
        self._create_y_space = create_y_space
        self.row_count: int = x.shape[0]
        self._groups = None if groups is None else encode_groups(groups, self.row_count)
        self._pair_size = math.prod(x.shape[1:]) + math.prod(y.shape[1:])
        self._block_size = max(BLOCK_VALUES // self._pair_size, 1)
        self._block_count = math.ceil(self.row_count / self._block_size)
        block_count = max(WINDOW_VALUES // (self._block_size * self._pair_size), MIN_BLOCK_COUNT)
        self._blocks_per_window = min(block_count, self._block_count)
        self.window_size = self._blocks_per_window * self._block_size

    def scan(self) -> FileSummary:
        """Read every row once. Warn of unusable pairs, and raise if all are."""
        extremes: list[Array] = []
        dropped_count = checksum = 0
        for rows in make_slices(self.row_count, WINDOW_VALUES // self._pair_size):
            x, y = self._read_rows(rows)
            usable = find_usable_rows(x, y, self._create_y_space(y))
            dropped_count += int((~usable).sum())
            for values in (x, y):
                checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
            candidates = np.concatenate([*extremes, x[usable]])
            if len(candidates):
                extremes = [np.stack([candidates.min(axis=0), candidates.max(axis=0)])]
        report_dropped(dropped_count, self.row_count)
        return FileSummary(extremes[0], dropped_count, checksum)

    def read_sample(self) -> Window:
        """Return the pairs that are kept in memory, for scaling and validation."""
        return self._read_blocks(0, min(2 * self._blocks_per_window, self._block_count))

    def read_window(self, index: int, required_count: int) -> Window:
        """Return a full window, since a shorter one would have too few distinct blocks."""
        return self._read_blocks(index + 1, self._blocks_per_window)

    def _read_blocks(self, stream_index: int, block_count: int) -> Window:
        rng = np.random.default_rng([self._seed, 1, stream_index])
        starts = self._block_size * np.sort(rng.choice(self._block_count, block_count, False))
        blocks = [
            slice(start, min(start + self._block_size, self.row_count)) for start in starts.tolist()
        ]
        row_indices = np.concatenate([np.arange(block.start, block.stop) for block in blocks])
        x, y = map(np.concatenate, zip(*map(self._read_rows, blocks), strict=True))
        usable = find_usable_rows(x, y, self._create_y_space(y))
        if self._groups is None:
            groups = label_equal_rows(x.reshape(len(x), -1)[usable], row_indices[usable])
        else:
            groups = self._groups[row_indices[usable]]
        return Window(x[usable], y[usable], groups)

    def _read_rows(self, rows: slice) -> tuple[Array, Array]:
        return as_batch(self._x[rows], "x"), as_batch(self._y[rows], "y")
