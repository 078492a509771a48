"""Atomic file writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from twistflow.errors import InputError
from twistflow.io.suffixes import get_suffix, insert_before_suffix

PathName = str | PathLike[str]


@contextmanager
def write_atomically(path: PathName) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    target = Path(path).resolve()
    temporary = _create_temporary_file(target)
    try:
        yield temporary
        with temporary.open("r+b") as stream:
            os.fsync(stream.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def require_writable(
    path: PathName, suffixes: tuple[str, ...] = (), inputs: tuple[PathName, ...] = ()
) -> None:
    """Raise unless `path` can be written, has one of `suffixes`, and is none of `inputs`."""
    target = Path(path)
    if suffixes and get_suffix(target) not in suffixes:
        raise InputError(f"The output {target} must end in {' or '.join(suffixes)}.")
    if target.exists() and any(Path(name).exists() and target.samefile(name) for name in inputs):
        raise InputError(f"The output {target} is also an input, and would be overwritten.")
    _create_temporary_file(target.resolve()).unlink()


def _create_temporary_file(target: Path) -> Path:
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {target}: it is a directory or a device.")
    temporary = insert_before_suffix(target.with_name(f".{target.name}"), secrets.token_hex(4))
    try:
        temporary.touch(exist_ok=False)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from error
    return temporary
