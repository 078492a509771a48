"""The `Conditioner` base class, which turns observations into a sampler's context.

A new conditioner is one subclass, in a file of its own. It overrides `compute_context`, and any of
the hooks whose default does not suit it. Other code calls the hooks and never tests the class.
"""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.conditioning.recipes import Recipe, create_recipe
from twistflow.data.pairs import Pairs
from twistflow.data.sources import PairSource
from twistflow.likelihood.protocol import LikelihoodModel
from twistflow.nn.architecture import Summarizer
from twistflow.operators.physics import Physics
from twistflow.spaces.space import Space
from twistflow.spaces.start import Start
from twistflow.training.config import Plan
from twistflow.training.loop import TrainingContext


@dataclass(frozen=True)
class Context:
    """What a sampler needs of n observations.

    Attributes:
        rows: The observations as flat rows (n, y size), in the user's units.
        features: The network's input (n, K).
        start: The map between x and the variable u that the flow draws.
    """

    rows: Array
    features: Tensor
    start: Start = field(default_factory=Start)

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, index: Any) -> "Context":
        return Context(self.rows[index], self.features[index], self.start[index])


class ResidualMap(Protocol):
    """An invertible map between y and standard normal noise z, given x.

    All tensors are flat rows in model units, on the CPU.
    """

    def compute_residual(self, x: Tensor, y: Tensor) -> Tensor: ...

    def simulate(self, x: Tensor, z: Tensor) -> Tensor: ...


class Resized(NamedTuple):
    """A conditioner, the space of x and the physics, on the grid of a larger observation."""

    conditioner: "Conditioner"
    x: Space
    physics: Physics | None


@dataclass(frozen=True)
class TrainingStage:
    """What `Conditioner.train` is given.

    Attributes:
        source: Of the batches to train on.
        training_pairs, validation_pairs: A small sample of each set.
        plan, context: For `train_module`.
        seed: For the initial weights.
    """

    source: PairSource
    training_pairs: Pairs
    validation_pairs: Pairs
    plan: Plan
    context: TrainingContext
    seed: int


@dataclass(frozen=True, eq=False)
class Conditioner:
    """The identity conditioner: the features are y in model units, as a vector or on its grid.

    Attributes:
        space: That of y.
        likelihood: A learned p(y | x) for checks and densities, whatever the features are.
        max_context_count: The most training pairs to compute a context for, if that is costly.
        keeps_y: Whether the features are y itself. Only then can noise be added to y, as the
            y branch and a twisted route require.
        augments: Whether the training context is random, so that it is recomputed during training.
        reuse_count: How many times training uses the context of each streamed pair.
        has_training_stage: Whether `train` must run before the flow is trained.
        has_consistency_step: Whether `apply_consistency` and `compute_misfit` are implemented.
    """

    space: Space
    likelihood: LikelihoodModel | None = field(default=None, kw_only=True)
    max_context_count: int | None = field(default=None, kw_only=True)

    keeps_y: ClassVar[bool] = True
    augments: ClassVar[bool] = False
    reuse_count: ClassVar[int] = 1
    has_training_stage: ClassVar[bool] = False
    has_consistency_step: ClassVar[bool] = False

    @classmethod
    def fit(cls, space: Any, rows: Array) -> Self:
        """Return the conditioner for a fitted space of y and its training rows (N, y size)."""
        return cls(space)

    # The context

    def compute_context(self, rows: Array) -> Context:
        """Return the context of observations: flat rows (n, y size) in the user's units."""
        return Context(rows, self.space.encode(rows))

    def compute_training_context(self, rows: Array, rng: np.random.Generator) -> Context:
        """As `compute_context`, with any augmentation of the observations."""
        return Context(rows, self.space.encode_for_training(rows, rng))

    def compute_training_target(self, x: Tensor, context: Context) -> Tensor:
        """Return the u (n, D) that the flow learns to draw, for `x` (n, D) in model units."""
        return context.start.whiten(x)

    def compute_ood_features(self, context: Context) -> Tensor:
        """Return the input (n, ·) of the out-of-distribution detector."""
        return context.features

    @property
    def has_start(self) -> bool:
        """Whether the flow draws an unbounded u, which the context's start maps to x."""
        return False

    # The network and its training

    @property
    def feature_space(self) -> Space:
        """The space that the network and its training are sized for."""
        return self.space

    @property
    def layout(self) -> tuple[int, ...]:
        """The shape (channels, *grid) of one row of features."""
        return self.feature_space.layout

    @property
    def size(self) -> int:
        return self.feature_space.size

    @property
    def linear_size(self) -> int:
        """The number of leading features that the linear fits and the OOD detector use."""
        return self.space.size

    @property
    def copy_count(self) -> int:
        """The number of contexts to precompute for each training pair."""
        return 1

    def create_recipe(self, x: Space, device: torch.device) -> Recipe:
        """Return the defaults for the flow of `x` that is given this conditioner's context."""
        return create_recipe(x, device)

    def train(self, stage: TrainingStage) -> Self:
        """Return the conditioner with its own network trained, from any weights that it has."""
        raise NotImplementedError

    def create_summarizer(self) -> Summarizer | None:
        """Return an encoder of the features to train with the network, or None for the default."""
        return None

    def describe(self) -> list[str]:
        """Return a phrase for each choice that `fit` made."""
        return []

    def with_device(self, device: torch.device) -> Self:
        """Return a loaded conditioner that runs any network of its own on `device`."""
        return self

    # A known operator

    def with_physics(self, physics: Physics | None) -> Self:
        """Return a loaded conditioner with the operator, which a model file may not hold."""
        return self

    def apply_consistency(
        self, x: Tensor, context: Context, freedom: float, generator: torch.Generator
    ) -> Tensor:
        """Return the draws `x` (n, D), in model units, moved to fit their observations.

        Args:
            context: One row for each draw.
            freedom: How far a value may move, in sds of the start.
            generator: On the CPU, as `x` and the result are.
        """
        raise NotImplementedError

    def compute_misfit(self, x: Tensor, rows: Array) -> Tensor:
        """Return the rms residual (n,) of `x` (n, D), in model units, in sds of the noise.

        `rows` (n, y size) are the observations, in the user's units.
        """
        raise NotImplementedError

    def create_residual_map(self) -> ResidualMap | None:
        """Return an exact replacement for the y branch, if there is one."""
        return None

    def resize_for(self, y: Any) -> Resized | None:
        """Return the parts of a model that depend on the grid of the user's `y`.

        Returns None if `y` is on the training grid, or if this conditioner takes no other.
        """
        return None
