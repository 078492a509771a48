"""Tests of which parts of a block depend on x. One that does not is a covariate."""

import torch
import torch.nn.functional as F
from torch import Tensor

from twistflow.stats.random_features import create_orthonormal_design

FALSE_POSITIVE_RATE = 1e-3  # for one channel
MAX_JOINT_EXCESS = 6.0  # in standard errors
MAX_TESTED_VALUES = 2**21


def find_covariates(inputs: Tensor, values: Tensor) -> Tensor:
    """Return a flag (C,) for each channel of encoded `values` (n, C, G, T).

    A channel depends on x if smooth functions of `inputs` (n, I) predict its level, its spread,
    its autocorrelation, or its correlation with an earlier covariate.
    """
    values, design = _prepare_test(inputs, values)
    is_covariate = torch.zeros(values.shape[1], dtype=torch.bool)
    for channel, own in enumerate(values.unbind(dim=1)):
        products = [own * other for other in values[:, is_covariate].unbind(dim=1)]
        # Means over trials, at each position and over all positions.
        means = [(one / 2).tanh().nanmean(dim=1) for one in (*_list_statistics(own), *products)]
        means += [mean.nanmean(dim=1, keepdim=True) for mean in means]
        is_dependent = _test_dependence(torch.cat(means, dim=1), design, inputs.shape[1])
        is_covariate[channel] = not is_dependent.any()
    return is_covariate


def find_irrelevant_columns(inputs: Tensor, values: Tensor, max_kept_count: int) -> Tensor:
    """Return a flag (T,) for each column of encoded `values` (n, T) that says nothing of x.

    Such a column neither depends on x nor helps to predict one that does. None is flagged if more
    than `max_kept_count` would be left, or if the rest depend on x weakly but jointly.
    """
    values, design = _prepare_test(inputs, values[:, None, None])
    values, input_size = values[:, 0, 0], inputs.shape[1]
    statistics = (torch.cat(_list_statistics(values), dim=1) / 2).tanh()
    is_kept = _test_dependence(statistics, design, input_size).view(3, -1)
    is_kept = is_kept.any(dim=0) | is_kept[2].roll(-1)
    nothing = torch.zeros_like(is_kept)
    if not 0 < is_kept.sum() <= max_kept_count:
        return nothing

    with_constant = F.pad(design, (1, 0), value=len(design) ** -0.5)
    candidates = _center((values / 2).tanh())
    for response in _center(values[:, is_kept]).T:
        residuals = response - design @ (design.T @ response)
        products = [one[:, None] * candidates for one in (residuals, _center(residuals.abs()))]
        squares = _compute_squares((torch.cat(products, dim=1) / 2).tanh(), with_constant)
        is_kept |= (
            _test_squares(squares, (1, 1 + input_size), FALSE_POSITIVE_RATE / 8).view(2, -1).any(0)
        )

    rest = _compute_squares(_center(statistics[:, ~is_kept.repeat(3)]), design[:, :input_size])
    excess = (rest.sum() - rest.count_nonzero()) / (2 * rest.numel() + 1) ** 0.5
    return nothing if is_kept.sum() > max_kept_count or excess > MAX_JOINT_EXCESS else ~is_kept


def _prepare_test(inputs: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first rows of `values` (n, C, G, T) about their medians, and their design."""
    values = values[: max(MAX_TESTED_VALUES // values[0].numel(), 1000)]
    medians = values.transpose(1, 2).flatten(0, 1).nanmedian(dim=0).values[:, None]
    return (values - medians).clamp(-4, 4), create_orthonormal_design(inputs[: len(values)], 48)


def _list_statistics(values: Tensor) -> list[Tensor]:
    """Return the level, the spread, and the product with the previous position."""
    return [values, values.abs(), values * values.roll(1, dims=-1)]


def _test_dependence(statistics: Tensor, design: Tensor, input_size: int) -> Tensor:
    """Return whether `design`, or its linear part, predicts each column of `statistics` (n, S)."""
    squares = _compute_squares(_center(statistics), design)
    return _test_squares(squares, (input_size, len(squares)), FALSE_POSITIVE_RATE)


def _compute_squares(statistics: Tensor, design: Tensor) -> Tensor:
    """Return the squared projections (R, S) on `design`, each χ²₁ under independence."""
    return (design.T @ statistics).square() / (statistics.square().mean(dim=0) + 1e-12)


def _test_squares(squares: Tensor, ranks: tuple[int, int], false_positive_rate: float) -> Tensor:
    """Return χ² tests (S,) of the first `ranks` rows, with Bonferroni's correction."""
    p_values = [
        torch.special.gammaincc(torch.tensor(len(part) / 2), part.sum(dim=0).double() / 2)
        for part in (squares[: ranks[0]], squares[: ranks[1]])
    ]
    return torch.minimum(*p_values) < false_positive_rate / (2 * squares.shape[1])


def _center(values: Tensor) -> Tensor:
    return (values - values.nanmean(dim=0)).nan_to_num()
