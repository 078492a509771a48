"""How often `check`'s verdict is correct, on Gaussian samplers with known faults.

python -m benchmarks verdicts [ranks] [information] [fields]
"""

import math
from collections import Counter

import numpy as np
import torch
from scipy.fft import dctn, idctn

from benchmarks.common import parse_names, print_table
from benchmarks.tables import record_table
from twistflow.diagnostics.calibration.diagnosis import (
    LogDensities,
    diagnose_field,
    diagnose_vector,
)
from twistflow.diagnostics.calibration.scoring import FieldScoring
from twistflow.diagnostics.calibration.verdict import classify_vector_draws
from twistflow.spaces.build import create_space
from twistflow.stats.ensemble import (
    compute_fair_crps,
    compute_prior_crps,
    compute_randomized_ranks,
    is_better_than_prior,
)

PAIR_COUNT, DRAW_COUNT, SEED_COUNT = 500, 99, 100
SIZES, SEEDS = (1, 2, 8, 64), range(SEED_COUNT)
RANK_CASES = {
    "exact": "calibrated",
    "exact, correlated": "calibrated",
    "spread × 0.7": "too narrow",
    "spread × 1.4": "too wide",
    "shift of 0.5 sd": "biased",
    "prior draws": "uninformative",
    "correlation dropped": "wrong correlations",
    "one pair's correlation dropped": "wrong correlations",
    "one variable × 0.5": "too narrow",
    "opposite shifts at the prior's ends": "locally inaccurate",
}
# The fraction of y that the sampler uses for the first variable and for the rest, and the verdict.
INFORMATION_CASES = {
    "all of y": (1, 1, "calibrated"),
    "all of y, ranked by a poor likelihood": (1, 1, "calibrated"),
    "half of y": (0.5, 0.5, "too wide"),
    "half of y, for one variable": (0.5, 1, "too wide"),
    "none of y, for one variable": (0, 1, "too wide"),
    "90% of y": (0.9, 0.9, "calibrated"),
}
FIELD_CASES = {"exact": "calibrated", "shuffled residuals": "wrong texture"}
PRECISION = 100  # of all of y, where the prior's is 1


def diagnose_members(members, generator, densities=None):
    groups = np.arange(len(members))
    finding = classify_vector_draws(members, groups, generator)
    return diagnose_vector(finding, members, groups, generator, densities)


def run_rank_case(case, size, seed, pair_count=PAIR_COUNT):
    """Return the verdict for x = mean + noise, where y determines the mean."""
    generator = torch.Generator().manual_seed(seed)
    mean = 2 * torch.randn(pair_count, 1, size, generator=generator)
    noise = torch.randn(pair_count, 1 + DRAW_COUNT, size, generator=generator)
    shared = torch.randn(pair_count, 1 + DRAW_COUNT, 1, generator=generator)
    correlated = 0.9**0.5 * shared + 0.1**0.5 * noise
    truth, draws = noise[:, :1], noise[:, 1:]
    match case:
        case "exact, correlated":
            truth, draws = correlated[:, :1], correlated[:, 1:]
        case "spread × 0.7" | "spread × 1.4":
            draws = draws * float(case[-3:])
        case "shift of 0.5 sd":
            draws = draws + 0.5
        case "prior draws":
            draws = 5**0.5 * draws - mean
        case "correlation dropped":
            truth = correlated[:, :1]
        case "one pair's correlation dropped":
            truth[..., :2] = correlated[:, :1, :2]
        case "one variable × 0.5":
            draws[..., -1] *= 0.5
        case "opposite shifts at the prior's ends":  # a wider spread hides them on average
            mean[..., 0] *= 2
            draws[..., 0] = 1.17 * draws[..., 0] + mean[..., 0].sign() * (mean[..., 0].abs() > 3.4)
    members = mean + torch.cat([truth, draws], dim=1)
    crps = compute_fair_crps(members[:, 1:], members[:, 0])
    if not is_better_than_prior(crps, compute_prior_crps(members[:, 0]), np.arange(pair_count)):
        return "uninformative"
    return diagnose_members(members, generator).finding.verdict


def diagnose_partial_posterior(fractions, seed, pair_count=PAIR_COUNT, is_poor=False):
    """Diagnose the exact posterior given `fractions` (D,) or (N, 1, D) of y, for x ~ N(0, I).

    Returns the diagnosis, and the true fraction of posteriors beyond 1.5× or 0.75 sd.
    """
    generator = torch.Generator().manual_seed(seed)
    used, size = PRECISION * fractions, fractions.shape[-1]
    truth, *noise = torch.randn(3, pair_count, 1, size, generator=generator)
    seen, unseen = (
        precision * truth + precision.sqrt() * error
        for precision, error in zip((used, PRECISION - used), noise, strict=True)
    )
    spread = torch.randn(pair_count, DRAW_COUNT, size, generator=generator) / (1 + used).sqrt()
    members = torch.cat([truth, seen / (1 + used) + spread], dim=1)
    misfit = members - (seen + unseen) / PRECISION
    if is_poor:
        misfit = (misfit + 0.2).sin() * torch.arange(1, size + 1)
    densities = LogDensities(
        torch.arange(pair_count),
        likelihood=-PRECISION * misfit.square().sum(dim=2) / 2,
        prior=-members.square().sum(dim=2) / 2,
    )
    shift = (seen / (1 + used) - (seen + unseen) / (1 + PRECISION)) * math.sqrt(1 + PRECISION)
    is_inaccurate = (shift.abs() > 0.75) | ((1 + PRECISION) / (1 + used) > 1.5**2)
    true_fraction = float(is_inaccurate.any(dim=2).float().mean())
    return diagnose_members(members, generator, densities), true_fraction


def run_information_case(case, size, seed):
    first, rest, _ = INFORMATION_CASES[case]
    fractions = torch.tensor([first] + [rest] * (size - 1), dtype=torch.float32)
    return diagnose_partial_posterior(fractions, seed, is_poor="poor" in case)


def run_field_case(case, seed, side=16, pair_count=100):
    """Return the diagnosis of a stationary Gaussian field, observed with white noise."""
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    frequencies = np.hypot(*np.indices((side, side))) / (2 * side)
    prior_variance, noise_variance = (0.1 + frequencies) ** -3 / 100, 1.0
    gain = prior_variance / (prior_variance + noise_variance)
    truth = idctn(
        rng.normal(0, prior_variance**0.5, (pair_count, 1, side, side)), axes=(2, 3), norm="ortho"
    )
    y = dctn(rng.normal(truth, noise_variance**0.5), axes=(2, 3), norm="ortho")
    residuals = rng.normal(0, (gain * noise_variance) ** 0.5, (pair_count, 19, side, side))
    residuals = idctn(residuals, axes=(2, 3), norm="ortho").reshape(pair_count, 19, -1)
    if case == "shuffled residuals":  # among the cells in each octile of the sd
        for cells in np.array_split(residuals.std(axis=(0, 1)).argsort(), 8):
            residuals[..., cells] = rng.permuted(residuals[..., cells], axis=2)
    mean = idctn(gain * y, axes=(2, 3), norm="ortho").reshape(pair_count, 1, -1)
    members = np.concatenate([truth.reshape(mean.shape), mean + residuals], axis=1)

    scored, groups = torch.ones(side**2, dtype=torch.bool), np.arange(pair_count)
    scoring = FieldScoring(create_space("x", truth), scored, members[:, 0])
    values = torch.from_numpy(members).float()
    ranks = compute_randomized_ranks(values[:, 1:], values[:, 0], generator)
    finding = scoring.classify(ranks, scoring.compute_features(values), groups, generator)
    return diagnose_field(finding, scoring.compute_structure(members), groups, generator)


def generate_rank_rows():
    for case, expected in RANK_CASES.items():
        counts = [
            sum(run_rank_case(case, size, seed) == expected for seed in SEEDS)
            if size > 1 or "correlation" not in case
            else ""
            for size in SIZES
        ]
        yield case, expected, *counts


def generate_information_rows():
    """A row ends with each size's median width factor, and estimated (true) inaccurate fraction."""
    for case, (*_, expected) in INFORMATION_CASES.items():
        counts, details = [], []
        for size in SIZES:
            results = [run_information_case(case, size, seed) for seed in SEEDS]
            counts.append(sum(item.finding.verdict == expected for item, _ in results))
            values = [
                (item.loss.width_factor, item.local_errors.fraction, true) for item, true in results
            ]
            details.append("{:.2f}×; {:.2f} ({:.2f})".format(*np.median(values, axis=0)))
        yield f"the exact posterior of {case}", expected, *counts, *details


def generate_field_rows():
    for case, expected in FIELD_CASES.items():
        verdicts = Counter(run_field_case(case, seed).finding.verdict for seed in SEEDS)
        yield case, expected, verdicts[expected], dict(verdicts)


if __name__ == "__main__":
    header = ["Sampler", "Expected verdict"]
    vector_sections = {"ranks": generate_rank_rows, "information": generate_information_rows}
    for section in parse_names(__doc__, [*vector_sections, "fields"]):
        if section == "fields":
            print_table([*header, "Correct runs", "Verdicts"], generate_field_rows())
        else:
            columns = [*header, *(f"{size}-D" for size in SIZES)]
            record_table("verdicts", columns, vector_sections[section]())
