"""A sampler's density in the user's units, summed over the preimages of each x."""

import math

import torch
from torch import Tensor

from twistflow.arrays import Array, make_slices
from twistflow.conditioning.conditioner import Context
from twistflow.flow.routes import has_few_probes
from twistflow.posterior.samplers.sampler import FlowSampler, Sampler

MAX_EXACT_DIVERGENCE_SIZE = 64
PROBE_COUNT, REDUCED_PROBE_COUNT = 16, 6  # of Hutchinson's estimator, for a larger x


@torch.inference_mode(False)  # differentiation needs ordinary tensors
def compute_log_prob(
    sampler: Sampler, rows: Array, context: Context, index: Array, generator: torch.Generator
) -> Tensor:
    """Return the log density (n,) of flat `rows` (n, D), each given `context[index[i]]`."""
    space, probe_count = sampler.flow.x, _count_probes(sampler.flow)
    chunk_size = max(4 * sampler.flow.get_chunk_size() // probe_count, 1)
    result = torch.empty(len(rows), dtype=torch.float64)
    for chunk in make_slices(len(rows), chunk_size // space.preimage_count):
        encoded, terms = space.compute_preimages(rows[chunk])
        possible = terms.isfinite().nonzero()
        for part in make_slices(len(possible), chunk_size):
            row, preimage = possible[part].T
            if space.size <= MAX_EXACT_DIVERGENCE_SIZE:
                probes = torch.eye(space.size)[:, None]
            else:
                signs = torch.randint(2, (probe_count, len(row), space.size), generator=generator)
                probes = (2 * signs - 1) / math.sqrt(probe_count)
            terms[row, preimage] += _compute_capped_log_prob(
                sampler, encoded[row, preimage], context[index[chunk][row.numpy()]], probes
            )
        result[chunk] = terms.logsumexp(dim=1)
    return result


def _count_probes(flow: FlowSampler) -> int:
    if flow.x.size <= MAX_EXACT_DIVERGENCE_SIZE:
        return flow.x.size
    return REDUCED_PROBE_COUNT if has_few_probes(flow.x.size, flow.solver) else PROBE_COUNT


def _compute_capped_log_prob(
    sampler: Sampler, x: Tensor, context: Context, probes: Tensor
) -> Tensor:
    """Return the log density, capped within a bound's boundary layer at that of its inner edge."""
    log_prob, edge = sampler.log_prob(x, context, probes), context.start.move_off_bounds(x)
    in_layer = (edge != x).any(dim=1)
    if in_layer.any():
        probes = probes if probes.shape[1] == 1 else probes[:, in_layer]
        cap = sampler.log_prob(edge[in_layer], context[in_layer.numpy()], probes)
        log_prob[in_layer] = log_prob[in_layer].minimum(cap.where(cap.isfinite(), math.inf))
    return log_prob
