"""The reader of pairs, observations and masks, for all file formats."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.io.array_files.container import Container
from twistflow.io.images.batches import ImageBatch, Stack
from twistflow.io.images.format import ImageFormat
from twistflow.io.long_tables import NestedRowSets, RowSets
from twistflow.io.matching import SideRequest
from twistflow.io.pairs_file import Description
from twistflow.io.sides import Side, read_side
from twistflow.io.sources import (
    Source,
    describe_problem,
    open_pair_sources,
    open_source,
    read_labels,
)
from twistflow.io.tabular.table import Table
from twistflow.spaces.groups import has_groups
from twistflow.spaces.space import Space


@dataclass(frozen=True)
class ColumnSelection:
    """The columns or arrays that the user named.

    `by` identifies the rows of one pair's trials. After a comma, it identifies their groups.
    """

    x: Sequence[str] = ()
    y: Sequence[str] = ()
    groups: str | None = None
    by: str | None = None

    @property
    def by_names(self) -> list[str]:
        return [name.strip() for name in self.by.split(",")] if self.by else []

    @property
    def label_names(self) -> list[str]:
        return [name for name in (self.groups, *self.by_names) if name]


@dataclass(frozen=True)
class PairData:
    """x and y, each an array or a dict of arrays. Large arrays stay on disk until sliced."""

    x: Any
    y: Any
    groups: Any = None
    description: Description = field(default_factory=Description)


@dataclass(frozen=True)
class Observations:
    """One observation or a batch.

    Attributes:
        labels: For a batch from a table, each one's row index or its label under `--by`.
        stacks: For images, which of them share a file, and where they lie in space.
        group_labels: The label of each group, for one observation from a table with groups.
    """

    values: Any
    labels: Array | None = None
    stacks: Sequence[Stack] = ()
    group_labels: Sequence[str] = ()


def read_pairs(
    paths: Sequence[Path],
    selection: ColumnSelection = ColumnSelection(),
    formats: tuple[ImageFormat, ImageFormat] = (ImageFormat(), ImageFormat()),
    *,
    spaces: tuple[Space, Space] | tuple[None, None] = (None, None),
    settings: Mapping[str, Space | None] | None = None,
    max_pair_count: int | None = None,
) -> PairData:
    """Read pairs as the files store them or, given `spaces`, in a fitted model's layout.

    Args:
        paths: One file of pairs, or x's file and y's.
        selection: The user's names for the columns or arrays.
        formats: How to read images of x and of y.
        spaces: A model's x and y. Values are then matched to them by name.
        settings: The parameters of a known operator, each with its space if there is a model.
            A file may then omit the measurement, and y is None or a dict of settings.
        max_pair_count: With `spaces`, read only this many pairs, and warn if there are more.
    """
    x_request, y_request = (
        SideRequest(side, names, selection.label_names, len(paths) == 2, space)
        for side, names, space in zip("xy", (selection.x, selection.y), spaces, strict=True)
    )
    expected_names = x_request.expected_names, y_request.expected_names
    x_source, y_source = sources = open_pair_sources(paths, expected_names, formats)
    row_sets, problem = _read_row_sets(sources, selection), describe_problem(*sources)
    read = partial(read_side, row_sets=row_sets, max_row_count=max_pair_count)
    has_model, is_one_file = spaces[0] is not None, len(paths) == 1
    if (
        is_one_file
        and settings is not None
        and _has_only_x(x_source, selection, settings, has_model)
    ):
        excluded = [*selection.label_names, *settings]
        x = read(x_source, replace(x_request, label_names=excluded, is_only_side=True))
        names = list(settings) if has_model else selection.y
        parts = {
            name: read(y_source, replace(y_request, names=[name], space=settings[name]))
            for name in (names if isinstance(y_source, Container) else ())
        }
        y = Side({name: part.values for name, part in parts.items()} or None)
        y.row_counts.update(*(part.row_counts for part in parts.values()))
        if "y_files" in problem:  # observations are oriented as x is, but their grid is unknown
            problem["y_files"] |= {"placement": None}
    elif is_one_file and _has_only_one_side(x_source):
        raise InputError(f"{paths[0]} holds only x or only y. Give two files: x's, then y's.")
    else:
        x, y = read(x_source, x_request), read(y_source, y_request)
    groups, row_counts = _read_groups(sources, selection, row_sets), x.row_counts | y.row_counts
    if max_pair_count is not None and max(row_counts, default=0) > max_pair_count:
        if len(row_counts) > 1:
            raise InputError(f"x and y must have one row per pair, but have {sorted(row_counts)}.")
        message = f"Using the first {max_pair_count:,} of {max(row_counts):,} pairs."
        warnings.warn(message, stacklevel=2)
        groups = None if groups is None else groups[:max_pair_count]
    return PairData(x.values, y.values, groups, Description(x.labels | y.labels, problem))


def read_observations(
    path: Path, space: Space, selection: ColumnSelection, image_format: ImageFormat
) -> Observations:
    """Read one observation or a batch, in the layout of `space`, which is a model's y."""
    request = SideRequest("y", selection.y, selection.label_names, True, space)
    source = open_source(path, request.expected_names, image_format)
    if has_groups(space) and len(selection.by_names) == 1:  # the table is one observation
        labels = read_labels([source], selection.by_names[0])
        groups = NestedRowSets(np.zeros(len(labels)), labels, path)
        batch = read_side(source, request, groups, is_observation=True).values
        values = (
            {name: part[0] for name, part in batch.items()} if isinstance(batch, dict) else batch[0]
        )
        return Observations(values, group_labels=groups.group_labels.astype(str).tolist())
    row_sets = _read_row_sets([source], selection)
    side = read_side(source, request, row_sets, is_observation=True)
    if isinstance(source, ImageBatch):
        return Observations(side.values, stacks=source.stacks)
    return Observations(side.values, row_sets.labels.astype(str) if row_sets else side.row_indices)


def read_mask(path: Path, space: Space, image_format: ImageFormat) -> Any:
    """Read an array, or an image on the grid of `space`, that is 0 where x is not to be scored."""
    source = open_source(path, (), replace(image_format, channels=1, value_range=(0, 1)))
    if isinstance(source, Table):
        raise InputError(f"A mask must be an array, an image or a volume, but {path} is a table.")
    if isinstance(source, Container):
        return source.get_array("mask", allow_only_array=True)
    examples = source.first.to_examples(len(space.grid))
    return examples[0, 0] if examples.shape[:2] == (1, 1) else examples.squeeze()


def _has_only_x(
    source: Source,
    selection: ColumnSelection,
    settings: Mapping[str, Space | None],
    has_model: bool,
) -> bool:
    """Return whether `source` has x, and perhaps an operator's `settings`, but no measurement."""
    if isinstance(source, Table) or selection.by or not set(selection.y) <= set(settings):
        return False
    if isinstance(source, ImageBatch) or selection.y:
        return True
    excluded = {name.casefold() for name in (*settings, *selection.label_names, "groups")}
    names = {name.casefold() for name in source.arrays} - excluded
    # In pairs that test a model, a second array might be the measurement, so it is not ignored.
    return all(name.partition("/")[0] != "y" for name in names) and not (
        has_model and len(names) > 1
    )


def _has_only_one_side(source: Source) -> bool:
    return isinstance(source, ImageBatch) or (isinstance(source, Container) and "" in source.arrays)


def _read_row_sets(sources: Sequence[Source], selection: ColumnSelection) -> RowSets | None:
    match [read_labels(sources, name) for name in selection.by_names]:
        case []:
            return None
        case [labels]:
            return RowSets(labels, sources[-1].path)
        case [labels, group_labels]:
            return NestedRowSets(labels, group_labels, sources[-1].path)
    raise InputError(f"--by takes one column, or two as in study,subject; not {selection.by}.")


def _read_groups(
    sources: Sequence[Source], selection: ColumnSelection, row_sets: RowSets | None
) -> Array | None:
    """Return each pair's group label. A container's array `groups` needs no option."""
    has_default = any(isinstance(s, Container) and "groups" in s.headings for s in sources)
    if selection.groups is None and not has_default:
        return None
    labels = read_labels(sources, selection.groups or "groups")
    return row_sets.get_shared_values(labels, "the group") if row_sets else labels
