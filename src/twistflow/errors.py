"""Exceptions, warnings and checks of arguments."""

import importlib
import os
from pathlib import Path
from typing import Any

# For `warnings.warn(skip_file_prefixes=...)`, so that a warning points at the user's code.
LIBRARY_PATH_PREFIXES = (f"{Path(__file__).parent}{os.sep}",)


class InputError(ValueError):
    """An argument or an input file is invalid. The message names the cause."""


class DivergedError(RuntimeError):
    """A loss or an ODE solution became NaN or infinite.

    After a failed fit, `model` holds the last good weights.
    """

    def __init__(self, message: str, model: Any = None) -> None:
        super().__init__(message)
        self.model = model


class DistillationError(RuntimeError):
    """A distilled model is worse than its teacher, and is refused."""


class UnfamiliarObservationWarning(UserWarning):
    """An observation is out of the distribution that the model was trained on."""


def require_count(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or raise `InputError` unless it is an integer ≥ `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def require_choice(name: str, value: Any, choices: Any) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def import_extra(module: str, extra: str) -> Any:
    """Return `module`, or raise an `InputError` that names the `extra` which installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the module {module}. Install twistflow with its `{extra}` extra: "
            f"pip install '.[{extra}]'"
        ) from error
