"""The network's size and the training plan, from the recipes and the user's options."""

import math
from dataclasses import replace

from twistflow.conditioning.conditioner import Conditioner
from twistflow.conditioning.recipes import Recipe, create_recipe
from twistflow.nn.architecture import Architecture
from twistflow.spaces.space import Space
from twistflow.training.config import Plan, warm_up_then_decay
from twistflow.workflows.options import FitOptions

MIN_DEFAULT_STEPS, MAX_DEFAULT_STEPS = 1000, 20_000
MIN_WEIGHT_DECAY = 0.01
USER_MODULE_LEARNING_RATE = 1e-3


def create_recipes(
    x_space: Space, conditioner: Conditioner, options: FitOptions
) -> tuple[Recipe, Recipe]:
    """Return the recipes of x and of the conditioner's features."""
    x_recipe = conditioner.create_recipe(x_space, options.device)
    return x_recipe, create_recipe(conditioner.feature_space, options.device)


def choose_architecture(
    x_space: Space, conditioner: Conditioner, options: FitOptions
) -> Architecture:
    x_recipe, y_recipe = create_recipes(x_space, conditioner, options)
    config = options.config
    sizes = {name: getattr(config, name) for name in ("width", "blocks", "multipliers", "patch")}
    x_size = replace(
        x_recipe.choose_size(y_recipe),
        truncated=x_space.support is not None and not conditioner.has_start,
        **{name: value for name, value in sizes.items() if value is not None},
    )
    has_y_branch = conditioner.keeps_y and config.encoder is None
    architecture = options.method.create_architecture(
        x_size,
        y_recipe.choose_size(x_recipe),
        y_recipe.choose_y_branch_size(x_recipe) if has_y_branch else None,
        x_space.grid == y_recipe.space.grid,
    )
    if x_space.grid and options.is_preconditioned:
        return replace(architecture, kind="filtered start" if conditioner.has_start else "filtered")
    return architecture


def choose_plan(
    x_space: Space,
    conditioner: Conditioner,
    pair_count: int,
    options: FitOptions,
    rank_count: int = 1,
) -> Plan:
    """Return the plan for `pair_count` training pairs, without a time limit."""
    x_recipe, y_recipe = create_recipes(x_space, conditioner, options)
    config, method, has_user_modules = options.config, options.method, options.has_user_modules
    pair_count = min(pair_count, conditioner.max_context_count or pair_count)
    is_tuned = method.tuned and not has_user_modules
    stops_early = options.steps is None
    default_steps = x_recipe.choose_step_count(pair_count)
    default_steps = min(max(default_steps, MIN_DEFAULT_STEPS), MAX_DEFAULT_STEPS)

    def round_up(batch_size: float) -> int:
        """Every rank takes an equal share of each batch."""
        return rank_count * math.ceil(batch_size / rank_count)

    batch_size = round_up(config.batch_size or x_recipe.choose_batch_size(y_recipe))
    y_interval = x_recipe.y_interval if is_tuned else 1
    y_batch_size = round_up(y_interval * batch_size * y_recipe.y_batch_fraction)
    learning_rate = USER_MODULE_LEARNING_RATE if has_user_modules else x_recipe.learning_rate
    plan = Plan(
        steps=default_steps if options.steps is None else options.steps,
        batch_size=batch_size,
        y_batch_size=method.get_y_batch_size(batch_size, y_batch_size),
        y_interval=y_interval,
        optimizer=config.optimizer or ("adamw" if has_user_modules else x_recipe.optimizer),
        learning_rate=config.learning_rate or learning_rate,
        weight_decay=max(x_recipe.choose_weight_decay(y_recipe, pair_count), MIN_WEIGHT_DECAY),
        schedule=config.schedule or warm_up_then_decay,
        average=config.average,
        selects_snapshot=method.tuned or stops_early,
        stop_on_overfitting=stops_early,
        min_gain=x_recipe.min_gain if stops_early and is_tuned else None,
        global_seed=options.seed if has_user_modules else None,
        has_unused_parameters=has_user_modules or y_interval > 1,
        bfloat16=not has_user_modules if config.bfloat16 is None else config.bfloat16,
        compile=config.compile,
        cuda_graphs=config.cuda_graphs and options.device.type == "cuda" and rank_count == 1,
    )
    if config.optimizer == "adamw":  # with PyTorch's own settings, as in the paper
        return replace(plan, weight_decay=0.01, max_gradient_norm=None, beta2=0.999)
    return plan
