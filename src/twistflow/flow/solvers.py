"""Solvers of d(state) = slope(state, time) · d(clock(time)).

With clock(time) = time this is an ordinary ODE. A clock with an entry for each coordinate lets the
known part of a velocity be integrated exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from twistflow.errors import DivergedError, InputError, require_choice, require_count

SOLVERS = ("euler", "midpoint", "multistep", "adaptive")
ADAPTIVE_TOLERANCE = 1e-5
MAX_STEP_COUNT = 10_000


@dataclass(frozen=True)
class ODE:
    """d(state) = slope(state, t) · d(clock(t)). `time` maps progress in [0, 1] to t, in float64.

    `drift` is an optional cheaper slope for the midpoint's predictor. It needs to be right only for
    the part of the state that `slope` depends on.
    """

    slope: Callable[[Tensor, Tensor], Tensor]
    clock: Callable[[Tensor], Tensor]
    time: Callable[[Tensor], Tensor]
    drift: Callable[[Tensor, Tensor], Tensor] | None = None

    def reverse_time(self) -> "ODE":
        return replace(self, time=lambda progress: self.time(1 - progress))


@dataclass(frozen=True)
class Solver:
    """Euler is of order 1 and costs a network pass a step. Midpoint is of order 2 and costs two.
    Multistep (Adams-Bashforth) is of order 2 and costs one. Adaptive is Dormand-Prince 5(4).
    """

    name: str = "midpoint"
    steps: int = 12

    def __post_init__(self) -> None:
        require_choice("solver", self.name, SOLVERS)
        if require_count("steps", self.steps) > MAX_STEP_COUNT:
            raise InputError(f"A solve takes at most {MAX_STEP_COUNT:,} steps, not {self.steps:,}.")

    @property
    def two_way(self) -> "Solver":
        """The solver for both directions: from data to noise, the first slope is inaccurate."""
        return self if self.name == "adaptive" else replace(self, name="midpoint")

    def solve(self, ode: ODE, state: Tensor) -> Tensor:
        """Return the final state, from the initial `state` (n, D)."""
        progress = torch.linspace(0, 1, 2 * self.steps + 1, dtype=torch.float64)
        times = ode.time(progress).to(state.device).view(-1, 1, 1)
        if self.name == "adaptive":
            return _solve_adaptive(ode, state, times[[0, -1]].flatten())

        def advance_state(slope: Tensor, start: Tensor, end: Tensor) -> Tensor:
            return torch.addcmul(state, slope, (ode.clock(end) - ode.clock(start)).to(state.dtype))

        previous_slope = None
        compute_first_slope = ode.drift if ode.drift and self.name == "midpoint" else ode.slope
        for start, middle, end in zip(times[:-1:2], times[1::2], times[2::2], strict=True):
            slope = start_slope = compute_first_slope(state, start)
            if self.name == "midpoint":
                slope = ode.slope(advance_state(slope, start, middle), middle)
            elif self.name == "multistep" and previous_slope is not None:
                slope = torch.lerp(previous_slope, start_slope, 1.5)
            state, previous_slope = advance_state(slope, start, end), start_slope
        return state


def _solve_adaptive(ode: ODE, state: Tensor, ends: Tensor) -> Tensor:
    from torchdiffeq import odeint  # slow to import, and the default solver does not need it

    def compute_derivative(time: Tensor, state: Tensor) -> Tensor:
        time = time.clamp(0, 1).view(1, 1)
        rate = (ode.clock(time + 1e-8) - ode.clock(time - 1e-8)) / 2e-8
        return ode.slope(state.float(), time) * rate

    options = {"max_num_steps": MAX_STEP_COUNT, "step_t": ends[1:]}
    try:
        path = odeint(
            compute_derivative,
            state.double(),
            ends,
            rtol=ADAPTIVE_TOLERANCE,
            atol=ADAPTIVE_TOLERANCE,
            options=options,
        )
    except AssertionError as error:  # how torchdiffeq reports a failed solve
        raise DivergedError(
            f"The adaptive solver failed ({error}). Try solver='midpoint'."
        ) from error
    return path[-1].float()
