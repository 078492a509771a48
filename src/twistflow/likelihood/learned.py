"""The learned likelihood of a whole observation: the product of its blocks' factors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.likelihood.bias import BiasModel
from twistflow.likelihood.blocks import Block, extend_rows, list_blocks
from twistflow.likelihood.entry_mixture import EntryMixture
from twistflow.likelihood.factor import Factor
from twistflow.likelihood.protocol import LikelihoodModel
from twistflow.spaces.masked import count_up_to_last
from twistflow.spaces.normal_scores import NormalScores
from twistflow.spaces.space import Space
from twistflow.stats.mixture import GaussianMixture

MAX_CONTEXT = 8.0  # the clamp on encoded covariates


@dataclass(frozen=True, eq=False)
class LearnedLikelihood(LikelihoodModel):
    """See `LikelihoodModel` for the methods.

    Attributes:
        space: That of y.
        factors: One for each of `list_blocks`, or None if the block does not depend on x.
        ignored_columns: Those of a long vector that say nothing of x.
        context_indices: The covariates in the block of scalars. Every factor is given them.
        context_moments: (2, len(context_indices)), their centres and scales.
        bias: None until it is measured.
    """

    x_space: Space
    space: Space
    scores: NormalScores
    prior: GaussianMixture
    factors: tuple[Factor | None, ...]
    ignored_columns: Tensor
    context_indices: Tensor
    context_moments: Tensor
    bias: BiasModel | None = None

    def log_prob(self, x: Tensor, rows: Array) -> Tensor:
        return self._sum_factors(self.create_inputs(x, rows), rows).float()

    def compute_pooled_log_prob(self, x: Tensor, rows: Array) -> Tensor:
        if len(self.context_indices):
            inputs = self.create_inputs(x.expand(len(rows), -1, -1), rows)
            return self._sum_factors(inputs, rows).sum(dim=0)
        # As trials of one observation, all rows share a pass of the trunk.
        inputs, total = self.create_inputs(x[None], rows[:1]), torch.zeros(len(x)).double()
        for factor, values in self.iter_factors(rows):
            trials = _drop_absent_trials(values.transpose(0, 1).flatten(1, 2)[None])
            total = total + factor.log_prob(inputs, trials)[0]
        return total

    def compute_variance_inflation(self, x: Tensor, rows: Array) -> float:
        assert self.bias is not None
        entry_count = sum(int(values.isfinite().sum()) for _, values in self.iter_factors(rows))
        return self.bias.compute_inflation(
            compute_x_inputs(self.x_space, self.scores, x), entry_count
        )

    def whiten(self, x: Tensor, rows: Array) -> Tensor:
        noise, inputs = self.space.encode(rows), self.create_inputs(x[:, None], rows)[:, 0]
        extended = extend_rows(self.space, rows)
        for factor, block in self._list_generated_blocks(rows):
            responses = block.columns[factor.order[factor.covariate_count :].numpy()]
            noise[:, responses] = factor.whiten(inputs, _gather_values(extended, block))
        return noise

    def unwhiten(self, x: Tensor, noise: Tensor, template_rows: Array) -> Array:
        return self._generate(x, noise, template_rows, EntryMixture.invert_normal_scores)

    def sample(self, x: Tensor, template_rows: Array, generator: torch.Generator) -> Array:
        noise = torch.randn(template_rows.shape, generator=generator)
        draw = partial(EntryMixture.sample, generator=generator)
        return self._generate(x, noise, template_rows, draw)

    def get_covariate_mask(self, column_count: int) -> Array:
        is_covariate = np.ones(column_count, bool)
        for factor, block in self._list_generated_blocks(np.empty((0, column_count))):
            is_covariate[block.columns[factor.order[factor.covariate_count :].numpy()]] = False
        return is_covariate

    def create_inputs(self, x: Tensor, rows: Array) -> Tensor:
        """Return the factors' inputs (n, K, I), from x (n, K, D) and the covariates in `rows`."""
        context = self.encode_context(rows)[:, None].expand(-1, x.shape[1], -1)
        return torch.cat([compute_x_inputs(self.x_space, self.scores, x), context], dim=2)

    def encode_context(self, rows: Array) -> Tensor:
        """Return the standardised scalar covariates (n, ·), 0 where missing."""
        center, scale = self.context_moments
        columns = self.context_indices.numpy()
        if len(columns):
            columns = self.list_blocks(rows)[0].columns[columns, 0, 0]
        context = (to_float64_tensor(rows[:, columns]) - center) / scale
        return context.float().nan_to_num().clamp(-MAX_CONTEXT, MAX_CONTEXT)

    def list_blocks(self, rows: Array) -> list[Block]:
        return list_blocks(self.space, rows.shape[1], self.ignored_columns.numpy())

    def split_blocks(self, rows: Array) -> list[Tensor]:
        """Return the values (n, C, G, T) of each block of flat `rows`, with absent trials last."""
        extended, blocks = extend_rows(self.space, rows), self.list_blocks(rows)
        return [_drop_padding(_gather_values(extended, block), block) for block in blocks]

    def iter_factors(self, rows: Array) -> Iterator[tuple[Factor, Tensor]]:
        """Yield each factor with its block of `rows`, (n, C, G, T)."""
        for factor, values in zip(self.factors, self.split_blocks(rows), strict=True):
            if factor is not None and values.numel():
                yield factor, values

    def _sum_factors(self, inputs: Tensor, rows: Array) -> Tensor:
        total = torch.zeros(inputs.shape[:2], dtype=torch.float64)
        for factor, values in self.iter_factors(rows):
            total = total + factor.log_prob(inputs, values)
        return total

    def _list_generated_blocks(self, rows: Array) -> list[tuple[Factor, Block]]:
        """The size of a set is scored, but a new set takes its size from the template."""
        blocks = zip(self.factors, self.list_blocks(rows), strict=True)
        return [(factor, block) for factor, block in blocks if factor and block.kind != "sizes"]

    def _generate(
        self,
        x: Tensor,
        noise: Tensor,
        template_rows: Array,
        draw: Callable[[EntryMixture, Tensor], Tensor],
    ) -> Array:
        rows = template_rows.astype(np.float64)
        inputs = self.create_inputs(x[:, None], rows)[:, 0]
        for factor, block in self._list_generated_blocks(rows):
            responses = block.columns[factor.order[factor.covariate_count :].numpy()]
            extended = extend_rows(self.space, rows)
            own_noise, template = noise[:, responses].nan_to_num(), _gather_values(extended, block)
            extended[:, block.columns] = factor.generate(inputs, own_noise, template, draw).numpy()
            rows = extended[:, : rows.shape[1]]
        return rows.astype(self.space.dtype)


def compute_x_inputs(space: Space, scores: NormalScores, x: Tensor) -> Tensor:
    """Return (..., 2 · D) from x (..., D) in model units: x itself, in which a simulator is often
    linear, and its normal scores, which resolve its tails. An angle gives its cosine and sine.
    """
    v, periodic = scores.forward(x)[0].float(), scores.periodic
    plain = (math.sqrt(2) * v.cos()).where(periodic, space.undo_constraints(x).float())
    return torch.cat([plain, (math.sqrt(2) * v.sin()).where(periodic, v)], dim=-1)


def has_missing_entries(space: Space) -> bool:
    """Return whether an observation may lack entries, other than whole trials."""
    parts = space.split_by_part(np.empty((0, space.size)))
    return any(getattr(part, "missing", False) for part, _ in parts)


def _gather_values(rows: Array, block: Block) -> Tensor:
    values = rows.take(block.columns, axis=1)
    return torch.from_numpy(values.astype(np.result_type(values, np.float32), copy=False))


def _drop_padding(values: Tensor, block: Block) -> Tensor:
    if block.kind not in ("steps", "groups"):
        return _drop_absent_trials(values)
    is_present = values.isfinite().flatten(0, 2).any(dim=0).numpy()
    return values[..., : max(int(count_up_to_last(is_present)), 1)]


def _drop_absent_trials(values: Tensor) -> Tensor:
    """Move the trials of NaN to the end, and keep only as many trials as the largest set has."""
    is_absent = values.isnan().all(dim=3).all(dim=1)
    if values.shape[2] == 1 or not is_absent.any():
        return values
    trial_count = max(int((~is_absent).sum(dim=1).max()), 1)
    order = is_absent.byte().argsort(dim=1, stable=True)[:, :trial_count]
    return values.take_along_dim(order[:, None, :, None], dim=2)
