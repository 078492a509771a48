"""Decoding of any supported image file to a `Hyperstack`."""

import struct
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.io.images.hyperstack import Hyperstack
from twistflow.io.images.nifti import read_nifti
from twistflow.io.suffixes import NIFTI_SUFFIXES, get_suffix

DECODING_ERRORS = (OSError, ValueError, RuntimeError, struct.error, Image.DecompressionBombError)


def read_hyperstack(path: Path, orientation: str | None) -> Hyperstack:
    """Read the raw values. A NIfTI volume is reoriented to the axis codes `orientation`."""
    try:
        is_nifti = get_suffix(path) in NIFTI_SUFFIXES
        return read_nifti(path, orientation) if is_nifti else _read_raster(path)
    except InputError:
        raise
    except DECODING_ERRORS as error:
        raise InputError(f"{path} cannot be read as an image: {error}.") from error


def _read_raster(path: Path) -> Hyperstack:
    with path.open("rb") as stream:
        header = stream.read(25)
    if header[:4] == b"\x89PNG" and header[24:] == b"\x10":  # Pillow reduces 16-bit colour to 8
        from imagecodecs import png_decode

        return _stack_pages([np.atleast_3d(png_decode(path.read_bytes()))], 2**16 - 1)
    page_indices = [0]
    if header[:2] in (b"II", b"MM"):
        from twistflow.io.images.tiff import list_full_size_pages, read_tiff

        if stack := read_tiff(path):
            return stack
        page_indices = list_full_size_pages(path)
    with Image.open(path) as image:
        pages = [_read_page(image, index) for index in page_indices]
    if len({page.shape for page in pages}) > 1:
        raise InputError(f"The pages of {path} differ in size or in colour.")
    return _stack_pages(pages, 255)


def _read_page(image: Image.Image, index: int) -> Array:
    image.seek(index)
    page = ImageOps.exif_transpose(image)
    return np.asarray(page.convert("LA" if Image.getmodebase(page.mode) == "L" else "RGBA"))


def _stack_pages(pages: list[Array], white_level: int) -> Hyperstack:
    """Stack `pages` (H, W, C). A second or fourth channel is alpha, composited over black."""
    levels = np.moveaxis(np.stack(pages), -1, 0)
    if len(levels) in (2, 4):
        levels = levels[:-1] * (levels[-1] / white_level)
    return Hyperstack(levels[None], white_level)
