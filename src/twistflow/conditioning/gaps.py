"""Conditioners for observations with missing entries."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.conditioning.conditioner import Conditioner, Context
from twistflow.errors import InputError
from twistflow.nn.architecture import Summarizer
from twistflow.nn.trial_encoder import TrialEncoder
from twistflow.spaces.masked import MaskedVector
from twistflow.tensors import TensorGroup

MAX_FIT_VALUES = 2**24


@dataclass(frozen=True)
class Completion(TensorGroup):
    """A Gaussian random-effects model of y's V variables: trial = shared effect + residual.

    The posterior mean of the shared effect, given the entries that are present, replaces y. For a
    linear-Gaussian problem, the posterior mean of x is linear in it, whichever entries are missing.
    """

    between: Tensor  # (V, V), the covariance of the shared effect
    within: Tensor  # (V, V), the covariance of a trial's residual

    @classmethod
    def fit(cls, values: Tensor) -> Self:
        """Fit standardised `values` (N, V, trials) by the moments of pairwise-complete entries."""
        same_sum, cross_sum = _sum_products(values.double().nan_to_num())
        same_count, cross_count = _sum_products(values.isfinite().double())
        same, cross = same_sum / same_count.clamp(min=1), cross_sum / cross_count.clamp(min=1)
        between = _make_positive_definite(cross if values.shape[2] > 1 else same)
        return cls(between, _make_positive_definite(same - between))

    def compute_features(self, values: Tensor) -> Tensor:
        """Return, for `values` (n, V, trials), rows of: the shared effect's posterior mean and sd,
        the values with missing entries at 0, and the mask of present entries.
        """
        present, filled = values.isfinite(), values.nan_to_num()
        chunks = make_chunks(len(values), len(self.between) ** 2)
        shared = torch.cat([self._infer_effect(filled[chunk], present[chunk]) for chunk in chunks])
        return torch.cat([shared.float(), filled.flatten(1), present.flatten(1)], dim=1)

    def _infer_effect(self, filled: Tensor, present: Tensor) -> Tensor:
        pair_counts = present.double() @ present.double().mT
        counts = pair_counts.diagonal(dim1=1, dim2=2)
        divisor = counts.clamp(min=1)
        noise = self.within * pair_counts / (divisor[:, None] * divisor[:, :, None])
        noise = noise + torch.diag_embed(1e8 * (counts == 0))
        gain = torch.linalg.solve(self.between + noise, self.between.expand_as(noise))
        mean = ((filled.sum(dim=2) / divisor)[:, None] @ gain)[:, 0]
        variance = self.between.diagonal() - (gain * self.between).sum(dim=1)
        return torch.cat([mean, 3 * variance.clamp(min=0).sqrt()], dim=1)


@dataclass(frozen=True, eq=False)
class Imputation(Conditioner):
    """The features are those of `Completion.compute_features`. Training masks entries at random."""

    space: MaskedVector
    completion: Completion

    keeps_y, augments = False, True

    @classmethod
    def fit(cls, space: MaskedVector, rows: Array) -> Self:
        values = space.encode(rows[: MAX_FIT_VALUES // space.size])
        return cls(space, Completion.fit(values.unflatten(1, (len(space.names), -1))))

    def compute_context(self, rows: Array) -> Context:
        values = self.space.encode(rows).unflatten(1, (self.linear_size, -1))
        return Context(rows, self.completion.compute_features(values))

    def compute_training_context(self, rows: Array, rng: np.random.Generator) -> Context:
        return self.compute_context(self.space.apply_random_mask(rows, rng))

    @property
    def linear_size(self) -> int:
        return len(self.space.names)

    def create_summarizer(self) -> Summarizer:
        return Summarizer(nn.Identity(), 4 * self.linear_size)


@dataclass(frozen=True, eq=False)
class SetPooling(Imputation):
    """`Imputation` for a set of trials, which a deep set summarises."""

    def create_summarizer(self) -> Summarizer:
        return Summarizer(encoder := TrialEncoder(self.linear_size), encoder.size)


@dataclass(frozen=True, eq=False)
class Masking(Conditioner):
    """The features are y with missing entries at 0, and their mask. For a long y, or parts."""

    keeps_y, augments = False, True

    def compute_context(self, rows: Array) -> Context:
        encoded = self.space.encode(rows)
        return Context(rows, torch.cat([encoded.nan_to_num(), encoded.isnan()], dim=1))

    def compute_training_context(self, rows: Array, rng: np.random.Generator) -> Context:
        return self.compute_context(self.space.apply_random_mask(rows, rng))

    def create_summarizer(self) -> Summarizer:
        if self.space.trial_width:
            raise InputError(
                "Series of any length, groups, and sets of trials among named parts or of very "
                "many variables, need a vector x, the default method and network, and 40 pairs or "
                "more."
            )
        return Summarizer(nn.Identity(), 2 * self.space.size)


def _sum_products(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums (V, V) of outer products within one trial, and across two of one set."""
    same = torch.einsum("nit,njt->ij", values, values)
    totals = values.sum(dim=2)
    return same, totals.T @ totals - same


def _make_positive_definite(covariance: Tensor) -> Tensor:
    variances, axes = torch.linalg.eigh(covariance)
    return axes * variances.clamp(min=1e-6) @ axes.T
