"""The chunk size of all batched computation and I/O."""

import torch

from twistflow.arrays import make_slices

# Values in one chunk. On a CPU, 2 MiB of float32 stay in cache. A GPU needs more to be kept busy.
CHUNK_VALUE_COUNTS = {"cpu": 2**19, "cuda": 2**24}


def get_chunk_size(values_per_row: int, device: torch.device | None = None) -> int:
    """Return how many rows to process at once, at least 1.

    Args:
        values_per_row: The number of values that the work on one row holds at a time, including
            temporary arrays.
        device: Where the work runs. None is the CPU.
    """
    value_count = CHUNK_VALUE_COUNTS["cpu" if device is None else device.type]
    return max(value_count // max(values_per_row, 1), 1)


def make_chunks(
    row_count: int, values_per_row: int, device: torch.device | None = None
) -> list[slice]:
    """Return consecutive slices of up to `get_chunk_size` rows that cover `row_count` rows."""
    return make_slices(row_count, get_chunk_size(values_per_row, device))
