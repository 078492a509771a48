"""The state of a model: what a model file holds, and the physics that `load` restores."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from twistflow.conditioning.conditioner import Conditioner
from twistflow.data.pair_hashes import PairHashes
from twistflow.flow.methods import METHODS, Method
from twistflow.flow.preconditioners import GaussianPreconditioner, IdentityPreconditioner
from twistflow.flow.sampler_config import SamplerConfig
from twistflow.flow.schedule import TimeSchedule
from twistflow.flow.spectral import GaussianFit
from twistflow.nn.architecture import Architecture
from twistflow.nn.direct_density import DirectDensity
from twistflow.nn.network import VelocityNetwork
from twistflow.operators.noise import NoiseSpec
from twistflow.operators.physics import Misfit, Physics
from twistflow.spaces.space import Space
from twistflow.stats.ood import OODDetector


@dataclass(frozen=True)
class Settings:
    """How a model's flow is built and sampled.

    Attributes:
        method: A key of `METHODS`.
        latent_scale: The sd of z_y.
        preconditioned: Whether the network corrects the linear-Gaussian fits.
        noise: The `noise` that was given to `fit`.
        misfit: The measured difference between the pairs' y and the operator's prediction.
    """

    method: str
    latent_scale: float
    architecture: Architecture
    sampling: SamplerConfig
    preconditioned: bool = False
    x_schedule: TimeSchedule = field(default_factory=TimeSchedule)
    y_schedule: TimeSchedule = field(default_factory=TimeSchedule)
    noise: NoiseSpec | None = None
    misfit: Misfit | None = None
    bfloat16: bool = False
    distilled: bool = False

    @property
    def noise_law(self) -> NoiseSpec:
        """`noise`, except that a single sd, or none, is replaced by the measured one."""
        if self.noise is not None and not isinstance(self.noise, int | float):
            return self.noise
        return 0.0 if self.misfit is None or self.misfit.noiseless else self.misfit.rms

    def build_network(
        self, x: Space, conditioner: Conditioner, *custom_modules: nn.Module | None
    ) -> VelocityNetwork:
        """Return an untrained network. `custom_modules` is the user's network and encoder."""
        preconditioner_type = (
            GaussianPreconditioner if self.preconditioned else IdentityPreconditioner
        )
        layouts = x.layout, conditioner.layout
        return self.architecture.build(
            *layouts,
            preconditioner_type.features_per_value,
            conditioner.create_summarizer(),
            *custom_modules,
        )


@dataclass(frozen=True)
class Decision:
    """One of `fit`'s selections.

    Attributes:
        name: What was selected, such as "conditioner" or "solver steps".
        candidates: A description of each candidate that was evaluated, in order.
        losses: The mean validation loss of each, or None if that was not finite.
        selected: The index of the selected candidate.
    """

    name: str
    candidates: tuple[str, ...]
    losses: tuple[float | None, ...]
    selected: int


@dataclass(frozen=True)
class History:
    """The record of a model's training: its data, its losses and its selections.

    Attributes:
        loss_curve: Rows of (step, training loss, validation loss).
        coverage: That of the final sampler's 90% intervals on the validation pairs, if measured.
        roughness: For a field, the ratio of the draws' mean absolute difference between adjacent
            cells to that of the true x, and its standard error. It is not stored.
        seen: Hashes that identify the training and validation pairs.
        validation_hashes: One for each validation pair, so that further training can reuse them.
    """

    pair_count: int = 0
    validation_count: int = 0
    dropped_count: int = 0
    steps: int = 0
    selected_step: int = 0
    loss_curve: tuple[tuple[float, ...], ...] = ()
    decisions: tuple[Decision, ...] = ()
    coverage: float | None = None
    roughness: tuple[float, float] | None = field(default=None, compare=False)
    seen: PairHashes | None = field(default=None, compare=False, repr=False)
    validation_hashes: Tensor | None = field(default=None, compare=False, repr=False)

    def continue_from(self, earlier: "History") -> "History":
        """Return this record of new pairs, after the `earlier` training of the same model."""
        return replace(
            self,
            steps=earlier.steps,
            selected_step=earlier.selected_step,
            loss_curve=earlier.loss_curve,
            decisions=earlier.decisions,
            seen=self.seen.merge(earlier.seen) if self.seen and earlier.seen else self.seen,
        )


@dataclass(frozen=True, repr=False, eq=False)
class ModelState:
    """The data of a `Model`.

    Attributes:
        x_fit, y_fit: The linear-Gaussian fits of x given y, and of y given x, in model units.
        ood: Detects observations that are out of the training distribution.
        problem: The record of the built-in problem that made the pairs, if one did.
        others: The further members of an ensemble.
        density: The network of a distilled model's `log_prob`.
        effects: The model of the parts of x that have an entry for each group of y, given the rest.
            `x` is then the space of that rest, the population's variables.
    """

    x: Space
    conditioner: Conditioner
    settings: Settings
    network: VelocityNetwork
    x_fit: GaussianFit
    y_fit: GaussianFit | None
    ood: OODDetector
    physics: Physics | None = None
    history: History = field(default_factory=History)
    problem: dict[str, Any] = field(default_factory=dict)
    others: tuple["ModelState", ...] = ()
    density: DirectDensity | None = None
    effects: "ModelState | None" = None

    @property
    def y(self) -> Space:
        return self.conditioner.space

    @property
    def method(self) -> Method:
        return METHODS[self.settings.method]

    @property
    def device(self) -> torch.device:
        return self.x_fit.device
