"""Choosing the columns or arrays of a file that hold x or y."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from twistflow.errors import InputError
from twistflow.io.array_files.container import Container
from twistflow.io.tabular.table import Table
from twistflow.spaces.names import NameIndex
from twistflow.spaces.parts import Parts
from twistflow.spaces.space import Space


@dataclass(frozen=True)
class SideRequest:
    """What is to be read from one source.

    Attributes:
        side: "x" or "y".
        names: The columns or arrays that the user named, if any.
        label_names: The columns that label rows, which are never read as values by default.
        is_only_side: Whether the source holds no other side, so that it needs no `names`.
        space: The fitted model's space for this side, if there is a model.
    """

    side: str
    names: Sequence[str]
    label_names: Sequence[str]
    is_only_side: bool
    space: Space | None = None

    @property
    def expected_names(self) -> list[str]:
        """The names that a table's header may have."""
        names = list(self.names)
        if not names and self.space is not None:
            names += self.space.names
            for part in _list_parts(self.space):
                names += [part.label, *part.names]
        return [*names, *self.label_names]


def list_default_names(source: Table | Container, request: SideRequest) -> list[str]:
    """Return the names to read if neither the user nor a model gives any."""
    side, headings = request.side, source.headings
    if isinstance(source, Table) and not request.is_only_side:
        raise InputError(
            f"Specify which columns of {source.path} are {side}, as in --{side} a,b or a:z. It has "
            f"{headings.describe()}."
        )
    if isinstance(source, Container):
        if not request.is_only_side:
            return [side]
        if not source.is_table:
            return list(source.arrays) if len(source.arrays) == 1 else [side]
        if side in headings and not source.are_columns([side]):  # a column of lists
            return [side]
    names = source.list_columns(request.label_names)
    numeric_names = [name for name in names if not source.is_text(name)]
    if 0 < len(numeric_names) < len(names):
        skipped = ", ".join(name for name in names if name not in numeric_names)
        warnings.warn(f"{source.path}: skipped the text columns {skipped}.", stacklevel=2)
    return numeric_names or names


def match_parts(
    source: Table | Container, request: SideRequest, space: Space
) -> tuple[Table | Container, list[tuple[Space, list[str]]]]:
    """Find the columns or arrays that hold each part of a model's `space`.

    Returns:
        The source, or the group in it that holds this side, and a (part, names) for each part.
        If the file does not store the parts separately, `space` itself is the only part.
    """
    names, is_only_side = source.headings.expand_ranges(request.names), request.is_only_side
    if isinstance(source, Container):
        if not names and _has_whole_side(source, space):
            names = [space.label]
        if len(names) == 1 and (group := source.open_group(names[0])):
            source, names, is_only_side = group, [], False
    parts, headings = _list_parts(space), source.headings
    by_variable, by_part = _list_variable_names(source, space), [[part.label] for part in parts]
    default = [_choose_names(source, *forms) for forms in zip(by_variable, by_part, strict=True)]
    if names:
        for grouping in (default, by_variable, by_part):
            expected = list(itertools.chain(*grouping))
            if len(names) == len(expected):
                ordered = _order_names(names, expected)
                return source, list(zip(parts, _regroup_names(ordered, grouping), strict=True))
        return source, [(space, names)]
    is_found = [name in headings for name in itertools.chain(*default)]
    if is_only_side and not all(is_found):  # fall back to the position, where that is safe
        is_one_table = source.is_table and len(parts) == 1
        if is_one_table and not (space.named and source.has_header):
            return source, [(parts[0], list_default_names(source, request))]
        if _is_single_array(source) and not any(is_found):
            return source, [(space, headings.labels)]
        if is_one_table and len(is_found) > 1 and not any(is_found):
            raise InputError(
                f"{source.path} has no column '{default[0][0]}'; it holds {headings.describe()}. "
                "If one column holds the whole observation, name it with --y."
            )
    return source, list(zip(parts, default, strict=True))


def _choose_names(
    source: Table | Container, variable_names: list[str], part_name: list[str]
) -> list[str]:
    """A table usually has a column for each variable, and other files an array for each part."""
    forms = (variable_names, part_name) if source.is_table else (part_name, variable_names)
    return next((form for form in forms if form[0] in source.headings), forms[0])


def _is_single_array(source: Table | Container) -> bool:
    """Return whether `source` holds one array, which is not a table's column of numbers."""
    if isinstance(source, Table) or len(source.headings.labels) != 1:
        return False
    return not (source.is_table and source.are_columns(source.headings.labels))


def _list_parts(space: Space) -> tuple[Space, ...]:
    return space.members if isinstance(space, Parts) else (space,)


def _has_whole_side(source: Container, space: Space) -> bool:
    """Return whether one array or group has the name of the side."""
    # A part may have the name of the whole side, as a measurement that `fit` simulated has.
    has_parts = isinstance(space, Parts) and all(name in source.arrays for name in space.parts)
    has_columns = source.is_table and all(name in source.headings for name in space.names)
    return space.label in source.headings and not has_parts and not has_columns


def _list_variable_names(source: Table | Container, space: Space) -> list[list[str]]:
    """Return each part's variable names, as 'part.name' if the space and the file have those."""
    names = [list(part.names) for part in _list_parts(space)]
    is_qualified = all(name in source.headings for name in space.names)
    return _regroup_names(space.names, names) if is_qualified else names


def _order_names(given: list[str], expected: list[str]) -> list[str]:
    """Return the `given` name for each `expected` one: its match, or else the next unmatched."""
    index, unmatched = NameIndex(given, "the given names"), dict(enumerate(given))
    matches = [unmatched.pop(next(iter(index.find_all(name)), -1), None) for name in expected]
    remaining = iter(unmatched.values())
    return [next(remaining) if match is None else match for match in matches]


def _regroup_names(names: Sequence[str], groups: list[list[str]]) -> list[list[str]]:
    """Split `names` into lists with the lengths of `groups`."""
    remaining = iter(names)
    return [list(itertools.islice(remaining, len(group))) for group in groups]
