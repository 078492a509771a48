"""Routes through the triangle, which map (z_x, y) ↔ (x, z_y).

A route with twist κ follows s = κ·t until t = 1, then follows the right edge to s = 1.
"""

import itertools
import math
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from twistflow.flow.preconditioners import ALL_ROWS, Index
from twistflow.flow.solvers import ODE, Solver
from twistflow.flow.triangle import Side, Triangle

MAX_FIXED_PROBE_SIZE = 4096  # values


class Edge:
    """The conditional flow of one branch from noise to a = `end`, while the other stays clean."""

    def __init__(
        self, triangle: Triangle, name: str, context: Tensor, index: Index, end: float = 1.0
    ) -> None:
        branch, other = (triangle.x, triangle.y) if name == "x" else (triangle.y, triangle.x)
        one = torch.ones(1, 1, dtype=torch.float64, device=context.device)
        summary, self.network = triangle.network.condition_on(name, context, index)
        self.branch, self.context = branch, Side(other, summary, other.get_noise_level(one))
        self.frame = branch.preconditioner.create_frame(context, self.context.level, index)
        self.noisy, self.clean = branch.get_noise_level(0 * one), branch.get_noise_level(end * one)
        self.end = end

    @property
    def ode(self) -> ODE:
        """Not cached: it refers to this edge, and the cycle would keep tensors alive."""
        return ODE(
            self.compute_slope,
            clock=lambda a: self.frame.compute_clock(a, self.branch.sigma),
            time=lambda progress: self.end * self.branch.schedule.compute_time(progress),
        )

    @classmethod
    def create_bottom(cls, triangle: Triangle, y: Tensor, index: Index = ALL_ROWS) -> "Edge":
        return cls(triangle, "x", y, index)

    @classmethod
    def create_right(cls, triangle: Triangle, x: Tensor, twist: float = 0.0) -> "Edge":
        return cls(triangle, "y", x, ALL_ROWS, end=1 - twist)

    def compute_slope(self, state: Tensor, a: Tensor) -> Tensor:
        side = Side(self.branch, state, self.branch.get_noise_level(a))
        inputs = side.create_inputs(self.frame.compute_features(state, side.level), self.context)
        output = self.branch.apply_guidance(self.network(inputs), side.level)
        return self.frame.compute_slope(output, side.level)

    def generate(self, noise: Tensor, solver: Solver) -> Tensor:
        noise = self.branch.preconditioner.color_noise(noise)
        state = solver.solve(self.ode, self.frame.to_state(noise, self.noisy))
        return self.frame.to_values(state, self.clean)

    def restart(self, values: Tensor, noise: Tensor, fraction: float, solver: Solver) -> Tensor:
        """Return `values` blended with `noise`, after the final `fraction` of the solve."""
        ode = replace(self.ode, time=lambda progress: self.ode.time(1 - fraction * (1 - progress)))
        start = ode.time(torch.zeros(1, 1, dtype=torch.float64)).to(values.device)
        level = self.branch.get_noise_level(start)
        blended = level.blend(values, self.branch.preconditioner.color_noise(noise))
        state = solver.solve(ode, self.frame.to_state(blended, level))
        return self.frame.to_values(state, self.clean)

    def invert(self, values: Tensor, solver: Solver) -> Tensor:
        state = solver.solve(self.ode.reverse_time(), self.frame.to_state(values, self.clean))
        return self.to_noise(state)

    def to_noise(self, state: Tensor) -> Tensor:
        """Return the white noise of a `state` at a = 0."""
        return self.branch.preconditioner.whiten_noise(self.frame.to_values(state, self.noisy))

    def estimate_mean(self, like: Tensor) -> Tensor:
        """Return the mean of the generated values, shaped as `like`, from one pass.

        At a = 0 the velocity is mean − z.
        """
        state = self.frame.to_state(torch.zeros_like(like), self.noisy)
        side = Side(self.branch, state, self.noisy)
        output = self.network(
            side.create_inputs(self.frame.compute_features(state, self.noisy), self.context)
        )
        return self.frame.compute_velocity(state, output, self.noisy)


class Route:
    """With κ = 1, `forward` integrates the paper's eq. 6."""

    def __init__(self, triangle: Triangle, twist: float, solver: Solver) -> None:
        self.triangle, self.twist, self.solver = triangle, twist, solver

    def draw(self, z_x: Tensor, y: Tensor, index: Index = ALL_ROWS) -> tuple[Tensor, Tensor]:
        """Return (x, y_κ), at the end of the route's first segment."""
        if self.twist == 0:
            return Edge.create_bottom(self.triangle, y, index).generate(z_x, self.solver), y
        z_x = self.triangle.x.preconditioner.color_noise(z_x)
        return self._solve_twisted_segment(z_x, y[index], backwards=False)

    def forward(self, z_x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x, y = self.draw(z_x, y)
        if self.twist < 1:
            y = Edge.create_right(self.triangle, x, self.twist).invert(y, self.solver)
        return x, y

    def inverse(self, x: Tensor, z_y: Tensor) -> tuple[Tensor, Tensor]:
        y = z_y
        if self.twist < 1:
            y = Edge.create_right(self.triangle, x, self.twist).generate(z_y, self.solver)
        if self.twist == 0:
            return Edge.create_bottom(self.triangle, y).invert(x, self.solver), y
        z_x, y = self._solve_twisted_segment(x, y, backwards=True)
        return self.triangle.x.preconditioner.whiten_noise(z_x), y

    def compute_residual(self, x: Tensor, y: Tensor) -> Tensor:
        """Return z_y, along the right edge."""
        return Edge.create_right(self.triangle, x).invert(y, self.solver)

    def simulate(self, x: Tensor, z_y: Tensor) -> Tensor:
        """Return y, by the right edge in reverse or, on a twisted route, by the paper's eq. 21."""
        if self.twist:
            return self.inverse(x, z_y)[1]
        return Edge.create_right(self.triangle, x).generate(z_y, self.solver)

    def _solve_twisted_segment(
        self, x: Tensor, y: Tensor, backwards: bool
    ) -> tuple[Tensor, Tensor]:
        sizes = [x.shape[1], y.shape[1]]

        def compute_slope(state: Tensor, t: Tensor) -> Tensor:
            x_t, y_s = state.split(sizes, dim=1)
            u_x, u_y = self.triangle.compute_velocity(x_t, y_s, t, self.twist * t)
            return torch.cat([u_x, self.twist * u_y], dim=1)

        ode = ODE(
            compute_slope, clock=lambda t: t, time=self.triangle.x.schedule.compute_twisted_time
        )
        state = self.solver.solve(
            ode.reverse_time() if backwards else ode, torch.cat([x, y], dim=1)
        )
        x, y = state.split(sizes, dim=1)
        return x, y


def has_few_probes(size: int, solver: Solver) -> bool:
    """Return whether the probes are shifted at each step, so that fewer of them are needed."""
    return size > MAX_FIXED_PROBE_SIZE and solver.name != "adaptive"


def compute_log_density(
    edge: Edge, values: Tensor, solver: Solver, probes: Tensor, has_density: Tensor, sd: float = 1.0
) -> Tensor:
    """Return log p (n,) of `values` (n, D), by the instantaneous change of variables.

    Args:
        probes: (P, 1 or n, D). The divergence is Σ pᵀ·J·p. The rows of the identity make it exact,
            and random signs over √P make it Hutchinson's unbiased estimate.
        has_density: (D,). The other values were constant in training, so they move independently
            of these, and are left out of every term.
        sd: That of the edge's noise.
    """
    shifts = itertools.count(step=1 if has_few_probes(values.shape[1], solver) else 0)

    @lru_cache(maxsize=1)
    def shift_probes(shift: int) -> list[Tensor]:
        return [edge.frame.to_coordinates(probe * has_density) for probe in probes.roll(shift, 2)]

    # The ODE's state is the edge's state, and then each coordinate's change in log density.
    def compute_slope(state: Tensor, a: Tensor) -> Tensor:
        directions = shift_probes(next(shifts))
        # Plain autograd: torch.func takes a second to import, and fails on channels-last layers.
        with torch.enable_grad():
            position = state.chunk(2, dim=1)[0].clone().requires_grad_()
            velocity = edge.compute_slope(position, a)
            totals = [(velocity * direction).sum() for direction in directions]
        divergence = torch.zeros_like(velocity)
        for total, direction in zip(totals, directions, strict=True):
            divergence += torch.autograd.grad(total, position, retain_graph=True)[0] * direction
        return torch.cat([velocity.detach(), divergence], dim=1)

    def compute_drift(state: Tensor, a: Tensor) -> Tensor:
        velocity = edge.compute_slope(state.chunk(2, dim=1)[0], a)
        return torch.cat([velocity, torch.zeros_like(velocity)], dim=1)

    def compute_clock(a: Tensor) -> Tensor:
        clock = edge.ode.clock(a)
        return clock if clock.shape[1] == 1 else clock.repeat(1, 2)

    ode = ODE(compute_slope, compute_clock, edge.ode.time, compute_drift).reverse_time()
    start = edge.frame.to_state(values, edge.clean)
    end = solver.solve(ode, torch.cat([start, torch.zeros_like(start)], dim=1))
    state, change = end.chunk(2, dim=1)
    noise = edge.to_noise(state)[:, has_density]
    log_noise = _compute_normal_log_density(noise / sd) - noise.shape[1] * math.log(sd)
    return log_noise + change.sum(dim=1) - edge.frame.compute_log_determinant(has_density)


def draw_with_density(edge: Edge, noise: Tensor, solver: Solver) -> tuple[Tensor, Tensor, Tensor]:
    """Return draws (n, D), their log density under the discretised map, and its Jacobian's sign.

    If the steps are so coarse that the map is not injective, both signs occur, and the density is
    too low.
    """
    with torch.enable_grad():
        start = noise.clone().requires_grad_()
        values = edge.generate(start, solver)
        jacobian_rows = [
            torch.autograd.grad(total, start, retain_graph=True)[0] for total in values.sum(dim=0)
        ]
    sign, log_determinant = torch.linalg.slogdet(torch.stack(jacobian_rows, dim=1).double())
    return values.detach(), _compute_normal_log_density(noise) - log_determinant, sign


def _compute_normal_log_density(noise: Tensor) -> Tensor:
    return -(noise.square().sum(dim=1) + noise.shape[1] * math.log(math.tau)) / 2
