"""The pairs file: HDF5 with `x`, `y` and optionally `groups`.

x and y are each a dataset or, from format 2, a group with a dataset for each named part. A file of
format 1 is therefore also valid in format 2.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from twistflow.errors import InputError
from twistflow.io.atomic import write_atomically

FORMAT_VERSION = 2
LABEL_KINDS = ("names", "units", "axes")
ESCAPED_SLASH = "∕"  # replaces "/" in a name, where HDF5 would start a group


@dataclass(frozen=True)
class Description:
    """The metadata of pairs.

    Attributes:
        labels: Any of `Config`'s x_names, x_units, x_axes, y_names, y_units and y_axes.
        problem: What generated the pairs.
    """

    labels: Mapping[str, Any] = field(default_factory=dict)
    problem: Mapping[str, Any] = field(default_factory=dict)

    def get_labels(self, path: str) -> dict[str, Any]:
        """Return the names, units and axes of the dataset at `path`, such as 'x' or 'y/dose'."""
        labels = {}
        for key, label in self.labels.items():
            side, _, kind = key.partition("_")
            for label_path, value in flatten_parts({side: label}).items():
                if label_path in (path, path.lower()):
                    labels[kind] = value
        return labels

    def require_new_pairs(self, training_problem: Mapping[str, Any]) -> None:
        """Raise if these pairs were simulated exactly as the training pairs were."""
        if "seed" in training_problem and self.problem == training_problem:
            raise InputError(
                "These pairs were simulated with the training pairs' seed, so they repeat them. "
                f"Simulate others with --seed {training_problem['seed'] + 1}."
            )

    def require_same_labels(self, other: "Description") -> None:
        """Raise if a label that both have differs. Names may differ in case."""
        for key in sorted(self.labels.keys() & other.labels.keys()):
            labels = self.labels[key], other.labels[key]
            texts = [str(label if isinstance(label, Mapping) else list(label)) for label in labels]
            if len({text.casefold() if key.endswith("names") else text for text in texts}) > 1:
                raise InputError(f"The two files have different {key}: {' and '.join(texts)}.")


def write_pairs(
    path: Path, batches: Iterable[Mapping[str, Any]], count: int, description: Description
) -> None:
    """Write `count` pairs in total, from `batches` whose x and y are arrays or dicts of them.

    A .npz file holds only x and y, and is assembled in memory.
    """
    if path.suffix.lower() == ".npz":
        flat = [flatten_parts({side: batch[side] for side in "xy"}) for batch in batches]
        arrays = {name: np.concatenate([batch[name] for batch in flat]) for name in flat[0]}
        with write_atomically(path) as temporary, temporary.open("wb") as stream:
            np.savez(stream, **arrays)  # type: ignore[arg-type]
        return
    with write_atomically(path) as temporary, create_hdf5(temporary) as file:
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["problem"] = json.dumps(description.problem)
        start = 0
        for batch in batches:
            for name, rows in flatten_parts(batch).items():
                if name not in file:
                    create_dataset(file, name, (count, *rows.shape[1:]), rows.dtype)
                file[name][start : start + len(rows)] = rows
            start += len(rows)
        write_labels(file, description.labels)


def escape_name(name: str) -> str:
    return name.replace("/", ESCAPED_SLASH)


def unescape_name(name: str) -> str:
    return name.replace(ESCAPED_SLASH, "/")


def flatten_parts(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Return {"y": {"dose": d}} as {"y/dose": d}."""
    flat: dict[str, Any] = {}
    for name, value in arrays.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{escape_name(part)}": rows for part, rows in value.items()}
        else:
            flat[name] = value
    return flat


def create_hdf5(path: Path) -> h5py.File:
    """`track_order` also lifts HDF5's limit of 64 kB on an attribute."""
    return h5py.File(path, "w", track_order=True)


def create_dataset(file: h5py.File, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
    group = name.rpartition("/")[0]
    if group and group not in file:
        file.create_group(group, track_order=True)
    return file.create_dataset(name, shape, dtype, track_order=True)


def write_labels(file: h5py.File, labels: Mapping[str, Any]) -> None:
    """A side's labels are attributes of the file, and a part's are attributes of its dataset."""
    for key, label in labels.items():
        side, _, kind = key.partition("_")
        for path, value in flatten_parts({side: label}).items():
            owner, name = (file, key) if path == side else (file[path], kind)
            owner.attrs[name] = value if isinstance(value, str) else list(value)


def read_description(file: h5py.File, path: Path) -> Description:
    """Read the labels of any HDF5 file, and its problem if twistflow wrote it."""
    if "format_version" not in file.attrs or "problem" not in file.attrs:
        return Description(_read_labels(file))
    if (version := file.attrs["format_version"]) > FORMAT_VERSION:
        raise InputError(
            f"{path} has pairs format {version}, and this twistflow reads up to "
            f"{FORMAT_VERSION}. Upgrade twistflow."
        )
    return Description(_read_labels(file), json.loads(file.attrs["problem"]))


def _read_labels(file: h5py.File) -> dict[str, Any]:
    labels: dict[str, Any] = {}
    for side in "xy":
        parts = file[side] if isinstance(file.get(side), h5py.Group) else {}
        for kind in LABEL_KINDS:
            key = f"{side}_{kind}"
            part_labels = {
                unescape_name(name): _decode_text(part.attrs[kind])
                for name, part in parts.items()
                if kind in part.attrs
            }
            if part_labels or key in file.attrs:
                labels[key] = part_labels or _decode_text(file.attrs[key])
    return labels


def _decode_text(value: Any) -> Any:
    if isinstance(value, str | bytes):
        return value.decode() if isinstance(value, bytes) else str(value)
    return tuple(map(_decode_text, value))
