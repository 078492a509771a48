"""Fine-tuning a focused model on pairs that its learned likelihood generates.

The simulated pairs are few, and p(y | x) is often far easier to learn from them than p(x | y).
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from twistflow.conditioning.recipes import create_recipe
from twistflow.data.pairs import Pairs
from twistflow.flow.batches import EncodedPairs
from twistflow.flow.sampler_config import SamplerConfig
from twistflow.flow.solvers import Solver
from twistflow.nn.network import SplitNetwork
from twistflow.posterior.density import compute_log_prob
from twistflow.posterior.model import Model
from twistflow.posterior.samplers.mixture import PosteriorTarget
from twistflow.posterior.samplers.rejection import RowDistribution
from twistflow.stats.ensemble import compute_standard_error
from twistflow.stats.selection import select_model
from twistflow.training.loop import TrainingContext
from twistflow.workflows.flow_training.examples import create_examples
from twistflow.workflows.flow_training.planning import choose_plan
from twistflow.workflows.flow_training.train import train_flow
from twistflow.workflows.focusing.region import Thinning
from twistflow.workflows.focusing.run import FocusRun

MAX_TESTED_PAIR_COUNT, TESTED_DRAW_COUNT = 400, 24
MAX_PAIR_LOSS = 10.0  # in nats: the most that one validation pair can count against the likelihood
MIN_GENERATED_PAIR_COUNT, MAX_GENERATED_VALUE_COUNT = 256, 2**20
MAX_START_COUNT = 3000  # of generated pairs, if each needs its start computed
TEST_DRAW_COUNT = 256  # of the target, at which fine-tuning must raise the density
MAX_DIVERGENCE_PER_VARIABLE = 0.01  # in nats, that of a shift of 0.14 sd: no tuning is needed
OBSERVED_PAIR_COUNT = 10_000  # whose y is the observation itself
STEP_COUNT = 1600  # half as many if the conditioner has a start, which leaves the flow less to do


@torch.no_grad()
def select_target(
    model: Model,
    targets: list[PosteriorTarget],
    thinning: Thinning,
    validation: Pairs,
    run: FocusRun,
) -> PosteriorTarget | None:
    """Return the target whose likelihood scores best, or None if the flow is clearly better.

    Each validation x competes with draws of the flow for its y. Importance weights give the log
    probability that the likelihood's posterior picks it, which is compared with a uniform pick.
    """
    pairs, size = validation[:MAX_TESTED_PAIR_COUNT], model.x.size
    sampler = model.build_sampler(replace(model.settings.sampling, twist=0.0))
    context, indices = model.conditioner.compute_context(pairs.y), torch.arange(len(pairs))
    draws = sampler.sample(context, indices.repeat_interleave(TESTED_DRAW_COUNT), run.generator)
    candidates = np.hstack([pairs.x[:, None], draws.reshape(len(pairs), -1, size)])
    rows, index = candidates.reshape(-1, size), indices.repeat_interleave(candidates.shape[1])
    with torch.enable_grad():
        log_proposals = compute_log_prob(sampler, rows, context, index.numpy(), run.generator)
    log_priors = run.prior.log_prob(rows) + thinning.compute_log_prior_factor(rows)
    log_ratios = (log_priors - log_proposals.clamp(min=-1e30)).view(len(pairs), -1)

    def compute_gains(target: PosteriorTarget) -> Tensor:
        encoded = target.x.encode(rows).view(candidates.shape)
        log_weights = log_ratios + target.likelihood.log_prob(encoded, pairs.y)
        log_picks = log_weights.nan_to_num(-1e30, -1e30, -1e30).log_softmax(dim=1)[:, 0]
        return (log_picks + math.log(candidates.shape[1])).clamp(min=-MAX_PAIR_LOSS)

    gains = [compute_gains(target) for target in targets]
    best = int(np.argmax([float(values.mean()) for values in gains]))
    is_accepted = gains[best].mean() > -compute_standard_error(gains[best]) / 2
    return targets[best] if is_accepted else None


def fine_tune_on_likelihood(
    model: Model,
    target: PosteriorTarget,
    posterior: RowDistribution,
    simulated: Pairs,
    run: FocusRun,
) -> Model:
    """Return the model, trained further if that brings it significantly closer to `posterior`.

    `posterior` samples `target`. The `simulated` pairs are those that the model was trained on.
    """
    draws = posterior.sample(TEST_DRAW_COUNT, run.generator)
    log_probs = posterior.log_prob(draws)
    context = model.conditioner.compute_context(target.observations)

    def compute_divergences(candidate: Model) -> Tensor:
        """Their mean is the Kullback-Leibler divergence of the candidate from `posterior`."""
        sampler = candidate.build_sampler(replace(candidate.settings.sampling, twist=0.0))
        index = np.zeros(len(draws), int)
        return log_probs - compute_log_prob(sampler, draws, context, index, run.generator)

    def generate_candidates() -> Iterator[Model]:
        yield model
        yield _train_on_generated_pairs(model, target, posterior, simulated, run)

    max_divergence = MAX_DIVERGENCE_PER_VARIABLE * model.x.size
    return select_model(
        generate_candidates(), compute_divergences, target_loss=max_divergence
    ).selected


def _train_on_generated_pairs(
    model: Model,
    target: PosteriorTarget,
    posterior: RowDistribution,
    simulated: Pairs,
    run: FocusRun,
) -> Model:
    """Return the model, trained further on generated pairs and on draws of `posterior` for y.

    The draws change how often each y is seen, and not p(x | y). They would mislead a y branch, so
    that is dropped. `simulated` pairs give the generated ones their missing entries and covariates.
    """
    rng, observation, student = run.rng, target.observations, _drop_y_branch(model)
    has_start = model.conditioner.has_start
    steps = run.options.steps or (STEP_COUNT // 2 if has_start else STEP_COUNT)
    count = min(MAX_GENERATED_VALUE_COUNT // observation.size, 8 * steps)
    count = max(min(count, MAX_START_COUNT) if has_start else count, MIN_GENERATED_PAIR_COUNT)
    x = run.regions[-1].sample(count, run.generator)
    templates = simulated.y[rng.integers(len(simulated), size=count)]
    with torch.no_grad():
        y = target.likelihood.sample(target.x.encode(x), templates, run.generator)
    y = model.y.pad_trials(y, model.y.count_extra_trials(observation.shape[1]))
    generated = Pairs(x, y, np.arange(count))[~model.y.find_invalid(y).any(axis=1)]
    draws = posterior.sample(max(min(OBSERVED_PAIR_COUNT, 16 * steps), count), run.generator)

    validation_count = count // 16
    validation = Pairs(
        np.vstack([generated.x[:validation_count], draws[:validation_count]]),
        np.vstack([generated.y[:validation_count], observation.repeat(validation_count, axis=0)]),
        np.arange(2 * validation_count),
    )
    generated, draws = generated[validation_count:], draws[validation_count:]
    context = model.conditioner.compute_context(observation)[np.zeros(len(draws), int)]
    u = context.start.whiten(model.x.encode_for_training(draws, rng))
    observed_examples = EncodedPairs(
        student.triangle, u.to(model.device), context.features.to(model.device)
    )
    get_generated_examples = create_examples(student, generated, rng)
    options = replace(run.options, steps=steps)
    plan = choose_plan(model.x, model.conditioner, len(generated) + len(draws), options)
    # The caller judges the last weights at y. These few pairs would often select the initial ones.
    return train_flow(
        student,
        lambda step: [*get_generated_examples(step), observed_examples],
        validation[rng.permutation(len(validation))],
        replace(plan, selects_snapshot=False),
        int(rng.integers(2**31)),
        TrainingContext(options.reporter),
        selects_sampler=False,
    )


def _drop_y_branch(model: Model) -> Model:
    assert isinstance(model.network, SplitNetwork)
    solver = Solver("multistep", create_recipe(model.x, model.device).solver_steps)
    settings = replace(
        model.settings,
        architecture=replace(model.settings.architecture, y=None),
        sampling=SamplerConfig(solver=solver),
    )
    network = SplitNetwork(model.network.x_network, None)
    return replace(model, network=network, y_fit=None, settings=settings)
