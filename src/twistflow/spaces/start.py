"""Each observation's start: a `Transform` from x in model units to the u that the flow learns.

    x  →  v, unbounded and about standard normal under the prior  →  u = L(y)⁻¹ · (v − m(y))

A good m and L leave u nearly standard normal. The flow is trained on the pairs and corrects their
errors, so a poor start adds no bias. The tails of u are compressed, which limits the effect of a
start in the wrong mode.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.spaces.normal_scores import EDGE_SCORE, NormalScores, make_soft_logit
from twistflow.spaces.space import Space
from twistflow.spaces.transforms import SoftLogit
from twistflow.spaces.transforms.tails import compress_tails, expand_tails


class Start:
    """The identity, u = x. A subclass is a dataclass whose tensors have a row per observation."""

    def __getitem__(self, index: Any) -> Self:
        """Return the start of the observations at `index`."""
        rows = {name: part[index] for name, part in vars(self).items() if isinstance(part, Tensor)}
        return replace(self, **rows) if rows else self  # type: ignore[type-var]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return u (n, D), and log |det du / dx| (n,)."""
        return x, x.new_zeros(len(x))

    def inverse(self, u: Tensor) -> Tensor:
        return u

    def whiten(self, x: Tensor) -> Tensor:
        """Return u for training, from the image of a periodic x that is nearest to the start."""
        return self.forward(x)[0]

    def move_off_bounds(self, x: Tensor) -> Tensor:
        """Move x out of any boundary layer in which the density is unreliable."""
        return x

    def decode(self, space: Space, x: Tensor, index: Tensor) -> Array:
        """Return draws for the observations at `index`, in the user's units."""
        return space.decode(x)


@dataclass(frozen=True)
class GaussianStart(Start):
    """A Gaussian in normal scores, for each of n observations.

    Attributes:
        mean: (n, D), m.
        root: (n, D, D), the lower triangular L.
        edges: (n, 2, D), the bounds that y itself puts on v, if any.
        softness: (n, D), that of the `SoftLogit` which removes the `edges` first.
    """

    scores: NormalScores
    mean: Tensor
    root: Tensor
    edges: Tensor | None = None
    softness: Tensor | None = None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        offset, log_jacobian = self._compute_offset(x)
        # The flow was never trained a whole period from the start, nor beyond an edge.
        is_possible = ~((offset.abs() > math.tau) & self.scores.periodic).any(dim=1)
        if self.edges is not None:
            v = self.scores.forward(x)[0]
            is_possible &= ((v >= self.edges[:, 0]) & (v <= self.edges[:, 1])).all(dim=1)
        u, whitening_term = self._whiten_offset(offset * is_possible[:, None])
        return u, (log_jacobian + whitening_term).where(is_possible, -math.inf).float()

    def inverse(self, u: Tensor) -> Tensor:
        v = self.mean.double() + (self.root * expand_tails(u)[:, None]).sum(dim=2)
        if self._edge_transform:
            v = self._edge_transform.inverse(v)
        return self.scores.inverse(v).float()

    def whiten(self, x: Tensor) -> Tensor:
        offset = self._compute_offset(x)[0]
        period_counts = (offset / math.tau).round() * self.scores.periodic
        return self._whiten_offset(offset - math.tau * period_counts)[0]

    def move_off_bounds(self, x: Tensor) -> Tensor:
        """A probit divides the density by a normal's, and so magnifies u's tails without limit."""
        v, sd = self.scores.forward(x)[0], self.root.norm(dim=2)
        low, high = (self.mean - sd).clamp(max=-EDGE_SCORE), (self.mean + sd).clamp(min=EDGE_SCORE)
        inner = v.clamp(low.double(), high.double())
        return self.scores.inverse(inner).to(x.dtype).where((inner != v) & self.scores.boxed, x)

    def compose(self, mean: Tensor, root: Tensor) -> Self:
        """Return this start followed by a second Gaussian, of u."""
        return replace(
            self, mean=self.mean + (self.root @ mean[..., None])[..., 0], root=self.root @ root
        )

    @property
    def _edge_transform(self) -> SoftLogit | None:
        if self.edges is None or self.softness is None:
            return None
        return make_soft_logit(self.edges.transpose(0, 1), self.softness.double())

    def _compute_offset(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return v − m (n, D), and its log Jacobian (n,)."""
        v, log_jacobian = self.scores.forward(x)
        if self._edge_transform:
            v, edge_term = self._edge_transform.forward(v)
            log_jacobian = log_jacobian + edge_term
        return v - self.mean, log_jacobian

    def _whiten_offset(self, offset: Tensor) -> tuple[Tensor, Tensor]:
        u = torch.linalg.solve_triangular(self.root, offset.float()[..., None], upper=False)[..., 0]
        u, log_derivative = compress_tails(u)
        return u, (log_derivative - self.root.diagonal(dim1=1, dim2=2).log()).sum(dim=1)
