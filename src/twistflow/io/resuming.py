"""The directory, lock and fingerprint of a run that can be resumed."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from twistflow.errors import InputError


def get_partial_directory(output: Path) -> Path:
    return output.with_name(output.name + ".partial")


@contextlib.contextmanager
def lock_output(output: Path) -> Iterator[None]:
    """Hold an exclusive lock on `output`. It is released even if the process is killed."""
    root = get_partial_directory(output)
    root.mkdir(parents=True, exist_ok=True)
    path = root / ".lock"
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout as error:
        raise InputError(
            f"Another run is writing {output}. Wait for it, or choose another output."
        ) from error
    try:
        with lock:
            try:
                yield
            finally:
                with contextlib.suppress(OSError):  # on Windows, releasing the lock removes it
                    path.unlink()
    finally:
        for directory in (*root.glob("*"), root):
            with contextlib.suppress(OSError):
                directory.rmdir()  # only if it is empty


def compute_fingerprint(*parts: Any) -> str:
    """Return 16 hex digits that identify `parts`: arrays by content, and others by `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(
            np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else repr(part).encode()
        )
    return digest.hexdigest()[:16]
