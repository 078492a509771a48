"""`fit`: from pairs to a model.

The stages, in order: `load_training_data`, `fit_conditioners`, `build_flow`, `select_flow` and
`train_flow`. `Model.save` then writes the result.
"""

import copy
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from twistflow.data.simulator_source import SimulatorSource
from twistflow.devices import with_standard_defaults
from twistflow.errors import require_choice
from twistflow.flow.methods import METHODS
from twistflow.operators.noise import SimulatedNoise, parse_noise
from twistflow.posterior.model import Model
from twistflow.reporter import Reporter
from twistflow.spaces.groups import find_effect_parts
from twistflow.storage.state import History
from twistflow.training.deadline import Budget, Deadline
from twistflow.training.loop import TrainingContext
from twistflow.training.ranks import Ranks
from twistflow.workflows.checkpoints import ConditionerCheckpoint, create_training_context
from twistflow.workflows.conditioner_stage import run_conditioner_stage
from twistflow.workflows.conditioners import fit_conditioners
from twistflow.workflows.config import Config
from twistflow.workflows.flow_training.build import (
    FlowSetup,
    attach_ood_detector,
    build_flow,
    rebuild_flow,
)
from twistflow.workflows.flow_training.planning import choose_plan
from twistflow.workflows.flow_training.stream import PairStream
from twistflow.workflows.flow_training.train import train_flow
from twistflow.workflows.flow_training.trials import select_flow
from twistflow.workflows.hierarchy.fit import fit_hierarchical_model
from twistflow.workflows.initial_model import inherit_options
from twistflow.workflows.inputs import load_training_data
from twistflow.workflows.joint import find_field_part, fit_joint_model
from twistflow.workflows.options import FitOptions
from twistflow.workflows.training_data import TrainingData

# Each stage's fraction of the time that is left when it starts. Training uses the remainder.
CONDITIONER_TIME_FRACTION, ENCODING_TIME_FRACTION, TRIAL_TIME_FRACTION = 0.4, 0.25, 0.3
MIN_ACCEPTABLE_COVERAGE = 0.8
MAX_ROUGHNESS_ERROR = 0.1


@with_standard_defaults
def fit(
    x: Any,
    y: Any = None,
    *,
    method: str = "auto",
    latent_scale: float = 1.0,
    standardize: bool = True,
    bounds: Any = None,
    operator: Any = None,
    noise: Any = None,
    validation: tuple[Any, Any] | None = None,
    groups: Any = None,
    steps: int | None = None,
    max_seconds: float | None = None,
    ensemble: int = 1,
    initial_model: Model | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool = True,
    config: Config | None = None,
) -> Model:
    """Learn p(x | y) from pairs of unknowns x (N, *x_shape) and observations y (N, *y_shape).

    x and y may be arrays, tensors, tables or dicts. Large memmap, h5py and zarr arrays are
    streamed. x may instead be a simulator, which generates new pairs throughout training. With
    `operator` and `noise`, y may be omitted, and is then simulated from x during training.

    Args:
        method: "auto" trains for every twist from 0 (the unbiased posterior) to 1. "twist" is the
            paper's flow, and "conditional" is the paper's baseline.
        latent_scale: The sd of the latent z_y, the paper's σ_y. It is not the measurement noise.
        standardize: Whether to centre and scale each variable, and compress heavy tails.
        bounds: (low, high) for all of x, a (low, high) for each variable, or a dict of them by
            name. Either side may be infinite. Bounds that are not given are inferred from x.
        operator: A callable from a batch of x to a batch of noiseless y. If y is a dict, it takes
            the parts that hold each scan's settings by name, and predicts the other parts.
        noise: The noise on the operator's output: a Gaussian's sd, which is 0 for no noise; an
            array with an sd for each entry; the name of the part of y that holds each scan's sd;
            "poisson"; a `PoissonGaussian`; or a function that adds noise to a batch. It defaults
            to a deepinv operator's noise model.
        validation: A validation set (x, y). By default, a random subset of the pairs is held out.
        groups: A label for each pair. Pairs with the same label are never divided between training
            and validation. By default, pairs with equal x share a label, unless x is discrete.
        steps: The exact number of training steps. It disables early stopping.
        max_seconds: A time limit for the whole call. Results are then not reproducible.
        ensemble: The number of models to train from different seeds. Draws are from their mixture.
        initial_model: A model to fine-tune, on the same pairs or on more from the same prior. The
            result keeps its transforms and its summaries of y. `initial_model` is not modified.
        seed: The seed of all random choices, including a simulator's.
        device: "cpu", "cuda" or "cuda:N". It defaults to the device of `initial_model`, or else
            to CUDA if that is available.
        progress: Whether to show progress bars and log messages.
        config: The less common settings.
    """
    require_choice("method", method, METHODS)
    if device is None and isinstance(initial_model, Model):
        device = initial_model.device
    ranks, device = Ranks.from_environment(device)
    options = FitOptions(
        method=METHODS[method],
        device=device,
        config=config or Config(),
        latent_scale=latent_scale,
        standardize=standardize,
        bounds=bounds,
        operator=operator,
        noise=parse_noise(noise, operator),
        steps=steps,
        max_seconds=max_seconds,
        ensemble=ensemble,
        seed=seed,
        initial_model=initial_model,
        ranks=ranks,
        reporter=Reporter(progress and ranks.is_leader),
    )
    fit_factor = partial(_fit_model, progress=progress)
    if find_effect_parts(options.config.x_axes):
        return fit_hierarchical_model(fit_factor, (x, y), validation, groups, options)
    if field_name := find_field_part(x, options.config):
        return fit_joint_model(fit_factor, field_name, (x, y), validation, groups, options)
    return _fit_model(x, y, validation, groups, options, progress)


def _fit_model(
    x: Any, y: Any, validation: Any, groups: Any, options: FitOptions, progress: bool
) -> Model:
    start_time = time.monotonic()
    if options.initial_model is not None:
        options = inherit_options(options)
    deadline, rng = Deadline.from_seconds(options.max_seconds), np.random.default_rng(options.seed)

    data, history = load_training_data(x, y, validation, groups, options, rng)
    if isinstance(options.noise, SimulatedNoise) and data.physics is not None:
        options = replace(options, noise=data.physics.noise_spec)  # with its fitted variance
    members = []
    with torch.inference_mode(False), torch.enable_grad():
        for index in range(options.ensemble):
            member_options = options.select_member(index)
            member_deadline = deadline.take_fraction(1 / (options.ensemble - index))
            setup = _prepare_flow(data, history, member_options, member_deadline, rng)
            context = create_training_context(
                setup, member_options, time.monotonic() - start_time, progress, index == 0
            )
            members.append(_train_member(setup, member_options, member_deadline, context))
    model = _record_simulations(replace(members[0], others=tuple(members[1:])), data)
    options.reporter.log(describe_choices(model, time.monotonic() - start_time))
    return model


def _prepare_flow(
    data: TrainingData,
    history: History,
    options: FitOptions,
    deadline: Deadline,
    rng: np.random.Generator,
) -> FlowSetup:
    """Return the flow to train: the initial model's, or a new one for the best conditioner."""
    if (model := options.initial_model) is not None:
        plan = choose_plan(data.x, model.conditioner, data.pair_count, options)
        time_limit = options.allocate_time(deadline, ENCODING_TIME_FRACTION)
        setup = rebuild_flow(model, data, options, plan, time_limit, rng)
        return setup.with_history(history.continue_from(model.history))

    network_seed = int(rng.integers(2**63))
    checkpoint = ConditionerCheckpoint(data, options, rng)
    if saved := checkpoint.load():
        conditioners, history = [saved[0]], replace(history, decisions=saved[1])
    else:
        time_limit = options.allocate_time(deadline, CONDITIONER_TIME_FRACTION)
        conditioners = fit_conditioners(data, options, time_limit, rng)
    setups, plans = [], []
    for conditioner in conditioners:
        plan = choose_plan(data.x, conditioner, data.pair_count, options)
        time_limit = options.allocate_time(deadline, ENCODING_TIME_FRACTION)
        # With a copy of `rng`, a flow does not depend on the other candidates.
        candidate_data, own_rng = replace(data, conditioner=conditioner), copy.deepcopy(rng)
        setup = build_flow(candidate_data, options, plan, network_seed, time_limit, own_rng)
        setups.append(setup.with_history(history))
        plans.append(plan)
    time_limit = options.allocate_time(deadline, TRIAL_TIME_FRACTION)
    setup = select_flow(setups, plans, options, time_limit)
    budget = Budget(options.step_scale, options.allocate_time(deadline, 1), options.reporter)
    return checkpoint.save(attach_ood_detector(setup, budget))


def _train_member(
    setup: FlowSetup, options: FitOptions, deadline: Deadline, context: TrainingContext
) -> Model:
    model, data, seed = setup.model, setup.data, options.seed
    plan = choose_plan(model.x, model.conditioner, data.pair_count, options, context.ranks.count)
    plan = replace(plan, max_seconds=deadline.remaining_seconds)
    if model.conditioner.has_training_stage:
        model, examples = run_conditioner_stage(model, data, plan, seed, context)
        plan = replace(plan, max_seconds=deadline.remaining_seconds)
        return train_flow(model, examples, data.validation_pairs, plan, seed, context)
    with PairStream(data.source, setup.examples, model, data.excluded_pairs.groups, plan) as stream:
        return train_flow(model, stream, data.validation_pairs, plan, seed, context)


def _record_simulations(model: Model, data: TrainingData) -> Model:
    """Return `model` with a simulator's pair counts, which are known only after training."""
    simulator = data.source.reader
    if not isinstance(simulator, SimulatorSource):
        return model
    simulator.report()
    pair_count = simulator.attempted_count - simulator.failed_count - len(data.excluded_pairs)
    history = replace(model.history, pair_count=pair_count, dropped_count=simulator.failed_count)
    return replace(model, history=history)


def describe_choices(model: Model, seconds: float) -> str:
    """Return the line that `fit` logs at its end."""
    history, sampling = model.history, model.settings.sampling
    weights = f"the weights of step {history.selected_step:,}"
    if history.selected_step == 0 and model.settings.preconditioned:
        weights = "the Gaussian start alone, which the network did not improve on"
    choices = [
        *model.conditioner.describe(),
        weights,
        f"twist {sampling.twist:g}",
        f"{sampling.solver.steps} {sampling.solver.name} steps",
    ]
    if sampling.guidance:
        choices.append(f"guidance {sampling.guidance:g}")
    if sampling.inflation != 1:
        choices.append(f"draws widened by {sampling.inflation:g}")
    if model.settings.misfit is not None:
        reason = "" if model.supports_consistency else " (it needs one linear operator)"
        choices.append(f"consistency {'on' if sampling.consistent else 'off'}{reason}")
    line = (
        f"Trained {history.steps:,} steps in {seconds:.0f} s on {model.device}. Chose "
        f"{'; '.join(choices)}."
    )
    if history.coverage is not None:
        line += f" Held-out 90% coverage: {history.coverage:.2f}."
        if history.coverage < MIN_ACCEPTABLE_COVERAGE:
            line += " That is overconfident: train on more varied pairs."
    if history.roughness is not None:
        ratio, error = history.roughness
        line += f" Roughness: {ratio:.2f} times the truth's."
        if abs(ratio - 1) > MAX_ROUGHNESS_ERROR:
            verb = "are" if abs(ratio - 1) > 2 * error else "may be"
            line += (
                f" The draws {verb} too {'rough' if ratio > 1 else 'smooth'}, which makes "
                "intervals on areas, peaks and edges unreliable: train for longer, and run check."
            )
    return line
