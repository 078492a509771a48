"""The time limits and step budgets of the stages of a call."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import Self

from twistflow.reporter import Reporter

MIN_SECONDS = 1e-3  # so that a budget is never zero
MIN_PAIR_COUNT = 500


@dataclass(frozen=True)
class Deadline:
    """`end_time` is on the clock of `time.monotonic`. By default there is no limit."""

    end_time: float = math.inf

    @classmethod
    def from_seconds(cls, seconds: float | None) -> Self:
        return cls(math.inf if seconds is None else time.monotonic() + seconds)

    @property
    def remaining_seconds(self) -> float:
        return max(self.end_time - time.monotonic(), MIN_SECONDS)

    @property
    def has_passed(self) -> bool:
        return time.monotonic() >= self.end_time

    def take_fraction(self, fraction: float) -> Self:
        """Return the deadline of a stage that may use `fraction` of the remaining time."""
        return self.from_seconds(fraction * self.remaining_seconds)


@dataclass(frozen=True)
class Budget:
    """`step_scale` scales the number of training steps, and `deadline` limits their time."""

    step_scale: float = 1.0
    deadline: Deadline = field(default_factory=Deadline)
    reporter: Reporter = field(default_factory=Reporter)

    @property
    def max_seconds(self) -> float:
        return self.deadline.remaining_seconds

    def limit_steps(self, step_count: float, usual_count: int) -> int:
        """Return `step_count`, limited to `step_scale` times the larger of it and `usual_count`."""
        return int(min(step_count, self.step_scale * max(step_count, usual_count)))

    def limit_size(self, size: int) -> int:
        """Return how much of `size` a pass that cannot be interrupted may cover.

        It shrinks faster than the time does, since fixed costs take more of a short time.
        """
        return int(self.step_scale**1.5 * size) if math.isfinite(self.deadline.end_time) else size

    def limit_pairs(self, pair_size: int, max_pair_count: int, max_value_count: int) -> int:
        """Return how many pairs of `pair_size` values a stage may use."""
        pair_count = min(max_pair_count, self.limit_size(max_value_count) // pair_size)
        return max(pair_count, MIN_PAIR_COUNT)

    def take_fraction(self, fraction: float) -> Self:
        """Return the budget with that fraction of the time that is left."""
        return replace(self, deadline=self.deadline.take_fraction(fraction))
