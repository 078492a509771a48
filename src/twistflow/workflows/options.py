"""The validated arguments of `fit`, which its stages share."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from twistflow.errors import InputError, require_count
from twistflow.flow.methods import Method
from twistflow.operators.noise import NoiseSpec
from twistflow.posterior.model import Model
from twistflow.reporter import Reporter
from twistflow.training.deadline import Deadline
from twistflow.training.ranks import Ranks
from twistflow.workflows.config import Config

FULL_BUDGET_STEPS, FULL_BUDGET_SECONDS = 1000, 60


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """See `fit`. `ranks` are all the processes that were launched, whatever their jobs."""

    method: Method
    device: torch.device
    config: Config
    latent_scale: float = 1.0
    standardize: bool = True
    bounds: Any = None
    operator: Any = None
    noise: NoiseSpec | None = None
    steps: int | None = None
    max_seconds: float | None = None
    ensemble: int = 1
    seed: int = 0
    initial_model: Model | None = None
    ranks: Ranks = field(default_factory=Ranks)
    reporter: Reporter = field(default_factory=Reporter)

    def __post_init__(self) -> None:
        if self.steps is not None:
            require_count("steps", self.steps, minimum=0)
        require_count("ensemble", self.ensemble)
        require_count("seed", self.seed, minimum=0)
        for name in ("latent_scale", "max_seconds"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be a positive number, not {value!r}.")
        if self.noise is not None and self.operator is None:
            raise InputError(
                "noise is the sd of what is added to an operator's result, so it needs `operator`. "
                "Otherwise leave it out: fit learns the noise from the pairs."
            )

    @property
    def is_preconditioned(self) -> bool:
        """Whether the network corrects a Gaussian start."""
        return self.method.tuned and self.config.network is None

    @property
    def has_user_modules(self) -> bool:
        return self.config.network is not None or self.config.encoder is not None

    @property
    def allows_summaries(self) -> bool:
        """Whether the flow may be given summaries of y and a start, in place of y itself."""
        return self.method.tuned and self.config.summarise and not self.has_user_modules

    @property
    def needs_run_id(self) -> bool:
        """Whether other ranks, or a later call that resumes this one, must recognise the job."""
        return self.config.checkpoints is not None or self.ranks.count > 1

    @property
    def step_scale(self) -> float:
        """The fraction of their usual steps that the stages before the flow's training take."""
        steps = FULL_BUDGET_STEPS if self.steps is None else self.steps
        seconds = self.max_seconds / self.ensemble if self.max_seconds else FULL_BUDGET_SECONDS
        return min(steps / FULL_BUDGET_STEPS, seconds / FULL_BUDGET_SECONDS, 1.0)

    def select_member(self, index: int) -> "FitOptions":
        """Return the options for one member of the ensemble."""
        initial_model = self.initial_model and self.initial_model.members[index]
        return replace(self, seed=self.seed + index, initial_model=initial_model)

    def allocate_time(self, deadline: Deadline, fraction: float) -> Deadline:
        """Return the deadline of a stage before the flow's training.

        All ranks must arrive at the same flow, so with several only `step_scale` limits the stage.
        """
        return Deadline() if self.ranks.count > 1 else deadline.take_fraction(fraction)
