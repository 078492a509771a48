"""Fitting the learned likelihood to pairs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.data.global_random import seed_global_generator
from twistflow.data.pairs import Pairs
from twistflow.devices import create_generator
from twistflow.likelihood.bias import BiasModel
from twistflow.likelihood.blocks import MAX_SCALAR_COUNT, Block, has_ordered_groups
from twistflow.likelihood.covariates import find_covariates, find_irrelevant_columns
from twistflow.likelihood.encoding import Encoding
from twistflow.likelihood.factor import Factor, GroupFactor, apply_hartley_transform
from twistflow.likelihood.factor_training import train_factor
from twistflow.likelihood.learned import (
    LearnedLikelihood,
    compute_x_inputs,
    has_missing_entries,
)
from twistflow.likelihood.mean.curves import MIN_SD, Curves
from twistflow.likelihood.random_effects import MAX_REGRESSOR_COUNT
from twistflow.likelihood.scoring import Derivatives, ObservedLikelihood
from twistflow.spaces.masked import count_up_to_last
from twistflow.spaces.normal_scores import NormalScores
from twistflow.spaces.space import Space
from twistflow.stats.mixture import GaussianMixture
from twistflow.training.deadline import Budget

MAX_PAIR_COUNT, MAX_VALUE_COUNT = 100_000, 2**24
MAX_CURVE_VALUE_COUNT = 2**23
CURVE_LENGTH_QUANTILE = 0.95  # of the lengths of series: later positions share their curves
MAX_BIAS_VALUE_COUNT, MIN_BIAS_PAIR_COUNT = 2**21, 64


def fit_likelihood(
    x_space: Space,
    y_space: Space,
    training: Pairs,
    validation: Pairs,
    budget: Budget,
    rng: np.random.Generator,
) -> LearnedLikelihood:
    """Return p(y | x), fitted on the CPU. Both spaces are fitted, and the pairs in random order."""
    pair_count = budget.limit_pairs(training.y.shape[1], MAX_PAIR_COUNT, MAX_VALUE_COUNT)
    training, validation = training[:pair_count], validation[: pair_count // 4]
    x, validation_x = (x_space.encode_for_training(one.x, rng) for one in (training, validation))
    rows, validation_rows = training.y, validation.y
    scores = NormalScores.fit(x_space, x)
    prior = GaussianMixture.fit(*(_unwrap_scores(scores, one, rng) for one in (x, validation_x)))

    x_inputs, nothing = compute_x_inputs(x_space, scores, x), torch.zeros(0, dtype=torch.long)
    likelihood = LearnedLikelihood(x_space, y_space, scores, prior, (), nothing, nothing, nothing)
    ignored_columns = _find_ignored_columns(likelihood, x_inputs, rows)
    likelihood = replace(likelihood, ignored_columns=ignored_columns)
    blocks, values = likelihood.list_blocks(rows), likelihood.split_blocks(rows)
    layouts = [
        _fit_layout(block, own, x_inputs, y_space, rows.shape[1])
        for block, own in zip(blocks, values, strict=True)
    ]
    indices, moments = _select_context(blocks[0], layouts[0], rows)
    likelihood = replace(likelihood, context_indices=indices, context_moments=moments)
    inputs = likelihood.create_inputs(x[:, None], rows)[:, 0]
    examples = _create_examples(likelihood, x, rows, rng)
    validation_examples = _create_examples(likelihood, validation_x, validation_rows, rng)

    factors: list[Factor | None] = []
    factor_count = sum(not layout.is_covariate.all() for layout in layouts)
    for index, layout in enumerate(layouts):
        if layout.is_covariate.all():
            factors.append(None)
            continue
        own_budget = budget.take_fraction(1 / (factor_count - sum(map(bool, factors))))
        own_budget = replace(own_budget, step_scale=budget.step_scale / math.sqrt(factor_count))
        factor = layout.create_factor(inputs, values[index], own_budget.take_fraction(1 / 3))
        with seed_global_generator(int(rng.integers(2**63))):
            network = factor.create_network()
        weights = train_factor(
            factor,
            network,
            examples[index],
            validation_examples[index],
            own_budget,
            create_generator(int(rng.integers(2**63))),
        )
        factors.append(replace(factor, weights=weights))
    likelihood = replace(likelihood, factors=tuple(factors))
    bias = _fit_bias(likelihood, x_space, validation, len(training), budget)
    return replace(likelihood, bias=bias)


@dataclass(frozen=True)
class _Layout:
    """How a block is to be modelled. `encoding` and `is_covariate` are in the block's order."""

    grid: tuple[int, ...]
    is_spectral: bool
    encoding: Encoding
    is_covariate: Tensor
    has_ordered_groups: bool | None = None  # None if the block is not groups

    def create_factor(self, inputs: Tensor, values: Tensor, budget: Budget) -> Factor:
        """Return the factor, untrained, with curves that are fitted to a sample of trials."""
        order = (~self.is_covariate).byte().argsort(stable=True)
        create: Callable[..., Factor] = Factor
        if self.has_ordered_groups is not None:
            regressors, values = _select_regressors(values[:1000, self.is_covariate]), values.mT
            create = partial(GroupFactor, is_ordered=self.has_ordered_groups, regressors=regressors)
        values = values[..., : math.prod(self.grid)]
        row_count = max(MAX_CURVE_VALUE_COUNT // values[0, 0, 0].numel(), 1000)
        values = values[:row_count, :, : max(min(row_count, 2**15) // len(values), 1)]
        if self.is_spectral:
            values = apply_hartley_transform(values, self.grid)
        trials = self.encoding.encode(values)[:, ~self.is_covariate].transpose(1, 2)
        is_present = trials.isfinite().flatten(2).any(dim=2)
        min_sd = self.encoding.select(~self.is_covariate).rounding_sd.clamp(min=MIN_SD)
        inputs = inputs[is_present.nonzero()[:, 0]]
        curves = Curves.fit(inputs, trials[is_present], min_sd, budget)
        encoding = self.encoding.remove_limits(self.is_covariate).select(order)
        return create(order, self.grid, self.is_spectral, encoding, curves)


def _select_regressors(covariates: Tensor) -> tuple[int, ...]:
    """Return the last few of `covariates` (n, C, 1, records) that vary within groups."""
    varies = (covariates.diff().abs() > 0).any(dim=(0, 2, 3))
    return tuple(varies.nonzero()[-MAX_REGRESSOR_COUNT:, 0].tolist())


def _find_ignored_columns(likelihood: LearnedLikelihood, x_inputs: Tensor, rows: Array) -> Tensor:
    """Return the columns whose removal makes a long vector a short one, with no loss."""
    ignored = [torch.zeros(0, dtype=torch.long)]
    rows = rows[: max(MAX_CURVE_VALUE_COUNT // rows.shape[1], 1000)]
    for block, values in zip(
        likelihood.list_blocks(rows), likelihood.split_blocks(rows), strict=True
    ):
        # A column's index is fixed only if no set of trials can widen the row.
        is_vector = block.kind == "series" and len(block.grid) == len(block.columns) == 1
        if is_vector and not likelihood.space.trial_width:
            encoded = Encoding.fit(values).encode(values)[:, 0, 0]
            is_irrelevant = find_irrelevant_columns(x_inputs, encoded, MAX_SCALAR_COUNT)
            ignored.append(torch.from_numpy(block.columns[0, 0])[is_irrelevant])
    return torch.cat(ignored)


def _fit_layout(
    block: Block, values: Tensor, x_inputs: Tensor, y_space: Space, column_count: int
) -> _Layout:
    if block.kind in ("steps", "groups"):
        return _fit_ragged_layout(block, values, x_inputs, y_space, column_count)
    encoding, allows_missing = Encoding.fit(values), has_missing_entries(y_space)
    is_spectral = len(block.grid) > 1 and not (encoding.has_intervals or allows_missing)
    is_spectral &= bool(encoding.shift.isnan().all())
    if is_spectral:
        values = apply_hartley_transform(values, block.grid)
        encoding = Encoding.fit(values)
    row_count = max(MAX_CURVE_VALUE_COUNT // values[0].numel(), 1000)
    is_covariate = find_covariates(x_inputs[:row_count], encoding.encode(values[:row_count]))
    return _Layout(block.grid, is_spectral, encoding, is_covariate)


def _fit_ragged_layout(
    block: Block, values: Tensor, x_inputs: Tensor, y_space: Space, column_count: int
) -> _Layout:
    """For a block of any length. Columns from `column_count` on are derived covariates."""
    lengths = count_up_to_last(values.isfinite().any(dim=1)[:, 0].numpy())
    median, length = np.quantile(lengths, [0.5, CURVE_LENGTH_QUANTILE]).astype(int).clip(min=2)
    values = values[: max(MAX_CURVE_VALUE_COUNT // values[0].numel(), 1000)]
    fitted = values.mT if block.kind == "groups" else values[..., :length]
    encoding = Encoding.fit(fitted)
    # A position that few pairs reach would fail the test by chance.
    encoded = encoding.select(slice(None), slice(median)).encode(values[..., :median])
    is_covariate = find_covariates(x_inputs[: len(values)], encoded)
    is_covariate |= torch.from_numpy(block.columns[:, 0, 0] >= column_count)
    if block.kind == "steps":
        return _Layout((fitted.shape[3],), False, encoding, is_covariate)
    encoding = Encoding.fit(fitted, is_linear=is_covariate)  # as random slopes are
    return _Layout((1,), False, encoding, is_covariate, has_ordered_groups(y_space))


def _select_context(block: Block, layout: _Layout, rows: Array) -> tuple[Tensor, Tensor]:
    """Return the scalar covariates that vary, as indices into `block`, and their means and sds."""
    indices = (layout.is_covariate & (block.kind == "scalars")).nonzero()[:, 0]
    values = torch.from_numpy(rows[:, block.columns[indices.numpy(), 0, 0]]).double()
    mean = values.nanmean(dim=0)
    sd = (values - mean).square().nanmean(dim=0).sqrt()
    varies = ((values - values.nanmedian(dim=0).values).abs() > 0).any(dim=0)
    return indices[varies], torch.stack([mean, sd])[:, varies]


def _create_examples(
    likelihood: LearnedLikelihood, x: Tensor, rows: Array, rng: np.random.Generator
) -> list[tuple[Tensor, Tensor]]:
    """Return the inputs and the values of each block, with gaps if y may have any."""
    if has_missing_entries(likelihood.space):
        rows = likelihood.space.apply_random_mask(rows, rng)
    inputs = likelihood.create_inputs(x[:, None], rows)[:, 0]
    return [(inputs, values) for values in likelihood.split_blocks(rows)]


def _unwrap_scores(scores: NormalScores, x: Tensor, rng: np.random.Generator) -> Tensor:
    """Return x's normal scores. Angles are cut at random, so that their density has no edge."""
    v = scores.forward(x)[0]
    turns = ((v + torch.from_numpy(rng.standard_normal(v.shape))) / math.tau).round()
    return v - math.tau * turns * scores.periodic


def _fit_bias(
    likelihood: LearnedLikelihood,
    x_space: Space,
    validation: Pairs,
    pair_count: int,
    budget: Budget,
) -> BiasModel:
    values_per_pair = validation.y.shape[1] * (x_space.size + 1) + x_space.size**2
    count = budget.limit_size(MAX_BIAS_VALUE_COUNT) // values_per_pair
    pairs = validation[: max(count, MIN_BIAS_PAIR_COUNT)]
    x = x_space.encode(pairs.x)
    v = likelihood.scores.forward(x)[0]
    parts = [
        ObservedLikelihood.from_rows(likelihood, pairs.y[chunk]).compute_derivatives(v[chunk])
        for chunk in make_chunks(len(pairs), 8 * values_per_pair)
    ]
    _, score, information, _ = Derivatives(*map(torch.cat, zip(*parts, strict=True)))
    smooth = ~(x_space.noise_columns | x_space.discrete)
    entry_count = sum(int(own.isfinite().sum()) for _, own in likelihood.iter_factors(pairs.y))
    return BiasModel.fit(
        compute_x_inputs(x_space, likelihood.scores, x),
        score[:, smooth],
        information[:, smooth][..., smooth],
        pair_count,
        entry_count / len(pairs),
    )
