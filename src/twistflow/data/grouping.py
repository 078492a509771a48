"""Grouping pairs that share their x: one source simulated or measured several times."""

import numpy as np

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.spaces.transforms.dequantizer import find_point_masses, is_whole

MAX_DISCRETE_VARIABLES = 256
MIN_OCCUPANCY = 0.02  # the fraction of its likely values that a discrete x must have taken


def group_equal_rows(x: Array) -> Array:
    """Return (N,): the index of the first row of x (N, D) that equals each row.

    A row that a discrete prior could repeat by chance keeps its own index.
    """
    labels = label_equal_rows(x, np.arange(len(x)))
    _, first_indices, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first_indices[inverse]


def label_equal_rows(x: Array, row_indices: Array) -> Array:
    """Return the groups of `group_equal_rows`, as labels that agree between samples of a file.

    `row_indices` (N,) are the positions of the rows in that file.
    """
    hashes = hash_rows(x)
    distinct_count = len(np.unique(hashes))
    if distinct_count == len(x):
        return hashes
    is_ungrouped = distinct_count == 1 or _can_repeat_by_chance(x, distinct_count)
    return np.where(is_ungrouped, row_indices, hashes)


def hash_rows(x: Array) -> Array:
    """Return (N,): a 64-bit hash of each row of x (N, D), which does not depend on the dtype."""
    factors = np.random.default_rng(0).integers(2**64, size=x.shape[1], dtype=np.uint64) | 1
    hashes = np.empty(len(x), np.uint64)
    for chunk in make_chunks(len(x), x.shape[1]):
        bits = np.add(x[chunk], 0.0, dtype=np.float64).view(np.uint64)  # −0 becomes 0
        hashes[chunk] = (bits ^ bits >> 32) @ factors
    return hashes.view(np.int64)


def _can_repeat_by_chance(x: Array, distinct_count: int) -> Array:
    """Return (N,): whether each row is a value that a discrete prior would draw repeatedly."""
    is_discrete = np.full(len(x), x.shape[1] <= MAX_DISCRETE_VARIABLES)
    log_support_size = 0.0  # the effective number of values of the integer columns
    for column in x.T[:MAX_DISCRETE_VARIABLES].astype(np.float64):
        values, counts = np.unique(column, return_counts=True)
        is_point_mass = np.isin(column, find_point_masses(column))
        if is_whole(column) and not is_point_mass.all():
            collision_probability = np.square(counts / len(x)).sum()
            log_support_size += np.log(np.median(np.diff(values)) / collision_probability)
        else:
            is_discrete &= is_point_mass
    return is_discrete & (np.log(distinct_count / MIN_OCCUPANCY) >= log_support_size)
