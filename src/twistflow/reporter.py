"""Progress and messages for long work."""

import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

MIN_LOG_INTERVAL_SECONDS, LOG_INTERVAL_FRACTION = 10, 0.1  # of the time so far
ANNOUNCE_DELAY_SECONDS = 2  # work that ends sooner shows nothing


@dataclass(frozen=True)
class Reporter:
    """Writes to standard error: a bar on a terminal, and an occasional line in a log."""

    enabled: bool = False

    def log(self, text: str) -> None:
        if self.enabled:
            _get_console().print(text)

    @contextmanager
    def show_progress(self, label: str) -> Iterator[Callable[[float, str], None]]:
        """Yield `update(fraction, note)`, which reports the completed fraction of the work."""
        if not self.enabled:
            yield lambda fraction, note: None
            return
        display = _ProgressDisplay(label)
        timer = threading.Timer(ANNOUNCE_DELAY_SECONDS, display.open)
        timer.start()
        try:
            yield display.update
        finally:
            timer.cancel()
            timer.join()
            display.close()

    def track_progress[Item](
        self, label: str, items: Iterable[Item], get_fraction: Callable[[Item], float]
    ) -> Iterator[Item]:
        """Yield `items`, and report the completed fraction `get_fraction(item)` after each."""
        with self.show_progress(label) as update_progress:
            for item in items:
                yield item
                update_progress(get_fraction(item), "")

    def track_chunks(self, label: str, chunks: Sequence[slice]) -> Iterator[slice]:
        """Yield consecutive `chunks` of rows, and report the completed fraction of the rows."""
        return self.track_progress(label, chunks, lambda chunk: chunk.stop / chunks[-1].stop)


class _ProgressDisplay:
    """The remaining time is extrapolated from the first update: a resumed run starts above 0."""

    def __init__(self, label: str) -> None:
        self._label, self._log_time = label, time.monotonic()
        self._first_update: tuple[float, float] | None = None
        self._bar: Progress | None = None

    def open(self) -> None:
        console = _get_console()
        if not (console.is_terminal or console.is_jupyter):
            console.print(f"{self._label}...")
            return
        columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
        # This runs on the timer's thread, where a redirection would race with a simulator's own.
        bar = Progress(
            TextColumn(self._label),
            *columns,
            console=console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        bar.add_task("", total=None)
        bar.start()
        self._bar = bar

    def update(self, fraction: float, note: str) -> None:
        now = time.monotonic()
        start_time, start_fraction = self._first_update = self._first_update or (now, fraction)
        if fraction > start_fraction:
            seconds = (now - start_time) * (1 - fraction) / (fraction - start_fraction)
            remaining = f"{timedelta(seconds=round(seconds))} left"
            note = f"{remaining}, {note}" if note else remaining
        log_interval = max(MIN_LOG_INTERVAL_SECONDS, LOG_INTERVAL_FRACTION * (now - start_time))
        if self._bar:
            self._bar.update(self._bar.task_ids[0], total=1, completed=fraction, description=note)
        elif now - self._log_time > log_interval:
            self._log_time = now
            _get_console().print(f"{self._label}: {fraction:.0%} {note}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


@functools.cache
def _get_console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
