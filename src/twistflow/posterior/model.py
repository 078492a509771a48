"""A fitted model."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from twistflow.arrays import Array
from twistflow.devices import create_generator, with_standard_defaults
from twistflow.errors import LIBRARY_PATH_PREFIXES, InputError
from twistflow.flow.preconditioners import (
    GaussianPreconditioner,
    IdentityPreconditioner,
    Preconditioner,
    SpectralPreconditioner,
)
from twistflow.flow.sampler_config import SamplerConfig
from twistflow.flow.solvers import Solver
from twistflow.flow.spectral import GaussianFit, SpectralGaussian
from twistflow.flow.triangle import Branch, Triangle
from twistflow.posterior.hierarchical import HierarchicalPosterior
from twistflow.posterior.likelihood import Likelihood
from twistflow.posterior.posterior import Posterior
from twistflow.posterior.resizing import resize_for_observation
from twistflow.posterior.reweighted import NewPriorPosterior, PooledPosterior
from twistflow.posterior.samplers.ensemble import EnsembleSampler
from twistflow.posterior.samplers.mixture import ScoreMixture
from twistflow.posterior.samplers.sampler import DistilledSampler, FlowSampler, Sampler
from twistflow.posterior.samplers.wrappers import (
    DataConsistencySampler,
    InflatedSampler,
    MeanInflatedSampler,
    ProjectedSampler,
)
from twistflow.posterior.transport import Transport
from twistflow.reporter import Reporter
from twistflow.spaces.field import Field
from twistflow.spaces.space import Space
from twistflow.storage.legacy.isotropic import IsotropicPreconditioner
from twistflow.storage.model_file import write_model
from twistflow.storage.state import ModelState


@dataclass(frozen=True, repr=False, eq=False)
@with_standard_defaults
class Model(ModelState):
    """A sampler of p(x | y) for any y. `twistflow.fit` and `twistflow.load` make one.

    `checkpoints` are the files of the run that made this model, which `save` removes.
    """

    others: tuple["Model", ...] = ()
    checkpoints: tuple[Path, ...] = ()

    def posterior(
        self,
        y: Any,
        *,
        prior: Any = None,
        twist: float | None = None,
        solver: str | None = None,
        steps: int | None = None,
        consistent: bool | None = None,
        progress: bool = True,
    ) -> Posterior:
        """Return p(x | y) for one observation or a batch. Options default to what `fit` chose.

        `prior` replaces that of the training pairs: a SciPy or PyTorch distribution, or a list or
        dict of them. Any effects of groups are drawn jointly. Warns if an observation is unlike
        those in training. With `progress`, this call and the posterior's show it once they have
        taken two seconds.
        """
        self = resize_for_observation(self, y)
        sampler = self.build_sampler(self.resolve_sampling(twist, solver, steps, consistent))
        create = Posterior if prior is None else partial(NewPriorPosterior, prior=prior)
        posterior = self._create_posterior(partial(create, self, sampler, y), progress)
        if self.effects is None:
            return posterior
        return HierarchicalPosterior(posterior, self.build_effect_sampler())

    def pool(self, ys: Any, *, prior: Any = None, progress: bool = True) -> PooledPosterior:
        """Return the posterior of one x from a batch of independent observations of it.

        It uses the learned likelihood, and is widened to cover that likelihood's measured errors.
        """
        sampler = self.build_sampler(self.settings.sampling)
        return self._create_posterior(partial(PooledPosterior, self, sampler, ys, prior), progress)

    def likelihood(
        self, x: Any, *, solver: str | None = None, steps: int | None = None
    ) -> Likelihood:
        """Return p(y | x) for one x or a batch."""
        # A learned likelihood gives densities even where there is no reverse direction to sample.
        if self.settings.distilled and self.conditioner.likelihood is not None:
            return Likelihood(self.build_flow(), x)
        transport = self.transport(solver=solver, steps=steps, twist=self.method.twist)
        return Likelihood(transport.flow, x)

    def transport(
        self, *, twist: float | None = None, solver: str | None = None, steps: int | None = None
    ) -> Transport:
        """Return the map (z_x, y) ↔ (x, z_y) along one route."""
        self.build_flow().require_ode("the reverse direction")
        solver = solver or self.settings.sampling.solver.two_way.name
        return Transport(self.build_flow(self.resolve_sampling(twist, solver, steps)))

    def residual(self, x: Any, y: Any) -> Any:
        """Return z_y for each pair: N(0, latent_scale²) if y is a plausible observation of x."""
        self.method.require_clean_y("residual")
        return self.transport(twist=0).residual(x, y)

    def sample_prior(self, n: int, seed: int | None) -> Array | None:
        """Return flat rows (n, D) from the mixture fitted to the training x, if there is one."""
        likelihood = self.conditioner.likelihood
        if likelihood is None:
            return None
        prior = ScoreMixture(self.x, likelihood.scores, likelihood.prior)
        return prior.sample(n, create_generator(seed))

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, which `twistflow.load` reads. It holds no training rows."""
        write_model(path, self)
        self.remove_checkpoints()

    def remove_checkpoints(self) -> None:
        for path in (path for member in self.members for path in member.checkpoints):
            with suppress(OSError):  # already gone, or the directory holds other files
                path.unlink()
                path.parent.rmdir()

    @property
    def members(self) -> tuple["Model", ...]:
        """Each model of an ensemble on its own, or else this one alone."""
        return (replace(self, others=()), *self.others) if self.others else (self,)

    @property
    def has_whole_triangle(self) -> bool:
        """Whether every route, and the right edge, were trained and are still here."""
        return self.method.tuned and not self.settings.distilled and self.network.has_y_branch

    @property
    def supports_consistency(self) -> bool:
        misfit = self.settings.misfit
        return self.conditioner.has_consistency_step or (misfit is not None and misfit.linear)

    @cached_property
    def triangle(self) -> Triangle:
        return self.build_triangle(self.x_fit, self.y_fit)

    def build_triangle(self, x_fit: GaussianFit, y_fit: GaussianFit | None) -> Triangle:
        settings = self.settings
        x_support = None if self.conditioner.has_start else self.x.support
        x = self._build_preconditioner(self.x, x_fit, x_support)
        y = self._build_preconditioner(self.y, y_fit, None)
        y_branch = Branch(y, settings.y_schedule, settings.latent_scale)
        return Triangle(Branch(x, settings.x_schedule), y_branch, self.network)

    def build_flow(self, sampling: SamplerConfig | None = None) -> FlowSampler:
        sampling = sampling or self.settings.sampling
        triangle = replace(self.triangle, x=replace(self.triangle.x, guidance=sampling.guidance))
        parts = self.x, self.conditioner, triangle, self.method, self.device
        if self.settings.distilled:
            return DistilledSampler(*parts, sampling.twist, sampling.solver, self.density)
        return FlowSampler(*parts, sampling.twist, sampling.solver)

    def wrap_flow(self, flow: FlowSampler, sampling: SamplerConfig) -> Sampler:
        """Return `flow` with the inflation and the consistency step that `sampling` asks for."""
        sampler: Sampler = flow
        if sampling.inflation != 1:
            inflate = MeanInflatedSampler if isinstance(self.x, Field) else InflatedSampler
            sampler = inflate(flow, sampling.inflation)
        if not sampling.consistent:
            return sampler
        if self.conditioner.has_consistency_step:
            return DataConsistencySampler(sampler, sampling.freedom, sampling.restart)
        if self.physics is None or self.settings.misfit is None:
            raise InputError(
                "Consistent draws need the operator: pass it as load(path, operator=...)."
            )
        return ProjectedSampler(sampler, self.physics, self.settings.misfit.max_rms)

    def build_sampler(self, sampling: SamplerConfig) -> Sampler:
        """Return the sampler that `sampling` describes, which for an ensemble is a mixture.

        Members share the twist. Each keeps its own solver, unless `sampling` changes the solver.
        """
        samplers = [self.wrap_flow(self.build_flow(sampling), sampling)]
        solver, steps = None, None
        if sampling.solver != self.settings.sampling.solver:
            solver, steps = sampling.solver.name, sampling.solver.steps
        for member in self.others:
            config = member.resolve_sampling(sampling.twist, solver, steps, sampling.consistent)
            samplers.append(member.build_sampler(config))
        return EnsembleSampler(tuple(samplers)) if self.others else samplers[0]

    def build_effect_sampler(self) -> Sampler:
        assert self.effects is not None
        return Model(
            **{field.name: getattr(self.effects, field.name) for field in fields(ModelState)}
        ).build_sampler(self.effects.settings.sampling)

    def resolve_sampling(
        self,
        twist: float | None = None,
        solver: str | None = None,
        steps: int | None = None,
        consistent: bool | None = None,
    ) -> SamplerConfig:
        """Return the stored sampler settings with these overrides, if the model supports them."""
        sampling = self.settings.sampling
        if twist or solver is not None or steps is not None:
            self.build_flow().require_ode("another twist or solver")
        if twist is not None and twist != sampling.twist:
            self._check_twist(twist)
            sampling = replace(sampling, twist=float(twist), inflation=1.0)
        if consistent is not None:
            if consistent and not self.supports_consistency:
                raise InputError("consistent=True needs a linear `operator`, given to fit.")
            sampling = replace(sampling, consistent=consistent)
        if steps is None:
            steps = sampling.solver.steps
            # A vector's few steps were selected for twist 0 and its own solver only.
            if (twist or solver is not None) and not self.x.grid:
                steps = max(steps, Solver().steps)
        return replace(sampling, solver=Solver(solver or sampling.solver.name, steps))

    def complete_observations(self, x: Any, y: Any, rng: np.random.Generator) -> Any:
        """Return `y`, with any measurements that it lacks simulated from `x` by the operator."""
        if self.physics is not None:
            return self.physics.complete_observations(x, y, rng)
        if y is None:
            raise InputError("y is missing, and the model has no operator: pass both x and y.")
        return y

    def __repr__(self) -> str:
        x, y = self.x.describe(), self.y.describe()
        if self.effects is not None:
            x += f" and, for each group, {self.effects.x.describe()}"
        kind = f"method {self.settings.method!r}"
        if self.others:
            kind += f", an ensemble of {len(self.members)}"
        return f"<twistflow.Model, {kind}: x is {x}, y is {y}>"

    def _create_posterior[Result: Posterior](
        self, create: Callable[[], Result], progress: bool
    ) -> Result:
        """Return `create()`, with the warnings that `focus` stored and any of an unfamiliar y."""
        reporter = Reporter(progress)
        with reporter.show_progress("Conditioning on the observations"):
            posterior = create()
        posterior.reporter = reporter
        for message in self.problem.get("focus", {}).get("warnings", ()):
            warnings.warn(message, skip_file_prefixes=LIBRARY_PATH_PREFIXES)
        posterior.warn_if_unfamiliar()
        return posterior

    def _build_preconditioner(
        self, space: Space, fit: GaussianFit | None, support: Tensor | None
    ) -> Preconditioner:
        if fit is None or not self.settings.preconditioned:
            return IdentityPreconditioner()
        if isinstance(fit, SpectralGaussian):
            return SpectralPreconditioner(fit)
        kind = IsotropicPreconditioner if isinstance(space, Field) else GaussianPreconditioner
        return kind(fit, None if support is None else support.to(fit.mean.device))

    def _check_twist(self, twist: float) -> None:
        if not 0 <= twist <= 1:
            raise InputError(f"twist must be between 0 and 1, not {twist!r}.")
        self.method.require_route(twist)
        if not self.network.has_y_branch:
            raise InputError(
                "A twist above 0 needs a network that sees y itself, and this one sees summaries. "
                "Unless y has missing entries or an encoder, fit with Config(summarise=False)."
            )


def require_model(name: str, value: object) -> Model:
    """Return the argument `name`, or raise an `InputError` if it is not a `Model`."""
    if not isinstance(value, Model):
        raise InputError(f"{name} must be a model from fit or load, not {type(value).__name__}.")
    return value
