"""Identifying a simulator's version, so that pairs from two versions are never mixed."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import site
import sys
import sysconfig
import zipfile
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from twistflow.data.batches import get_parts
from twistflow.data.simulator import SimulationResult
from twistflow.errors import LIBRARY_PATH_PREFIXES

MAX_REFERENCE_VALUES = 64  # from each part of x and y
MAX_ZIP_COMMENT_LENGTH = 2**16 - 1

ModuleHashes = dict[str, str]  # the hash of each user module's source, by module name

# By id(spec). Each entry also references its spec and module, so that their ids are never reused.
_hash_cache: dict[int, tuple[str | None, object, object]] = {}
_last_result: tuple[Sequence[object], ModuleHashes] = (), {}


class Provenance(NamedTuple):
    """The user's modules, and reference values from the call that generated pair `row`.

    The values reveal a change that the hashes cannot: in a data file, or an installed package.
    """

    module_hashes: ModuleHashes
    row: int = 0
    values: list[float] | None = None

    def is_current(self, replay: Callable[[int], list[float]]) -> bool:
        """Return whether the simulator is unchanged. `replay(row)` returns a call's values."""
        if find_changed_module(self.module_hashes):
            return False
        if self.values is None:
            return True
        replayed = replay(self.row)
        if _is_close(replayed, self.values):
            return True
        # A simulator with an unseeded generator never repeats a call, whether or not it changed.
        return not _is_close(replay(self.row), replayed)


def extract_reference_values(result: SimulationResult) -> list[float]:
    """Return a few values and the absolute sum of each part of the first output, if any."""
    values: list[float] = []
    for output in result.outputs[:1]:
        for part in (*get_parts(output.x).values(), *get_parts(output.y).values()):
            flat = np.nan_to_num(part.astype(np.float64).ravel(), posinf=0, neginf=0)
            values += flat[:: len(flat) // MAX_REFERENCE_VALUES + 1].tolist()
            values.append(float(np.abs(flat).sum()))
    return values


def hash_user_modules() -> ModuleHashes:
    """Return the hashes of the imported modules that are not installed, each as first seen."""
    global _last_result
    modules = list(sys.modules.values())
    if modules != _last_result[0]:  # this is called several times for each part of a job
        _last_result = modules, _hash_user_modules()
    return dict(_last_result[1])


def find_changed_module(module_hashes: ModuleHashes) -> str | None:
    """Return a module that differs from what this process has imported, or would import."""
    current = hash_user_modules()
    for name, expected in module_hashes.items():
        if name not in current:
            with contextlib.suppress(ImportError, ValueError):
                current[name] = _hash_source(importlib.util.find_spec(name)) or expected
        if current.get(name, expected) != expected:
            return name
    return None


def _hash_user_modules() -> ModuleHashes:
    hashes = {}
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__spec__", None)
        if isinstance(spec, ModuleSpec) and name not in ("__main__", "__mp_main__"):
            if id(spec) not in _hash_cache:
                _hash_cache[id(spec)] = _hash_source(spec), spec, module
            if source_hash := _hash_cache[id(spec)][0]:
                hashes[name] = source_hash
    return hashes


def _hash_source(spec: ModuleSpec | None) -> str | None:
    """Return None for a module that is installed or has no readable file."""
    path = spec.origin if spec and spec.has_location else None
    if path and not path.startswith(_get_installation_directories()):
        with contextlib.suppress(OSError):
            return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]
    return None


@functools.cache
def _get_installation_directories() -> tuple[str, ...]:
    packages = *site.getsitepackages(), site.getusersitepackages()
    return sysconfig.get_path("stdlib"), *packages, *LIBRARY_PATH_PREFIXES


def _is_close(first: list[float], second: list[float]) -> bool:
    """Compare with a tolerance, since another processor may round differently."""
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-5, atol=0)


class Stamp(NamedTuple):
    """A pairs file's record of its job. `output_id` is a fingerprint of the settings and labels."""

    output_id: str
    provenance: Provenance
    failure_report: str = ""


def write_stamp(path: Path, stamp: Stamp) -> None:
    text = json.dumps(stamp, sort_keys=True)
    if path.suffix.lower() != ".npz":
        with h5py.File(path, "r+") as stored:
            stored.attrs["run"] = text
    elif len(text) <= MAX_ZIP_COMMENT_LENGTH:
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = text.encode()


def read_stamp(path: Path) -> Stamp | None:
    """Return None if the file is missing or corrupt, or if no job wrote it."""
    try:
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                text = archive.comment
        else:
            with h5py.File(path) as stored:
                text = stored.attrs["run"]
        stamp = Stamp(*json.loads(text))
        return stamp._replace(provenance=Provenance(*stamp.provenance))
    except (OSError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
        return None
