"""The finished parts of a job, which are stored in a directory until they form one pairs file.

A part is a .npz file with any of these arrays:

    x, y, groups        All that the job returned, whether usable or not
    no_x, no_y          x and y with no rows, for their shapes and dtypes
    finite              The number of pairs, if all of them are finite
    lost, lost_x, reason    The fields of a `Failure`
    origin, trace       A `Provenance` and a `CallSignature`, as JSON
"""

import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from twistflow.arrays import Array, get_named_parts
from twistflow.data.batches import (
    Padding,
    compute_common_template,
    concatenate_batches,
    flatten_batch,
)
from twistflow.data.duplicates import CallSignature, DuplicateDetector
from twistflow.data.pairs import find_usable_rows
from twistflow.data.simulation.failures import describe_failures, merge_failures
from twistflow.data.simulation.provenance import Provenance
from twistflow.data.simulator import Failure
from twistflow.errors import InputError
from twistflow.io.atomic import write_atomically
from twistflow.io.pairs_file import Description, write_pairs
from twistflow.spaces.build import create_space
from twistflow.spaces.space import Space

MAX_SAMPLE_BYTES = 2**25
MAX_HEADER_BYTES = 2**24  # a .npy header lists all the keys of a dict
NOT_FINITE_REASON = (
    "NaN or infinity (if NaN pads a set of trials or marks a gap, give --y-axes sv or --missing)"
)

Part = dict[str, Array]


class PartStore:
    """The parts in `directory`. Which pairs are usable is decided over all parts together."""

    def __init__(self, directory: Path, part_count: int, description: Description) -> None:
        self.directory = directory
        self._description = description
        self._paths = [directory / f"{index}.npz" for index in range(part_count)]
        self._padding = Padding(description.labels.get("y_axes"), "missing" in description.problem)
        self._templates: dict[str, Array] = {}
        self._duplicates = DuplicateDetector()

    @property
    def has_pairs(self) -> bool:
        return bool(self._templates)

    def read_provenance(self) -> Provenance:
        """Return the modules of all parts, and the first call that returned pairs."""
        records = [Provenance(*decode_json(part["origin"])) for part in self._read("origin")]
        hashes = {name: value for one in records for name, value in one.module_hashes.items()}
        first = next((one for one in records if one.values is not None), Provenance({}))
        return first._replace(module_hashes=hashes)

    def resume(self) -> list[int]:
        """Check the stored parts, and return the indices of the missing or truncated ones."""
        self.directory.mkdir(parents=True, exist_ok=True)
        for part in self._read("no_x", "no_y", "trace"):
            self._check(part)
        return [index for index, path in enumerate(self._paths) if not zipfile.is_zipfile(path)]

    def add(self, index: int, part: Part) -> None:
        if "x" in part:
            x, y = part["x"], part["y"]
            part = part | {"no_x": x[:0].copy(), "no_y": y[:0].copy()}
            if find_usable_rows(x, y).all():
                part["finite"] = np.array(len(x))
            self._check(part)
        with write_atomically(self._paths[index]) as temporary:
            np.savez(temporary, **part)  # type: ignore[arg-type]

    def write_pairs(self, output: Path) -> tuple[int, str]:
        """Write the usable pairs. Return their number, and a report of any failures."""
        failures = [_decode_failure(part) for part in self._read("lost", "lost_x", "reason")]
        y_space = self._create_y_space()
        # Only a part that holds NaN or infinity is read twice.
        pair_count = sum(int(part["finite"]) for part in self._read("finite"))
        for part in self._read_pairs(skip_with="finite"):
            usable = find_usable_rows(part["x"], part["y"], y_space)
            pair_count += int(usable.sum())
            if not usable.all():
                failed_x = flatten_batch(part["x"][~usable])
                failure = Failure(NOT_FINITE_REASON, len(failed_x), failed_x)
                failures.append(merge_failures([failure]))
        if not pair_count:
            raise InputError(f"Every simulation failed, the first with {failures[0].reason}")

        batches = (
            {name: get_named_parts(rows) or rows for name, rows in part.items()}
            for part in self._read_usable_pairs(y_space)
        )
        write_pairs(output, batches, pair_count, self._description)
        if not failures:
            return pair_count, ""
        names = self._description.labels.get("x_names")
        if self._templates["x"].dtype.names:
            names = create_space("x", self._templates["x"]).names
        usable_x = flatten_batch(_take_sample(self._read_usable_pairs(y_space), "x"))
        return pair_count, describe_failures(failures, usable_x, pair_count, names)

    def _check(self, part: Part) -> None:
        """Raise on duplicate pairs and on inconsistent shapes, early in the run."""
        if "trace" in part:
            self._duplicates.check(CallSignature(*decode_json(part["trace"])))
        for side, padding in (("x", self._padding.for_x), ("y", self._padding)):
            template = part[f"no_{side}"]
            previous = self._templates.get(side, template)
            self._templates[side] = compute_common_template([previous, template], side, padding)

    def _create_y_space(self) -> Space | None:
        """Return None if y may not hold NaN anywhere."""
        if self._padding == Padding() or not self.has_pairs:
            return None
        sample = _take_sample(self._read_pairs(), "y")
        return create_space("y", sample, self._padding.axes, missing=self._padding.missing)

    def _read_usable_pairs(self, y_space: Space | None) -> Iterator[Part]:
        for part in self._read_pairs():
            usable = find_usable_rows(part["x"], part["y"], y_space)
            yield {name: rows[usable] for name, rows in part.items()}

    def _read_pairs(self, skip_with: str = "") -> Iterator[Part]:
        """Yield x, y and any groups, with the same row shapes and dtypes for all parts."""
        for part in self._read("x", "y", "groups", skip_with=skip_with):
            for side, template in self._templates.items():
                part[side] = concatenate_batches([part[side]], template)
            yield part

    def _read(self, *names: str, skip_with: str = "") -> Iterator[Part]:
        """Yield the named arrays of each intact part that has `names[0]` and lacks `skip_with`."""
        for path in filter(zipfile.is_zipfile, self._paths):
            with np.load(path, max_header_size=MAX_HEADER_BYTES) as part:
                if names[0] in part and skip_with not in part:
                    yield {name: part[name] for name in names if name in part}


def encode_failure(failure: Failure) -> Part:
    failed_x = np.empty(0) if failure.x is None else failure.x
    return {"lost": np.array(failure.count), "lost_x": failed_x, "reason": np.array(failure.reason)}


def _decode_failure(part: Part) -> Failure:
    failed_x = part["lost_x"] if part["lost_x"].ndim == 2 else None
    return Failure(str(part["reason"]), int(part["lost"]), failed_x)


def encode_json(value: Any) -> Array:
    return np.array(json.dumps(value).encode())


def decode_json(stored: Array) -> Any:
    return json.loads(stored.item())


def _take_sample(parts: Iterable[Part], side: str) -> Array:
    """Return the rows of `side` from the first parts, up to about `MAX_SAMPLE_BYTES`."""
    batches, byte_count = [], 0
    for part in parts:
        batches.append(part[side])
        byte_count += part[side].nbytes
        if byte_count > MAX_SAMPLE_BYTES:
            break
    return np.concatenate(batches)
