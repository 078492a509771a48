"""Training a flow from its present weights, and keeping what the validation pairs support."""

import copy
import math
import time
from dataclasses import replace

import numpy as np

from twistflow.data.pairs import Pairs
from twistflow.devices import has_fast_bfloat16
from twistflow.errors import DivergedError
from twistflow.nn.network import VelocityNetwork
from twistflow.posterior.model import Model
from twistflow.reporter import Reporter
from twistflow.storage.state import History
from twistflow.training.config import Plan
from twistflow.training.deadline import Deadline
from twistflow.training.loop import TrainingContext, TrainingResult, train_module
from twistflow.training.snapshots import Snapshot, SnapshotTracker
from twistflow.workflows.flow_training.examples import Examples, encode_for_model
from twistflow.workflows.flow_training.loader import BatchLoader
from twistflow.workflows.flow_training.objectives import (
    FlowMatchingObjective,
    count_validation_examples,
)
from twistflow.workflows.flow_training.scoring import choose_draw_count, choose_scored_pair_count
from twistflow.workflows.flow_training.selection import SamplerSelector

TRAINING_TIME_FRACTION = 0.85  # of `plan.max_seconds`; selecting the sampler has the rest
PASSES_PER_EXAMPLE = 3  # a training example costs about this many forward passes
SOLVES_PER_SELECTION = 3  # of all scored draws
MIN_SCORED_PAIR_COUNT = 4


def train_flow(
    model: Model,
    examples: Examples,
    validation_pairs: Pairs,
    plan: Plan,
    seed: int,
    context: TrainingContext,
    *,
    selects_sampler: bool = True,
    label: str = "Training",
) -> Model:
    """Return a trained copy of `model`, which may be trained again.

    `plan.max_seconds` includes the selection of the sampler's settings.
    """
    start_time, deadline = time.monotonic(), Deadline.from_seconds(plan.max_seconds)
    pair_size = model.x.size + model.conditioner.size
    used_pairs = validation_pairs[: count_validation_examples(pair_size, plan)]
    with context.reporter.show_progress("Encoding the validation pairs"):
        encoded = encode_for_model(model, used_pairs, np.random.default_rng(seed))
        objective = FlowMatchingObjective(model.method, encoded, plan)
    result = train_module(
        _prepare_network(model, plan),
        objective.compute_loss,
        BatchLoader(examples, model.method, pair_size, plan, seed),
        objective.compute_validation_losses,
        replace(plan, max_seconds=TRAINING_TIME_FRACTION * deadline.remaining_seconds),
        context,
        label=label,
        get_submodules=model.method.get_independent_modules,
    )
    if selects_sampler and result.timed_out and result.step_count < plan.steps / 2:
        context.reporter.log(
            f"max_seconds allowed only {result.step_count:,} of {plan.steps:,} steps. The "
            "posterior may be too wide, even if check finds it calibrated."
        )
    result.module.autocasts &= model.settings.bfloat16
    snapshot = _load_selected_snapshots(model, result, plan)
    model, selected_step = replace(model, network=result.module), snapshot.step

    if selects_sampler and model.method.tuned and model.x.varies.any() and not result.diverged:
        step_seconds = (
            (time.monotonic() - start_time) / result.step_count if result.step_count else 0
        )
        pair_count = _choose_pair_count(model, step_seconds / plan.batch_size, deadline)
        model, selected_step = _select_sampler(
            model,
            result.trackers[0],
            snapshot,
            validation_pairs,
            pair_count,
            deadline,
            context.reporter,
        )
    model = replace(model, history=_extend_history(model.history, result, selected_step))
    if result.diverged:
        raise DivergedError(
            f"The loss diverged by step {model.history.steps:,}. Lower the learning rate, or leave "
            f"standardize on. The last good weights, of step {model.history.selected_step:,}, "
            "are kept.",
            model,
        )
    return replace(model, checkpoints=model.checkpoints + context.checkpoint_paths)


def _prepare_network(model: Model, plan: Plan) -> VelocityNetwork:
    network = copy.deepcopy(model.network)
    if not any(parameter.requires_grad for parameter in network.parameters()):
        network.requires_grad_()  # a trained model is frozen
    network.autocasts = plan.bfloat16 and has_fast_bfloat16(model.device)
    return network


def _load_selected_snapshots(
    model: Model, result: TrainingResult[VelocityNetwork], plan: Plan
) -> Snapshot:
    """Give each branch of the trained network its own weights, and return the snapshot of x's."""
    settings, selected = model.settings, []
    # An untrained network that truncates would cut off the preconditioner's Gaussian twice, as the
    # pairs that it was fitted to were cut off already.
    is_truncated = settings.architecture.x.truncated, False
    for tracker, truncates in zip(result.trackers, is_truncated, strict=False):
        snapshot = tracker.snapshots["latest"]
        if plan.selects_snapshot:
            was_a_model = model.history.steps > 0 or (settings.preconditioned and not truncates)
            snapshot = tracker.select_snapshot(includes_first=was_a_model)
        tracker.module.load_state_dict(snapshot.weights)
        selected.append(snapshot)
    return selected[0]


def _choose_pair_count(model: Model, example_seconds: float, deadline: Deadline) -> int:
    """Return how many validation pairs there is time to score, from the speed of training."""
    usual_count = choose_scored_pair_count(model)
    passes = SOLVES_PER_SELECTION * choose_draw_count(model) * model.settings.sampling.solver.steps
    pair_seconds = passes * example_seconds / PASSES_PER_EXAMPLE
    if usual_count * pair_seconds <= deadline.remaining_seconds:
        return usual_count
    return max(math.floor(deadline.remaining_seconds / pair_seconds), MIN_SCORED_PAIR_COUNT)


def _select_sampler(
    model: Model,
    tracker: SnapshotTracker,
    preferred: Snapshot,
    validation_pairs: Pairs,
    pair_count: int,
    deadline: Deadline,
    reporter: Reporter,
) -> tuple[Model, int]:
    """Return the model with its sampler's settings, and the step whose weights it now has."""
    snapshots = [preferred, tracker.snapshots["best"], tracker.snapshots["latest"]]
    with reporter.show_progress("Selecting the sampler") as update:
        selector = SamplerSelector(
            model, tracker.module, snapshots, validation_pairs, pair_count, deadline, update
        )
        selected = selector.select()
    history = replace(
        model.history,
        decisions=(*model.history.decisions, *selector.decisions),
        coverage=float(selector.score(selected).coverage.mean()),
        roughness=selector.score(selected).roughness,
    )
    settings = replace(model.settings, sampling=selected.sampling)
    return replace(model, settings=settings, history=history), selected.step


def _extend_history(
    history: History, result: TrainingResult[VelocityNetwork], selected_step: int
) -> History:
    """Steps count on from those that the model had already trained."""
    offset = history.steps
    new_rows = tuple((offset + step, *losses) for step, *losses in result.loss_curve)
    return replace(
        history,
        steps=offset + result.step_count,
        selected_step=offset + selected_step if selected_step else history.selected_step,
        loss_curve=history.loss_curve + new_rows if offset else new_rows,
    )
