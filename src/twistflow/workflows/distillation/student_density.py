"""A distilled model's density, regressed on its teacher's."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twistflow.data.pairs import Pairs
from twistflow.devices import create_generator
from twistflow.flow.routes import Edge
from twistflow.flow.triangle import Triangle
from twistflow.nn.direct_density import DirectDensity
from twistflow.nn.network import SplitNetwork
from twistflow.posterior.density import MAX_EXACT_DIVERGENCE_SIZE
from twistflow.posterior.model import Model
from twistflow.posterior.samplers.sampler import DistilledSampler
from twistflow.reporter import Reporter
from twistflow.training.config import TrainingConfig
from twistflow.training.loop import TrainingContext, train_module

BATCH_SIZE = 384
MIN_DRAW_COUNT, MAX_DRAWS_PER_STEP, VALIDATION_DRAW_COUNT = 256, 20, 1000
TEACHER_PASSES_PER_STEP = 600  # over one point, that the labels may take
ERROR_SCALE = 3.0  # nats below a draw, beyond which an error counts by its ratio


class LabelledPoints(NamedTuple):
    """Points q (n, D) with their context (n, K) and the teacher's `log_density` (n,).

    Each point `is_draw`, or lies near a draw whose log density is `draw_log_density`.
    """

    q: Tensor
    context: Tensor
    log_density: Tensor
    draw_log_density: Tensor
    is_draw: Tensor

    def select_rows(self, index: Tensor) -> "LabelledPoints":
        return LabelledPoints(*(part[index] for part in self))


def can_learn_density(teacher: Model) -> bool:
    sampling = teacher.settings.sampling
    if teacher.x.grid or sampling.twist or sampling.consistent:
        return False
    return isinstance(teacher.network, SplitNetwork) and teacher.x.size <= MAX_EXACT_DIVERGENCE_SIZE


def fit_density(
    student: Model,
    teacher: Model,
    training_pairs: Pairs,
    validation_pairs: Pairs,
    steps: int,
    reporter: Reporter,
    rng: np.random.Generator,
) -> tuple[DirectDensity, float]:
    """Return the density, and its mean absolute error in nats at draws for the validation pairs."""
    generator = create_generator(int(rng.integers(2**63)))
    passes_per_draw = teacher.settings.sampling.solver.steps * (teacher.x.size + 3) / 2
    count = max(int(steps * TEACHER_PASSES_PER_STEP / passes_per_draw), MIN_DRAW_COUNT)
    count = min(count, MAX_DRAWS_PER_STEP * steps + MIN_DRAW_COUNT)
    label_points = partial(_label_points, student, teacher, reporter=reporter, rng=rng)
    training = label_points(training_pairs, count)
    validation = label_points(validation_pairs, min(VALIDATION_DRAW_COUNT, count))

    def get_batch(step: int) -> LabelledPoints:
        return training.select_rows(
            torch.randint(len(training.q), (BATCH_SIZE,), generator=generator)
        )

    density = train_module(
        DirectDensity.create_standard(teacher.x.size, training.context.shape[1], generator),
        lambda density, points: _compute_errors(density, points).mean(),
        get_batch,
        lambda density: _compute_errors(density, validation),
        TrainingConfig(steps=steps, optimizer="soap", learning_rate=1e-2, stop_on_overfitting=True),
        TrainingContext(reporter),
        label="Learning log_prob",
    ).module
    draws = validation.select_rows(validation.is_draw)
    return density, float((density(draws.q, draws.context) - draws.log_density).abs().mean())


def _compute_errors(density: DirectDensity, points: LabelledPoints) -> Tensor:
    """Return a smoothed absolute error (n,), which is relative far below the draws' density."""
    predicted = density(points.q, points.context) - points.draw_log_density
    expected = points.log_density - points.draw_log_density
    difference = (predicted / ERROR_SCALE).asinh() - (expected / ERROR_SCALE).asinh()
    return (difference.square() * ERROR_SCALE**2 + 0.01).sqrt()


def _label_points(
    student: Model,
    teacher: Model,
    pairs: Pairs,
    count: int,
    reporter: Reporter,
    rng: np.random.Generator,
) -> LabelledPoints:
    """Label `count` of the teacher's draws, and a point near each, to show where mass ends."""
    generator, size = create_generator(int(rng.integers(2**63))), teacher.x.size
    sampler, flow = teacher.build_sampler(teacher.settings.sampling), student.build_flow()
    assert isinstance(flow, DistilledSampler)
    rows = pairs.y[:count][: teacher.conditioner.max_context_count]
    contexts, parts = teacher.conditioner.compute_training_context(rows, rng), []
    for chunk in reporter.track_chunks("Labelling", flow.split_chunks(count)):
        context = contexts[np.arange(chunk.start, chunk.stop) % len(contexts)]
        noise = torch.randn(2, len(context), size, generator=generator)
        draws = sampler.solve(noise[0], context, torch.arange(len(context)))
        step_sizes = 10 ** (2 * torch.rand(len(context), 1, generator=generator) - 1.6)
        (shifted_u,) = flow.run_on_device(
            partial(_shift_points, flow.triangle),
            context.start.whiten(draws),
            context.features,
            step_sizes * noise[1],
        )
        labels: list[Tensor] = []
        for points in (draws, context.start.inverse(shifted_u)):
            u, log_jacobian = flow.whiten(points, context)
            q, summary, log_volume = flow.run_on_device(
                flow.compute_density_inputs, u, context.features
            )
            log_density = sampler.log_prob(points, context, torch.eye(size)[:, None])
            labels.append((log_density - log_jacobian + log_volume).float())
            is_draw = torch.full((len(q),), points is draws)
            parts.append(LabelledPoints(q, summary, labels[-1], labels[0], is_draw))
    labelled = LabelledPoints(*map(torch.cat, zip(*parts, strict=True)))
    return labelled.select_rows((labelled.log_density + labelled.draw_log_density).isfinite())


def _shift_points(triangle: Triangle, u: Tensor, y: Tensor, step: Tensor) -> tuple[Tensor]:
    """Return u, moved by `step` in q."""
    edge = Edge.create_bottom(triangle, y)
    return (edge.frame.to_values(edge.frame.to_state(u, edge.clean) + step, edge.clean),)
