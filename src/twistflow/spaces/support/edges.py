"""Detection of the prior's hard edges: truncation points, where its density is not 0.

Towards a tail the spacings of the sorted values grow, and towards a hard edge they do not. Spacings
are about exponential, so a likelihood ratio distinguishes the two patterns of mean spacings.
"""

import math
from collections.abc import Callable

import numpy as np
import torch

from twistflow.arrays import Array, to_float64_tensor
from twistflow.spaces.field import MIN_POSITIVE
from twistflow.spaces.transforms.dequantizer import find_point_masses, is_whole

MIN_EVIDENCE = 8.0  # a log likelihood ratio
MAX_KOLMOGOROV_STATISTIC = 1.3
MAX_EDGE_SPACINGS = 7  # an edge is further than this from the extreme value with probability 0.001
MIN_EXTREME_COUNT = 20  # an extreme value that occurs so often is taken as the edge
MIN_DEPTH, MAX_DEPTH = 16, 2**13  # the number of spacings that one test uses
POLE_POWERS = (0.7, 0.5, 0.4, 0.3, 0.2)  # a, of a density proportional to distance^(a − 1)
MIN_NATURAL_LIMIT_COUNT = 500
MAX_DISTANCE_TO_ZERO, MAX_DISTANCE_TO_ONE = 0.25, 1.0  # in sds
MAX_CHANNEL_VALUES = 2**23

# From the sorted values and a depth: patterns (depth,) of mean spacings at an edge, and in a tail.
type PatternBuilder = Callable[[Array, int], tuple[list[Array], list[Array]]]


def find_edges(column: Array) -> tuple[float, float]:
    """Return (low, high), each infinite if the density decays on that side."""
    ordered = np.sort(column.astype(np.float64))
    if ordered[0] == ordered[-1]:
        return -math.inf, math.inf
    return _find_lower_edge(ordered) + 0.0, 0.0 - _find_lower_edge(-ordered[::-1])


def with_natural_limits(column: Array, low: float, high: float) -> tuple[float, float]:
    """Tighten (low, high) to 0 if the values approach it closely, and then likewise to 1.

    No value in a large sample crossed it, so this can remove only a negligible part of any prior.
    """
    minimum, maximum, sd = float(column.min()), float(column.max()), float(column.std())
    if len(column) < MIN_NATURAL_LIMIT_COUNT:
        return low, high
    if 0 <= minimum < MAX_DISTANCE_TO_ZERO * sd:
        low = max(low, 0.0)
    if 0 <= -maximum < MAX_DISTANCE_TO_ZERO * sd:
        high = min(high, 0.0)
    if low == 0 and 0 <= 1 - maximum < MAX_DISTANCE_TO_ONE * sd:
        high = min(high, 1.0)
    return low, high


def find_channel_limits(rows: Array, extremes: Array) -> tuple[float, float]:
    """Return (low, high) for one channel of a field, from its `rows` (N, cells) and `extremes`.

    A side is bounded at an extreme value at which the channel saturates. Otherwise it is bounded
    at 0 if no value crosses 0, although many would if each cell were Gaussian. A channel that is
    never 0 is bounded by `MIN_POSITIVE`.
    """
    sample = rows[: max(MAX_CHANNEL_VALUES // rows.shape[1], 2 * MIN_EXTREME_COUNT)]
    minimum, maximum = float(extremes.min()), float(extremes.max())
    low, high = -math.inf, math.inf
    if not minimum < 0 < maximum:
        sd, mean = torch.std_mean(to_float64_tensor(sample), dim=0, correction=0)
        crossing_count = len(rows) * torch.special.ndtr(-(mean.abs() / sd).nan_to_num(high)).sum()
        if crossing_count >= MIN_EVIDENCE and minimum >= 0:
            low = MIN_POSITIVE if minimum > 0 else 0.0
        elif crossing_count >= MIN_EVIDENCE:
            high = -MIN_POSITIVE if maximum < 0 else 0.0
    return (
        minimum if _is_saturated_at(sample, minimum) else low,
        maximum if _is_saturated_at(sample, maximum) else high,
    )


def _is_saturated_at(rows: Array, extreme: float) -> bool:
    """Return whether many distinct `rows` (N, cells) reach `extreme`, in cells that vary."""
    is_extreme = rows == extreme
    is_saturated = is_extreme[:, ~is_extreme.all(axis=0)].any(axis=1)
    return len({row.tobytes() for row in rows[is_saturated]}) >= MIN_EXTREME_COUNT


def compute_edge_evidence(ordered: Array, build_patterns: PatternBuilder) -> float:
    """Return the highest log likelihood ratio, over depths, of a lower edge against a tail."""
    max_depth = min(2 * len(ordered) // 5, MAX_DEPTH)
    depths = [round(max_depth / 1.5**power) for power in range(16)]
    ratios = [
        _compare_patterns(np.diff(ordered[: depth + 1]), *build_patterns(ordered, depth))
        for depth in depths
        if depth >= MIN_DEPTH and ordered[depth] > ordered[0]
    ]
    return max(ratios, default=0.0)


def make_gaussian_pattern(count: float, depth: int) -> Array:
    """Return the relative sizes of the first `depth` spacings of `count` Gaussian values."""
    levels = (np.arange(1, depth + 1) + 0.5) / count
    return np.exp(torch.special.ndtri(torch.from_numpy(levels)).numpy() ** 2 / 2)


def locate_lower_edge(ordered: Array) -> float:
    """Return a round number just below the minimum if there is one, or else minimum − margin."""
    minimum = float(ordered[0])
    margin = MAX_EDGE_SPACINGS * float(np.diff(np.unique(ordered)[:13]).mean())
    if minimum - margin <= 0 <= minimum:
        return 0.0
    digits = -math.ceil(math.log10(2 * margin))
    rounded = round(minimum, digits)
    if rounded <= minimum * (1 + math.copysign(1e-7, minimum)) <= rounded + margin:
        return min(rounded, minimum)
    return round(minimum - margin, digits + 2)


def _find_lower_edge(ordered: Array) -> float:
    minimum, whole = float(ordered[0]), is_whole(ordered)
    if whole and np.sum(ordered == minimum) >= MIN_EXTREME_COUNT and minimum + 1 in ordered:
        return minimum
    if not whole and minimum in find_point_masses(ordered):
        return minimum
    if compute_edge_evidence(ordered, _build_patterns) <= MIN_EVIDENCE:
        return -math.inf
    edge = locate_lower_edge(ordered)
    return math.ceil(edge) if whole else edge


def _build_patterns(ordered: Array, depth: int) -> tuple[list[Array], list[Array]]:
    """An edge is flat, exponential or a pole, and a tail is Gaussian.

    Values of one sign are tested on a log scale too, and against a power law.
    """
    values, ranks = ordered[: depth + 1], np.arange(1, depth + 1)
    edges = [np.ones(depth), 1 / (len(ordered) - ranks)]
    edges += [ranks ** (1 / power - 1) for power in POLE_POWERS]
    tails = [make_gaussian_pattern(len(ordered), depth)]
    if values[0] * values[-1] > 0:
        magnitudes = np.sqrt(np.abs(values[1:])) * np.sqrt(np.abs(values[:-1]))
        edges.append(magnitudes)
        tails.append(magnitudes * tails[0])
        if values[0] < 0:  # towards 0, an edge is a power law too
            tails.append(magnitudes / ranks)
    return edges, tails


def _compare_patterns(spacings: Array, edges: list[Array], tails: list[Array]) -> float:
    """Return the log likelihood ratio of the best edge over the best tail. Ties count once."""

    def compute_log_likelihood(means: Array) -> float:
        return float(-np.log(np.mean(spacings / means)) - np.log(means).mean())

    edge, distinct_count = max(edges, key=compute_log_likelihood), np.count_nonzero(spacings)
    cumulative = np.cumsum(spacings / edge)
    misfit = np.abs(cumulative / cumulative[-1] - np.arange(1, len(edge) + 1) / len(edge)).max()
    # Where neither pattern fits, as across two modes, the ratio means nothing.
    if misfit > MAX_KOLMOGOROV_STATISTIC / distinct_count**0.5:
        return 0.0
    return distinct_count * (compute_log_likelihood(edge) - max(map(compute_log_likelihood, tails)))
