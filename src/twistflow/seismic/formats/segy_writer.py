"""Writing velocity sections as SEG-Y of revision 1, or of revision 2 where they need it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.io.draws.maps import MapFiles
from twistflow.io.draws.stream import Draws
from twistflow.io.images.batches import Stack
from twistflow.io.images.geometry import VoxelGeometry
from twistflow.io.images.hyperstack import Hyperstack
from twistflow.seismic.problem import parse_problem

MAX_INT16 = 2**15 - 1

type Fields = dict[tuple[int, str], Any]  # keyed by (first byte from 1, dtype)


def create_section_files(
    output: Path, draws: Draws, problem: Mapping[str, Any], shift: float
) -> MapFiles:
    """Return the writer of `draws` that begin `shift` metres along the line from the grid."""
    survey, _ = parse_problem(problem)
    if draws.observation_count > 1:
        raise InputError("SEG-Y output takes one observation.")
    (east, north), affine = survey.layout.direction, np.eye(4)
    # The axes are depth, along the line, and across it.
    affine[:3, :3] = survey.spacing * np.array([[0, east, -north], [0, north, east], [-1, 0, 0]])
    affine[:2, 3] = np.add(survey.layout.corner, [shift * east, shift * north])
    return MapFiles(
        output, [Stack("", 1, draws.space.grid, VoxelGeometry(affine, "m"))], write_sections
    )


def write_sections(path: Path, scan: Hyperstack, note: str) -> None:
    """Write each time point of `scan`, a section (depth, lateral), as an inline."""
    assert scan.geometry is not None
    sections, affine = scan.values[:, 0, ..., 0], scan.geometry.affine
    line_count, sample_count, width = sections.shape
    step, columns = float(scan.geometry.voxel_size[0]), np.arange(width)
    # The depth step is in millimetres by convention, unless 16 bits cannot hold it.
    unit, interval = ("mm", 1000 * step) if 1000 * step <= MAX_INT16 else ("m", step)
    is_revision_1 = math.isclose(interval, round(interval)) and sample_count <= MAX_INT16
    short_interval = round(interval)
    short_sample_count = sample_count if sample_count <= MAX_INT16 else 0
    max_coordinate = np.abs(affine[:2, 3]).max() + (line_count + width) * step
    divisor = 10 ** min(int(math.log10(2**31 / max_coordinate)), 3)
    text = {
        1: "twistflow: velocity in m/s against depth",
        2: note,
        3: f"Cells of {step:g} m. The sample interval is in {unit}.",
        4: "Inline at byte 189, crossline at 193, CDP X and Y at 181 and 185.",
        39: "SEG Y REV1" if is_revision_1 else "SEG-Y_REV2.0",
        40: "END TEXTUAL HEADER",
    }
    binary: Fields = {
        (3213, "i2"): 1,  # traces an ensemble
        (3217, "i2"): short_interval,
        (3221, "i2"): short_sample_count,
        (3225, "i2"): 5,  # IEEE floats
        (3227, "i2"): 1,  # fold
        (3229, "i2"): 4,  # stacked
        (3255, "i2"): 1,  # metres
        (3501, "u1"): 1 if is_revision_1 else 2,
        (3503, "i2"): 1,  # traces of one length
    }
    if not is_revision_1:
        binary |= {(3269, "i4"): sample_count, (3273, "f8"): interval, (3297, "i4"): 0x01020304}
        binary |= {(3513, "u8"): line_count * width, (3521, "u8"): 3600}
    with path.open("wb") as stream:
        cards = (f"C{row:2} {text.get(row, '')}"[:80].ljust(80) for row in range(1, 41))
        stream.write("".join(cards).encode("cp500"))
        stream.write(_pack_records(binary, 3201, 400, 1))
        for line, section in enumerate(sections):
            coordinates = affine[:2, [1]] * columns + affine[:2, 2:] @ [[line], [1]]
            x, y = np.rint(divisor * coordinates)
            trace_numbers = line * width + columns + 1
            trace: Fields = {(byte, "i4"): x for byte in (73, 81, 181)}
            trace |= {(byte, "i4"): y for byte in (77, 85, 185)}
            trace |= {(byte, "i4"): columns + 1 for byte in (1, 193)}
            trace |= {
                (5, "i4"): trace_numbers,
                (21, "i4"): trace_numbers,
                (25, "i4"): 1,
                (29, "i2"): 1,  # a live trace
                (69, "i2"): 1,
                (71, "i2"): -divisor,
                (89, "i2"): 1,  # coordinates are lengths
                (115, "i2"): short_sample_count,
                (117, "i2"): short_interval,
                (189, "i4"): line + 1,
                (203, "i2"): 6,  # m/s
                (241, f"{sample_count}f4"): section.T,
            }
            stream.write(_pack_records(trace, 1, 240 + 4 * sample_count, width))


def _pack_records(fields: Fields, first_byte: int, size: int, count: int) -> bytes:
    """Return `count` big-endian records of `size` bytes, which are zero outside `fields`."""
    layout = {
        "names": [str(byte) for byte, _ in fields],
        "formats": [np.dtype(kind).newbyteorder(">") for _, kind in fields],
        "offsets": [byte - first_byte for byte, _ in fields],
        "itemsize": size,
    }
    raw = np.zeros(count * size, np.uint8)
    records: Array = raw.view(layout)  # type: ignore[call-overload]
    for (byte, _), value in fields.items():
        records[str(byte)] = value
    return raw.tobytes()
