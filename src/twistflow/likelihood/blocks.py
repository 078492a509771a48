"""Dividing an observation into blocks, which are independent given x and the covariates.

A block is an array (channels C, trials G, positions T). Its entries are ordered by position and
then by channel, and its trials are independent.

    y                            C                   G         T
    a short vector               its variables       1         1
    a long vector or a field     its channels        1         its cells
    named parts of one length    the parts           1         that length
    a set of short trials        a trial's values    trials    1
    a set of long trials         1                   trials    a trial's values
    series of any length         their channels      1         the steps
    groups                       a record's values   1         all records, group after group
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np

from twistflow.arrays import Array
from twistflow.spaces.groups import Groups, GroupValues
from twistflow.spaces.masked import Series, Trials
from twistflow.spaces.space import Space

MAX_SCALAR_COUNT = 32  # a longer vector is a series
MAX_CHANNEL_COUNT = 16  # more channels of a series or a trial are one more axis of positions


@dataclass(frozen=True)
class Block:
    """`columns` (C, G, T) index the result of `extend_rows`. `grid` is the shape of T, if fixed."""

    kind: Literal["scalars", "series", "set", "sizes", "steps", "groups"]
    columns: Array
    grid: tuple[int, ...] = (1,)


def list_blocks(space: Space, column_count: int, ignored_columns: Array) -> list[Block]:
    """Return the blocks of flat rows with `column_count` columns. Any scalars come first.

    `ignored_columns`, which lie in long vectors, are in no block.
    """
    sets, fields = [], []
    by_length: dict[int, list[Array]] = defaultdict(list)
    steps: dict[int, list[Array]] = defaultdict(list)
    records: list[Array] = []
    for part, indices in space.split_by_part(np.arange(column_count)[None]):
        if isinstance(part, Groups):
            records.extend(part.to_sets(indices)[0])
        elif isinstance(part, Series):
            steps[part.capacity].extend(part.to_sets(indices)[0])
        elif part.trial_width:
            sets.append(_create_set_block(part.to_sets(indices)[0]))
        elif len(part.grid) > 1:
            fields.append(_create_series_block(indices.reshape(-1, *part.grid)))
        else:
            offset = 0
            for channel_count, length in part.segments:
                segment = indices[0, offset : offset + channel_count * length]
                kept = segment[~np.isin(segment, ignored_columns)].reshape(channel_count, -1)
                by_length[kept.shape[1]].extend(kept)
                offset += segment.size

    scalars: list[int] = []
    for length, channels in sorted(by_length.items()):
        is_short = len(scalars) + length * len(channels) <= MAX_SCALAR_COUNT
        if is_short and (length == 1 or len(channels) == 1):
            scalars.extend(np.concatenate(channels))
        else:
            fields.append(_create_series_block(np.stack(channels)))

    blocks = [Block("scalars", np.array(scalars)[:, None, None])] if scalars else []
    if size_count := len(_list_varying_sets(space, np.empty((0, column_count)))):
        blocks.append(Block("sizes", column_count + np.arange(size_count)[:, None, None]))
    blocks += [*fields, *sets, *(Block("steps", np.stack(one)[:, None]) for one in steps.values())]
    if records:
        extended_count = extend_rows(space, np.zeros((1, column_count))).shape[1]
        derived = np.arange(column_count + size_count, extended_count).reshape(-1, len(records[0]))
        blocks.append(Block("groups", np.stack([*derived, *records])[:, None]))
    return blocks


def extend_rows(space: Space, rows: Array) -> Array:
    """Return floating-point `rows` with further columns: the size of each set that varies, and
    then the covariates of the records of any groups.
    """
    sizes = [part.count_trials(own) for part, own in _list_varying_sets(space, rows)]
    columns = np.column_stack([rows, *sizes, *_list_record_covariates(space, rows)])
    return columns.astype(np.result_type(rows, np.float32), copy=False)


def has_ordered_groups(space: Space) -> bool:
    return any(part.is_ordered for part, _ in _list_parts(space, np.empty((0, space.size)), Groups))


def _list_record_covariates(space: Space, rows: Array) -> list[Array]:
    """Return (n, records) each: the values of a record's group, and its index in a series."""
    covariates: list[Array] = []
    for part, own in _list_parts(space, rows, Groups)[:1]:
        groups, ranks = part.locate_records(own)
        for other, values in _list_parts(space, rows, GroupValues):
            covariates.extend(other.gather_entries(values, groups).swapaxes(0, 1))
        if has_ordered_groups(space):
            covariates.append(np.where(groups >= 0, ranks, np.nan))
    return covariates


def _list_parts[Part](space: Space, rows: Array, kind: type[Part]) -> list[tuple[Part, Array]]:
    return [(part, own) for part, own in space.split_by_part(rows) if isinstance(part, kind)]


def _list_varying_sets(space: Space, rows: Array) -> list[tuple[Trials, Array]]:
    return [(part, own) for part, own in _list_parts(space, rows, Trials) if part.sizes_vary]


def _create_series_block(columns: Array) -> Block:
    """From the columns (C, *grid) of a field."""
    if len(columns) > MAX_CHANNEL_COUNT:
        columns = columns[None]
    grid = tuple(side for side in columns.shape[1:] if side > 1) or (1,)
    return Block("series", columns.reshape(len(columns), 1, math.prod(grid)), grid)


def _create_set_block(columns: Array) -> Block:
    """From the columns (variables, trials) of a set."""
    if len(columns) > MAX_CHANNEL_COUNT:
        return Block("set", columns.T[None], (len(columns),))
    return Block("set", columns[:, :, None])
