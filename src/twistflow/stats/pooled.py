"""The coverage of a field, pooled over its cells."""

import torch
from scipy.ndimage import uniform_filter
from torch import Tensor

LEVEL = 0.9
NEIGHBORHOOD_SIZE = 25  # about this many cells share an estimate of the sd


def compute_cell_weights(draws: Tensor, truth: Tensor) -> Tensor:
    """Return weights (N, K) that sum to 1, from `draws` (N, n, K) and `truth` (N, K).

    They follow each cell's sd up to the mean sd, so that a known background cannot dilute the rest.
    The truth counts as a draw does, which keeps an exact sampler's expected coverage nominal.
    """
    sd = torch.cat([draws, truth[:, None]], dim=1).std(dim=1) + 1e-12
    weights = sd.minimum(sd.mean(dim=1, keepdim=True))
    return weights / weights.sum(dim=1, keepdim=True)


def compute_pooled_coverage(draws: Tensor, truth: Tensor, scored: Tensor) -> Tensor:
    """Return each field's 90% coverage (N,), with the weights of `compute_cell_weights`.

    Each draw in turn is left out. Its distance and the truth's are measured from the mean of the
    other draws, in their local sds. The two have the same distribution under a calibrated sampler
    of any shape, so the draws' distances give the quantile. Ranks among so few draws would not
    resolve the tails.

    Args:
        draws: (N, n, C, *grid), with n ≥ 3.
        truth: The true values (N, K) at the K cells of a flat field where `scored` is true.
    """
    draw_count, axis_count = draws.shape[1], draws.ndim - 3
    window = (1, 1, *[round(NEIGHBORHOOD_SIZE ** (1 / axis_count))] * axis_count)
    draw_parts, true_parts = [], []
    for index in range(draw_count):
        others = draws[:, torch.arange(draw_count) != index]
        variance = torch.from_numpy(uniform_filter(others.var(dim=1).numpy(), window))
        mean = others.mean(dim=1).flatten(1)[:, scored]
        sd = variance.clamp(min=1e-12).sqrt().flatten(1)[:, scored]
        draw_parts.append((draws[:, index].flatten(1)[:, scored] - mean).abs() / sd)
        true_parts.append((truth - mean).abs() / sd)
    draw_distances, true_distances = torch.cat(draw_parts, dim=1), torch.cat(true_parts, dim=1)
    weights = compute_cell_weights(draws.flatten(2)[..., scored], truth)
    weights = weights.repeat(1, draw_count) / draw_count
    ascending, order = draw_distances.sort(dim=1)
    rank = (weights.gather(1, order).cumsum(dim=1) < LEVEL).sum(dim=1, keepdim=True)
    quantile = ascending.gather(1, rank)
    # Ties with the quantile, as on a bound, count by the fraction that gives the draws `LEVEL`.
    below = (weights * (draw_distances < quantile)).sum(dim=1, keepdim=True)
    tied = (weights * (draw_distances == quantile)).sum(dim=1, keepdim=True)
    covered = (true_distances < quantile) + (true_distances == quantile) * (LEVEL - below) / tied
    return (weights * covered).sum(dim=1)
