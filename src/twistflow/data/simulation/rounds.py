"""The job of running the user's simulator at given values of x: one round of `focus`."""

import inspect
import pickle
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from twistflow.arrays import Array
from twistflow.data.batches import flatten_batch
from twistflow.data.pairs import as_batch
from twistflow.data.simulation.importing import import_function
from twistflow.data.simulation.job import SimulationJob
from twistflow.data.simulation.parts import MAX_HEADER_BYTES
from twistflow.data.simulation.provenance import hash_user_modules, read_stamp
from twistflow.data.simulation.runner import JobRun
from twistflow.data.simulator import ConditionalSimulator, Simulator
from twistflow.errors import InputError
from twistflow.io.atomic import write_atomically
from twistflow.io.pairs_file import Description
from twistflow.io.reading import read_pairs
from twistflow.io.resuming import compute_fingerprint, lock_output
from twistflow.reporter import Reporter


class RoundResult(NamedTuple):
    """Batches of the usable pairs, and the failed simulations. `failure_report` may be empty."""

    x: Array
    y: Array
    failed_count: int
    failure_report: str


@dataclass(frozen=True, kw_only=True)
class RoundJob(SimulationJob):
    """Simulates y for each row of the batch `x`.

    Attributes:
        function: `function(x, rng) -> y`. If it is None, it is imported from `name`.
        focused: Whether `x` was drawn from another distribution than the prior.
    """

    function: Callable[..., Any] | None = None
    x: Array = field(default_factory=lambda: np.empty(0))
    focused: bool = False

    @property
    def description(self) -> Description:
        description = super().description
        if not self.focused:
            return description
        return replace(description, problem={**description.problem, "focused": True})

    def load_simulator(self) -> Simulator:
        function = self.function or import_function(self.name, self.working_directory)
        hash_user_modules()  # records the sources as they were imported
        return ConditionalSimulator(function, self.batched, x=self.x)

    def get_identity(self) -> Any:
        return [compute_fingerprint(flatten_batch(self.x)), self.batched, self.time_limit]

    def validate(self, executor: Executor | None) -> None:
        """Raise unless the simulator takes (x, rng), and can be sent to other processes."""
        function = self.load_simulator().function
        try:
            inspect.signature(function).bind("x", "rng")
        except TypeError as error:
            raise InputError(f"The simulator must take (x, rng): {error}.") from error
        if self.time_limit is not None or isinstance(executor, ProcessPoolExecutor):
            try:
                pickle.dumps(self.function)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise InputError(
                    "With workers or a time limit, the simulator must be at the top level of a "
                    f"module: {error}"
                ) from error

    def run(
        self, output: Path, executor: Executor | None, reporter: Reporter, force: bool
    ) -> RoundResult:
        """Simulate the round into `output`, or read it from there if it is finished.

        A corrupt `output` is simulated again, and so is an intact one if `force` is set.
        """
        with lock_output(output):
            job = replace(self, x=self._load_or_store_x(output.with_suffix(".npy")))
            run = JobRun(job, output, executor, reporter)
            if output.exists() and read_stamp(output) is None:
                reporter.log(f"{output} is corrupt, so its round is simulated again.")
                force = True
            stamp = None if force else run.find_finished()
            failure_report = stamp.failure_report if stamp else run.execute()[1]
        pairs = read_pairs([output])
        x, y = as_batch(pairs.x, "x"), as_batch(pairs.y, "y")
        return RoundResult(x, y, self.count - len(x), failure_report)

    def _load_or_store_x(self, path: Path) -> Array:
        """Return the x of the round's first run, or `self.x` if `path` is missing or corrupt.

        Another processor or number of threads would choose slightly different x on resuming.
        """
        try:
            return np.load(path, max_header_size=MAX_HEADER_BYTES)
        except (FileNotFoundError, EOFError, ValueError):
            with write_atomically(path) as temporary, temporary.open("wb") as stream:
                np.save(stream, self.x)
            return self.x
