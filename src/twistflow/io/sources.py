"""Opening a path as a table, a container of arrays or a batch of images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.io.array_files.container import OPENERS, Container, open_container
from twistflow.io.images.batches import ImageBatch, open_image_batch
from twistflow.io.images.format import ImageFormat
from twistflow.io.images.pairing import align_image_batches
from twistflow.io.suffixes import IMAGE_SUFFIXES, get_suffix
from twistflow.io.tabular.table import TABLE_SUFFIXES, Table, read_table

type Source = Table | Container | ImageBatch


def open_source(path: Path, expected_names: Sequence[str], image_format: ImageFormat) -> Source:
    """`expected_names` are used to find a table's header."""
    suffix = get_suffix(path)
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    if path.is_dir() or suffix in IMAGE_SUFFIXES:
        return open_image_batch(path, image_format)
    if suffix in TABLE_SUFFIXES:
        return read_table(path, expected_names)
    if suffix in OPENERS:
        return open_container(path)
    raise InputError(
        f"{path} has an unknown suffix. twistflow reads {', '.join((*OPENERS, *TABLE_SUFFIXES))}, "
        "images, TIFF stacks, NIfTI volumes and directories of them."
    )


def open_pair_sources(
    paths: Sequence[Path], expected_names: Sequence[Sequence[str]], formats: Sequence[ImageFormat]
) -> tuple[Source, Source]:
    """Return the sources of x and y, with corresponding rows. One file is opened once."""
    if len(paths) not in (1, 2):
        raise InputError(f"Give one file of pairs, or x's file and y's; not {len(paths)} files.")
    if len(paths) == 1:
        source = open_source(paths[0], [*expected_names[0], *expected_names[1]], formats[0])
        return source, source
    x, y = map(open_source, paths, expected_names, formats)
    if isinstance(x, ImageBatch) and isinstance(y, ImageBatch):
        return x, align_image_batches(x, y)
    # An empty row in a table is a failed pair, if that gives the files the same length.
    full_x, full_y = (s.with_empty_rows() if isinstance(s, Table) else s for s in (x, y))
    return (full_x, full_y) if _get_row_counts(full_x) & _get_row_counts(full_y) else (x, y)


def read_labels(sources: Sequence[Source], name: str) -> Array:
    """Return the column or array `name` (rows,) from the first source that has it."""
    candidates = [source for source in sources if not isinstance(source, ImageBatch)]
    if not candidates:
        raise InputError(
            f"{sources[0].path} cannot hold the labels '{name}'. Put them in a table or an HDF5 "
            "file, with x."
        )
    return next((s for s in candidates if name in s.headings), candidates[0]).read_labels(name)


def describe_problem(x_source: Source, y_source: Source) -> dict[str, Any]:
    """Return what a model records of its training files. x's entries take precedence."""
    problem: dict[str, Any] = {}
    for side, source in (("y", y_source), ("x", x_source)):
        if isinstance(source, Container):
            problem |= source.description.problem
        elif isinstance(source, ImageBatch):
            problem[f"{side}_files"] = source.record
            if source.first.white_level:
                problem["value_range"] = source.form.value_range
    return problem


def _get_row_counts(source: Source) -> set[int]:
    if isinstance(source, Container):
        return {count for array in source.arrays.values() for count in array.values.shape[:1]}
    return {len(source)}
