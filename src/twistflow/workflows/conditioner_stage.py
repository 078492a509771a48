"""Training a conditioner that has a training stage of its own, before its flow."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
from torch import Tensor

from twistflow.conditioning.conditioner import TrainingStage
from twistflow.conditioning.field_estimator import FieldEstimator
from twistflow.data.sources import MemorySource, PairSource
from twistflow.flow.batches import EncodedPairs
from twistflow.flow.schedule import TimeSchedule
from twistflow.flow.spectral import fit_spectrum
from twistflow.posterior.model import Model
from twistflow.stats.ood import OODDetector
from twistflow.training.config import Plan
from twistflow.training.loop import TrainingContext
from twistflow.workflows.flow_training.build import estimate_residual_scale
from twistflow.workflows.flow_training.examples import Examples, encode_for_model
from twistflow.workflows.operator_setup import MIN_PLENTIFUL_IMAGE_COUNT
from twistflow.workflows.training_data import TrainingData

MAX_START_PAIR_COUNT = 1024
DEFORMATION_SD = 0.15
MAX_CALIBRATION_VALUES = 2**19  # of x, in the pairs that the OOD detector is fitted to
CONTEXT_REUSE_COUNT = 8  # how often the flow trains on each pair's context
ROUND_STEPS = 64  # of the flow, on one set of contexts


def run_conditioner_stage(
    model: Model, data: TrainingData, plan: Plan, seed: int, context: TrainingContext
) -> tuple[Model, Examples]:
    """Return the model with its conditioner trained, and the examples for its flow."""
    conditioner = model.conditioner
    assert isinstance(conditioner, FieldEstimator)
    if context.checkpoint_path is not None:
        path = context.checkpoint_path.with_suffix(".estimator")
        context = replace(context, checkpoint_path=path)
    stage_seed, flow_seed, calibration_seed = map(
        int, np.random.SeedSequence(seed).generate_state(3)
    )
    # The conditioner would memorise a few images, and the flow would then see errors that are too
    # small. So it trains on deformed images, and the flow on the true ones.
    deformation_sd = DEFORMATION_SD if data.pair_count < MIN_PLENTIFUL_IMAGE_COUNT else 0.0
    pair_count = min(max(MAX_CALIBRATION_VALUES // model.x.size, 16), 128)
    stage = TrainingStage(
        source=_open_source(data, stage_seed, deformation_sd),
        training_pairs=data.training_pairs[:pair_count],
        validation_pairs=data.validation_pairs[: pair_count // 2],
        plan=replace(plan, max_seconds=conditioner.time_fraction * plan.max_seconds),
        context=context,
        seed=stage_seed,
    )
    conditioner = conditioner.train(stage)

    start_count = min(
        conditioner.max_start_values // model.x.size, data.pair_count, MAX_START_PAIR_COUNT
    )
    with context.reporter.show_progress("Measuring the estimator's error"):
        source_pairs = _open_source(data, calibration_seed).get_batch(0, max(start_count, 8))
        training, validation, from_source = (
            conditioner.compute_context(pairs.y)
            for pairs in (stage.training_pairs, stage.validation_pairs, source_pairs)
        )
    ood = OODDetector.fit(
        conditioner.compute_ood_features(training),
        conditioner.compute_ood_features(validation),
        (stage.training_pairs.groups, stage.validation_pairs.groups),
    )
    source_x = model.x.encode(source_pairs.x)
    residual_scale = estimate_residual_scale(
        from_source.start.whiten(source_x),
        validation.start.whiten(model.x.encode(stage.validation_pairs.x)),
    )
    checkpoints = model.checkpoints + context.checkpoint_paths
    model = replace(model, conditioner=conditioner, ood=ood, checkpoints=checkpoints)
    if not model.history.steps:
        model = _fit_start(model, conditioner.compute_training_target(source_x, from_source))
    examples = _create_examples(
        model, _open_source(data, flow_seed), plan.batch_size, float(residual_scale), flow_seed
    )
    return model, examples


def _fit_start(model: Model, residuals: Tensor) -> Model:
    """Return `model` with the spectral start of the flow's variable, `residuals` (n, D).

    Its variance is at most 1: the start's heavy tails would magnify a wider Gaussian's.
    """
    residuals = residuals / residuals.std().clamp(min=1)
    fit = fit_spectrum(residuals, residuals[:, :0], (model.x.layout, (0,)))
    fit = fit.with_grid(model.x.grid).to(model.device)
    schedule = TimeSchedule.from_gaussian(fit, 1.0, 1)
    return replace(model, x_fit=fit, settings=replace(model.settings, x_schedule=schedule))


def _open_source(data: TrainingData, seed: int, deformation_sd: float = 0.0) -> PairSource:
    """Return a source of all training pairs, with fresh y if the operator can simulate it."""
    spaces = data.x, data.conditioner.space
    source = data.source.open_stream(spaces, data.excluded_pairs.groups, seed)
    source = source or MemorySource(data.training_pairs, seed)
    if data.operator_source is None:
        return source
    return data.operator_source.with_source(source, seed, deformation_sd)


def _create_examples(
    model: Model, source: PairSource, batch_size: int, residual_scale: float, seed: int
) -> Examples:
    """`residual_scale` is how much larger u is on new images than on the training images."""
    pair_count = ROUND_STEPS * batch_size // CONTEXT_REUSE_COUNT

    @lru_cache(maxsize=1)
    def encode_round(index: int) -> list[EncodedPairs]:
        rng = np.random.default_rng([seed, index])
        pairs = encode_for_model(model, source.get_batch(index, pair_count), rng)
        return [replace(pairs, x=residual_scale * pairs.x)]

    return lambda step: encode_round(step // ROUND_STEPS)
