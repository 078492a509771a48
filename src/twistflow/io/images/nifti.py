"""NIfTI volumes. Their axes are in nibabel's order: i, j, k, time, channel."""

import gzip
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from twistflow.errors import import_extra
from twistflow.io.images.geometry import MILLIMETERS_PER_UNIT, VoxelGeometry
from twistflow.io.images.hyperstack import Hyperstack
from twistflow.io.suffixes import get_suffix

NIFTI_UNITS = {"": "unknown", "m": "meter", "mm": "mm", "um": "micron"}
MAX_NIFTI1_AXIS_LENGTH = 2**15 - 1


def read_nifti(path: Path, orientation: str | None) -> Hyperstack:
    """Read a volume, apply its slope and intercept, and reorient it to `orientation`."""
    image = _load_image(path)
    try:
        values = np.asarray(image.dataobj)
    except (EOFError, zlib.error) as error:
        raise ValueError("it is truncated or corrupt") from error
    if values.dtype.names:  # RGB
        values = structured_to_unstructured(values).reshape(*(*values.shape, 1, 1)[:4], -1)
    elif values.dtype.kind == "f" and image.get_data_dtype().itemsize <= 2:
        values = values.astype(np.float32)
    values = values.reshape(*(*values.shape, 1, 1, 1)[:4], -1).transpose(3, 4, 0, 1, 2)
    header, affine = image.header, image.affine
    if not np.isfinite(affine).all() or not np.linalg.det(affine):
        return Hyperstack(values, slice_axis=2)
    unit = {name: unit for unit, name in NIFTI_UNITS.items()}[header.get_xyzt_units()[0]]
    code = int(header["sform_code"]) or int(header["qform_code"])
    stack = Hyperstack(values, geometry=VoxelGeometry(affine, unit, code), slice_axis=2)
    if not code:  # the affine gives only the voxel size
        return stack
    return _reorient_stack(replace(stack, orientation=_get_axis_codes(affine)), orientation)


def write_nifti(path: Path, stack: Hyperstack, note: str) -> None:
    """Write in the source file's orientation, a volume at a time, so `stack` may be on disk."""
    nibabel = _import_nibabel()
    stack = _reorient_stack(stack, stack.geometry.source_orientation if stack.geometry else None)
    geometry = stack.geometry or VoxelGeometry(np.eye(4), code=0)
    if geometry.unit in MILLIMETERS_PER_UNIT and geometry.unit not in NIFTI_UNITS:
        geometry = geometry.to_unit("um" if geometry.unit == "nm" else "mm")
    time_count, channel_count, *volume = stack.values.shape
    shape = [*volume, channel_count] if time_count == 1 else [*volume, time_count, channel_count]
    while shape[-1] == 1 and len(shape) > 2:
        shape.pop()
    fits_version_1 = max(shape) <= MAX_NIFTI1_AXIS_LENGTH
    header = nibabel.Nifti1Header() if fits_version_1 else nibabel.Nifti2Header()
    header.set_data_shape(shape)
    header.set_data_dtype(stack.values.dtype)
    header.set_sform(geometry.affine, geometry.code)
    header.set_qform(geometry.affine, geometry.code)
    header.set_xyzt_units(NIFTI_UNITS.get(geometry.unit, "unknown"))
    header.set_intent("vector" if len(shape) == 5 else "none")
    header["descrip"] = note
    is_compressed = get_suffix(path).endswith(".gz")
    with gzip.open(path, "wb", compresslevel=1) if is_compressed else path.open("wb") as stream:
        header.write_to(stream)
        for channel, time in np.ndindex(channel_count, time_count):
            stream.write(stack.values[time, channel].tobytes("F"))


def is_own_nifti(path: Path) -> bool:
    return _load_image(path).header["descrip"].item().startswith(b"twistflow")


def _import_nibabel() -> Any:
    return import_extra("nibabel", "nifti")


def _load_image(path: Path) -> Any:
    nibabel = _import_nibabel()
    try:
        image = nibabel.load(path, mmap=False)
    except (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError) as error:
        raise ValueError("it is not NIfTI") from error
    if not isinstance(image, nibabel.Nifti1Image):
        raise ValueError("it holds no volume")
    return image


def _get_axis_codes(affine: Any) -> str:
    return "".join(_import_nibabel().aff2axcodes(affine))


def _reorient_stack(stack: Hyperstack, codes: str | None) -> Hyperstack:
    """Swap and flip axes to the axis `codes`. A single slice is never moved out of its plane."""
    geometry = stack.geometry
    if codes is None or geometry is None or codes == _get_axis_codes(geometry.affine):
        return stack
    orientations, volume_shape = _import_nibabel().orientations, stack.values.shape[2:]
    transform = orientations.ornt_transform(
        orientations.io_orientation(geometry.affine), orientations.axcodes2ornt(codes)
    )
    if volume_shape[2] == 1 and transform[2, 0] != 2:
        return stack
    values = orientations.apply_orientation(stack.values.transpose(2, 3, 4, 0, 1), transform)
    geometry = replace(
        geometry,
        affine=geometry.affine @ orientations.inv_ornt_aff(transform, volume_shape),
        source_orientation=_get_axis_codes(geometry.affine),
    )
    return Hyperstack(values.transpose(3, 4, 0, 1, 2), None, geometry, 2, codes)
