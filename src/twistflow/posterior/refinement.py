"""Importance resampling of a posterior's draws, for users who can evaluate prior and likelihood."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import (
    Array,
    convert_to_input_type,
    make_slices,
    to_float64_tensor,
    to_real_array,
)
from twistflow.conditioning.conditioner import Context
from twistflow.devices import restore_caller_defaults
from twistflow.errors import LIBRARY_PATH_PREFIXES, InputError
from twistflow.posterior.density import compute_log_prob
from twistflow.posterior.samplers.sampler import FlowSampler
from twistflow.spaces.space import Space
from twistflow.stats.smc import WeightedSample

MAX_X_SIZE = 256
MAX_MEMORY_BYTES = 2**29
MAX_FOLDED_FRACTION = 0.002  # of draws at which the solver's Jacobian determinant is not positive
MIN_EFFECTIVE_FRACTION, MIN_EFFECTIVE_SIZE = 0.02, 100

Proposals = Iterator[tuple[Array, Tensor]]  # chunks of flat draws, with their log densities


@dataclass(frozen=True)
class Refined:
    """`draws` have equal weight. `effective_size` is that of the `proposals` they came from."""

    draws: Any
    effective_size: float
    proposals: int
    log_evidence: float
    log_evidence_error: float
    space: Space = field(repr=False)


def refine_posterior(
    flow: FlowSampler,
    context: Context,
    y: Any,
    log_joint: Callable[[Any], Any],
    draw_count: int,
    proposal_count: int,
    generator: Generator,
) -> Refined:
    """Return the result of `Posterior.refine` for one observation.

    `y` is the observation as the user passed it, which decides the type of x.
    """
    space = flow.x
    if space.size > MAX_X_SIZE:
        raise InputError(
            f"refine takes an x of at most {MAX_X_SIZE} values, not {space.size:,}: importance "
            "weights degenerate long before that."
        )
    if space.periodic:
        space.require_density("refine")
    is_invertible = space.preimage_count == 1 and space.density_columns.all()
    propose = _propose_with_jacobian if is_invertible else _propose_with_log_prob
    chunks, log_weights = [], []
    for rows, log_densities in propose(flow, context, proposal_count, generator):
        is_possible = log_densities.isfinite()
        chunks.append(rows[is_possible.numpy()])
        x = convert_to_input_type(space.unflatten(chunks[-1]), y)
        log_joints = _evaluate_log_joint(log_joint, x, len(chunks[-1]))
        log_weights.append(log_joints - log_densities[is_possible])

    sample = WeightedSample(torch.from_numpy(np.concatenate(chunks)), torch.cat(log_weights))
    if not sample.has_weight:
        raise InputError(
            "log_joint is −inf at every draw. Check its units, and that it is for this y."
        )
    effective_size = sample.effective_size
    min_size = min(MIN_EFFECTIVE_SIZE, proposal_count / 2)
    if effective_size < max(MIN_EFFECTIVE_FRACTION * proposal_count, min_size):
        warnings.warn(
            f"The weights are degenerate: {proposal_count:,} proposals have an effective sample "
            f"size of {effective_size:.0f}. Check that log_joint is the model that made the pairs; "
            "then train for longer, or raise `proposals`.",
            skip_file_prefixes=LIBRARY_PATH_PREFIXES,
        )
    draws = space.unflatten(sample.resample(draw_count, generator).numpy())
    return Refined(
        convert_to_input_type(draws, y),
        effective_size,
        proposal_count,
        # Proposals outside the bounds were dropped, and count with a weight of 0.
        log_evidence=sample.log_evidence + math.log(len(sample.rows) / proposal_count),
        log_evidence_error=math.sqrt(max(1 / effective_size - 1 / proposal_count, 0)),
        space=space,
    )


def _propose_with_jacobian(
    flow: FlowSampler, context: Context, count: int, generator: Generator
) -> Proposals:
    """Yield draws with their exact log density under the solver steps that made them."""
    space, folded_count = flow.x, 0
    chunk_size = min(flow.get_chunk_size(), MAX_MEMORY_BYTES // _measure_row_bytes(flow, context))
    for chunk in make_slices(count, chunk_size):
        noise = torch.randn(chunk.stop - chunk.start, space.size, generator=generator)
        encoded, log_density, sign = flow.draw_with_density(noise, context)
        folded_count += int((sign <= 0).sum())
        rows = space.decode(encoded, clip=False)
        # A constant variable is drawn as standard normal noise, which is no part of x.
        constant_terms = encoded[:, space.noise_columns].square().sum(dim=1) / 2
        yield rows, log_density + space.compute_log_jacobian(rows) + constant_terms
    if folded_count > MAX_FOLDED_FRACTION * count:
        raise InputError(
            f"{flow.solver.steps} steps are too coarse to give the draws a density. "
            "Use model.posterior(y, steps=...) with more."
        )


def _propose_with_log_prob(
    flow: FlowSampler, context: Context, count: int, generator: Generator
) -> Proposals:
    """Yield draws with their density summed over preimages, for a space that has several."""
    flow = replace(flow, twist=0.0)
    for chunk in flow.split_chunks(count):
        index = torch.zeros(chunk.stop - chunk.start, dtype=torch.long)
        rows = flow.sample(context, index, generator)
        yield rows, compute_log_prob(flow, rows, context, index.numpy(), generator)


def _measure_row_bytes(flow: FlowSampler, context: Context) -> int:
    """Return the memory that one draw's Jacobian needs, with the activations of every step."""

    def count_saved_bytes(row_count: int) -> int:
        sizes = []

        def record_size(saved: Tensor) -> Tensor:
            sizes.append(saved.nbytes)
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda saved: saved):
            flow.draw_with_density(torch.zeros(row_count, flow.x.size), context)
        return sum(sizes)

    jacobian_bytes = 24 * flow.x.size**2  # two copies in float32, and two in float64
    return count_saved_bytes(3) - count_saved_bytes(2) + jacobian_bytes


def _evaluate_log_joint(log_joint: Callable[[Any], Any], x: Any, count: int) -> Tensor:
    with restore_caller_defaults():
        result = log_joint(x)
    values = to_float64_tensor(to_real_array(result, "log_joint's result"))
    if values.shape != (count,):
        raise InputError(
            f"log_joint must return one number for each x: ({count},), not {tuple(values.shape)}."
        )
    if not (values < math.inf).all():
        raise InputError("log_joint returned NaN or +inf. Return −inf where x is impossible.")
    return values
