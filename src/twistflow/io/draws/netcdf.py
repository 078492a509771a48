"""Draws as netCDF in ArviZ's layout: a `posterior` group of variables over (chain, draw, ...)."""

import math
from pathlib import Path
from typing import BinaryIO

import h5py
import numpy as np

from twistflow.io.draws.stream import Draws, make_unique_name
from twistflow.io.pairs_file import escape_name


def write_netcdf(path: Path | BinaryIO, draws: Draws) -> None:
    """Write a block at a time. xarray could do that only through Dask."""
    import h5netcdf

    coordinates = {"chain": np.arange(1), "draw": np.arange(draws.count)}
    if draws.batch_shape:
        labels = draws.observation_labels
        is_text = labels.dtype.kind == "U"
        coordinates["observation"] = labels.astype(h5py.string_dtype() if is_text else int)
    leading_dimensions, variables = list(coordinates), _describe_variables(draws)
    for _, sizes in variables.values():
        coordinates |= {dimension: np.arange(size) for dimension, size in sizes.items()}
    with h5netcdf.File(path, "w") as file:
        group = file.create_group("posterior")
        group.attrs.update(inference_library="twistflow", seed=str(draws.seed))
        group.dimensions = {name: len(values) for name, values in coordinates.items()}
        for name, values in coordinates.items():
            group.create_variable(name, (name,), values.dtype, values)
        targets = []
        for name, (unit, sizes) in variables.items():
            if name in coordinates:
                name = make_unique_name(name, {*coordinates, *variables})
            target = group.create_variable(name, (*leading_dimensions, *sizes), draws.space.dtype)
            target.attrs["units"] = unit
            targets.append((target, tuple(sizes.values())))
        ends = np.cumsum([math.prod(shape) for _, shape in targets])[:-1]
        for (*observation, draw_slice), rows in draws.iter_by_observation():
            for (target, shape), values in zip(targets, np.split(rows, ends, 1), strict=True):
                target[0, draw_slice, *observation] = values.reshape(-1, *shape)


def _describe_variables(draws: Draws) -> dict[str, tuple[str, dict[str, int]]]:
    """Return each variable's unit and its own dimensions' sizes, in the order of a flat row."""
    space, variables = draws.space, {}
    for name, part in draws.parts.items():
        sizes = {f"{escape_name(name)}_dim_{i}": size for i, size in enumerate(part.shape)}
        variables[escape_name(name)] = ", ".join(dict.fromkeys(part.units)), sizes
    grid = {f"axis_{i}": size for i, size in enumerate(space.grid)}
    return variables or {
        escape_name(name): (unit, grid) for name, unit in zip(space.names, space.units, strict=True)
    }
