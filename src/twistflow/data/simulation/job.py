"""The job of running a simulator: a built-in one, or the user's."""

import hashlib
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from twistflow.arrays import Array
from twistflow.data.batches import Padding, get_parts
from twistflow.data.duplicates import CallSignature
from twistflow.data.simulation.failures import merge_failures
from twistflow.data.simulation.importing import import_function
from twistflow.data.simulation.parts import Part, encode_failure, encode_json
from twistflow.data.simulation.provenance import (
    ModuleHashes,
    Provenance,
    extract_reference_values,
    hash_user_modules,
)
from twistflow.data.simulation.time_limit import run_with_time_limit
from twistflow.data.simulator import BATCH_SIZE, SimulationResult, Simulator
from twistflow.errors import InputError, require_count
from twistflow.io.pairs_file import Description
from twistflow.spaces.build import create_space
from twistflow.spaces.groups import find_effect_parts

MAX_TIME_LIMIT = 1e6  # seconds
MAX_BATCHED_PART_COUNT = 1000
TARGET_PART_COUNT, MAX_PART_SIZE = 100, 1000  # for a simulator that is not batched


@dataclass(frozen=True)
class SimulationJob:
    """Generates `count` pairs from a simulator.

    Attributes:
        name: A key of `built_ins`, `module:function` or `file.py:function`.
        labels: The names, units and axes of x and y, as in `Description`.
        time_limit: The maximum duration of one call, in seconds.
        built_ins: Batched simulators by name.
        missing: Whether entries of y may be NaN.
        working_directory: Where `name` is resolved, also by workers.
    """

    name: str
    count: int
    seed: int
    labels: dict[str, Any]
    batched: bool = False
    time_limit: float | None = None
    built_ins: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    missing: bool = False
    working_directory: Path = field(default_factory=Path.cwd)

    def __post_init__(self) -> None:
        require_count("n", self.count)
        require_count("seed", self.seed, minimum=0)
        if self.time_limit is not None and not 0 < self.time_limit < MAX_TIME_LIMIT:
            raise InputError(
                f"--time-limit must be a positive number of seconds, not {self.time_limit}."
            )

    @cached_property
    def part_size(self) -> int:
        if self.load_simulator().batched:
            return BATCH_SIZE * math.ceil(self.count / BATCH_SIZE / MAX_BATCHED_PART_COUNT)
        return min(math.ceil(self.count / TARGET_PART_COUNT), MAX_PART_SIZE)

    @property
    def part_count(self) -> int:
        return math.ceil(self.count / self.part_size)

    @property
    def description(self) -> Description:
        problem = {"name": Path(self.name).name, "seed": self.seed}
        if self.missing:
            problem["missing"] = True
        return Description(self.labels, problem)

    def load_simulator(self) -> Simulator:
        if self.name in self.built_ins:
            return Simulator(self.built_ins[self.name], batched=True)
        if ":" not in self.name:
            raise InputError(
                f"There is no problem {self.name!r}. Give {', '.join(self.built_ins)}, images, "
                "seismic, or your own module:function."
            )
        function = import_function(self.name, self.working_directory)
        hash_user_modules()  # records the sources as they were imported
        arguments = ("rng", "n") if self.batched else ("rng",)
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError as error:
            raise InputError(
                f"{self.name} must take (rng), or (rng, n) with --batched: {error}."
            ) from error
        return Simulator(function, self.batched)

    def get_identity(self) -> Any:
        module = inspect.getmodule(self.load_simulator().function)
        source = Path(module.__file__).read_bytes() if module and module.__file__ else b""
        return [self.count, self.batched, self.time_limit, hashlib.sha256(source).hexdigest()]

    def make_part(self, index: int) -> Part:
        rows = range(self.count)[index * self.part_size : (index + 1) * self.part_size]
        result, module_hashes = self._simulate_with_time_limit(rows)
        part, provenance = {}, Provenance(module_hashes)
        if result.outputs:
            x, y = result.stack(Padding(self.labels.get("y_axes"), self.missing))
            self._check_labels(x=x, y=y)
            first = result.outputs[0]
            batched = self.load_simulator().batched
            signature = CallSignature.from_pairs(x, y, batched, first.generator_probes)
            part = {"x": x, "y": y, "trace": encode_json(signature)}
            provenance = Provenance(
                module_hashes, first.first_row, extract_reference_values(result)
            )
        if result.failures:
            part |= encode_failure(merge_failures(result.failures))
        return part | {"origin": encode_json(provenance)}

    def replay_call(self, row: int) -> list[float]:
        """Repeat the call that generated pair `row`, and return its reference values."""
        size = self.load_simulator().call_size
        start = row // size * size
        result, _ = self._simulate_with_time_limit(range(start, min(start + size, self.count)))
        return extract_reference_values(result)

    def _simulate_with_time_limit(self, rows: range) -> tuple[SimulationResult, ModuleHashes]:
        if self.time_limit is None:
            return self._simulate(rows), hash_user_modules()
        calls = self.load_simulator().split_into_calls(rows)
        return run_with_time_limit(self._simulate, calls, self.time_limit)

    def _simulate(self, rows: range) -> SimulationResult:
        return self.load_simulator().run(self.seed, rows)

    def _check_labels(self, **batches: Array) -> None:
        """Raise if the names, units or axes do not match the batches."""
        for side, batch in batches.items():
            labels = {key[2:]: value for key, value in self.labels.items() if key[0] == side}
            # A part with an entry for each group has no space of its own.
            has_effects = side == "x" and bool(find_effect_parts(labels.get("axes")))
            if labels and not has_effects and all(part.size for part in get_parts(batch).values()):
                create_space(side, batch, **labels)
