"""Rank tests on scalar functions of x: the user's own, and those of a field's structure.

A statistic's values are a tensor (N, 1 + n): for each pair, of the truth and then of each draw.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_real_array
from twistflow.devices import restore_caller_defaults
from twistflow.diagnostics.calibration.verdict import (
    COLUMN_TOLERANCE,
    Finding,
    RankScores,
    has_enough_groups,
    sort_columns,
)
from twistflow.errors import InputError
from twistflow.spaces.space import Space
from twistflow.stats.ensemble import compute_coverage, compute_spread_and_error

StatisticFunctions = Mapping[str, Callable[[Any], Any]]

# The posterior sd of a large field's statistic is tiny, so a negligible error can be significant.
# Structural statistics are dimensionless, and their error must also exceed these.
RELATIVE_TOLERANCE = 0.1
ABSOLUTE_TOLERANCE = 0.003


def validate_statistics(functions: Any) -> StatisticFunctions:
    if functions is None:
        return {}
    if not isinstance(functions, Mapping) or not all(
        isinstance(name, str) and callable(function) for name, function in functions.items()
    ):
        raise InputError(
            f"statistics must be a dict from names to functions of a batch of x, not {functions!r}."
        )
    return functions


def evaluate_statistics(
    functions: StatisticFunctions, space: Space, members: Array
) -> dict[str, Tensor]:
    """Return the values (N, m) of the user's `functions` on flat `members` (N, m, D) of `space`."""
    rows = members.reshape(-1, space.size)
    statistics = {}
    for name, function in functions.items():
        result = restore_caller_defaults()(function)(space.unflatten(rows.copy()))
        values = to_real_array(result, f"The result of statistics[{name!r}]").astype(np.float64)
        if values.shape[:1] != (len(rows),) or values.size != len(rows):
            raise InputError(
                f"statistics[{name!r}] must return one number for each x in a batch: shape "
                f"({len(rows)},), not {values.shape}."
            )
        if not np.isfinite(values).all():
            raise InputError(f"statistics[{name!r}] returned NaN or infinity.")
        statistics[name] = torch.from_numpy(values).reshape(members.shape[:2])
    return statistics


def find_statistic_fault(
    statistics: dict[str, Tensor], groups: Array, generator: torch.Generator
) -> Finding | None:
    """Test each of the user's `statistics` as a variable is tested."""
    if not statistics or not has_enough_groups(groups):
        return None
    members = torch.stack(list(statistics.values()), dim=2)
    scores = RankScores.from_draws(members[:, 1:], members[:, 0], groups, generator)
    finding = scores.find_bias() or scores.find_wrong_spread(pooled_tolerance=math.inf)
    return finding and finding.with_names(list(statistics))


def find_wrong_texture(
    statistics: dict[str, Tensor], groups: Array, generator: torch.Generator
) -> Finding | None:
    """Test structural `statistics`. The size is the worst one's mean, over the truth's."""
    if not statistics or not has_enough_groups(groups):
        return None
    members = torch.stack(list(statistics.values()), dim=2)
    draws, truth = members[:, 1:], members[:, 0]
    scores = RankScores.from_draws(draws, truth, groups, generator)
    log_spread, margin = scores.compute_log_spread()
    is_miscalibrated = log_spread.abs() > margin.clamp(min=COLUMN_TOLERANCE)
    is_miscalibrated |= scores.detect_shifts()

    spread, error = compute_spread_and_error(draws, truth)
    unexplained_error = (error - spread).mean(dim=0).abs().sqrt()
    tolerance = RELATIVE_TOLERANCE * truth.square().mean(dim=0).sqrt() + ABSOLUTE_TOLERANCE
    severity = unexplained_error / tolerance
    columns = sort_columns(is_miscalibrated & (severity > 1), severity)
    if not columns:
        return None
    ratio = draws[..., columns[0]].mean() / truth[:, columns[0]].mean()
    return Finding("wrong texture", columns, float(ratio)).with_names(list(statistics))


def summarize_statistic(values: Tensor) -> dict[str, float]:
    draws, truth = values[:, 1:, None], values[:, :1]
    spread, error = compute_spread_and_error(draws, truth)
    return {
        "coverage_90": compute_coverage(draws, truth).mean().item(),
        "spread_skill": (spread.mean() / error.mean()).sqrt().item(),
        "true_mean": truth.mean().item(),
        "draw_mean": draws.mean().item(),
    }
