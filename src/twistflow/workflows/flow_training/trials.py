"""Choosing among conditioners, by training the flow of each for a short time."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from twistflow.chunks import make_chunks
from twistflow.data.pairs import Pairs
from twistflow.errors import DivergedError
from twistflow.posterior.model import Model
from twistflow.stats.selection import select_model
from twistflow.training.config import Plan
from twistflow.training.deadline import Deadline
from twistflow.training.loop import TrainingContext
from twistflow.workflows.flow_training.build import FlowSetup
from twistflow.workflows.flow_training.selection import record_decision
from twistflow.workflows.flow_training.train import train_flow
from twistflow.workflows.options import FitOptions

TRIAL_STEP_FRACTION, SHORT_TRIAL_STEP_FRACTION, MAX_SHORT_TRIAL_STEPS = 0.12, 0.2, 200
TRIAL_TRAINING_FRACTION = 0.7  # of each candidate's time; scoring it has the rest
MIN_SCORED_PAIR_COUNT, MAX_SCORED_PAIR_COUNT = 128, 1000
MAX_SCORED_VALUES = 4000  # of x: the exact divergence takes a backward pass for each
MAX_PAIR_REGRET = 10.0  # nats; one outlier would otherwise inflate the paired test's variance
MIN_GAIN = 0.1  # nats a pair; a short run favours the conditioner that leaves less to learn


def select_flow(
    setups: list[FlowSetup], plans: list[Plan], options: FitOptions, deadline: Deadline
) -> FlowSetup:
    """Return the setup whose flow has the best validation log density, still untrained.

    `setups` are simplest first. The scores go into the history of the one that is returned.
    """
    if len(setups) == 1:
        return setups[0]
    pairs = min((setup.data.validation_pairs for setup in setups), key=len)
    step_count = _count_trial_steps(max(plan.steps for plan in plans), options)
    losses = []
    for index, (setup, plan) in enumerate(zip(setups, plans, strict=True)):
        time_fraction = TRIAL_TRAINING_FRACTION / (len(setups) - index)
        plan = replace(
            plan,
            steps=step_count,
            max_seconds=time_fraction * deadline.remaining_seconds,
        )
        label = f"Candidate {index + 1} of {len(setups)}"
        losses.append(evaluate_flow(setup, pairs, plan, options, label))
    stacked = torch.stack(losses).nan_to_num(math.inf, math.inf, math.inf)
    best = stacked.amin(dim=0)
    is_scored = best.isfinite()
    capped = stacked.minimum(best + MAX_PAIR_REGRET)[:, is_scored]
    groups = pairs.groups[: len(best)][is_scored.numpy()]
    result = select_model(capped, lambda row: row, groups=groups, tolerance=MIN_GAIN)

    labels = ["; ".join(setup.model.conditioner.describe()) or "y itself" for setup in setups]
    setup = setups[result.index]
    decision = record_decision("conditioner", labels, result)
    return setup.with_history(replace(setup.model.history, decisions=(decision,)))


def _count_trial_steps(full_count: int, options: FitOptions) -> int:
    """Return the steps of every candidate's trial. A very short one would favour any start."""
    short_count = min(SHORT_TRIAL_STEP_FRACTION * full_count, MAX_SHORT_TRIAL_STEPS)
    count = max(TRIAL_STEP_FRACTION * full_count, short_count)
    return math.ceil(count * (options.step_scale if options.steps is None else 1))


def evaluate_flow(
    setup: FlowSetup, pairs: Pairs, plan: Plan, options: FitOptions, label: str
) -> Tensor:
    """Train a copy of the flow by `plan`, and return −log p(x | y) of each validation pair, (n,).

    The density is joint, and in the model units of x. It is infinite if the flow diverges.
    """
    count = min(
        max(MAX_SCORED_VALUES // setup.model.x.size, MIN_SCORED_PAIR_COUNT), MAX_SCORED_PAIR_COUNT
    )
    context = TrainingContext(options.reporter)
    try:
        model = train_flow(
            setup.model,
            setup.examples,
            pairs,
            plan,
            options.seed,
            context,
            selects_sampler=False,
            label=label,
        )
        with options.reporter.show_progress(f"{label}, scoring"):
            return -_compute_log_densities(model, pairs[:count])
    except DivergedError:
        return torch.full((len(pairs[:count]),), math.inf)


def _compute_log_densities(model: Model, pairs: Pairs) -> Tensor:
    flow, size = model.build_flow(), model.x.size
    x = model.x.encode_for_training(pairs.x, np.random.default_rng(0))
    context, probes = model.conditioner.compute_context(pairs.y), torch.eye(size)[:, None]
    chunks = make_chunks(len(x), size * model.settings.architecture.x.width, model.device)
    return torch.cat([flow.log_prob(x[rows], context[rows], probes) for rows in chunks]).float()
