"""The metrics in a report that are computed in the space of x."""

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.diagnostics.calibration.diagnosis import Diagnosis
from twistflow.diagnostics.calibration.samples import (
    CalibrationSamples,
    create_posterior,
    sample_batch,
)
from twistflow.stats.circular import align_periodic_draws
from twistflow.stats.ensemble import compute_standard_error

COVERAGE_LEVELS = (50, 80, 90, 95)
MAX_DISAGREEMENT_PAIR_COUNT = 200
MAX_DISAGREEMENT_VALUE_COUNT = 2**20


def compute_central_coverage(
    ranks: Tensor, level: float, groups: Array | None = None
) -> tuple[float, float]:
    """Return the fraction of `ranks` (N, D) in the central `level`, and its standard error."""
    inside = ((ranks - 0.5).abs() <= level / 2).float().mean(dim=1)
    return float(inside.mean()), float(compute_standard_error(inside, groups))


def compute_overall_metrics(samples: CalibrationSamples, diagnosis: Diagnosis) -> dict[str, float]:
    values, pairwise, scoring = samples.values, samples.pairwise, samples.scoring
    metrics = {}
    for level in COVERAGE_LEVELS:
        metrics[f"coverage_{level}"], metrics[f"coverage_{level}_error"] = compute_central_coverage(
            values["ranks"], level / 100, samples.pairs.groups
        )
    tarp = pairwise["tarp"].sort().values
    uniform = (torch.arange(len(tarp)) + 0.5) / len(tarp)
    ratio = scoring.compute_ratio
    metrics |= {
        "crps": values["crps"].mean().item(),
        "rmse": values["error"].mean().sqrt().item(),
        "spread_skill": ratio(values["spread"], values["error"]).sqrt().item(),
        "skill_vs_prior": 1 - ratio(values["crps"], values["prior_crps"]).item(),
        "skill_vs_gaussian": 1 - ratio(values["crps"], values["gaussian_crps"]).item(),
        "tarp_gap": (tarp - uniform).abs().max().item(),
        "unfamiliar": pairwise["unfamiliar"].mean().item(),
    }
    if "misfit" in pairwise:
        metrics["misfit"] = pairwise["misfit"].mean().sqrt().item()
        metrics["true_misfit"] = pairwise["true_misfit"].mean().sqrt().item()
    if "observed_coverage" in pairwise:
        metrics["observed_coverage_90"] = pairwise["observed_coverage"].mean().item()
        metrics["weak_coverage_90"] = pairwise["weak_coverage"].mean().item()
    if diagnosis.loss is not None:
        metrics["likelihood_rank"] = diagnosis.loss.mean_rank
        metrics["likelihood_rank_error"] = diagnosis.loss.rank_error
        metrics["width_factor"] = diagnosis.loss.width_factor
    if diagnosis.local_errors is not None:
        metrics["inaccurate_fraction"] = diagnosis.local_errors.fraction
    error = values["mean"] - to_float64_tensor(samples.pairs.x[:, scoring.scored.numpy()])
    return metrics | scoring.compute_metrics(samples.pairs.x, error, samples.features)


def compute_variable_metrics(samples: CalibrationSamples) -> dict[str, dict[str, float]]:
    """Return the main metrics of each variable of a vector, or each channel of a field."""
    space, values = samples.model.x, samples.values
    name_indices = torch.arange(space.size) // (space.size // len(space.names))
    name_indices = name_indices[samples.scoring.scored]
    table = {}
    for index in name_indices.unique():
        columns = name_indices == index
        mean = {name: value[:, columns].double().mean() for name, value in values.items()}
        table[space.names[index]] = {
            "coverage_90": compute_central_coverage(values["ranks"][:, columns], 0.9)[0],
            "spread_skill": (mean["spread"] / mean["error"]).sqrt().item(),
            "rmse": mean["error"].sqrt().item(),
            "crps": mean["crps"].item(),
            "skill_vs_prior": 1 - (mean["crps"] / mean["prior_crps"]).item(),
        }
    return table


def compute_disagreement(samples: CalibrationSamples, seed: int) -> float:
    """Return the rms of the sd of an ensemble's posterior means, in the mixture's sds.

    All members use the same `seed`, which removes most of the Monte Carlo error.
    """
    space, draw_count = samples.model.x, samples.scoring.default_draw_count
    affordable = MAX_DISAGREEMENT_VALUE_COUNT // (draw_count * space.size)
    pairs = samples.pairs[: min(max(affordable, 4), MAX_DISAGREEMENT_PAIR_COUNT)]
    means, variances = [], []
    for member in samples.model.members:
        sampling = member.resolve_sampling(samples.sampling.twist)
        draws = sample_batch(create_posterior(member, sampling, pairs.y), draw_count, seed)
        draws = align_periodic_draws(space, draws, pairs.x)
        draws = draws[..., samples.scoring.scored.numpy()].astype(np.float64)
        means.append(draws.mean(axis=1))
        variances.append(draws.var(axis=1))
    between = np.var(means, axis=0, ddof=1)
    total = np.var(means, axis=0) + np.mean(variances, axis=0)
    fractions = np.divide(between, total, out=np.zeros_like(total), where=total > 0)
    return float(fractions.mean() ** 0.5)
