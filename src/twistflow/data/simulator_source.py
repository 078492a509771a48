"""Windows of training pairs from a simulator, which is called no more than training needs."""

import math
import time
import warnings

import numpy as np

from twistflow.arrays import Array
from twistflow.data.batches import Padding, flatten_batch
from twistflow.data.duplicates import SIGNATURE_PAIR_COUNT, CallSignature, DuplicateDetector
from twistflow.data.grouping import group_equal_rows
from twistflow.data.pairs import find_usable_rows, report_dropped
from twistflow.data.simulator import CallOutput, Failure, SimulationResult, Simulator
from twistflow.data.sources import WINDOW_VALUES, SpaceFactory, Window
from twistflow.errors import LIBRARY_PATH_PREFIXES
from twistflow.reporter import Reporter

MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 1000, 20_000
MIN_WINDOW_SIZE, MAX_WINDOW_SIZE = 512, 16_000
SAMPLE_PAIRS_PER_STEP = 128
SAMPLE_TIME_FRACTION = 0.25  # of `max_seconds`


class SimulatorSource:
    """Simulates an initial sample, for scaling, validation and the first steps, then windows.

    Args:
        steps, max_seconds: The training budget, which limits the size of the initial sample.

    Attributes:
        attempted_count, failed_count: The pairs requested so far, and those that were unusable.
    """

    def __init__(
        self,
        simulator: Simulator,
        padding: Padding,
        steps: int | None,
        max_seconds: float | None,
        reporter: Reporter,
    ) -> None:
        self._simulator = simulator
        self._padding = padding
        self._steps = steps
        self._max_seconds = max_seconds or math.inf
        self._reporter = reporter
        self._first_reason = ""
        self.attempted_count = self.failed_count = self.window_size = 0

    def simulate_sample(self, seed: int, create_y_space: SpaceFactory) -> Window:
        """Return the initial sample. It must be called before `read_window`."""
        self._seed = seed
        x, y = self._simulate_within_budget().stack(self._padding)
        self._sample_size = self.attempted_count
        self._y_space = create_y_space(y)
        self._template = CallOutput(x[:0].copy(), y[:0].copy())
        usable = self._find_usable_rows(x, y, self._sample_size)
        return Window(x[usable], y[usable], group_equal_rows(flatten_batch(x[usable])))

    def read_window(self, index: int, required_count: int) -> Window:
        start = self._sample_size + index * self.window_size
        count = min(max(required_count, SIGNATURE_PAIR_COUNT), self.window_size)
        result = self._simulate(range(start, start + count))
        # The template pads sets of trials to at least their size in the initial sample.
        x, y = SimulationResult([self._template, *result.outputs]).stack(self._padding)
        shape = self._y_space.to_array(y).shape[1:]
        if not self._y_space.is_valid_shape(shape):
            raise self._y_space.make_shape_error(shape)
        usable = self._find_usable_rows(x, y, count)
        return Window(x[usable], y[usable], start + np.flatnonzero(usable))

    def report(self) -> None:
        """Log the number of simulations, and warn if any failed."""
        self._reporter.log(f"Simulated {self.attempted_count:,} pairs.")
        if self.failed_count:
            warnings.warn(
                f"Dropped {self.failed_count:,} of {self.attempted_count:,} pairs that failed, "
                f"the first with {self._first_reason}. `twistflow simulate` reports the values "
                "of x at which they fail.",
                skip_file_prefixes=LIBRARY_PATH_PREFIXES,
            )

    def _simulate_within_budget(self) -> SimulationResult:
        """Simulate as many pairs as memory, steps and time allow, and set `window_size`."""
        deadline = time.monotonic() + SAMPLE_TIME_FRACTION * self._max_seconds
        duplicates = DuplicateDetector()
        sample = SimulationResult()

        def extend_sample(count: int) -> None:
            result = self._simulate(range(self.attempted_count, self.attempted_count + count))
            if result.outputs:
                x, y = result.stack(self._padding)
                probes = result.outputs[0].generator_probes
                duplicates.check(CallSignature.from_pairs(x, y, self._simulator.batched, probes))
            sample.extend(result)

        with self._reporter.show_progress("Simulating") as update:
            extend_sample(SIGNATURE_PAIR_COUNT)
            pair_size = sum(flatten_batch(side[:1]).size for side in sample.stack(self._padding))
            capacity = min(max(WINDOW_VALUES // pair_size, MIN_WINDOW_SIZE), MAX_SAMPLE_SIZE)
            target = capacity
            if self._steps is not None:
                target = min(max(self._steps * SAMPLE_PAIRS_PER_STEP, MIN_SAMPLE_SIZE), capacity)
            increment = max(self._simulator.call_size, SIGNATURE_PAIR_COUNT)
            while self.attempted_count < target:
                if time.monotonic() > deadline:
                    capacity = self.attempted_count
                    break
                extend_sample(min(increment, target - self.attempted_count))
                update(self.attempted_count / target, "")
        self.window_size = min(capacity, MAX_WINDOW_SIZE)
        return sample

    def _simulate(self, rows: range) -> SimulationResult:
        result = self._simulator.run(self._seed, rows)
        self.attempted_count += len(rows)
        for failure in result.failures:
            self._record_failure(failure)
        return result

    def _find_usable_rows(self, x: Array, y: Array, attempted_count: int) -> Array:
        """Return a mask (N,), and count the other rows as failures. Raise if none is usable."""
        usable = find_usable_rows(x, y, self._y_space)
        if not usable.all():
            self._record_failure(Failure("NaN or infinity", int((~usable).sum())))
        if not usable.any():
            report_dropped(attempted_count, attempted_count)
        return usable

    def _record_failure(self, failure: Failure) -> None:
        self.failed_count += failure.count
        self._first_reason = self._first_reason or failure.reason
