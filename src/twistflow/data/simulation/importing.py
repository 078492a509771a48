"""Importing a user's simulator, prior or operator by its name on the command line."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from twistflow.data.global_random import GLOBAL_RANDOM_LOCK
from twistflow.errors import InputError


def import_function(name: str, working_directory: Path = Path()) -> Any:
    """Return the callable that `name` refers to. See `import_object`."""
    function = import_object(name, working_directory, "function")
    if not callable(function):
        raise InputError(f"{name} is not callable.")
    return function


def import_object(name: str, working_directory: Path = Path(), kind: str = "name") -> Any:
    """Return the object `file.py:name` or `module:name`.

    The module is installed, or in `working_directory`. `kind` is for the error message.
    """
    location, _, attribute = name.rpartition(":")
    is_file = location.endswith(".py")
    path = working_directory / location
    directory = str((path.parent if is_file else working_directory).resolve())
    if directory not in sys.path:
        sys.path.append(directory)
    try:
        with GLOBAL_RANDOM_LOCK:  # a module may seed them while another thread is simulating
            module = _load_file(path.resolve()) if is_file else importlib.import_module(location)
        sys.modules[module.__name__] = module  # replaces one of that name from another directory
        return getattr(module, attribute)
    except Exception as error:
        raise InputError(
            f"Cannot import {name} as module:{kind}: {type(error).__name__}: {error}"
        ) from error


@functools.cache
def _load_file(path: Path) -> ModuleType:
    """Execute the file as module `<stem>_py`, since an installed module may be named `<stem>`."""
    spec = importlib.util.spec_from_file_location(f"{path.stem}_py", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
