"""The checkpoints of `fit`, and the ids of its jobs. Ranks cooperate only under one id."""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from twistflow import __version__
from twistflow.conditioning.conditioner import Conditioner
from twistflow.data.global_random import seed_global_generator
from twistflow.devices import create_generator, disable_tf32
from twistflow.io.resuming import compute_fingerprint
from twistflow.posterior.model import Model
from twistflow.reporter import Reporter
from twistflow.storage import schema
from twistflow.storage.state import Decision
from twistflow.training.checkpoint import Checkpoint
from twistflow.training.loop import TrainingContext
from twistflow.training.ranks import Ranks
from twistflow.workflows.flow_training.build import FlowSetup
from twistflow.workflows.flow_training.examples import encode_for_model
from twistflow.workflows.flow_training.planning import choose_architecture, choose_plan
from twistflow.workflows.options import FitOptions
from twistflow.workflows.training_data import TrainingData

CHECKPOINT_PATTERN = "?" * 16 + ".checkpoint"


class ConditionerCheckpoint:
    """The selected conditioner, so that a resumed run neither fits nor selects it again.

    Args:
        rng: `fit`'s generator. Its state is saved with the conditioner, and restored with it.
    """

    def __init__(self, data: TrainingData, options: FitOptions, rng: np.random.Generator) -> None:
        self._rng, self._reporter, self._file = rng, options.reporter, None
        if (directory := options.config.checkpoints) is not None:
            path = Path(directory, f"{compute_job_id(data, options)}.conditioner")
            self._file = Checkpoint(path, Ranks())  # each rank fits its own, before they join

    def load(self) -> tuple[Conditioner, tuple[Decision, ...]] | None:
        """Return the conditioner and the decisions that selected it, or None if none is saved."""
        if self._file is None or not self._file.path.exists():
            return None
        groups, record = self._file.load()
        self._reporter.log("Loaded the likelihood and the start from a checkpoint.")
        self._rng.bit_generator.state = record["generator"]
        return schema.unpack(record["selection"], groups["tensors"])

    def save(self, setup: FlowSetup) -> FlowSetup:
        """Save the conditioner if it was fitted. Return `setup`, with the file in its model."""
        model, tensors = setup.model, dict[str, Tensor]()
        if self._file is None or model.conditioner.likelihood is None:
            return setup
        selection = schema.pack((model.conditioner, model.history.decisions), "", tensors)
        record = {"selection": selection, "generator": self._rng.bit_generator.state}
        self._file.save(({"tensors": tensors}, record))
        return replace(setup, model=replace(model, checkpoints=(self._file.path,)))


def create_training_context(
    setup: FlowSetup,
    options: FitOptions,
    elapsed_seconds: float,
    progress: bool,
    is_first_member: bool,
) -> TrainingContext:
    """Join the ranks that have the same job, and name the checkpoint after that job."""
    if not options.needs_run_id:
        return TrainingContext(options.reporter)
    run_id, directory = compute_run_id(setup, options), options.config.checkpoints
    launched, reporter = options.ranks, options.reporter
    ranks = launched.join_process_group(f"{run_id} {directory}", options.device, elapsed_seconds)
    if ranks.count > 1:
        reporter.log(f"Training across {ranks.count} ranks.")
    elif launched.count > 1:
        reporter = Reporter(progress)
        reporter.log(f"Rank {launched.index} trains alone: not all ranks have the same job.")
    if directory is None:
        return TrainingContext(reporter, ranks)

    plan = choose_plan(
        setup.model.x, setup.model.conditioner, setup.data.pair_count, options, ranks.count
    )
    path = Path(directory) / f"{compute_fingerprint(run_id, plan.identity)}.checkpoint"
    # A later member of an ensemble would find the checkpoints of the earlier ones.
    if is_first_member and not path.exists() and any(path.parent.glob(CHECKPOINT_PATTERN)):
        reporter.log(
            f"{directory} holds a checkpoint from other data or settings. It is kept, and not "
            "resumed."
        )
    return TrainingContext(reporter, ranks, path)


def compute_job_id(data: TrainingData, options: FitOptions) -> str:
    """Return a fingerprint of the pairs and the options: all that selects a conditioner.

    Fitted values stay out, since another processor would round them otherwise. The user's operator
    enters by the first digits of what it computes.
    """
    config, conditioner = options.config, data.conditioner
    arrays = [data.training_pairs.x, data.training_pairs.y]
    arrays += [data.validation_pairs.x, data.validation_pairs.y]
    description = {
        "version": __version__,
        "checksum": data.source.checksum,
        "spaces": (data.x, conditioner.space, data.x.limits.tolist()),
        "conditioner": (conditioner.describe(), config.summarise),
        "operator": (data.misfit and f"{data.misfit.signature:.5g}", options.noise),
        "architecture": choose_architecture(data.x, conditioner, options),
        "method": (options.method.name, options.latent_scale),
        "options": (options.standardize, options.seed, options.max_seconds, options.step_scale),
        "plan": choose_plan(data.x, conditioner, data.pair_count, options).identity,
    }
    return compute_fingerprint(*arrays, description)


def compute_run_id(setup: FlowSetup, options: FitOptions) -> str:
    """Return a fingerprint of the job and of the model before training.

    The user's network or encoder enters by the first digits of what it computes.
    """
    model, data, config, arrays = setup.model, setup.data, options.config, []
    if options.initial_model is not None:
        arrays = [weight.detach().cpu().numpy() for weight in model.network.parameters()]
    description: dict[str, object] = {
        "job": compute_job_id(data, options),
        "network": (model.settings.architecture, model.network),
    }
    if (module := config.network if config.encoder is None else config.encoder) is not None:
        signature = _compute_module_signature(module, module is config.encoder, data, model)
        description["module"] = f"{signature:.4g}"
    if options.max_seconds is not None and not model.conditioner.has_training_stage:
        # The clock may have cut the earlier stages short, and other fits need other weights.
        pairs = encode_for_model(model, data.validation_pairs[:2], np.random.default_rng(0))
        prediction = model.x_fit.predict(pairs.y[:, : model.conditioner.linear_size])
        description["fits"] = f"{float(pairs.x.norm()):.4g} {float(prediction.norm()):.4g}"
    return compute_fingerprint(*arrays, description)


@torch.no_grad()
@disable_tf32()
def _compute_module_signature(
    module: nn.Module, is_encoder: bool, data: TrainingData, model: Model
) -> float:
    """Return a weighted norm of its output, with fixed values for its trainable weights.

    Those often start at random, and a script that is run again must still resume.
    """
    pairs = encode_for_model(model, data.validation_pairs[:2], np.random.default_rng(0))
    x, y = pairs.x.unflatten(1, model.x.layout), pairs.y.unflatten(1, model.y.layout)
    inputs = (y,) if is_encoder else (x, y, x.new_tensor([0.3, 0.8]), x.new_tensor([0.6, 0.1]))
    module, generator = copy.deepcopy(module).to(x).eval(), create_generator(0)
    with seed_global_generator(0, x.device):
        module(*inputs)  # a lazy module has no weights until then
        for weight in module.parameters():
            if weight.requires_grad:
                fan_in = weight.shape[1:].numel()
                weight.copy_(torch.randn(weight.shape, generator=generator) / fan_in**0.5)
        result = module(*inputs)
    outputs = [result] if isinstance(result, Tensor) else result
    values = torch.cat([output.flatten() for output in outputs]).cpu().double()
    return float((values * torch.linspace(1, 2, len(values))).norm() + values.sum() / len(values))
