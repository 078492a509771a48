"""A command replaces an earlier result of its own kind, and any other file only if forced."""

import csv
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import h5py

from twistflow.errors import InputError
from twistflow.io.atomic import require_writable
from twistflow.io.draws.writing import NPY_HEADER_BYTES
from twistflow.io.images.nifti import is_own_nifti
from twistflow.io.suffixes import (
    IMAGE_SUFFIXES,
    NIFTI_SUFFIXES,
    SEGY_SUFFIXES,
    TIFF_SUFFIXES,
    get_suffix,
)


def require_replaceable(
    path: Path,
    suffixes: tuple[str, ...],
    inputs: Sequence[Path | None],
    force: bool,
    header: Sequence[str] = (),
) -> None:
    """Raise unless `path` is new, is an earlier result, or may be replaced by `force`.

    Args:
        suffixes: The suffixes that `path` may have.
        inputs: Files or directories of images that are never replaced.
        header: For a CSV file of draws, the result of `make_csv_header`.
    """
    suffix, protected = get_suffix(path), [name for name in inputs if name is not None]
    is_in_input = any(path.resolve().parent == name.resolve() for name in protected)
    if is_in_input and suffix in IMAGE_SUFFIXES:
        protected.append(path)
    require_writable(path, suffixes, tuple(protected))
    if force or not path.exists() or not path.stat().st_size:
        return
    try:
        is_own = _has_header(path, header) if suffix == ".csv" else RECOGNIZERS[suffix](path)
    except (OSError, EOFError, ValueError, LookupError, csv.Error, zipfile.BadZipFile):
        is_own = False
    if not is_own:
        raise InputError(
            f"{path} exists, and is not an earlier result of this command. Choose another name, "
            "or replace it with --force."
        )


def _has_header(path: Path, header: Sequence[str]) -> bool:
    with path.open(newline="", encoding="utf-8") as stream:
        return next(csv.reader(stream)) in (list(header), list(header[1:]))


def _read_prefix(path: Path, size: int = 4096) -> bytes:
    with path.open("rb") as stream:
        return stream.read(size)


def _is_own_npy(path: Path) -> bool:
    prefix = _read_prefix(path, 12)
    length = 12 + int.from_bytes(prefix[8:], "little")
    return prefix[:7] == b"\x93NUMPY\x02" and length % NPY_HEADER_BYTES == 0


def _is_own_npz(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return archive.comment.startswith(b"twistflow")


def _is_own_hdf5(path: Path) -> bool:
    with h5py.File(path) as file:
        return file.attrs["inference_library"] == "twistflow"


def _is_own_netcdf(path: Path) -> bool:
    with h5py.File(path) as file:
        return list(file) == ["posterior"] and "twistflow" in str(
            file["posterior"].attrs["inference_library"]
        )


def _is_own_tiff(path: Path) -> bool:
    from twistflow.io.images.tiff import is_own_tiff

    return is_own_tiff(path)


def _is_own_model(path: Path) -> bool:
    length = int.from_bytes(_read_prefix(path, 8), "little")
    return b'"twistflow":' in _read_prefix(path, 8 + min(length, path.stat().st_size))


RECOGNIZERS: dict[str, Callable[[Path], bool]] = {
    ".npy": _is_own_npy,
    ".npz": _is_own_npz,
    ".h5": _is_own_hdf5,
    ".nc": _is_own_netcdf,
    ".safetensors": _is_own_model,
    ".png": lambda path: b"Comment\0twistflow" in _read_prefix(path),
    ".pdf": lambda path: b"/Creator (twistflow)" in path.read_bytes(),
    ".svg": lambda path: b"<dc:title>twistflow</dc:title>" in _read_prefix(path),
    **dict.fromkeys((".html", ".htm"), lambda path: b"<title>twistflow" in _read_prefix(path)),
    **dict.fromkeys(SEGY_SUFFIXES, lambda path: "twistflow:".encode("cp500") in _read_prefix(path)),
    **dict.fromkeys(TIFF_SUFFIXES, _is_own_tiff),
    **dict.fromkeys(NIFTI_SUFFIXES, is_own_nifti),
}
