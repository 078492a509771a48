"""Samplers that correct another sampler's draws."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.conditioning.conditioner import Context
from twistflow.errors import InputError
from twistflow.flow.routes import Edge
from twistflow.flow.solvers import Solver
from twistflow.operators.physics import Physics
from twistflow.posterior.samplers.sampler import FlowSampler, Sampler

RESTART_SOLVER = Solver("multistep", 3)


@dataclass(frozen=True)
class InflatedSampler(Sampler):
    """x = flow(factor · z), which keeps modes in place and draws within their bounds."""

    inner: FlowSampler
    factor: float

    @property
    def flow(self) -> FlowSampler:
        return self.inner

    def solve(self, noise: Tensor, context: Context, index: Tensor) -> Tensor:
        return self.inner.solve(self.factor * noise, context, index)

    def log_prob(self, x: Tensor, context: Context, probes: Tensor) -> Tensor:
        constant_count = int(self.inner.x.noise_columns.sum())  # their noise is no part of x
        log_prob = self.inner.log_prob(x, context, probes, self.factor)
        return log_prob + constant_count * math.log(self.factor)


class MeanInflatedSampler(InflatedSampler):
    """x = mean + factor · (flow(z) − mean). A U-Net fails on noise that is larger everywhere."""

    def solve(self, noise: Tensor, context: Context, index: Tensor) -> Tensor:
        means = self._estimate_center(context[int(index[0]) : int(index[-1]) + 1])
        draws = self.inner.solve(noise, context, index)
        return torch.lerp(means[index - index[0]], draws, self.factor)

    def log_prob(self, x: Tensor, context: Context, probes: Tensor) -> Tensor:
        x = torch.lerp(self._estimate_center(context), x, 1 / self.factor)
        size = int(self.inner.x.density_columns.sum())
        return self.inner.log_prob(x, context, probes) - size * math.log(self.factor)

    def _estimate_center(self, context: Context) -> Tensor:
        """Return the mean within the bounds, so that a cell that is clipped stays clipped."""
        space = self.inner.x
        return self.inner.estimate_mean(context).clamp(*space.encode(space.limits.numpy()))


@dataclass(frozen=True)
class ConsistentSampler(Sampler):
    """The base of samplers that move draws to fit the observation, which leaves no density."""

    inner: Sampler

    @property
    def flow(self) -> FlowSampler:
        return self.inner.flow

    def solve(self, noise: Tensor, context: Context, index: Tensor) -> Tensor:
        return self.inner.solve(noise, context, index)

    def log_prob(self, x: Tensor, context: Context, probes: Tensor) -> Tensor:
        raise NotImplementedError("`require_density` refuses these draws.")

    def require_density(self, caller: str) -> None:
        self.flow.require_ode(caller)
        raise InputError(
            f"{caller} is not defined for draws projected onto the observation. "
            "Use model.posterior(y, consistent=False)."
        )


@dataclass(frozen=True)
class ProjectedSampler(ConsistentSampler):
    """Moves each draw until its rms misfit to y, through a linear operator, is at most `radius`."""

    physics: Physics
    radius: float

    def sample(self, context: Context, index: Tensor, generator: Generator) -> Array:
        draws = to_float64_tensor(self.inner.sample(context, index, generator))
        observed = to_float64_tensor(context.rows[index.numpy()])
        return self.physics.project(draws, observed, self.radius).numpy().astype(self.flow.x.dtype)


@dataclass(frozen=True)
class DataConsistencySampler(ConsistentSampler):
    """Applies the conditioner's data-consistency step, in which a value may move `freedom` sds.

    That step ignores the prior, so it adds noise to flat regions. The final fraction `restart` of
    the solve is then repeated, which removes it.
    """

    freedom: float
    restart: float = 0.0

    def sample(self, context: Context, index: Tensor, generator: Generator) -> Array:
        noise = torch.randn(len(index), self.flow.x.size, generator=generator)
        draws, corrected = self.solve(noise, context, index), []
        for chunk in self.flow.split_chunks(len(index)):
            rows = context[index[chunk].numpy()]
            x = self.flow.conditioner.apply_consistency(draws[chunk], rows, self.freedom, generator)
            corrected.append(self._denoise(x, rows, generator) if self.restart else x)
        return context.start.decode(self.flow.x, torch.cat(corrected), index)

    def _denoise(self, x: Tensor, context: Context, generator: Generator) -> Tensor:
        def restart_solve(u: Tensor, noise: Tensor, features: Tensor) -> tuple[Tensor]:
            edge = Edge.create_bottom(self.flow.triangle, features)
            return (edge.restart(u, noise, self.restart, RESTART_SOLVER),)

        u, noise = context.start.whiten(x), torch.randn(x.shape, generator=generator)
        (u,) = self.flow.run_on_device(restart_solve, u, noise, context.features)
        return context.start.inverse(u)
