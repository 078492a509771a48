"""Saving a run periodically, so that the same call resumes it."""

import contextlib
import json
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from twistflow.errors import InputError
from twistflow.io.atomic import require_writable
from twistflow.io.tensor_file import read_tensors, write_tensors
from twistflow.training.ranks import Ranks

MIN_INTERVAL_SECONDS = 2.0
MAX_TIME_FRACTION = 0.02  # of the run that saving may take

# Named groups of named tensors, and a record that JSON can hold.
type CheckpointContent = tuple[dict[str, dict[str, Tensor]], dict[str, Any]]


class Checkpoint:
    """One run's file. The caller names it after the run's data and settings."""

    def __init__(self, path: Path, ranks: Ranks) -> None:
        self.path, self.ranks = path, ranks
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot create the checkpoint directory {path.parent}: {error.strerror}."
            ) from error
        require_writable(path)
        self._next_save_time = 0.0  # the first save shows that training has begun
        self._interrupted = False

    def load(self) -> CheckpointContent:
        try:
            tensors, metadata = read_tensors(self.path)
        except safetensors.SafetensorError as error:
            raise InputError(
                f"The checkpoint {self.path} is corrupt. Delete it to start again."
            ) from error
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = value
        return groups, json.loads(metadata["state"])

    def save(self, content: CheckpointContent) -> None:
        groups, record = content
        tensors = {
            f"{group}/{name}": value
            for group, named in groups.items()
            for name, value in named.items()
        }
        write_tensors(self.path, tensors, {"state": json.dumps(record)})

    def save_if_due(self, get_content: Callable[[], CheckpointContent], is_final: bool) -> bool:
        """Save at intervals, at the end, and after a signal. Return whether there was a signal."""
        start_time = time.monotonic()
        is_due, interrupted = self.ranks.all_reduce_max(
            start_time > self._next_save_time or is_final, self._interrupted
        )
        if is_due or interrupted:
            if self.ranks.is_leader:
                self.save(get_content())
            self.ranks.all_reduce_max(0)  # no rank exits while the leader writes
            interval = (time.monotonic() - start_time) / MAX_TIME_FRACTION
            self._next_save_time = time.monotonic() + max(interval, MIN_INTERVAL_SECONDS)
        return bool(interrupted)

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Defer SIGINT and SIGTERM to the next `save_if_due`. This needs the main thread."""

        def handle_signal(*_: object) -> None:
            self._interrupted = True

        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    previous_handler = signal.signal(number, handle_signal)
                    stack.callback(signal.signal, number, previous_handler)
            yield
