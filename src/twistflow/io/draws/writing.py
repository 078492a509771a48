"""Writers of draws to a single file, one block at a time."""

import csv
import math
import zipfile
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np
from PIL.PngImagePlugin import PngInfo

from twistflow.errors import InputError
from twistflow.io.atomic import write_atomically
from twistflow.io.draws.netcdf import write_netcdf
from twistflow.io.draws.stream import Draws, buffer_on_disk, make_unique_name
from twistflow.io.images.format import ImageFormat
from twistflow.io.pairs_file import (
    LABEL_KINDS,
    create_dataset,
    create_hdf5,
    flatten_parts,
    write_labels,
)
from twistflow.spaces.space import Space

MAX_PNG_VALUES = 2**27
# A .npy file has no metadata, so twistflow marks one by padding its header to a multiple of this.
NPY_HEADER_BYTES = 448


def write_draws(path: Path, draws: Draws, image_format: ImageFormat) -> None:
    """Write in the format of `path`'s suffix. `image_format` gives a PNG's black and white."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".nc"):  # those two store each observation's label
        draws = draws.fill_empty_rows()
    with write_atomically(path) as temporary:
        if suffix == ".png":
            _write_png(temporary, draws, image_format)
        else:
            WRITERS[suffix](temporary, draws)


def make_csv_header(space: Space) -> list[str]:
    """Return the heading of the observations' labels, and then those of the variables."""
    label_heading = make_unique_name("observation", {name.casefold() for name in space.names})
    return [label_heading, *map(_escape_formula, space.captions)]


def _write_npy(path: Path, draws: Draws) -> None:
    with path.open("wb") as stream:
        _stream_npy(stream, draws)


def _stream_npy(stream: IO[bytes], draws: Draws) -> None:
    """Named parts are written as the fields of a structured array."""
    space = draws.space
    fields = [(name, space.dtype, part.shape) for name, part in draws.parts.items()]
    dtype = np.dtype(fields or space.array_dtype)
    _write_npy_header(stream, dtype, draws.leading_shape if fields else draws.shape)
    for _, rows in draws.blocks:
        stream.write((rows if fields else space.unflatten(rows)).tobytes())


def _write_npy_header(stream: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
    header = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    text = ascii(header).encode()
    text += b" " * (-(len(text) + 13) % NPY_HEADER_BYTES) + b"\n"  # 13: magic, length and newline
    stream.write(np.lib.format.magic(2, 0) + len(text).to_bytes(4, "little") + text)


def _write_npz(path: Path, draws: Draws) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = draws.note.encode()
        if not draws.parts:
            with archive.open("x.npy", "w", force_zip64=True) as stream:
                _stream_npy(stream, draws)
            return
        # An archive is written one array at a time, but each block holds all the parts.
        blocks = (rows for _, rows in draws.blocks)
        with buffer_on_disk(blocks, draws.leading_shape, path.parent) as rows:
            for name, values in draws.space.unflatten(rows).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                    np.lib.format.write_array(stream, values)


def _write_hdf5(path: Path, draws: Draws) -> None:
    """The layout is that of x in a pairs file."""
    space, parts = draws.space, draws.parts
    with create_hdf5(path) as file:
        file.attrs.update(inference_library="twistflow", seed=str(draws.seed))
        datasets = {
            name: create_dataset(file, name, (*draws.leading_shape, *part.shape), space.array_dtype)
            for name, part in flatten_parts({"x": parts or space}).items()
        }
        for kind in LABEL_KINDS:
            part_labels = {name: getattr(part, kind) for name, part in parts.items()}
            write_labels(file, {f"x_{kind}": part_labels or getattr(space, kind)})
        if draws.observation_labels.dtype.kind == "U":
            file["observation"] = draws.observation_labels.astype(h5py.string_dtype())
        for index, rows in draws.iter_by_observation():
            for name, values in flatten_parts({"x": space.unflatten(rows)}).items():
                datasets[name][index] = values


def _write_csv(path: Path, draws: Draws) -> None:
    if len(draws.space.names) != draws.space.size:
        raise InputError("CSV holds vectors only. Write a field's draws as .npy, .h5 or .nc.")
    header, labels = make_csv_header(draws.space), draws.observation_labels
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(header if draws.batch_shape else header[1:])
        for (*batch_index, _), rows in draws.iter_by_observation():
            label = [_escape_formula(str(labels[index])) for index in batch_index]
            writer.writerows([*label, *row] for row in rows.astype(str).tolist())


def _escape_formula(text: str) -> str:
    """A spreadsheet would evaluate a cell such as "=1+1"."""
    return f"'{text}" if text.lstrip()[:1] in "=+-@" else text


def _write_png(path: Path, draws: Draws, image_format: ImageFormat) -> None:
    """Write a montage: a row for each observation, or a near-square grid for a single one."""
    space = draws.space
    if len(space.grid) != 2 or math.prod(draws.shape) > MAX_PNG_VALUES:
        raise InputError(
            f"A PNG holds 2-D fields of up to {MAX_PNG_VALUES:,} values in all, not draws "
            f"shaped {draws.shape}. Write them as .npy."
        )
    column_count = draws.count if draws.batch_shape else math.ceil(math.sqrt(draws.count))
    row_count = math.ceil(draws.observation_count * draws.count / column_count)
    black = image_format.required_range[0]
    tiles = np.full((row_count * column_count, space.size), black, dtype=np.float32)
    for block, rows in draws.blocks:
        tiles[block] = np.nan_to_num(rows, nan=black)
    montage = tiles.reshape(row_count, column_count, *space.layout).transpose(2, 0, 3, 1, 4)
    image = image_format.to_image(montage.reshape(len(montage), row_count * space.grid[0], -1))
    metadata = PngInfo()
    metadata.add_text("Comment", draws.note)
    image.save(path, "PNG", pnginfo=metadata)


WRITERS = {
    ".npy": _write_npy,
    ".npz": _write_npz,
    ".h5": _write_hdf5,
    ".csv": _write_csv,
    ".nc": write_netcdf,
}
DRAW_SUFFIXES = (*WRITERS, ".png")
