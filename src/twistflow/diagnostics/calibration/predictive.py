"""The metrics in a report that are computed in the space of y."""

import numpy as np

from twistflow.arrays import Array
from twistflow.diagnostics.calibration.samples import (
    CalibrationSamples,
    create_posterior,
    sample_batch,
)
from twistflow.diagnostics.replication.replicators import Replicator
from twistflow.posterior.model import Model
from twistflow.stats.ensemble import compute_coverage

MAX_VALUE_COUNT = 2**17
MAX_PAIR_COUNT = 200
MAX_RESIDUAL_PAIR_COUNT = 1000
REPLICATE_COUNT = 19
# Both are in y's model units. A learned sd below the second may be the model's error, not noise.
MIN_SIMULATED_NOISE = 1e-4
MIN_LEARNED_NOISE = 0.03


def run_predictive_check(
    samples: CalibrationSamples, replicator: Replicator, seed: int
) -> tuple[dict[str, float], Array]:
    """Simulate y from posterior draws. Return metrics, and the first pair's flat replicates.

    The draws depend on y, so an exact posterior covers it more than 90% of the time. The misfit
    ratio is the sharper test. It compares y simulated from a draw with y simulated from the true
    x, and is 1 for an exact posterior.
    """
    model, space, rng = samples.model, samples.model.y, np.random.default_rng(seed)
    affordable = MAX_VALUE_COUNT // (REPLICATE_COUNT * (model.x.size + space.size))
    pairs = samples.pairs[: min(max(affordable, 4), MAX_PAIR_COUNT)]
    draws = sample_batch(create_posterior(model, samples.sampling, pairs.y), REPLICATE_COUNT, seed)
    templates = pairs.y.repeat(REPLICATE_COUNT, axis=0)
    from_draws = replicator.simulate(draws.reshape(-1, model.x.size), templates, rng)
    from_truth = replicator.simulate(pairs.x.repeat(REPLICATE_COUNT, axis=0), templates, rng)

    batches = from_draws, from_truth, pairs.y
    extra_count = max(space.count_extra_trials(rows.shape[1]) for rows in batches)
    encoded = []
    for rows in batches:
        padded = space.pad_trials(np.where(np.isinf(rows), np.nan, rows), extra_count)
        values = space.encode(padded).unflatten(0, (len(pairs), -1))
        encoded.append(values if extra_count else values[..., space.varies])
    replicates, controls, observed = encoded
    control_misfit = (controls - observed).abs().nanmean()
    metrics = {}
    if control_misfit > MIN_SIMULATED_NOISE:
        is_present = replicates.isfinite().all(dim=1) & observed[:, 0].isfinite()
        covered = compute_coverage(replicates, observed[:, 0])[is_present]
        misfit = (replicates - observed).abs().nanmean()
        metrics["predictive_coverage_90"] = float(covered.mean())
        metrics["predictive_misfit_ratio"] = float(misfit / control_misfit)
    first = from_draws[:REPLICATE_COUNT]
    return metrics, first[~space.find_invalid(first).any(axis=1)]


def run_residual_check(samples: CalibrationSamples) -> dict[str, float]:
    """Return the fraction of pairs whose z_y is in the 90% ball, if y is a noisy vector."""
    model, pairs = samples.model, samples.pairs[:MAX_RESIDUAL_PAIR_COUNT]
    if not model.has_whole_triangle or model.y.grid or not _is_noisy(model, pairs.x[:32]):
        return {}
    residual = model.residual(model.x.unflatten(pairs.x), model.y.unflatten(pairs.y))
    return {"residual_in_ball_90": float(model.transport().in_ball(residual).mean())}


def _is_noisy(model: Model, x: Array) -> bool:
    """Return whether every entry of y is noisy: as declared, or else as learned at the rows `x`."""
    settings = model.settings
    if settings.misfit is not None:
        return not settings.misfit.noiseless
    if settings.noise is not None:
        return not isinstance(settings.noise, int | float) or settings.noise > 0
    if not model.y.varies.any():
        return False
    likelihood = model.likelihood(model.x.unflatten(x))
    rows = np.concatenate([rows for _, rows in likelihood.iter_chunks(16, 0)])
    sd = model.y.encode(rows)[:, model.y.varies].unflatten(0, (len(x), -1)).std(dim=1)
    return float(sd.median(dim=0).values.min()) > MIN_LEARNED_NOISE
