"""The kind and the support of each variable of x, from the user's options and from the pairs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.spaces.field import MIN_POSITIVE, Field
from twistflow.spaces.space import Space
from twistflow.spaces.support.bounds import parse_bounds
from twistflow.spaces.support.constraints import (
    find_equalities,
    find_inequalities,
    format_constraint,
    remove_redundant,
)
from twistflow.spaces.support.edges import find_channel_limits, find_edges, with_natural_limits
from twistflow.spaces.transforms import Dequantizer, Polytope

MAX_LABEL_COUNT = 1000
MAX_LISTED_ITEMS = 6


def infer_support(
    space: Space,
    rows: Array,
    extremes: Array,
    *,
    bounds: Any = None,
    categorical: Sequence[str | int] = (),
    periodic: Sequence[str | int] = (),
    constraints: bool = True,
) -> tuple[Space, list[str]]:
    """Return the space of x with its atoms, bounds and constraints, and notes on what was found.

    Args:
        rows: (N, D), draws of the prior.
        extremes: Rows that reach each column's minimum and maximum, as `rows` may be a sample.
        bounds: As `fit` takes them.
        categorical, periodic, constraints: As in `Config`.
    """
    space = _with_variable_kinds(space, rows, categorical, periodic)
    limits, is_given = parse_bounds(bounds, space, extremes)
    space = replace(space, limits=limits)
    edges: list[str] = []
    if isinstance(space, Field):
        space, found = _with_channel_limits(space, rows, extremes, is_given | (not constraints))
    else:
        space, edges = _with_edges(space, rows, extremes, is_given)
        space, found = _with_constraints(space, rows, is_given) if constraints else (space, [])
    notes = [
        (_describe_atoms(space), "In draws, as in the pairs, {}."),
        (edges, "The prior is bounded, so draws have {}. `bounds` overrides this."),
        (found, "Every pair has {}, so draws do too. Config(constraints=False) turns this off."),
    ]
    return space, [template.format(_join_items(items)) for items, template in notes if items]


def _with_variable_kinds(
    space: Space, rows: Array, categorical: Sequence[str | int], periodic: Sequence[str | int]
) -> Space:
    if isinstance(space, Field):
        if categorical or periodic:
            raise InputError(
                f"categorical and periodic need a vector, but x is {space.describe()}."
            )
        return space
    categorical_columns = _find_columns(space, categorical, "categorical")
    periodic_columns = _find_columns(space, periodic, "periodic")
    for column in categorical_columns:
        if column in periodic_columns:
            raise InputError(f"'{space.names[column]}' cannot be both categorical and periodic.")
        label_count = len(np.unique(rows[:, column]))
        if label_count > min(MAX_LABEL_COUNT, len(rows) / 2):
            raise InputError(
                f"'{space.names[column]}' is categorical, but has {label_count:,} labels in "
                f"{len(rows):,} pairs."
            )
    dequantizer = Dequantizer.fit(rows, categorical_columns, excluded=periodic_columns)
    transforms = (dequantizer,) if dequantizer else ()
    return replace(
        space, transforms=transforms, categorical=categorical_columns, periodic=periodic_columns
    )


def _with_edges(
    space: Space, rows: Array, extremes: Array, is_given: Array
) -> tuple[Space, list[str]]:
    """Bound a vector at the prior's hard edges, except in the columns where `is_given`."""
    limits, found = space.limits.clone(), []
    minimum, maximum = extremes.min(axis=0), extremes.max(axis=0)
    for column in np.flatnonzero(~is_given).tolist():
        low, high = with_natural_limits(rows[:, column], *find_edges(rows[:, column]))
        low, high = min(low, float(minimum[column])), max(high, float(maximum[column]))
        limits[:, column] = limits.new_tensor([low, high])
        if limits[:, column].isfinite().any() and column not in space.categorical:
            found.append(f"'{space.names[column]}' in [{low:.12g}, {high:.12g}]")
    if dequantizer := space.find_transform(Dequantizer):
        whole_limits = torch.stack([limits[0].ceil(), limits[1].floor()]) + 0.0
        limits = whole_limits.where(dequantizer.whole, limits)
        limits = limits.where(dequantizer.continuous, dequantizer.values.T[[0, -1]])
    return replace(space, limits=limits), found


def _with_channel_limits(
    space: Field, rows: Array, extremes: Array, is_excluded: Array
) -> tuple[Space, list[str]]:
    """Bound each channel of a field where it saturates or at 0, unless `is_excluded`."""
    limits, found = space.limits.clone(), []
    length = space.size // len(space.names)
    for index, name in enumerate(space.names):
        cells = slice(index * length, (index + 1) * length)
        if is_excluded[cells].any():
            continue
        low, high = find_channel_limits(rows[:, cells], extremes[:, cells])
        limits[0, cells], limits[1, cells] = low, high
        if np.isfinite(low):
            found.append(f"{name} > 0" if low == MIN_POSITIVE else f"{name} ≥ {low:g}")
        if np.isfinite(high):
            found.append(f"{name} < 0" if high == -MIN_POSITIVE else f"{name} ≤ {high:g}")
    return replace(space, limits=limits), found


def _with_constraints(space: Space, rows: Array, is_given: Array) -> tuple[Space, list[str]]:
    """Add the linear constraints between a vector's continuous, non-periodic variables."""

    def to_all_columns(constraints: Array, is_included: Array) -> Array:
        expanded = np.zeros((len(constraints), space.size + 1))
        expanded[:, np.append(is_included, True)] = constraints
        return expanded

    is_free = ~space.discrete.numpy() & (rows.min(axis=0) < rows.max(axis=0))
    is_free[list(space.periodic)] = False
    if is_free.sum() < 2:
        return space, []
    equalities = to_all_columns(find_equalities(rows[:, is_free]), is_free)
    limits = space.limits.numpy().copy()
    for equality in equalities:
        columns = np.flatnonzero(equality[:-1])
        is_free[columns[-1]] = False
        if (equality[columns] > 0).all() and (rows[:, columns] >= 0).all():  # a simplex
            columns = columns[~is_given[columns]]
            limits[0, columns] = limits[0, columns].clip(min=0)
    inequalities = to_all_columns(find_inequalities(rows[:, is_free]), is_free)
    inequalities = remove_redundant(inequalities, equalities, limits, rows)
    if not len(equalities) and not len(inequalities):
        return space, []
    polytope = Polytope.from_constraints(equalities, inequalities, limits, rows)
    if polytope is None:
        return space, []
    found = [format_constraint(row, space.names, "=") for row in equalities]
    found += sorted(format_constraint(row, space.names, "≤") for row in inequalities)
    transforms = (*space.transforms, polytope)
    return replace(space, limits=torch.from_numpy(limits), transforms=transforms), found


def _describe_atoms(space: Space) -> list[str]:
    """Describe each variable whose atoms were found and not declared."""
    dequantizer = space.find_transform(Dequantizer)
    if dequantizer is None:
        return []
    found = []
    for column in sorted(set(np.flatnonzero(space.discrete).tolist()) - set(space.categorical)):
        values = " or ".join(f"{value:g}" for value in dequantizer.list_atoms(column))
        if not values:
            kind = "a whole number"
        else:
            kind = f"often exactly {values}" if dequantizer.continuous[column] else f"only {values}"
        found.append(f"'{space.names[column]}' is {kind}")
    return found


def _find_columns(space: Space, names: Sequence[str | int], option: str) -> tuple[int, ...]:
    return tuple(sorted({column for name in names for column in space.find_columns(name, option)}))


def _join_items(items: list[str]) -> str:
    omitted_count = len(items) - MAX_LISTED_ITEMS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(items[:MAX_LISTED_ITEMS]) + suffix
