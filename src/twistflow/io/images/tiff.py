"""TIFF stacks: plain, ImageJ and OME."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.io.images.geometry import MILLIMETERS_PER_UNIT, VoxelGeometry, compute_unit_ratio
from twistflow.io.images.hyperstack import Hyperstack
from twistflow.io.suffixes import get_suffix

# For each value of the Orientation tag: whether to transpose, and then the steps along Y and X.
ORIENTATIONS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}
UNIT_ALIASES = {"in": "inch", "meter": "m", "pixel": ""}
UNIT_ALIASES |= dict.fromkeys(("micron", "microns", "µm", "μm", "\\u00B5m"), "um")
# tifffile's axis codes. Regions and mosaic tiles are examples, as time points are, and
# wavelengths and lifetime bins are channels.
AXIS_ROLES = dict(zip("TRMCEHZ", "TTTCCCZ", strict=True))
MAX_INFERRED_CHANNELS = 4  # a longer unnamed axis is taken as depth
TIFFFILE_IMAGEJ_VERSION = "1.11a"  # what tifffile writes where ImageJ writes its own version


def read_tiff(path: Path) -> Hyperstack | None:
    """Return None for a palette, CMYK and the like, which Pillow converts to RGB."""
    with tifffile.TiffFile(path) as tiff:
        series = _list_series(tiff, path)
        page = series[0].keyframe
        # Microscopy software stores raw counts. A palette or MINISWHITE is only its display table.
        is_raw = (tiff.is_imagej or tiff.is_ome) and page.samplesperpixel == 1
        needs_conversion = page.photometric > tifffile.PHOTOMETRIC.RGB and not is_raw
        if page.bitspersample < 8 or (page.bitspersample == 8 and needs_conversion):
            return None
        values = np.stack([item.asarray() for item in series])
        values = _arrange_axes(values, _name_axes(tiff, series[0]), path)
        geometry = _read_geometry(tiff, page)
        orientation = page.tags.valueof("Orientation")
    is_transposed, y_step, x_step = ORIENTATIONS.get(orientation, (False, 1, 1))
    if is_transposed:
        values, geometry = values.swapaxes(3, 4), geometry and geometry.transpose((0, 2, 1))
    values = values[..., ::y_step, ::x_step]
    if values.dtype.kind != "u" or page.bitspersample > 16:
        return Hyperstack(values, None, geometry)
    white_level = 2**page.bitspersample - 1
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and not is_raw:
        values = white_level - values
    if tifffile.EXTRASAMPLE.UNASSALPHA in page.extrasamples:  # composited over black
        values = values[:, :-1] * (values[:, -1:] / white_level)
    elif tifffile.EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
        values = values[:, :-1]
    return Hyperstack(values, white_level, geometry)


def list_full_size_pages(path: Path) -> list[int]:
    with tifffile.TiffFile(path) as tiff:
        return [i for i, page in enumerate(tiff.pages) if not page.aspage().is_reduced]


def _list_series(tiff: tifffile.TiffFile, path: Path) -> list[tifffile.TiffPageSeries]:
    """Return the file's full-size series, which must be complete and of one shape."""
    series = [item for item in tiff.series if not item.keyframe.is_reduced] or list(tiff.series)
    if tiff.is_ome:  # each file of a multi-file dataset also lists the positions of the others
        series = [item for item in series if any(p is not None and p.parent is tiff for p in item)]
        if any(page is None for item in series for page in item):  # tifffile would fill in zeros
            raise ValueError("some of the planes that its OME metadata list are missing")
    if not series or _is_truncated(tiff):
        raise ValueError("it is truncated or corrupt")
    if len({(item.shape, item.axes) for item in series}) > 1:
        raise InputError(f"The pages of {path} differ in size or in colour.")
    return series


def _is_truncated(tiff: tifffile.TiffFile) -> bool:
    """tifffile only logs truncation. The last page's offset to a next page must be 0."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    plane_count = tiff.series[0].size // tiff.series[0].keyframe.size
    declared_count = (tiff.imagej_metadata or {}).get("images", 0) if len(tiff.pages) == 1 else 0
    return any(tiff.filehandle.read(tiff.tiff.offsetsize)) or plane_count < declared_count


def _name_axes(tiff: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> str:
    """Return a code for the axis that indexes the series, then for each of theirs. Q is unknown."""
    axes = "".join(axis if axis in "SYX" else AXIS_ROLES.get(axis, "Q") for axis in series.axes)
    # Unless it is given axes, tifffile declares the pages of an ImageJ stack to be channels.
    is_tifffile = (tiff.imagej_metadata or {}).get("ImageJ") == TIFFFILE_IMAGEJ_VERSION
    if is_tifffile and axes in ("CYX", "CYXS") and series.shape[0] > MAX_INFERRED_CHANNELS:
        axes = axes.replace("C", "Q")
    # Series with axes of their own are stage positions. Otherwise they are pages.
    has_positions = tiff.is_ome or any(axis in "TCZ" for axis in axes)
    return ("T" if has_positions else "Q") + axes


def _arrange_axes(values: Array, axes: str, path: Path) -> Array:
    """Return `values` as (T, C, Z, Y, X). Unknown axes take the last free roles, in order."""
    roles = {i: axis for i, axis in enumerate(axes) if values.shape[i] > 1 or axis in "YX"}
    unknown = [i for i, role in roles.items() if role == "Q"]
    free_roles = [role for role in "TCZ" if role not in roles.values()]
    if len(unknown) > len(free_roles):
        raise InputError(f"{path} has the axes {axes[1:]}, and at most TCZYX are supported.")
    if len(unknown) == 2 < len(free_roles):
        free_roles = ["T", "C" if values.shape[unknown[1]] <= MAX_INFERRED_CHANNELS else "Z"]
    roles |= dict(zip(unknown[::-1], free_roles[::-1], strict=False))
    order = sorted(range(len(axes)), key=lambda i: "TCSZYX".index(roles.get(i, "T")))
    shape = [
        math.prod(values.shape[i] for i, role in roles.items() if role in merged_roles)
        for merged_roles in ("T", "CS", "Z", "Y", "X")
    ]
    return values.transpose(order).reshape(shape)


def _read_geometry(tiff: tifffile.TiffFile, page: Any) -> VoxelGeometry | None:
    """Return the geometry of the axes (Z, Y, X), which run along the world's z, y and x."""
    if tiff.is_ome:
        images = tifffile.xml2dict(tiff.ome_metadata or "")["OME"].get("Image", {})
        pixels = (images[0] if isinstance(images, list) else images).get("Pixels", {})
        sizes = [pixels.get(f"PhysicalSize{axis}") for axis in "XYZ"]
        units = [pixels.get(f"PhysicalSize{axis}Unit", "µm") for axis in "XYZ"]
    else:
        metadata = tiff.imagej_metadata or (tiff.shaped_metadata or [{}])[0]
        unit = metadata.get("unit", RESOLUTION_UNITS.get(page.resolutionunit, ""))
        has_resolution = "XResolution" in page.tags and (unit or page.resolution != (1, 1))
        sizes = [1 / density if has_resolution and density else None for density in page.resolution]
        sizes.append(metadata.get("spacing"))
        units = [unit, metadata.get("yunit", unit), metadata.get("zunit", unit)]
    sizes = [n if isinstance(n, int | float) and 0 < abs(n) < math.inf else None for n in sizes]
    if not any(sizes):
        return None
    units = [UNIT_ALIASES.get(str(unit), str(unit)) for unit in units]
    steps = [
        abs(size) * compute_unit_ratio(unit, units[0]) if size else 1.0
        for size, unit in zip(sizes, units, strict=True)
    ]
    return VoxelGeometry(np.diag([*steps, 1.0]), units[0]).transpose((2, 1, 0))


def write_tiff(path: Path, stack: Hyperstack, note: str) -> None:
    """Write in single precision: OME-TIFF if complex or named .ome.tif, and otherwise ImageJ."""
    slices, geometry = stack.slices, stack.get_example_geometry(2)
    dtype = np.dtype(np.complex64 if slices.dtype.kind == "c" else np.float32)
    is_ome = dtype.kind == "c" or ".ome" in get_suffix(path)
    metadata: dict[str, Any] = {"axes": "TZCYX"}
    options: dict[str, Any] = {"ome": True} if is_ome else {"imagej": True}
    if geometry is not None:
        (y, x, z), unit = geometry.voxel_size.tolist(), geometry.unit
        options["resolution"] = 1 / x, 1 / y
        options["resolutionunit"] = {"inch": "INCH", "cm": "CENTIMETER"}.get(unit, "NONE")
        if is_ome:
            unit = unit if unit in MILLIMETERS_PER_UNIT else "pixel"
            unit = {"um": "µm", "inch": "in"}.get(unit, unit)
            for axis, size in zip("XYZ", (x, y, z), strict=True):
                metadata |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
        else:
            metadata |= {"spacing": z, "unit": unit if unit and unit.isascii() else "pixel"}
    tifffile.imwrite(
        path,
        (slices[index].astype(dtype) for index in np.ndindex(slices.shape[:3])),
        shape=slices.shape,
        dtype=dtype,
        bigtiff=is_ome and slices.size * dtype.itemsize > 2**32 - 2**25,
        photometric="minisblack",
        software=note,
        metadata=metadata,
        **options,
    )


def is_own_tiff(path: Path) -> bool:
    with tifffile.TiffFile(path) as tiff:
        return tiff.pages.first.software.startswith("twistflow")
