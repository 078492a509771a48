"""The protocol of all transforms, and the base class of those that make up a `Space`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from twistflow.tensors import TensorGroup


class Transform(Protocol):
    """An invertible map of rows (n, D)."""

    def forward(self, values: Tensor, /) -> tuple[Tensor, Tensor]:
        """Return the transformed rows (n, D), and log |det Jacobian| (n,)."""
        ...

    def inverse(self, values: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class SpaceTransform(TensorGroup):
    """A `Transform` with a triangular Jacobian: one step from the user's units to the model's.

    A subclass defines `apply` and `inverse`, and needs a line in `storage.schema.TYPES`. Rows are
    float64, so that a large offset is removed before the cast to float32.
    """

    def apply(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the transformed rows (n, D), and the log of the Jacobian's diagonal.

        The second broadcasts to (n, D). It is −inf for a value that `inverse` never returns.
        """
        raise NotImplementedError

    def inverse(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        result, log_diagonal = self.apply(values)
        return result, log_diagonal.expand_as(result).sum(dim=-1)

    def transform_limits(self, limits: Tensor) -> Tensor:
        """Return the bounds (2, D) of the result, given those of the input."""
        return self.apply(limits)[0]

    # A transform whose `inverse` is many-to-one overrides the rest.

    def apply_for_training(self, values: Tensor, rng: np.random.Generator) -> Tensor:
        """Return the transformed rows as the flow is trained on them."""
        return self.apply(values)[0]

    @property
    def preimage_count(self) -> int:
        return 1

    def compute_preimages(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return points (n, P, D) that `inverse` maps to each row, and their log weights (n, P).

        The weighted sum of the density at those points is the row's density or probability.
        """
        result, log_jacobian = self.forward(values)
        return result[:, None], log_jacobian[:, None]


@dataclass(frozen=True)
class ScalingOptions:
    """What a transform's `fit` may use besides the rows.

    Attributes:
        variable_count: A row is this many equal runs of columns, each one variable or channel.
        limits: (2, D), the bounds that draws must satisfy without clipping.
        context: (m, K), the encoded observations of the first m rows.
        truncates: Whether the flow can keep a variable within its bounds by truncation.
        standardize: Whether to change the scale at all.
        is_field: Whether the columns are the cells of a grid.
        periodic: The columns that must be transformed linearly.
    """

    variable_count: int
    limits: Tensor
    context: Tensor
    truncates: bool
    standardize: bool
    is_field: bool
    periodic: tuple[int, ...]

    def map_variables(self, rows: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Return (P, D): for each column of `rows` (n, D), the parameters of its variable.

        `function` maps values (m, V), with a column for each variable, to their parameters (P, V).
        """
        runs = rows.view(len(rows), self.variable_count, -1)
        return function(runs.mT.flatten(0, 1)).repeat_interleave(runs.shape[2], dim=1)


def make_infinite_limits(size: int) -> Tensor:
    """Return the bounds (2, size) of unbounded variables."""
    return torch.tensor([[-torch.inf], [torch.inf]], dtype=torch.float64).repeat(1, size)
