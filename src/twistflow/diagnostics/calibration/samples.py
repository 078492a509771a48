"""Draws for test pairs, made in chunks and reduced to what the tests and figures need."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.chunks import make_chunks
from twistflow.conditioning.conditioner import Context
from twistflow.data.pairs import Pairs
from twistflow.devices import create_generator
from twistflow.diagnostics.calibration.scoring import Scoring
from twistflow.diagnostics.calibration.statistics import StatisticFunctions, evaluate_statistics
from twistflow.flow.sampler_config import SamplerConfig
from twistflow.operators.imaging import ImageOperator
from twistflow.posterior.model import Model
from twistflow.posterior.posterior import Posterior
from twistflow.reporter import Reporter
from twistflow.spaces.space import Space
from twistflow.stats.circular import align_periodic_draws, encode_unwrapped
from twistflow.stats.ensemble import (
    compute_coverage,
    compute_fair_crps,
    compute_prior_crps,
    compute_randomized_ranks,
    compute_spread_and_error,
    compute_tarp_ranks,
)

FIELD_EXAMPLE_COUNT = 3


@dataclass(frozen=True)
class CalibrationSamples:
    """The scores of n draws for each of N pairs. A pair's members are its truth, then its draws.

    Attributes:
        values: Scores (N, D) of the scored values of x, in the user's units.
        pairwise: Scores (N,) of whole pairs.
        features: (N, 1 + n, K), the members' features that `scoring` tests, in model units.
        statistics: The user's statistics of the members, each (N, 1 + n).
        structure: Likewise, a field's structural statistics.
        examples: Flat draws (M, n, size): of all pairs for a vector, and of a few for a field.
    """

    model: Model
    pairs: Pairs
    sampling: SamplerConfig
    scoring: Scoring
    values: dict[str, Tensor]
    pairwise: dict[str, Tensor]
    features: Tensor
    statistics: dict[str, Tensor]
    structure: dict[str, Tensor]
    examples: Array


def create_posterior(model: Model, sampling: SamplerConfig, y: Array) -> Posterior:
    """Return the posterior for flat rows `y`, without a warning about unfamiliar ones."""
    return Posterior(model, model.build_sampler(sampling), model.y.unflatten(y))


def sample_batch(posterior: Posterior, draw_count: int, seed: int) -> Array:
    """Return flat draws (B, draw_count, size) for a batch of B observations."""
    rows = np.concatenate([rows for _, rows in posterior.iter_chunks(draw_count, seed)])
    return rows.reshape(-1, draw_count, rows.shape[1])


def draw_samples(
    model: Model,
    pairs: Pairs,
    sampling: SamplerConfig,
    scoring: Scoring,
    draw_count: int,
    seed: int,
    functions: StatisticFunctions | None = None,
    progress: bool = False,
) -> CalibrationSamples:
    """Draw for each of `pairs` and score the draws. `functions` are the user's statistics."""
    space, scored, generator = model.x, scoring.scored.numpy(), create_generator(seed)
    example_count = FIELD_EXAMPLE_COUNT if space.grid else len(pairs)
    values, pairwise, statistics, structure = [], [], [], []
    features = []
    examples: list[Array] = []
    values_per_pair = draw_count * max(space.size, model.y.size)
    chunks = make_chunks(len(pairs), values_per_pair, model.device)
    for chunk_slice in Reporter(progress).track_chunks("Sampling", chunks):
        chunk = pairs[chunk_slice]
        posterior = create_posterior(model, sampling, chunk.y)
        chunk_seed = int(torch.randint(2**62, (), generator=generator))
        draws = sample_batch(posterior, draw_count, chunk_seed)
        baseline = sample_gaussian_start(model, posterior.context, draw_count, generator)
        baseline = baseline.reshape(draws.shape)
        aligned = align_periodic_draws(space, draws, chunk.x)
        aligned_baseline = align_periodic_draws(space, baseline, chunk.x)
        values.append(_score_values(aligned, aligned_baseline, chunk.x, scored, generator))

        aligned_members = np.concatenate([chunk.x[:, None], aligned], axis=1)
        encoded = encode_unwrapped(space, aligned_members)[..., scored]
        features.append(scoring.compute_features(encoded))
        # TARP's reference points must depend on y, or draws from the prior would pass.
        references = space.wrapping.unwrap(baseline[:, 0], aligned_members.mean(axis=1))
        tarp = compute_tarp_ranks(
            encoded[:, 1:], encoded[:, 0], encode_unwrapped(space, references)[:, scored], generator
        )
        unfamiliar = torch.as_tensor(posterior.unfamiliar).float()
        pairwise.append(
            {"tarp": tarp, "unfamiliar": unfamiliar} | _score_measurements(model, draws, chunk)
        )

        members = np.concatenate([chunk.x[:, None], draws], axis=1)
        statistics.append(evaluate_statistics(functions or {}, space, members))
        structure.append(scoring.compute_structure(members))
        examples.extend(draws[: example_count - len(examples)].copy())
    prior_crps = _score_prior(space, pairs.x, scored, draw_count)
    return CalibrationSamples(
        model=model,
        pairs=pairs,
        sampling=sampling,
        scoring=scoring,
        values=_concatenate_chunks(values) | {"prior_crps": prior_crps},
        pairwise=_concatenate_chunks(pairwise),
        features=torch.cat(features),
        statistics=_concatenate_chunks(statistics),
        structure=_concatenate_chunks(structure),
        examples=np.stack(examples),
    )


def sample_gaussian_start(
    model: Model, context: Context, count: int, generator: torch.Generator
) -> Array:
    """Return flat draws (B × count, size) from the model's Gaussian start, without the flow."""
    fit, y = model.x_fit, context.features.to(model.device)
    noise = torch.randn(len(y), count, model.x.size, generator=generator).to(model.device)
    u = (fit.predict(y)[:, None] + fit.unwhiten(noise)).flatten(0, 1).cpu()
    return model.x.decode(context.start[torch.arange(len(u)) // count].inverse(u))


def compute_component_coverages(
    operator: ImageOperator, draws: Tensor, truth: Tensor
) -> dict[str, Tensor]:
    """Return each pair's 90% coverage of F(x) and of u, where they are not identically 0."""
    coverages = {}
    probe = torch.rand(truth.shape[1:], generator=create_generator(0))
    for name, component in (("observed_coverage", operator), ("weak_coverage", operator.weak)):
        is_defined = component(probe).flatten() != 0
        coverages[name] = compute_coverage(
            component(draws).flatten(2)[..., is_defined], component(truth).flatten(1)[:, is_defined]
        ).mean(dim=1)
    return coverages


def _concatenate_chunks(chunks: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _score_values(
    draws: Array, baseline: Array, truth: Array, scored: Array, generator: torch.Generator
) -> dict[str, Tensor]:
    """Return scores (B, D) of `draws` and of `baseline` draws, both (B, n, size)."""
    true_values = to_float64_tensor(truth[:, scored])
    draw_values = to_float64_tensor(draws[..., scored])
    spread, error = compute_spread_and_error(draw_values, true_values)
    return {
        "mean": draw_values.mean(dim=1),
        "spread": spread,
        "error": error,
        "ranks": compute_randomized_ranks(draw_values, true_values, generator),
        "crps": compute_fair_crps(draw_values, true_values),
        "gaussian_crps": compute_fair_crps(to_float64_tensor(baseline[..., scored]), true_values),
    }


def _score_prior(space: Space, rows: Array, scored: Array, draw_count: int) -> Tensor:
    """Return the CRPS (N, D) of predicting each of the `rows` of x by the other rows."""
    truth = to_float64_tensor(rows[:, scored])
    scores = compute_prior_crps(truth - truth.mean(dim=0))
    if not space.periodic:
        return scores
    offsets = np.random.default_rng(0).integers(1, len(rows), (len(rows), draw_count))
    others = rows[(np.arange(len(rows))[:, None] + offsets) % len(rows)]
    draws = to_float64_tensor(align_periodic_draws(space, others, rows)[..., scored])
    return compute_fair_crps(draws, truth).where(space.periods[scored] > 0, scores)


def _score_measurements(model: Model, draws: Array, pairs: Pairs) -> dict[str, Tensor]:
    """Return each pair's squared misfits, and its component coverages for an `ImageOperator`."""
    physics = model.physics
    if physics is None:
        return {}
    draw_count = draws.shape[1]
    rows = to_float64_tensor(draws).flatten(0, 1)
    truth, y = to_float64_tensor(pairs.x), to_float64_tensor(pairs.y)
    predicted = physics.predict(rows, y.repeat_interleave(draw_count, dim=0))
    predicted = predicted.unflatten(0, (-1, draw_count))
    measured = physics.get_measurement(y)
    scores = {
        "misfit": (predicted - measured[:, None]).square().mean(dim=(1, 2)),
        "true_misfit": (physics.predict(truth, y) - measured).square().mean(dim=1),
    }
    if isinstance(operator := physics.operator.function, ImageOperator):
        layout = model.x.layout
        scores |= compute_component_coverages(
            operator, rows.reshape(-1, draw_count, *layout), truth.reshape(-1, *layout)
        )
    return scores
