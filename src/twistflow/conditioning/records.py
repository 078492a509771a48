"""A series of any length, or a set of groups, as a set of records that `SetStatistics` can pool."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from twistflow.arrays import Array
from twistflow.spaces.groups import Groups, GroupValues
from twistflow.spaces.masked import Series
from twistflow.spaces.space import Space

MAX_PAIRED_CHANNEL_COUNT = 6
VARIANCE_FLOOR = 0.01  # in y's model units


@dataclass(frozen=True)
class Records:
    """Stands in for a `Trials` space whose trials are computed from the flat rows of all of y.

    A record of a series is a step with its recent past. A record of groups is one group's moments.
    """

    space: Space
    kind: type[Series | Groups]

    is_affine = True

    @cached_property
    def names(self) -> range:
        return range(self.compute_records(np.zeros((1, self.space.size))).shape[1])

    def encode(self, rows: Array) -> Tensor:
        return self.compute_records(rows).flatten(1)

    def to_sets(self, rows: Array) -> Array:
        """No record bounds x, so `Edges` is shown none."""
        return np.empty((len(rows), len(self.names), 0), np.float32)

    def compute_records(self, rows: Array) -> Tensor:
        """Return (n, variables, records), padded with NaN."""
        parts = self.space.split_by_part(rows)
        own = [(part, values) for part, values in parts if isinstance(part, self.kind)]
        encoded = [part.to_sets(part.encode(values)) for part, values in own]
        length = max(one.shape[2] for one in encoded)
        padded = [F.pad(one, (0, length - one.shape[2]), value=torch.nan) for one in encoded]
        first, first_rows = own[0]
        if isinstance(first, Series):
            return _describe_steps(torch.cat(padded, dim=1), first.capacity)
        groups, ranks = first.locate_records(first_rows)
        if first.is_ordered:
            padded.append(torch.from_numpy(np.log1p(ranks, dtype=np.float32))[:, None])
        records = [_describe_groups(torch.cat(padded, dim=1), torch.from_numpy(groups))]
        indices = np.arange(records[0].shape[2])[None]
        for part, values in parts:
            if isinstance(part, GroupValues):
                entries = part.gather_entries(part.encode(values).numpy(), indices)
                records.append(torch.from_numpy(entries).float())
        return torch.cat(records, dim=1)


def list_records(space: Space) -> list[Records]:
    """Return the records of all the series of any length in y, and those of its groups."""
    kinds = {type(part) for part, _ in space.split_by_part(np.empty((0, space.size)))}
    return [Records(space, kind) for kind in (Series, Groups) if kind in kinds]


def _describe_steps(values: Tensor, capacity: int) -> Tensor:
    """Return each step of `values` (n, C, T), the two before it, its log increment and index."""
    padded = F.pad(values, (2, 0), value=torch.nan)
    previous = padded[..., 1:-1]
    increments = ((values - previous).abs() + 1e-3).log() / 2 + 1
    position = (3 * torch.arange(values.shape[2]) / capacity - 1.5).expand(len(values), 1, -1)
    records = torch.cat([values, previous, padded[..., :-2], increments, position], dim=1)
    return records.masked_fill(values.isnan().all(dim=1, keepdim=True), torch.nan)


def _describe_groups(values: Tensor, groups: Tensor) -> Tensor:
    """Return each group's size, means, sds, autocorrelations, correlations and regression slopes.

    `groups` (n, R) is the group of each record of `values` (n, C, R), or −1.
    """
    group_count, index = int(groups.max().clamp(min=0)) + 1, (groups + 1)[:, None]

    def sum_by_group(terms: Tensor) -> Tensor:
        sums = terms.new_zeros(*terms.shape[:2], 1 + group_count)
        return sums.scatter_add_(2, index.expand_as(terms), terms.nan_to_num())

    def average_by_group(terms: Tensor) -> Tensor:
        return sum_by_group(terms) / sum_by_group(terms.isfinite().float()).clamp(min=1)

    sizes, means = sum_by_group(torch.ones_like(values[:, :1])), average_by_group(values)
    deviations = (values - means.take_along_dim(index, dim=2)).masked_fill(index == 0, torch.nan)
    variances = average_by_group(deviations.square()) + VARIANCE_FLOOR**2
    lagged = average_by_group(deviations * F.pad(deviations, (1, -1), value=torch.nan))
    paired_count = min(values.shape[1], MAX_PAIRED_CHANNEL_COUNT)
    first, second = torch.triu_indices(paired_count, paired_count, 1)
    covariances = average_by_group(deviations[:, first] * deviations[:, second])
    statistics = [
        sizes.log(),
        means,
        (variances + VARIANCE_FLOOR).log() / 2 + 1,
        lagged / variances,
        covariances / (variances[:, first] * variances[:, second]).sqrt(),
        covariances / (variances[:, first] + 10 * VARIANCE_FLOOR),
        covariances / (variances[:, second] + 10 * VARIANCE_FLOOR),
    ]
    return torch.cat(statistics, dim=1).masked_fill(sizes == 0, torch.nan)[..., 1:]
