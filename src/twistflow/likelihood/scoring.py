"""The gradient and the Fisher information of the log likelihood, by x's normal scores v."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.likelihood.entry_mixture import COMPONENT_COUNT, EntryMixture
from twistflow.likelihood.factor import Entries, Factor
from twistflow.likelihood.learned import LearnedLikelihood

DIFFERENCE_STEP = 2e-3  # in v, for the derivatives of the mixtures' parameters
MAX_FISHER_ENTRY_COUNT = 128
MAX_UNINFLATED_DISTANCE = 2.0  # the rms residual, in sds, above which the noise is widened
# The edges of the bins over which the information is summed, in each component's sds.
BIN_EDGES = torch.linspace(-2.6, 2.6, 5 * COMPONENT_COUNT, device="cpu").view(-1, COMPONENT_COUNT)


class Derivatives(NamedTuple):
    """Of n observations, each at its own v. All fields are float64.

    Attributes:
        log_prob: (n,).
        score: (n, D), the gradient of the log likelihood.
        information: (n, D, D), the expected Fisher information.
        distance: (n,), the rms distance of the entries from their distributions, in sds.
    """

    log_prob: Tensor
    score: Tensor
    information: Tensor
    distance: Tensor


@dataclass(frozen=True)
class ObservedLikelihood:
    """The likelihood of n fixed observations, as a function of v."""

    likelihood: LearnedLikelihood
    rows: Array
    blocks: list[tuple[Factor, Entries]]

    @classmethod
    def from_rows(cls, likelihood: LearnedLikelihood, rows: Array) -> Self:
        factors = likelihood.iter_factors(rows)
        return cls(likelihood, rows, [(factor, factor.prepare(own)) for factor, own in factors])

    def select(self, indices: Tensor) -> Self:
        blocks = [(factor, entries.select(indices)) for factor, entries in self.blocks]
        return type(self)(self.likelihood, self.rows[indices.numpy()], blocks)

    def log_prob(self, v: Tensor) -> Tensor:
        """Return the log likelihood (n, K) at v (n, K, D)."""
        inputs, total = self._create_inputs(v), v.new_zeros(v.shape[:2])
        for factor, entries in self.blocks:
            mixture = factor.network(inputs, entries.inputs)
            total += mixture.log_prob(entries.targets).sum(dim=(0, 3))
        return total

    @torch.no_grad()
    def compute_derivatives(self, v: Tensor) -> Derivatives:
        """Return the derivatives at v (n, D).

        Where the entries lie far from their distributions, the score and the information are those
        under noise that is widened to reach them, so that a Newton step still leads to the mode.
        """
        count, size = v.shape
        points = v[:, None] + DIFFERENCE_STEP * torch.eye(size + 1, dtype=v.dtype)[:, 1:]
        inputs = self._create_inputs(points)
        log_prob, squares, entry_count = torch.zeros(3, count, dtype=torch.float64)
        score, information = torch.zeros(count, size), torch.zeros(count, size, size).double()
        for factor, entries in self.blocks:
            outputs = torch.stack(factor.network(inputs, entries.inputs))
            center = outputs[..., :1, :]
            slopes = (outputs[..., 1:, :] - center) / DIFFERENCE_STEP
            mixture, targets = EntryMixture(*center), entries.targets
            log_prob += mixture.log_prob(targets).sum(dim=(0, 2, 3))

            own_squares = mixture.compute_distances(targets).square().sum(dim=(0, 2, 3))
            own_count = targets.values.isfinite().sum(dim=(0, 2, 3))
            squares, entry_count = squares + own_squares, entry_count + own_count
            distance = (own_squares / own_count.clamp(min=1)).sqrt()
            center = center.clone()
            center[2] += (distance / MAX_UNINFLATED_DISTANCE).clamp(min=1).log()[:, None, None]

            score += (slopes * _differentiate_log_prob(center, entries)).sum(dim=(0, 1, 2, 5))
            information += _compute_information(factor, entries, center, slopes)
        distance = ((squares + 1) / (entry_count + 1)).sqrt()
        return Derivatives(log_prob, score.double(), information, distance)

    def _create_inputs(self, v: Tensor) -> Tensor:
        x = self.likelihood.scores.inverse(v.flatten(0, 1)).view_as(v)
        return self.likelihood.create_inputs(x, self.rows)


@torch.enable_grad()
def _differentiate_log_prob(parameters: Tensor, entries: Entries) -> Tensor:
    parameters = parameters.clone().requires_grad_()
    total = EntryMixture(*parameters).log_prob(entries.targets).sum()
    return torch.autograd.grad(total, parameters)[0]


def _compute_information(
    factor: Factor, entries: Entries, parameters: Tensor, slopes: Tensor
) -> Tensor:
    """Return Σ (∂p)² / p over bins of each entry's distribution, (n, D, D).

    Bins serve real numbers, counts and censored values alike. `parameters` is
    (3, COMPONENT_COUNT, R, n, 1, E), and `slopes` has D in place of the 1.
    """
    weights = entries.targets.values.isfinite().float()
    positions = entries.inputs.positions[None]
    if parameters.shape[-1] == 1:
        weights = weights.sum(dim=3, keepdim=True)
    elif weights.shape[3] > MAX_FISHER_ENTRY_COUNT:
        kept, multiplicity = _sample_informative_entries(parameters, slopes, weights)
        positions = positions.expand(len(kept), weights.shape[3]).gather(1, kept)
        parameters, slopes, weights = (
            part.gather(-1, kept[:, None].expand(*part.shape[:-1], -1))
            for part in (parameters, slopes, weights)
        )
        weights = weights * multiplicity[:, None]

    mixture = EntryMixture(*parameters)
    edges = mixture.means + BIN_EDGES.view(*BIN_EDGES.shape, 1, 1, 1, 1) * mixture.log_sds.exp()
    edges = edges.flatten(0, 1)
    if entries.targets.lower is not entries.targets.upper:
        encoding = factor.encoding.select(slice(factor.covariate_count, None), positions)
        edges = encoding.round_to_boundaries(edges.transpose(2, 3)).transpose(2, 3)
    edges = torch.from_numpy(np.sort(edges.numpy(), axis=0))

    cdf, cdf_slopes = EntryMixture(*parameters[:, :, None]).differentiate_cdf(edges)
    # The last bin ends where the CDF is 1 and all its derivatives are 0.
    changes = torch.zeros(len(edges) + 2, *slopes.shape[2:])
    for by_parameter, slope in zip(torch.cat(cdf_slopes), slopes.flatten(0, 1), strict=True):
        changes[1:-1].addcmul_(by_parameter, slope)
    masses = torch.cat([cdf[:1], cdf.diff(dim=0), 1 - cdf[-1:]]).clamp(min=0)
    terms = changes.diff(dim=0) * (weights / (masses + 1e-4)).sqrt()
    terms = terms.permute(2, 3, 0, 1, 4).flatten(2).double()
    return terms @ terms.mT


def _sample_informative_entries(
    parameters: Tensor, slopes: Tensor, is_present: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the indices (n, MAX_FISHER_ENTRY_COUNT) of entries, and how many each stands for.

    They are sampled systematically, in proportion to their share of an approximate information.
    """
    log_weights, _, log_sds = parameters
    squares = slopes[0].square() + (slopes[1] / log_sds.exp()).square() + slopes[2].square()
    approximate = ((log_weights.exp() * squares).sum(dim=0).nan_to_num(0, 0) * is_present).sum(
        dim=0
    )
    shares = torch.cat([approximate, is_present.sum(dim=0)], dim=1) + 1e-12
    shares = (shares / shares.sum(dim=2, keepdim=True)).mean(dim=1)
    levels = (torch.arange(MAX_FISHER_ENTRY_COUNT) + 0.5) / MAX_FISHER_ENTRY_COUNT
    kept = torch.searchsorted(shares.cumsum(dim=1), levels.repeat(len(shares), 1))
    kept = kept.clamp(max=shares.shape[1] - 1)
    return kept, 1 / (MAX_FISHER_ENTRY_COUNT * shares.gather(1, kept))
