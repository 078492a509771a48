"""Choosing the conditioner of a field that has no known operator."""

from dataclasses import replace

import torch

from twistflow.conditioning.conditioner import Conditioner, TrainingStage
from twistflow.conditioning.direct import DirectConditioner
from twistflow.data.sources import MemorySource
from twistflow.flow.spectral import fit_spectrum
from twistflow.spaces.field import Field
from twistflow.stats.selection import select_model
from twistflow.training.deadline import Deadline
from twistflow.training.loop import TrainingContext
from twistflow.workflows.flow_training.planning import choose_plan
from twistflow.workflows.options import FitOptions
from twistflow.workflows.training_data import TrainingData

MAX_SAMPLE_VALUES, MIN_SAMPLE_COUNT = 2**25, 64
MAX_LINEAR_ERROR = 0.5  # the fraction of x's variance that a Wiener filter may leave
TRIAL_STEPS, TRIAL_TIME_FRACTION = 200, 0.25
MIN_GAIN = 0.1  # of the estimator over the Wiener filter, as a fraction of the squared error


def select_field_conditioner(
    data: TrainingData, options: FitOptions, deadline: Deadline
) -> Conditioner:
    """Return a briefly trained `DirectConditioner` if a Wiener filter fails where that does not.

    A flow learns a nonlinear mean slowly, since y matters only at its highest noise levels.
    Otherwise this returns `data.conditioner`, which keeps y itself and so every twist.
    """
    plain, x_space, y_space = data.conditioner, data.x, data.conditioner.space
    step_count = TRIAL_STEPS if options.steps is None else min(options.steps // 2, TRIAL_STEPS)
    if not (isinstance(x_space, Field) and isinstance(y_space, Field)):
        return plain
    if data.physics or not (options.allows_summaries and x_space.grid == y_space.grid):
        return plain

    count = max(MAX_SAMPLE_VALUES // (x_space.size + y_space.size), MIN_SAMPLE_COUNT)
    training, validation = data.training_pairs[:count], data.validation_pairs[:count]
    with options.reporter.show_progress("Fitting a Wiener filter"):
        x, y = x_space.encode(training.x), y_space.encode(training.y)
        validation_x, validation_y = x_space.encode(validation.x), y_space.encode(validation.y)
        wiener = fit_spectrum(x, y, (x_space.layout, y_space.layout))
        linear_errors = (wiener.predict(validation_y) - validation_x).square().mean(dim=1)
    prior_error = (validation_x - x.mean(dim=0)).square().mean()
    if not step_count or linear_errors.mean() <= MAX_LINEAR_ERROR * prior_error:
        return plain

    direct = DirectConditioner.create((x_space, y_space), x, y, options.device, options.seed)
    plan = replace(
        choose_plan(x_space, direct, data.pair_count, options),
        steps=step_count,
        max_seconds=TRIAL_TIME_FRACTION * deadline.remaining_seconds,
    )
    source, context = (
        MemorySource(data.training_pairs, options.seed),
        TrainingContext(options.reporter),
    )
    direct = direct.train(TrainingStage(source, training, validation, plan, context, options.seed))
    with torch.no_grad():
        errors = direct.compute_squared_errors(validation, direct.network).cpu()
    result = select_model(
        [linear_errors, errors],
        lambda losses: losses,
        groups=validation.groups,
        tolerance=MIN_GAIN * float(linear_errors.mean()),
    )
    return direct if result.index else plain
