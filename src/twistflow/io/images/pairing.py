"""Pairing of x's images with y's."""

from dataclasses import replace
from os.path import commonprefix
from pathlib import Path
from string import digits
from typing import Any

import numpy as np
from natsort import natsort_key

from twistflow.errors import InputError
from twistflow.io.images.batches import ImageBatch, ImageDirectory, open_image_batch
from twistflow.io.images.hyperstack import Hyperstack
from twistflow.io.suffixes import get_stem


def align_image_batches(x: ImageBatch, y: ImageBatch) -> ImageBatch:
    """Return y with its files in x's order, and in x's orientation if both show one region."""
    if x.form.orientation != y.form.orientation and _is_concentric(x.first, y.first):
        y = open_image_batch(y.path, replace(y.form, orientation=x.form.orientation))
    if isinstance(x, ImageDirectory) and isinstance(y, ImageDirectory):
        y.paths = _match_paths(x, y)
    return y


def _is_concentric(x: Hyperstack, y: Hyperstack) -> bool:
    """Return whether two NIfTI volumes have the same centre, to within a voxel."""
    if not (x.orientation and y.orientation and x.geometry and y.geometry):
        return False
    x_center = x.geometry.compute_center(x.values.shape[2:])
    y_center = y.geometry.compute_center(y.values.shape[2:])
    tolerance = max(*x.geometry.voxel_size, *y.geometry.voxel_size)
    return bool(np.abs(x_center - y_center).max() <= tolerance)


def _match_paths(x: ImageDirectory, y: ImageDirectory) -> list[Path]:
    """Return y's file for each of x's, by the part of the name that varies in each directory."""
    if _list_stems(x.paths) == _list_stems(y.paths):
        return y.paths
    x_paths, y_paths = _index_paths(x.paths), _index_paths(y.paths)
    for paths, others, directory in ((x_paths, y_paths, y.path), (y_paths, x_paths, x.path)):
        for key, path in paths.items():
            if key not in others:
                raise InputError(f"Images are paired by name, but {directory} has none for {path}.")
    return [y_paths[key] for key in x_paths]


def _list_stems(paths: list[Path]) -> list[str]:
    return [get_stem(path).casefold() for path in paths]


def _index_paths(paths: list[Path]) -> dict[Any, Path]:
    """Key each path by its stem without the common prefix and suffix. Numbers are not split."""
    stems = _list_stems(paths)
    start = len(commonprefix(stems).rstrip(digits))  # noqa: RUF071
    reversed_stems = [stem[start:][::-1] for stem in stems]
    suffix_length = len(commonprefix(reversed_stems).rstrip(digits))  # noqa: RUF071
    index: dict[Any, Path] = {}
    for stem, path in zip(stems, paths, strict=True):
        key = natsort_key(stem[start : len(stem) - suffix_length])
        if index.setdefault(key, path) != path:
            raise InputError(
                f"Images are paired by name, but {path} and {index[key].name} have the same number."
            )
    return index
