"""From `TrainingData` to a flow that is ready to train, and the examples that it learns from."""

import copy
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import make_slices
from twistflow.data.global_random import seed_global_generator
from twistflow.data.pairs import Pairs
from twistflow.errors import InputError
from twistflow.flow.batches import EncodedPairs
from twistflow.flow.gaussian import LinearGaussian
from twistflow.flow.sampler_config import SamplerConfig
from twistflow.flow.schedule import TimeSchedule
from twistflow.flow.solvers import Solver
from twistflow.nn.architecture import Architecture
from twistflow.nn.network import VelocityNetwork
from twistflow.posterior.model import Model
from twistflow.stats.ensemble import compute_standard_error
from twistflow.stats.ood import MAX_ROW_COUNT, OODDetector
from twistflow.stats.principal_axes import MAX_FULL_RANK_SIZE
from twistflow.storage.state import History, Settings
from twistflow.training.config import Plan
from twistflow.training.deadline import Budget, Deadline
from twistflow.workflows.flow_training.examples import (
    Examples,
    create_examples,
    create_operator_examples,
    encode_pairs,
)
from twistflow.workflows.flow_training.planning import choose_architecture, create_recipes
from twistflow.workflows.linear_fits import Fits, LinearFits
from twistflow.workflows.options import FitOptions
from twistflow.workflows.training_data import TrainingData

MIN_ENCODED_PAIR_COUNT, MAX_ENCODED_PAIR_COUNT = 3000, 100_000  # where contexts are costly
MIN_VALIDATION_PAIR_COUNT = 128
ENCODING_CHUNK_SIZE = 1024  # pairs between two checks of the deadline
MAX_OOD_VALUES = 2**25
PAPER_SOLVER_STEPS = 25


@dataclass(frozen=True)
class FlowSetup:
    """A model that is ready to train, with its data and the examples of the pairs in memory.

    `encoded` is kept until `attach_ood_detector`, which only the selected candidate needs.
    """

    model: Model
    data: TrainingData
    examples: Examples
    encoded: "_EncodedData | None" = None

    def with_history(self, history: History) -> "FlowSetup":
        return replace(self, model=replace(self.model, history=history))


@dataclass(frozen=True)
class _EncodedData:
    """Training `pairs` as the flow's variable `x` and its features `y`, with their linear fits."""

    pairs: Pairs
    x: Tensor
    y: Tensor
    validation_y: Tensor
    fits: LinearFits
    x_fits: Fits
    y_fits: Fits | None


def build_flow(
    data: TrainingData,
    options: FitOptions,
    plan: Plan,
    network_seed: int,
    deadline: Deadline,
    rng: np.random.Generator,
) -> FlowSetup:
    """Return the untrained flow for `data.conditioner`.

    Unless y is its own context, only the pairs that are encoded by `deadline` are used.
    """
    data = _limit_validation_pairs(data)
    x_space, conditioner = data.x, data.conditioner
    _validate_conditioner(data, options)
    settings = _create_settings(data, options, plan)
    ood = OODDetector(*(torch.empty(0) for _ in range(5)))
    if conditioner.has_training_stage:
        # The start, the examples and the OOD detector come from that stage.
        standard = LinearGaussian.create_standard(x_space.size).to(options.device)
        network = _build_network(settings, data, options, network_seed)
        model = Model(x_space, conditioner, settings, network, standard, None, ood, data.physics)
        return FlowSetup(model, data, lambda _: [])

    if options.has_user_modules:
        options, architecture = _probe_user_modules(settings.architecture, data, options)
        settings = replace(settings, architecture=architecture)
    encoded = _encode_data(data, options, settings, plan, deadline, rng)
    x_fit, y_fit = encoded.x_fits.full, encoded.y_fits.full if encoded.y_fits else None
    x_recipe, y_recipe = create_recipes(x_space, conditioner, options)
    if options.method.tuned:
        schedule = TimeSchedule.from_gaussian(x_fit, 1.0, x_recipe.schedule_power)
        settings = replace(settings, x_schedule=schedule)
    if y_fit is not None:
        schedule = TimeSchedule.from_gaussian(y_fit, settings.latent_scale, y_recipe.schedule_power)
        settings = replace(settings, y_schedule=schedule)
    network = _build_network(settings, data, options, network_seed)
    model = Model(x_space, conditioner, settings, network, x_fit, y_fit, ood, data.physics)
    examples = _create_training_examples(model, data, encoded, True, rng)
    return FlowSetup(model, data, examples, encoded)


def attach_ood_detector(setup: FlowSetup, budget: Budget) -> FlowSetup:
    """Return `setup` with a detector fitted to its encoded pairs, if it has any."""
    if (encoded := setup.encoded) is None:
        return setup
    conditioner = setup.model.conditioner
    pair_count = budget.limit_pairs(
        conditioner.size, budget.limit_size(MAX_ROW_COUNT), MAX_OOD_VALUES
    )
    with budget.reporter.show_progress("Fitting the out-of-distribution detector"):
        ood = OODDetector.fit(
            encoded.y[:pair_count, : conditioner.linear_size].cpu(),
            encoded.validation_y.cpu(),
            (encoded.pairs.groups, setup.data.validation_pairs.groups),
        )
    return replace(setup, model=replace(setup.model, ood=ood), encoded=None)


def rebuild_flow(
    model: Model,
    data: TrainingData,
    options: FitOptions,
    plan: Plan,
    deadline: Deadline,
    rng: np.random.Generator,
) -> FlowSetup:
    """Return a copy of a trained `model`, with its sampler's settings reset, to train on `data`."""
    data = _limit_validation_pairs(replace(data, conditioner=model.conditioner))
    defaults = _create_settings(data, options, plan)
    settings = replace(model.settings, sampling=defaults.sampling, bfloat16=defaults.bfloat16)
    if options.has_user_modules:
        options, _ = _probe_user_modules(defaults.architecture, data, options)
    # A new network has the trainable parameters that the user's modules declare.
    network = _build_network(settings, data, options, seed=0)
    try:
        network.load_state_dict(model.network.state_dict())
    except RuntimeError as error:
        raise InputError(
            f"Your network or encoder does not match that of initial_model. {error}"
        ) from error
    model = replace(model, settings=settings, network=network, checkpoints=(), others=())
    if model.conditioner.has_training_stage:
        return FlowSetup(model, data, lambda _: [])
    encoded = _encode_data(data, options, settings, plan, deadline, rng)
    seen = model.history.seen
    was_fitted = seen is None or seen.count_seen((model.x, model.y), data.training_pairs) > 0
    return FlowSetup(model, data, _create_training_examples(model, data, encoded, was_fitted, rng))


def estimate_residual_scale(u: Tensor, validation_u: Tensor) -> Tensor:
    """Return how much larger u is on new pairs than on those that the start was fitted to.

    Only the part beyond chance counts. Without it the flow would learn too narrow a residual.
    """
    sizes = validation_u.abs().mean(dim=1)
    return ((sizes.mean() - compute_standard_error(sizes)) / u.abs().mean()).clamp(1, 2)


def _validate_conditioner(data: TrainingData, options: FitOptions) -> None:
    y_space = data.conditioner.space
    if not data.conditioner.keeps_y:
        options.method.require_clean_y("A y with trials or missing entries")
    if (y_space.trial_width or y_space.is_masked_in_training) and options.has_user_modules:
        raise InputError("Your own network or encoder cannot take trials or missing entries.")


def _create_settings(data: TrainingData, options: FitOptions, plan: Plan) -> Settings:
    method, recipe = options.method, data.conditioner.create_recipe(data.x, options.device)
    solver = Solver("multistep", recipe.solver_steps if method.tuned else PAPER_SOLVER_STEPS)
    return Settings(
        method.name,
        float(options.latent_scale),
        choose_architecture(data.x, data.conditioner, options),
        SamplerConfig(method.twist, solver),
        options.is_preconditioned,
        noise=options.noise,
        misfit=data.misfit,
        bfloat16=plan.bfloat16 and recipe.samples_in_bfloat16,
    )


def _build_network(
    settings: Settings, data: TrainingData, options: FitOptions, seed: int
) -> VelocityNetwork:
    user_modules = copy.deepcopy((options.config.network, options.config.encoder))
    with seed_global_generator(seed, options.device):
        network = settings.build_network(data.x, data.conditioner, *user_modules)
    return network.to(options.device).to_channels_last()


@torch.no_grad()
def _probe_user_modules(
    architecture: Architecture, data: TrainingData, options: FitOptions
) -> tuple[FitOptions, Architecture]:
    """Run a copy of the user's module on two pairs.

    Returns:
        The options with that copy, and the architecture that suits what it returns.
    """
    method, config, rng = options.method, options.config, np.random.default_rng(0)
    network, encoder = copy.deepcopy((config.network, config.encoder))
    options = replace(options, config=replace(config, network=network, encoder=encoder))
    x, y = encode_pairs(data.x, data.conditioner, data.training_pairs[:2], rng, options.device)
    x, y = x.unflatten(1, data.x.layout), y.unflatten(1, data.conditioner.layout)
    module = network if encoder is None else encoder
    assert module is not None
    time = x.new_full((len(x),), 0.5)
    inputs = (x, y, time, time) if encoder is None else (y,)
    with seed_global_generator(options.seed, options.device):  # a lazy module initialises now
        output = module.to(x.device, x.dtype).eval()(*inputs)
    if encoder is not None:
        method.require_clean_y("Your own encoder")
        if output.ndim != 2:
            raise InputError(f"An encoder must return (n, k), not {tuple(output.shape)}.")
        return options, replace(architecture, own_summary=output.shape[1])
    size = architecture.x
    if isinstance(output, Tensor):
        method.require_clean_y("A network that returns u_x alone")
        return options, Architecture("custom", size, None)
    y_size = method.create_architecture(size, size, size, False).y
    return options, Architecture("custom", size, y_size)


def _limit_validation_pairs(data: TrainingData) -> TrainingData:
    """Several stages compute the validation pairs' contexts, so costly ones are kept few."""
    if (context_count := data.conditioner.max_context_count) is None:
        return data
    count = max(context_count // 12, MIN_VALIDATION_PAIR_COUNT)
    return replace(data, validation_pairs=data.validation_pairs[:count])


def _has_costly_contexts(data: TrainingData) -> bool:
    return data.conditioner.has_start or data.conditioner.copy_count > 1


def _encode_data(
    data: TrainingData,
    options: FitOptions,
    settings: Settings,
    plan: Plan,
    deadline: Deadline,
    rng: np.random.Generator,
) -> _EncodedData:
    x_space, conditioner, pairs = data.x, data.conditioner, data.training_pairs
    if _has_costly_contexts(data):
        used_count = max(plan.steps * plan.batch_size, MIN_ENCODED_PAIR_COUNT)
        count = min(
            len(pairs) * conditioner.copy_count,
            used_count,
            conditioner.max_context_count or MAX_ENCODED_PAIR_COUNT,
        )
        pairs = pairs[np.arange(count) % len(pairs)]
    chunk_size = len(pairs) if conditioner.keeps_y else ENCODING_CHUNK_SIZE
    parts = []
    with options.reporter.show_progress("Encoding the pairs") as update:
        for chunk in make_slices(len(pairs), chunk_size):
            parts.append(encode_pairs(x_space, conditioner, pairs[chunk], rng, options.device))
            update(chunk.stop / len(pairs), "")
            if deadline.has_passed:
                break
        validation_x, validation_y = encode_pairs(
            x_space, conditioner, data.validation_pairs, rng, options.device
        )
    x, y = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    pairs = pairs[: len(x)]
    if conditioner.has_start:
        x *= estimate_residual_scale(x, validation_x)

    x_recipe, y_recipe = create_recipes(x_space, conditioner, options)
    is_linear = data.misfit is not None and data.misfit.linear and conditioner.keeps_y
    physics = (
        data.physics if is_linear and x_space.is_affine and conditioner.space.is_affine else None
    )
    with options.reporter.show_progress("Fitting the Gaussian start"):
        y_layout = conditioner.layout if conditioner.keeps_y else (conditioner.linear_size,)
        layouts = x_space.layout, y_layout
        fits = LinearFits(x, y[:, : conditioner.linear_size], layouts, pairs.groups, rng)
        # Coloured noise mixes constant cells with the others, so a density that leaves them out is
        # only approximate. That of a large field is so anyway, and a clipped one has none.
        is_exact = x_space.size <= MAX_FULL_RANK_SIZE and not x_space.bounded
        colors_noise = bool(x_space.varies.all()) or not is_exact
        x_fits = fits.fit_posterior(
            y_recipe.noise_floor, physics, x_recipe.learns_likelihood, colors_noise
        )
        y_fits = fits.fit_likelihood() if options.method.tuned and settings.architecture.y else None
    return _EncodedData(pairs, x, y, validation_y, fits, x_fits, y_fits)


def _create_training_examples(
    model: Model,
    data: TrainingData,
    encoded: _EncodedData,
    is_fitted_to_pairs: bool,
    rng: np.random.Generator,
) -> Examples:
    """If the model's preconditioner `is_fitted_to_pairs` that are few, each fold gets another's."""
    sources, folds = [EncodedPairs(model.triangle, encoded.x, encoded.y)], [encoded.pairs]
    if is_fitted_to_pairs and model.settings.preconditioned and encoded.fits.cross_fitted:
        masks = encoded.fits.folds
        y_folds = encoded.y_fits.folds if encoded.y_fits else [None] * len(masks)
        folds = [encoded.pairs[mask.cpu().numpy()] for mask in masks]
        sources = [
            EncodedPairs(model.build_triangle(x_fit, y_fit), encoded.x[mask], encoded.y[mask])
            for x_fit, y_fit, mask in zip(encoded.x_fits.folds, y_folds, masks, strict=True)
        ]
    if data.operator_source is not None and not _has_costly_contexts(data):
        triangles = [source.triangle for source in sources]
        return create_operator_examples(model, data.operator_source, folds, triangles, rng)
    return create_examples(model, encoded.pairs, rng, sources)
