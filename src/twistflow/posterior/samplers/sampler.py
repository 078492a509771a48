"""The interface of a sampler, and the basic ones: a flow, and its distilled student."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import Array, make_slices
from twistflow.conditioning.conditioner import Conditioner, Context
from twistflow.errors import DivergedError, InputError
from twistflow.flow.methods import Method
from twistflow.flow.routes import Edge, Route, compute_log_density, draw_with_density
from twistflow.flow.solvers import Solver
from twistflow.flow.triangle import Triangle
from twistflow.nn.direct_density import DirectDensity
from twistflow.posterior.samplers.explicit_route import ExplicitRoute
from twistflow.spaces.space import Space

BOUNDARY_LAYER = 0.02  # in sds of the linear-Gaussian fit


class Sampler(Protocol):
    """A sampler of p(x | y). Arguments and results are on the CPU.

    `index` (n,) is sorted, and row i of a result is for the observation `context[index[i]]`.
    A subclass inherits the methods that have a body here.
    """

    @property
    def flow(self) -> "FlowSampler":
        """The underlying flow."""

    def sample(self, context: Context, index: Tensor, generator: Generator) -> Array:
        """Return flat draws (n, D) in the user's units. `generator` gives all their randomness."""
        noise = torch.randn(len(index), self.flow.x.size, generator=generator)
        return context.start.decode(self.flow.x, self.solve(noise, context, index), index)

    def solve(self, noise: Tensor, context: Context, index: Tensor) -> Tensor:
        """Return x (n, D) in model units, as a function of standard normal `noise` (n, D).

        It leaves out any consistency step, and an ensemble has no such function.
        """

    def log_prob(self, x: Tensor, context: Context, probes: Tensor) -> Tensor:
        """Return the log density (n,) of `x` (n, D) in model units, given a context row for each.

        `probes` are as for `routes.compute_log_density`.
        """

    def require_density(self, caller: str) -> None:
        """Raise an `InputError` that names `caller` if the draws have no density."""
        self.flow.require_density(caller)


@dataclass(frozen=True)
class FlowSampler(Sampler):
    """Solves the ODE along one route through the triangle."""

    x: Space
    conditioner: Conditioner
    triangle: Triangle
    method: Method
    device: torch.device
    twist: float
    solver: Solver

    @property
    def flow(self) -> "FlowSampler":
        return self

    @property
    def y(self) -> Space:
        return self.conditioner.space

    @property
    def route(self) -> Route:
        return Route(self.triangle, self.twist, self.solver)

    @property
    def two_way_route(self) -> Route:
        """A route that also maps x to y: by the y branch, or else by an explicit likelihood."""
        if self.triangle.network.has_y_branch:
            return self.route
        return ExplicitRoute(self.route, self.conditioner)

    def solve(self, noise: Tensor, context: Context, index: Tensor) -> Tensor:
        def solve_chunk(noise: Tensor, features: Tensor, index: Tensor) -> tuple[Tensor]:
            return (self.route.draw(noise, features, index)[0],)

        parts, observation_count = [], int(index[-1] - index[0] + 1)
        for chunk in self.split_chunks(len(noise), max(len(noise) // observation_count, 1)):
            rows = index[chunk]
            features = context.features[rows[0] : rows[-1] + 1]
            (u,) = self.run_on_device(solve_chunk, noise[chunk], features, rows - rows[0])
            parts.append(context.start[rows].inverse(u))
        return torch.cat(parts)

    def estimate_mean(self, context: Context) -> Tensor:
        """Return E[x | y] (n, D) in model units for each observation, from one network pass."""

        def estimate_chunk(features: Tensor) -> tuple[Tensor]:
            edge = Edge.create_bottom(self.triangle, features)
            return (edge.estimate_mean(features.new_zeros(len(features), self.x.size)),)

        chunks = self.split_chunks(len(context))
        means = [self.run_on_device(estimate_chunk, context.features[chunk])[0] for chunk in chunks]
        return context.start.inverse(torch.cat(means))

    def log_prob(
        self, x: Tensor, context: Context, probes: Tensor, noise_sd: float = 1.0
    ) -> Tensor:
        def compute_density(u: Tensor, features: Tensor, probes: Tensor) -> tuple[Tensor]:
            edge = Edge.create_bottom(self.triangle, features)
            columns = self.x.density_columns.to(u.device)
            return (compute_log_density(edge, u, self.solver.two_way, probes, columns, noise_sd),)

        u, log_jacobian = self.whiten(x, context)
        return self.run_on_device(compute_density, u, context.features, probes)[0] + log_jacobian

    def whiten(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Return the u (n, D) at which to evaluate the density of `x`, and log |du / dx| (n,)."""
        if self.x.support is not None and not self.conditioner.has_start:
            # The true density is smooth up to a bound, but the last step cannot resolve it there.
            x = self.triangle.x.preconditioner.clamp_to_support(x, BOUNDARY_LAYER)
        return context.start.forward(x)

    def draw_with_density(self, noise: Tensor, context: Context) -> tuple[Tensor, ...]:
        """Return x (n, D), its log density and the Jacobian's sign, for one observation."""
        index = torch.zeros(len(noise), dtype=torch.long)

        def propose_draws(noise: Tensor, features: Tensor, index: Tensor) -> tuple[Tensor, ...]:
            edge = Edge.create_bottom(self.triangle, features, index)
            return draw_with_density(edge, noise, self.solver)

        u, log_density, sign = self.run_on_device(propose_draws, noise, context.features, index)
        x = context.start[index].inverse(u)
        return x, log_density + context.start[index].forward(x)[1], sign

    def require_density(self, caller: str) -> None:
        self.require_ode(caller)
        if self.twist:
            raise InputError(
                f"{caller} is defined at twist 0, and this posterior has twist {self.twist:g}. "
                f"Use {self.method.exact_route}."
            )
        self.x.require_density(caller)

    def require_ode(self, caller: str) -> None:
        """Raise an `InputError` that names `caller` if the network is not a velocity field."""

    def get_chunk_size(self, draws_per_observation: int = 1) -> int:
        """Return how many rows to solve at once.

        Noise is drawn a chunk at a time, so these sizes also fix the draws that a seed gives.
        """
        # An observation's draws share its context, but a U-Net reads it again for each draw.
        sharing_count = 1 if self.x.grid else draws_per_observation
        value_count = self.x.size + self.conditioner.size // sharing_count
        if self.device.type == "cuda":
            return max(min(2**22 // value_count, 2**17), 1)
        return max(min(2**17 // value_count, 2512), 1)

    def split_chunks(self, count: int, draws_per_observation: int = 1) -> list[slice]:
        return make_slices(count, self.get_chunk_size(draws_per_observation))

    def run_on_device(
        self, function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        """Return `function(*inputs)` on the CPU, computed without gradients on the flow's device.

        Raises `DivergedError` if finite inputs give a result that is not finite.
        """
        with torch.no_grad():
            outputs = function(*(part.to(self.device) for part in inputs))
            results = tuple(part.cpu() for part in outputs)
        is_finite = all(np.isfinite(part.numpy()).all() for part in results)
        if not is_finite and all(part.isfinite().all() for part in inputs):
            raise DivergedError(
                "The solve diverged. Check that the input is like the training data, "
                "or use more steps or solver='adaptive'."
            )
        return results


@dataclass(frozen=True)
class DistilledSampler(FlowSampler):
    """A network trained to reach its teacher's draw in the solver's one or two steps.

    `density` approximates the teacher's density, if that could be learned too.
    """

    density: DirectDensity | None = None

    def log_prob(
        self, x: Tensor, context: Context, probes: Tensor, noise_sd: float = 1.0
    ) -> Tensor:
        assert self.density is not None
        u, log_jacobian = self.whiten(x, context)
        q, summary, log_volume = self.run_on_device(
            self.compute_density_inputs, u, context.features
        )
        return self.density(q, summary) - log_volume + log_jacobian

    def compute_density_inputs(self, u: Tensor, features: Tensor) -> tuple[Tensor, ...]:
        """Return q, which is `u` whitened by the linear fit; q's context; and log |du / dq|."""
        edge = Edge.create_bottom(self.triangle, features)
        columns = self.x.density_columns.to(u.device)
        log_volume = u.new_zeros(len(u)) + edge.frame.compute_log_determinant(columns)
        context = torch.cat([u, edge.context.values], dim=1)
        return edge.frame.to_state(u, edge.clean), context, log_volume

    def require_density(self, caller: str) -> None:
        if self.density is None:
            self.require_ode(caller)
        self.x.require_density(caller)

    def require_ode(self, caller: str) -> None:
        raise InputError(
            f"This distilled model has no velocity field, and cannot give {caller}: "
            "use its teacher."
        )
