"""PyTorch's and sbi's distributions as factors.

A composite distribution's own `support` is unreliable: a transformed one reports the codomain of
its last transform, and sbi's joint one is discrete if any column is. So both the support and the
density are computed recursively, from the components.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, constraints

from twistflow.arrays import Array, to_real_array
from twistflow.data.factors.factor import (
    Factor,
    Support,
    is_instance_by_name,
)
from twistflow.data.global_random import use_seeded_global_generators

SBI_JOINT = "MultipleIndependent"
SBI_WRAPPERS = "OneDimPriorWrapper", "PytorchReturnTypeWrapper"


class TorchFactor(Factor):
    def sample(self, count: int, rng: np.random.Generator) -> Array:
        with use_seeded_global_generators(rng):
            draws = self.distribution.sample((count,))
        self._dtype = draws.dtype if draws.is_floating_point() else torch.float64
        self._device = draws.device
        return to_real_array(draws, "A draw")

    def _find_support(self) -> Support:
        return _find_support(self.distribution, self._to_tensor)

    def _compute_log_terms(self, values: Array) -> Array:
        with torch.no_grad():
            terms = _compute_log_prob(self.distribution, self._to_tensor(values))
        return to_real_array(terms, "The density")

    def _to_tensor(self, values: Array) -> Tensor:
        return torch.tensor(values, dtype=self._dtype, device=self._device)


def has_torch_density(distribution: Any) -> bool:
    """Return whether it is a PyTorch distribution that implements `support` and `log_prob`."""
    if not isinstance(distribution, Distribution):
        return False
    kind = type(distribution)
    return kind.log_prob is not Distribution.log_prob and kind.support is not Distribution.support


def _get_shape(distribution: Distribution) -> tuple[int, ...]:
    return (*distribution.batch_shape, *distribution.event_shape)


def _is_plain_transformed(distribution: Distribution) -> bool:
    """Return False for a subclass that declares its own support, such as `LogNormal`."""
    return type(distribution).support is distributions.TransformedDistribution.support


def _find_support(distribution: Any, to_tensor: Any) -> Support:
    """Return fields that broadcast to the shape of a draw. `to_tensor` converts the bounds."""

    def find_full_support(component: Distribution) -> Support:
        return _find_support(component, to_tensor).broadcast(_get_shape(component))

    if isinstance(distribution, distributions.VonMises):
        half_period = float(to_tensor(math.pi))
        return Support(-half_period, half_period, periodic=True)
    if isinstance(distribution, distributions.Independent):
        return find_full_support(distribution.base_dist)
    if isinstance(distribution, distributions.MixtureSameFamily):
        low, high, *flags = find_full_support(distribution.component_distribution)
        axis = -1 - len(distribution.event_shape)
        return Support(low.min(axis), high.max(axis), *(flag.all(axis) for flag in flags))
    if _is_plain_transformed(distribution):
        support = find_full_support(distribution.base_dist)
        for transform in distribution.transforms:
            support = _transform_support(support, transform, to_tensor)
        return support
    if is_instance_by_name(distribution, SBI_JOINT):
        return Support.concatenate(list(map(find_full_support, distribution.dists)))
    if is_instance_by_name(distribution, *SBI_WRAPPERS):
        return _find_support(distribution.prior, to_tensor)
    if is_instance_by_name(distribution, "RestrictedPrior"):
        return _find_support(distribution._prior, to_tensor)
    return _convert_constraint(distribution.support, _get_shape(distribution))


def _transform_support(support: Support, transform: Any, to_tensor: Any) -> Support:
    if isinstance(transform, distributions.IndependentTransform):
        return _transform_support(support, transform.base_transform, to_tensor)
    if isinstance(transform, distributions.ComposeTransform):
        for part in transform.parts:
            support = _transform_support(support, part, to_tensor)
        return support
    shape = transform.forward_shape(support.low.shape)
    if isinstance(transform, distributions.ReshapeTransform):
        return Support(*(field.reshape(shape) for field in support))
    is_affine = isinstance(transform, distributions.AffineTransform)
    is_elementwise = is_affine or transform.domain.event_dim == transform.codomain.event_dim == 0
    if not (is_elementwise and transform.bijective):
        return _convert_constraint(transform.codomain, shape).broadcast(shape)
    ends = [to_real_array(transform(to_tensor(end)), "A bound") for end in support[:2]]
    return support._replace(
        low=np.minimum(*ends),
        high=np.maximum(*ends),
        integer=False,
        periodic=support.periodic & is_affine,
    ).broadcast(shape)


def _convert_constraint(constraint: Any, shape: tuple[int, ...]) -> Support:
    if isinstance(constraint, constraints.independent):
        return _convert_constraint(constraint.base_constraint, shape)
    if isinstance(constraint, constraints.cat | constraints.stack):
        lengths = getattr(constraint, "lengths", [1] * len(constraint.cseq))
        pieces = zip(constraint.cseq, lengths, strict=True)
        return Support.concatenate(
            [_convert_constraint(c, (n,)).broadcast((n,)) for c, n in pieces]
        )
    low = to_real_array(getattr(constraint, "lower_bound", -np.inf), "A bound")
    high = to_real_array(getattr(constraint, "upper_bound", np.inf), "A bound")
    # Instances are compared by type, since a copied or unpickled distribution has its own.
    kind = type(constraint)
    if kind in map(type, (constraints.boolean, constraints.one_hot, constraints.simplex)):
        low, high = np.zeros(()), np.ones(())
    elif kind is constraints.multinomial:
        low = np.zeros(())
    elif kind is type(constraints.corr_cholesky):
        low, high = np.eye(shape[-1]) - 1, np.ones(())
    elif kind in map(type, (constraints.positive_definite, constraints.lower_cholesky)):
        low = np.where(np.eye(shape[-1]), 0, -np.inf)
    discrete = constraint.is_discrete
    return Support(low, high, discrete, integer=discrete, constrained=constraint.event_dim > 0)


def _compute_log_prob(distribution: Any, value: Tensor) -> Tensor:
    """Return `distribution.log_prob(value)`, but −∞ where that would raise or be meaningless."""
    value = value.expand(torch.broadcast_shapes(value.shape, _get_shape(distribution)))
    if isinstance(distribution, distributions.Independent):
        terms = _compute_log_prob(distribution.base_dist, value)
        return _sum_to_rank(terms, terms.ndim - distribution.reinterpreted_batch_ndims)
    if isinstance(distribution, distributions.MixtureSameFamily):
        value = value.unsqueeze(-1 - len(distribution.event_shape))
        terms = _compute_log_prob(distribution.component_distribution, value)
        return (terms + distribution.mixture_distribution.logits).logsumexp(dim=-1)
    if type(distribution).log_prob is distributions.TransformedDistribution.log_prob:
        if _is_plain_transformed(distribution):
            return _compute_transformed_log_prob(distribution, value)
    elif is_instance_by_name(distribution, SBI_JOINT):
        pieces = zip(distribution.dists, value.split(distribution.dims_per_dist, -1), strict=True)
        components = [_compute_log_prob(component, columns) for component, columns in pieces]
        return torch.stack([_sum_to_rank(terms, value.ndim - 1) for terms in components]).sum(0)
    elif is_instance_by_name(distribution, *SBI_WRAPPERS):
        return _compute_log_prob(distribution.prior, value)
    return _compute_masked_log_prob(distribution, value)


def _compute_transformed_log_prob(distribution: Any, value: Tensor) -> Tensor:
    transform, base = (
        distributions.ComposeTransform(distribution.transforms),
        distribution.base_dist,
    )
    preimage = transform.inv(value)
    if base.support.is_discrete:  # a mass has no Jacobian, and the inverse has rounding error
        rounded = preimage.round()
        return _compute_log_prob(
            base, rounded.where(rounded.isclose(preimage, atol=1e-5), preimage)
        )
    log_prob = _compute_log_prob(base, preimage)
    log_prob = log_prob - _sum_to_rank(
        transform.log_abs_det_jacobian(preimage, value), log_prob.ndim
    )
    inside = distribution.support.check(value) & ~log_prob.isnan()
    return log_prob.masked_fill(~inside, -math.inf)


def _compute_masked_log_prob(distribution: Any, value: Tensor) -> Tensor:
    """PyTorch raises outside the support, so a draw is substituted there, and then masked."""
    rank = value.ndim - len(distribution.event_shape)
    inside = _sum_to_rank(~distribution.support.check(value), rank) == 0
    if isinstance(distribution, distributions.Multinomial):  # its support admits smaller totals
        inside &= value.sum(dim=-1) == distribution.total_count
    if not inside.all():
        with use_seeded_global_generators(np.random.default_rng(0)):
            substitute = distribution.sample()
        value = value.where(inside[(..., *[None] * (value.ndim - inside.ndim))], substitute)
    log_prob = distribution.log_prob(value)
    if log_prob.ndim < inside.ndim:  # a custom prior may not declare its event shape
        inside = _sum_to_rank(~inside, log_prob.ndim) == 0
    return log_prob.masked_fill(~inside, -math.inf)


def _sum_to_rank(terms: Tensor, rank: int) -> Tensor:
    """Sum over all axes after the first `rank`."""
    return terms.reshape(*terms.shape[:rank], -1).sum(dim=-1)
