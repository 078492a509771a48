"""`distill`: training a student to reproduce its teacher's draws in one or two network passes."""

import copy
import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.conditioning.recipes import create_recipe
from twistflow.data.pairs import MIN_PAIR_COUNT, Pairs, build_pairs, split_pairs
from twistflow.data.sources import MemorySource
from twistflow.devices import with_standard_defaults
from twistflow.errors import DistillationError, DivergedError, InputError, require_count
from twistflow.flow.routes import Edge
from twistflow.flow.solvers import Solver
from twistflow.nn.network import SplitNetwork, VelocityNetwork
from twistflow.posterior.model import Model, require_model
from twistflow.reporter import Reporter
from twistflow.stats.ensemble import compute_standard_error
from twistflow.stats.selection import select_model
from twistflow.training.config import TrainingConfig
from twistflow.training.loop import TrainingContext, train_module
from twistflow.workflows.distillation.student_density import can_learn_density, fit_density
from twistflow.workflows.distillation.teacher_source import TeacherBatch, TeacherSource
from twistflow.workflows.flow_training.scoring import DrawScorer, choose_scored_pair_count

MIN_DEFAULT_STEPS = 200
VALIDATION_FRACTION, MAX_VALIDATION_COUNT = 1 / 6, 1000
MAX_CRPS_RATIO, MAX_COVERAGE_LOSS = 1.05, 0.04  # of the student against the teacher
MAX_DENSITY_ERROR = 0.5  # nats, on average


@with_standard_defaults
def distill(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    groups: Any = None,
    passes: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Model:
    """Return a faster model, the student, that reproduces the draws of `model`, the teacher.

    A sixth of the pairs, up to 1,000, is held out to compare the two. For a vector x of up to 64
    values, the student also approximates the teacher's `log_prob`, unless the mean error of that
    approximation exceeds 0.5 nat.

    If `model` has an operator, y may be omitted or hold only each scan's settings. The
    measurements are then simulated from x.

    Args:
        groups: A label for each pair, as in `fit`.
        passes: The number of network passes per draw; by default 1 for vectors and 2 for fields.
        steps: The number of training steps; by default proportional to the teacher's.

    Raises:
        DistillationError: If the student's CRPS or coverage is significantly worse.
    """
    start_time, reporter = time.monotonic(), Reporter(progress)
    require_model("model", model).build_flow().require_ode("distill")
    recipe = create_recipe(model.x, model.device)
    passes = require_count("passes", recipe.student_passes if passes is None else passes)
    if steps is None:
        steps = int(model.history.steps // passes * recipe.student_step_ratio)
        steps = max(steps, MIN_DEFAULT_STEPS)
    steps = require_count("steps", steps)
    rng = np.random.default_rng(require_count("seed", seed, minimum=0))
    pairs = build_pairs(x, model.complete_observations(x, y, rng), (model.x, model.y), groups)
    if len(pairs) < MIN_PAIR_COUNT:
        raise InputError(
            f"distill needs at least {MIN_PAIR_COUNT} usable pairs, and has {len(pairs)}."
        )
    validation_count = min(int(VALIDATION_FRACTION * len(pairs)), MAX_VALIDATION_COUNT)
    training_pairs, validation_pairs = split_pairs(pairs, validation_count, rng)

    # A student has no velocity field to restart a solve with.
    sampling = replace(model.settings.sampling, restart=0.0)
    teacher = replace(model, others=(), settings=replace(model.settings, sampling=sampling))
    with torch.inference_mode(False):
        student = _train_student(teacher, training_pairs, passes, steps, seed, reporter)
        with reporter.show_progress("Scoring"):
            outcome = _compare_with_teacher(student, teacher, validation_pairs)
        if can_learn_density(teacher):
            density, error = fit_density(
                student, teacher, training_pairs, validation_pairs, steps // 2, reporter, rng
            )
            outcome += f" Its log_prob is {error:.2f} nat from the teacher's on average"
            if error <= MAX_DENSITY_ERROR:
                student, outcome = replace(student, density=density), f"{outcome}."
            else:
                outcome += ", which is too inaccurate, so it was discarded."
    unit, seconds = "pass" if passes == 1 else "passes", time.monotonic() - start_time
    reporter.log(f"Distilled to {passes} {unit} in {seconds:.0f} s. {outcome}")
    return student


def _train_student(
    teacher: Model, pairs: Pairs, passes: int, steps: int, seed: int, reporter: Reporter
) -> Model:
    student, recipe = _create_student(teacher, passes), create_recipe(teacher.x, teacher.device)
    y_recipe = create_recipe(teacher.conditioner.feature_space, teacher.device)
    batch_size = recipe.choose_batch_size(y_recipe) // 2  # each observation has two draws
    source = TeacherSource(teacher, MemorySource(pairs, seed), steps, recipe.draw_reuse_count, seed)
    # The Gaussian start alone is solved exactly in one pass.
    is_exact = teacher.network.is_idle("x") and teacher.settings.sampling.inflation == 1
    architecture = teacher.settings.architecture
    has_user_modules = architecture.kind == "custom" or architecture.own_summary > 0
    result = train_module(
        student.network,
        partial(_compute_loss, student, recipe.energy_weight),
        partial(source.get_batch, batch_size=batch_size),
        None,
        TrainingConfig(
            steps=0 if is_exact else steps,
            optimizer=recipe.optimizer,
            learning_rate=recipe.student_learning_rate,
            average=False,
            global_seed=seed if has_user_modules else None,
            bfloat16=teacher.network.autocasts,
        ),
        TrainingContext(reporter),
        label="Distilling",
    )
    if result.diverged:
        raise DivergedError(f"The student's loss diverged by step {result.step_count:,}.")
    return replace(student, network=result.module)


def _create_student(teacher: Model, passes: int) -> Model:
    """Return a trainable copy without a y branch, which solves in `passes` Euler steps."""
    settings, network = teacher.settings, copy.deepcopy(teacher.network).requires_grad_()
    if isinstance(network, SplitNetwork):
        network = SplitNetwork(network.x_network, None)
        network.autocasts = teacher.network.autocasts
        settings = replace(settings, architecture=replace(settings.architecture, y=None))
    solver = Solver("euler", passes)
    sampling = replace(settings.sampling, twist=0.0, solver=solver, inflation=1.0, guidance=0.0)
    settings = replace(settings, sampling=sampling, distilled=True)
    return replace(teacher, network=network, y_fit=None, settings=settings, checkpoints=())


def _compute_loss(
    student: Model, energy_weight: float, network: VelocityNetwork, batch: TeacherBatch
) -> Tensor:
    """Return the distance to the teacher's draws, plus `energy_weight` times the energy distance.

    Regression alone averages over what the student cannot learn, which reduces the variance. Each
    value's energy distance is minimal only if its two distributions are equal.
    """
    triangle, target = replace(student.triangle, network=network), batch.draws
    edge = Edge.create_bottom(triangle, batch.features.repeat_interleave(2, dim=0))
    draws = edge.generate(batch.noise.flatten(0, 1), student.settings.sampling.solver)
    draws = draws.view_as(target)
    loss: Tensor = torch.linalg.vector_norm(draws - target, dim=2).mean() / draws.shape[2] ** 0.5
    if energy_weight:
        within = (draws[:, 0] - draws[:, 1]).abs().mean()
        loss = loss + energy_weight * (2 * (draws - target.flip(1)).abs().mean() - within)
    return loss


def _compare_with_teacher(student: Model, teacher: Model, pairs: Pairs) -> str:
    """Return a sentence on the two models' scores. Raise if the student's are worse."""
    scorer = DrawScorer(teacher, pairs[: choose_scored_pair_count(teacher)])
    scores = scorer.score(student, student.settings.sampling, "student")
    expected = scorer.score(teacher, teacher.settings.sampling, "teacher")
    outcome = (
        f"On held-out pairs its CRPS is {float(scores.crps.mean() / expected.crps.mean()):.3f} "
        f"times the teacher's, and its 90% coverage {float(scores.coverage.mean()):.2f} against "
        f"{float(expected.coverage.mean()):.2f}."
    )
    sharper = select_model(
        [scores, expected],
        lambda candidate: candidate.log_crps,
        groups=scores.groups,
        tolerance=math.log(MAX_CRPS_RATIO),
        critical_value=1,
    ).selected
    error = float(compute_standard_error(scores.coverage - expected.coverage, scores.groups))
    coverage_loss = abs(scores.undercoverage) - abs(expected.undercoverage)
    if sharper is expected or coverage_loss > MAX_COVERAGE_LOSS + error:
        raise DistillationError(
            f"The distilled model is worse than its teacher. {outcome} Try more steps or "
            "more passes."
        )
    return outcome
