"""Reading SEG-Y of revisions 0 to 2.1, in metres and seconds."""

import math
import struct
from pathlib import Path

import numpy as np
import segyio

from twistflow.arrays import Array
from twistflow.errors import InputError
from twistflow.io.segy_layout import SCALAR_BYTE

FIELD = segyio.TraceField
FOOT = 0.3048
SAMPLE_FORMATS = (1, 2, 3, 5, 6, 8, 9, 10, 11, 12, 16)  # those that segyio decodes
ANGULAR_UNITS = (2, 3, 4)
FIELDS_WITH_Y = (FIELD.SourceX, FIELD.GroupX, FIELD.CDP_X)


class SegyFile:
    """A file with any geometry and either byte order. Bytes count from 1, as in the standard.

    Attributes:
        unit: The file's unit of length, in metres.
        interval: The sample interval in the headers' own unit, or 0 if they have none or disagree.
    """

    def __init__(self, path: Path) -> None:
        with path.open("rb") as stream:
            file_header = stream.read(3600).ljust(3600, b"\0")
        is_big_endian = file_header[3224] == 0  # the high byte of the sample format

        def read_field(byte: int, kind: str) -> float:
            return struct.unpack_from(
                (">" if is_big_endian else "<") + kind, file_header, byte - 1
            )[0]

        if (sample_format := read_field(3225, "h")) not in SAMPLE_FORMATS:
            raise InputError(
                f"{path} cannot be read as SEG-Y: its sample format (byte 3225) is "
                f"{sample_format}, and must be one of {SAMPLE_FORMATS}."
            )
        is_revision_2, minor_revision = read_field(3501, "B") == 2, read_field(3502, "B")
        # Revision 2.1 shortened this count to two bytes, and put the survey type at byte 3509.
        if is_revision_2 and read_field(3507, "H" if minor_revision else "i"):
            raise InputError(
                f"{path} cannot be read as SEG-Y: it has trace headers beyond the standard's 240 "
                "bytes (byte 3507)."
            )
        try:
            endian = "big" if is_big_endian else "little"
            self.file = segyio.open(path, ignore_geometry=True, endian=endian)
        except (OSError, RuntimeError, IndexError, ValueError) as error:
            raise InputError(f"{path} cannot be read as SEG-Y: {error}.") from error
        self.path = path
        self.trace_count, self.sample_count = self.file.tracecount, len(self.file.samples)
        self.unit = FOOT if read_field(3255, "h") == 2 else 1.0
        trace_interval = self.file.header[0][FIELD.TRACE_SAMPLE_INTERVAL] % 2**16
        intervals = {read_field(3217, "H"), trace_interval} - {0}
        self.interval = float(intervals.pop()) if len(intervals) == 1 else 0.0
        if is_revision_2 and 0 < read_field(3273, "d") < math.inf:
            self.interval = read_field(3273, "d")

    def read_header(self, byte: int) -> Array:
        if byte not in map(int, FIELD.enums()):
            raise InputError(f"No field of a SEG-Y trace header starts at byte {byte}.")
        return self.file.attributes(byte)[:].astype(np.float64)

    def read_scaled_header(self, byte: int, scalar_byte: int) -> Array:
        """Return a field of each trace. A positive scalar multiplies it, and a negative divides."""
        values, scalars = self.read_header(byte), self.read_header(scalar_byte)
        magnitudes = np.abs(scalars).clip(min=1)
        return np.where(scalars < 0, values / magnitudes, values * magnitudes)

    def read_coordinates(self, byte: int, scalar_byte: int = SCALAR_BYTE) -> Array:
        """Return (traces, 2) in metres: X from `byte`, and the Y that follows it, or else 0."""
        x, y = self.read_scaled_header(byte, scalar_byte), np.zeros(self.trace_count)
        if byte in FIELDS_WITH_Y:
            y = self.read_scaled_header(byte + 4, scalar_byte)
        return np.column_stack([x, y]) * self.unit

    def read_delays(self) -> Array:
        """Return where each trace begins: in milliseconds, or in the file's unit of length."""
        # Revision 0 leaves the scalar's bytes unassigned, so only a valid value is applied.
        if abs(self.file.header[0][FIELD.ScalarTraceHeader]) in (10, 100, 1000, 10_000):
            return self.read_scaled_header(FIELD.DelayRecordingTime, FIELD.ScalarTraceHeader)
        return self.read_header(FIELD.DelayRecordingTime)

    def read_traces(self, indices: Array) -> Array:
        """Return the samples (len(indices), sample_count) as they are stored."""
        traces = [self.file.trace.raw[int(index)] for index in indices]
        return np.array(traces, np.float32).reshape(-1, self.sample_count)

    @property
    def is_geographic(self) -> bool:
        return self.file.header[0][FIELD.CoordinateUnits] in ANGULAR_UNITS
