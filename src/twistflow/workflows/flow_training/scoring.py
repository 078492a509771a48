"""Scoring a model's draws on validation pairs."""

from dataclasses import dataclass, field, fields, replace

import torch
from torch import Tensor

from twistflow.arrays import Array, make_slices
from twistflow.conditioning.conditioner import Context
from twistflow.data.pairs import Pairs
from twistflow.devices import create_generator
from twistflow.flow.sampler_config import SamplerConfig
from twistflow.posterior.model import Model
from twistflow.posterior.samplers.sampler import FlowSampler
from twistflow.stats.circular import align_periodic_draws, encode_unwrapped
from twistflow.stats.ensemble import (
    compute_coverage,
    compute_fair_crps,
    compute_spread_skill,
    compute_standard_error,
)
from twistflow.stats.pooled import compute_cell_weights, compute_pooled_coverage
from twistflow.stats.structure import compute_absolute_steps, measure_roughness

NOMINAL_COVERAGE = 0.9
COVERAGE_TOLERANCE = 0.015
VECTOR_DRAW_COUNT, FIELD_DRAW_COUNT, LARGE_FIELD_DRAW_COUNT = 19, 10, 3  # for each pair
SCORED_VALUE_COUNT = {"cpu": 2**16, "cuda": 2**19}  # of the true x, in all scored fields together
MIN_SCORED_FIELD_COUNT = 16
LARGE_FIELD_FRACTION = 1 / 8  # of SCORED_VALUE_COUNT


@dataclass(frozen=True)
class DrawScores:
    """The scores of one sampler on n validation pairs, in model units.

    Attributes:
        crps, coverage: (n,), the CRPS and the 90% coverage of the values. A field's coverage
            has the weights of `compute_cell_weights`.
        step_crps: (n,), for a field the CRPS of the absolute steps between neighbouring cells.
        roughness: For a field, see `measure_roughness`.
    """

    crps: Tensor
    coverage: Tensor
    spread_skill: float
    groups: Array
    step_crps: Tensor | None = None
    roughness: tuple[float, float] | None = None

    @property
    def log_crps(self) -> Tensor:
        """(n,): a difference of 0.01 in its mean is one of 1% in the CRPS."""
        return linearize_log_mean(self.crps)

    @property
    def log_error(self) -> Tensor:
        """As `log_crps`. Half of a field's is that of its steps, since its cells' ignores grain."""
        if self.step_crps is None:
            return self.log_crps
        return (self.log_crps + linearize_log_mean(self.step_crps)) / 2

    @property
    def losses(self) -> Tensor:
        """(n,): its mean is `log_error` + |coverage error|, so a point of coverage is worth 1%."""
        return self.log_error + linearize_abs_mean(self.coverage - NOMINAL_COVERAGE)

    @property
    def undercoverage(self) -> float:
        return NOMINAL_COVERAGE - float(self.coverage.mean())

    @property
    def is_overconfident(self) -> bool:
        standard_error = float(compute_standard_error(self.coverage, self.groups))
        return self.undercoverage > max(COVERAGE_TOLERANCE, 2 * standard_error)


def linearize_log_mean(values: Tensor) -> Tensor:
    """Return each pair's term (n,) in the first-order expansion of log(mean(values))."""
    values = values + 1e-4  # an exact sampler of a noiseless problem has no error
    return values.mean().log() + values / values.mean() - 1


def linearize_abs_mean(values: Tensor) -> Tensor:
    """Return each pair's term (n,) in |mean(values)|."""
    return values * values.mean().sign()


def is_large_field(model: Model) -> bool:
    """Whether neighbouring cells are pooled to estimate the coverage from very few draws."""
    max_size = LARGE_FIELD_FRACTION * SCORED_VALUE_COUNT[model.device.type]
    return bool(model.x.grid) and model.x.size > max_size


def choose_draw_count(model: Model) -> int:
    if not model.x.grid:
        return VECTOR_DRAW_COUNT
    return LARGE_FIELD_DRAW_COUNT if is_large_field(model) else FIELD_DRAW_COUNT


def choose_scored_pair_count(model: Model) -> int:
    max_count = model.conditioner.create_recipe(model.x, model.device).max_scored_pair_count
    if not model.x.grid:
        return max_count
    field_count = SCORED_VALUE_COUNT[model.device.type] // model.x.size
    return min(max(field_count, MIN_SCORED_FIELD_COUNT), max_count)


class DrawScorer:
    """Scores samplers on fixed pairs, from the same noise so that small differences show."""

    def __init__(self, model: Model, pairs: Pairs) -> None:
        self.pairs, self.context = pairs, model.conditioner.compute_context(pairs.y)
        self.draw_count = choose_draw_count(model)
        self.index = torch.arange(len(pairs)).repeat_interleave(self.draw_count)
        self._truth = encode_unwrapped(model.x, pairs.x)[:, model.x.varies]
        self._flows: dict[object, FlowSampler] = {}

    def draw(self, model: Model, sampling: SamplerConfig, weights_id: object) -> Array:
        """Return a flat draw in the user's units for each entry of `self.index`.

        `weights_id` distinguishes the network's present weights from any that were scored before.
        """
        key = weights_id, sampling.twist, sampling.solver, sampling.guidance
        flow = self._flows.setdefault(key, _CachedFlow.from_flow(model.build_flow(sampling)))
        return model.wrap_flow(flow, sampling).sample(self.context, self.index, create_generator(0))

    def score(self, model: Model, sampling: SamplerConfig, weights_id: object) -> DrawScores:
        space, truth = model.x, self._truth
        rows = self.draw(model, sampling, weights_id).reshape(len(self.pairs), self.draw_count, -1)
        encoded = encode_unwrapped(space, align_periodic_draws(space, rows, self.pairs.x))
        draws = encoded[..., space.varies]
        if is_large_field(model):
            fields = encoded.unflatten(2, space.layout)
            coverage = compute_pooled_coverage(fields, truth, space.varies)
        elif space.grid:
            coverage = (compute_cell_weights(draws, truth) * compute_coverage(draws, truth)).sum(1)
        else:
            coverage = compute_coverage(draws, truth).mean(dim=1)
        crps = compute_fair_crps(draws, truth).mean(dim=1)
        scores = DrawScores(crps, coverage, compute_spread_skill(draws, truth), self.pairs.groups)
        if max(space.grid, default=1) == 1:
            return scores
        members = torch.cat([space.encode(self.pairs.x)[:, None], encoded], dim=1)
        steps = compute_absolute_steps(members.unflatten(2, space.layout))
        all_steps = torch.cat(steps, dim=2)
        return replace(
            scores,
            step_crps=compute_fair_crps(all_steps[:, 1:], all_steps[:, 0]).mean(dim=1),
            roughness=measure_roughness(steps, self.pairs.groups),
        )


@dataclass(frozen=True)
class _CachedFlow(FlowSampler):
    """Caches its last solve, which all consistency steps and inflations about the mean share."""

    cache: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_flow(cls, flow: FlowSampler) -> FlowSampler:
        return cls(*(getattr(flow, attribute.name) for attribute in fields(FlowSampler)))

    def solve(self, noise: Tensor, context: Context, index: Tensor) -> Tensor:
        if not self.cache or not torch.equal(self.cache["noise"], noise):
            self.cache.update(noise=noise, solution=super().solve(noise, context, index))
        return self.cache["solution"]

    def split_chunks(self, count: int, repeats: int = 1) -> list[slice]:
        """Large fields too are solved a few at a time, which shares the reading of the weights."""
        usual_size = super().split_chunks(count, repeats)[0].stop
        return make_slices(count, max(usual_size, min(2**19 // self.x.size, 8)))
