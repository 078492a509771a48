"""The one way to call a user's simulator: seeded by pair index, with exceptions as failures."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from twistflow.arrays import (
    Array,
    get_named_parts,
    is_nested,
    is_ragged,
    stack_padded,
    to_real_array,
)
from twistflow.data.batches import Padding, flatten_batch, stack_batches
from twistflow.data.global_random import (
    preserve_global_generators,
    probe_global_generators,
    seed_global_generators,
)
from twistflow.data.pairs import as_batch
from twistflow.devices import restore_caller_defaults
from twistflow.errors import InputError

BATCH_SIZE = 1000


@dataclass(frozen=True)
class Failure:
    """`count` pairs that were not simulated. `x` holds their flat rows (count, D), if known."""

    reason: str
    count: int = 1
    x: Array | None = None
    timed_out: bool = False


class CallOutput(NamedTuple):
    """What one successful call returned.

    Attributes:
        x, y: Batches with a row for each pair, which may hold NaN or infinity.
        first_row: The index of the first pair.
        generator_probes: The result of `probe_global_generators` after the call.
        ragged_parts: The parts of y whose rows differed in length, and were padded with NaN.
    """

    x: Array
    y: Array
    first_row: int = 0
    generator_probes: tuple[float, ...] = ()
    ragged_parts: tuple[str, ...] = ()


@dataclass(frozen=True)
class SimulationResult:
    """The outputs and the failures of some calls, each in the order of the calls."""

    outputs: list[CallOutput] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def extend(self, other: "SimulationResult") -> None:
        self.outputs.extend(other.outputs)
        self.failures.extend(other.failures)

    def stack(self, padding: Padding) -> tuple[Array, Array]:
        """Return x and y of all outputs as two batches. Raise if every call failed."""
        if not self.outputs:
            raise InputError(f"Every simulation failed, the first with {self.failures[0].reason}")
        for part in {part for output in self.outputs for part in output.ragged_parts}:
            padding.require_allowed(part)
        x = stack_batches([output.x for output in self.outputs], "x", padding.for_x)
        y = stack_batches([output.y for output in self.outputs], "y", padding)
        return x, y


@dataclass(frozen=True)
class Simulator:
    """`function(rng) -> (x, y)` or, if `batched`, `function(rng, n) -> (x, y)` with n rows each.

    x and y are arrays or dicts of them. `rng` is a NumPy generator. The global generators of
    Python, NumPy and PyTorch are seeded for each call too, and restored afterwards.
    """

    function: Callable[..., Any]
    batched: bool = False

    @property
    def call_size(self) -> int:
        """The maximum number of pairs from one call."""
        return BATCH_SIZE if self.batched else 1

    def split_into_calls(self, rows: range) -> list[range]:
        """Return the indices of the pairs that each call generates."""
        size = self.call_size
        return [range(start, min(start + size, rows.stop)) for start in rows[::size]]

    def run(self, seed: int, rows: range) -> SimulationResult:
        """Simulate the pairs with indices `rows`. Each call depends on `seed` and its indices."""
        result = SimulationResult()
        with _isolate_calls():
            for call_rows in self.split_into_calls(rows):
                result.extend(self._run_call(seed, call_rows))
        return result

    def _invoke(self, rows: range, rng: np.random.Generator) -> Any:
        return self.function(rng, len(rows)) if self.batched else self.function(rng)

    def _run_call(self, seed: int, rows: range) -> SimulationResult:
        returned = _call_seeded(partial(self._invoke, rows), seed, rows)
        if not isinstance(returned, Failure):
            return SimulationResult([self._parse_output(returned, rows)])
        if len(rows) == 1 or returned.timed_out:
            return SimulationResult(failures=[returned])
        # A batch that raises is repeated one pair at a time, to drop only the failing pairs.
        result = SimulationResult()
        for row in rows:
            result.extend(self._run_call(seed, range(row, row + 1)))
        if not result.failures:  # a failure that is too rare to recur must still be reported
            result.failures.append(Failure(returned.reason))
        return result

    def _parse_output(self, returned: Any, rows: range) -> CallOutput:
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise InputError(f"A simulator must return (x, y), not {type(returned).__name__}.")
        raw_x, raw_y = returned
        if not self.batched:
            raw_x, raw_y = _add_batch_axis(raw_x, "x"), _add_batch_axis(raw_y, "y")
        x, y = (
            as_batch(raw_x, "The simulator's x"),
            as_batch(_pad_groups(raw_y), "The simulator's y"),
        )
        if len(x) != len(rows) or len(y) != len(rows):
            raise InputError(
                f"Asked for {len(rows)} pairs, the simulator returned x {x.shape} and y {y.shape}."
            )
        if _find_ragged_parts(raw_x) and not x.dtype.names:
            raise InputError("The simulator's rows of x differ in length.")
        probes = probe_global_generators()
        return CallOutput(x.copy(), y.copy(), rows.start, probes, _find_ragged_parts(raw_y))


@dataclass(frozen=True, kw_only=True)
class ConditionalSimulator(Simulator):
    """Generates pair i as `(x[i], function(x[i], rng))`, for a given batch `x`."""

    x: Array

    def _invoke(self, rows: range, rng: np.random.Generator) -> Any:
        values = self.x[rows.start : rows.stop] if self.batched else self.x[rows.start]
        x = get_named_parts(values) or values
        argument = values.copy()  # the function may modify its argument
        return x, self.function(get_named_parts(argument) or argument, rng)


def call_simulator(function: Callable[[np.random.Generator], Any], seed: int, index: int) -> Any:
    """Return `function(rng)`, or a `Failure` if it raises.

    `rng` and the global generators are seeded from `seed` and `index`, as in `Simulator.run`.
    """
    with _isolate_calls():
        return _call_seeded(function, seed, range(index, index + 1))


@contextmanager
def _isolate_calls() -> Iterator[None]:
    """Give user code the global generators, the user's PyTorch defaults, and gradients."""
    with preserve_global_generators(), restore_caller_defaults(), torch.enable_grad():
        yield


def _call_seeded(function: Callable[[np.random.Generator], Any], seed: int, rows: range) -> Any:
    rng = np.random.default_rng([seed, rows.start, len(rows)])
    seed_global_generators(seed, 2 * rows.start + (len(rows) > 1))
    try:
        return function(rng)
    except Exception as error:
        return Failure(
            reason=f"{type(error).__name__}: {error}",
            count=len(rows),
            x=_find_x_in_traceback(error) if len(rows) == 1 else None,
            timed_out=isinstance(error, TimeoutError),
        )


def _find_x_in_traceback(error: Exception) -> Array | None:
    """Return the outermost local variable `x` of the failed call as a row (1, D), if any."""
    # The frames after `_call_seeded` are those of `_invoke` and of the user's function.
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:3]:
        try:
            batch = as_batch(_add_batch_axis(frame.f_locals["x"], "x"), "x")
        except (KeyError, InputError):
            continue
        return flatten_batch(batch).astype(float)
    return None


def _add_batch_axis(value: Any, label: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _add_batch_axis(part, f"{label}['{name}']") for name, part in value.items()}
    if label[0] == "y" and is_ragged(value):
        return [value]
    return to_real_array(value, f"The simulator's {label}")[None]


def _pad_groups(batch: Any) -> Any:
    """Return `batch` with any nested lists as arrays (n, groups, records, ...), padded with NaN."""
    if isinstance(batch, Mapping):
        return {name: _pad_groups(part) for name, part in batch.items()}
    if not is_nested(batch):
        return batch
    label = "The simulator's y"
    padded = [stack_padded([to_real_array(one, label) for one in y], label)[None] for y in batch]
    return stack_batches(padded, "y", Padding("ss"))


def _find_ragged_parts(batch: Any) -> tuple[str, ...]:
    parts = get_named_parts(batch) or {"": batch}
    return tuple(name for name, part in parts.items() if is_ragged(part) or is_nested(part))
