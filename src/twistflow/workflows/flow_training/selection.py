"""Choosing the snapshot and the sampler's settings, by scoring real draws on validation pairs."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from twistflow.arrays import Array
from twistflow.data.pairs import Pairs
from twistflow.devices import create_generator
from twistflow.flow.routes import Edge
from twistflow.flow.sampler_config import SamplerConfig
from twistflow.flow.solvers import Solver
from twistflow.posterior.model import Model
from twistflow.stats.selection import SelectionResult, compute_tail_losses, select_model
from twistflow.storage.state import Decision
from twistflow.training.deadline import Deadline
from twistflow.training.snapshots import Snapshot
from twistflow.workflows.flow_training.scoring import (
    DrawScorer,
    DrawScores,
    is_large_field,
    linearize_abs_mean,
    linearize_log_mean,
)

VECTOR_SOLVER_STEPS, FIELD_SOLVER_STEPS = [1, 4, 6, 8], [3, 5, 8]
DRIFT_OBSERVATION_COUNT, DRIFT_DRAW_COUNT = 80, 4
# In noise sds, for the worst tenth of the observations: the rms over the variables, and the norm.
MAX_RMS_DRIFT, MAX_JOINT_DRIFT = 0.05, 0.15
MAX_FIELD_SOLVER_LOSS = 0.005  # in `log_error`, and in coverage

FREEDOMS = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
RESTARTS = (0.5, 0.3)
GUIDANCE = 0.3  # at twice this, single cells diverge
MAX_MISFIT_RATIO = 1.05  # of draws, over that of the true x
MIN_MISFIT_GAIN = 0.03  # in its log mean square, that justifies more freedom
MAX_CONSISTENCY_LOSS, MAX_PROJECTION_LOSS = 0.05, 0.01  # in `log_error`
MAX_NOISELESS_MISFIT = 0.02  # in sds of y

INFLATIONS = (1.05, 1.1, 1.15, 1.2, 1.3, 1.45, 1.6, 2.0)
MAX_SPREAD_SKILL = 1.05
VECTOR_COVERAGE_PAIR_FACTOR = 8
TWISTS = (0.1, 0.3)


@dataclass(frozen=True)
class Candidate:
    """The weights of one training step, and a way to sample with them."""

    step: int
    sampling: SamplerConfig

    def with_sampling(self, **changes: Any) -> "Candidate":
        return replace(self, sampling=replace(self.sampling, **changes))

    def __str__(self) -> str:
        sampling = self.sampling
        consistency = f"freedom {sampling.freedom:g}" if sampling.consistent else "off"
        consistency += f", restart {sampling.restart:g}" if sampling.restart else ""
        return (
            f"step {self.step}, {sampling.solver.steps} solver steps, consistency {consistency}, "
            f"inflation {sampling.inflation:g}, twist {sampling.twist:g}"
            + (f", guidance {sampling.guidance:g}" if sampling.guidance else "")
        )


def record_decision(name: str, labels: Iterable[object], result: SelectionResult[Any]) -> Decision:
    """Return the history's record of a selection. `labels` name its candidates, in order."""
    means = [float(losses.mean()) for losses in result.losses]
    return Decision(
        name,
        tuple(map(str, itertools.islice(labels, len(means)))),
        tuple(mean if math.isfinite(mean) else None for mean in means),
        result.index,
    )


class SamplerSelector:
    """Makes each decision with `select_model`, and keeps its scores in `decisions`.

    Args:
        module: The part of `model.network` that `snapshots` hold weights for.
        snapshots: The first is preferred.
        pair_count: How many of `validation_pairs` to score.
        deadline: Once it has passed, other snapshots and twists are no longer tried.
        update_progress: Takes the fraction that is done, and a note.
    """

    def __init__(
        self,
        model: Model,
        module: nn.Module,
        snapshots: list[Snapshot],
        validation_pairs: Pairs,
        pair_count: int,
        deadline: Deadline,
        update_progress: Callable[[float, str], None],
    ) -> None:
        self.model, self.module, self.validation_pairs = model, module, validation_pairs
        self.weights = {snapshot.step: snapshot.weights for snapshot in snapshots}
        self.pair_count, self.deadline, self.update_progress = pair_count, deadline, update_progress
        self.decisions: list[Decision] = []
        self._scorers: dict[int, DrawScorer] = {}
        self._scores: dict[tuple[Candidate, DrawScorer], DrawScores] = {}

    def select(self) -> Candidate:
        """Return the selected candidate, whose weights are then in the module."""
        first_step, *other_steps = self.weights
        selected = self._select_solver_steps(Candidate(first_step, self.model.settings.sampling))
        selected = self._select_consistency(selected)
        alternatives = [replace(selected, step=step) for step in other_steps]
        selected = self._select_significant("snapshot", selected, alternatives)
        if selected.step != first_step:  # other weights may need other solver steps
            selected = self._select_solver_steps(selected)
        selected = self._select_guidance(selected)
        if not self.model.x.grid and self.score(selected).is_overconfident:
            # A few variables give a noisy coverage, and more pairs are cheap.
            self.pair_count *= VECTOR_COVERAGE_PAIR_FACTOR
        if self.score(selected).is_overconfident:
            selected = self._restore_coverage(selected)
        self._load_weights(selected)
        return selected

    def score(self, candidate: Candidate, pair_fraction: float = 1.0) -> DrawScores:
        scorer = self._get_scorer(pair_fraction)
        if (candidate, scorer) not in self._scores:
            self._load_weights(candidate)
            scores = scorer.score(self.model, candidate.sampling, candidate.step)
            self._scores[candidate, scorer] = scores
            # The number of scores is not known in advance, and is about eight.
            self.update_progress(1 - 0.75 ** len(self._scores), str(candidate))
        return self._scores[candidate, scorer]

    def _select_solver_steps(self, candidate: Candidate) -> Candidate:
        """The fewest steps whose draws are as good as those of a fine solve."""
        full_solver = self.model.settings.sampling.solver
        full = candidate.with_sampling(solver=full_solver)
        compute_losses: Callable[[Candidate], Tensor]
        if self.model.x.grid:
            step_counts, target_loss = FIELD_SOLVER_STEPS, MAX_FIELD_SOLVER_LOSS
            compute_losses = functools.partial(self._compute_score_losses, full)
        else:
            step_counts = VECTOR_SOLVER_STEPS
            target_loss = min(self.model.x.size * MAX_RMS_DRIFT**2, MAX_JOINT_DRIFT**2)
            compute_losses = self._create_drift_loss(full)
        shorter = [
            candidate.with_sampling(solver=replace(full_solver, steps=step_count))
            for step_count in step_counts
            if step_count < full_solver.steps
        ]
        return self._select(
            "solver steps",
            [*shorter, full],
            compute_losses,
            target_loss=target_loss,
            tolerance=-1.0,  # if none reaches the target, more steps are safer
            critical_value=0,
        )

    def _compute_score_losses(self, full: Candidate, candidate: Candidate) -> Tensor:
        """What `candidate` loses to `full` in `log_error` or in coverage, whichever is more.

        The two share their noise, so a few pairs tell them apart.
        """
        fraction = 1 / 8 if is_large_field(self.model) else 1 / 4
        expected, scores = self.score(full, fraction), self.score(candidate, fraction)
        coverage_losses = linearize_abs_mean(scores.coverage - expected.coverage)
        return max(scores.log_error - expected.log_error, coverage_losses, key=lambda v: v.mean())

    def _create_drift_loss(self, full: Candidate) -> Callable[[Candidate], Tensor]:
        """The squared distance from a fine solve's draws, in the worst tenth of the observations.

        Both draws are taken back to noise, where a distance is joint over all variables and is in
        units of the posterior's finest detail, however curved that is.
        """
        self._load_weights(full)
        flow, fine_solver = self.model.build_flow(full.sampling), full.sampling.solver.two_way
        features = self._get_scorer().context.features
        count = min(DRIFT_OBSERVATION_COUNT, 2**17 // features.shape[1] + 4)
        features = features[torch.arange(count).repeat_interleave(DRIFT_DRAW_COUNT) % len(features)]
        noise = torch.randn(len(features), flow.x.size, generator=create_generator(1))

        def solve_and_invert(solver: Solver, noise: Tensor, y: Tensor) -> tuple[Tensor]:
            edge = Edge.create_bottom(flow.triangle, y)
            return (edge.invert(edge.generate(noise, solver), fine_solver),)

        def recover_noise(solver: Solver) -> Tensor:
            solve = functools.partial(solve_and_invert, solver)
            return flow.run_on_device(solve, noise, features)[0]

        expected = recover_noise(fine_solver)

        def compute_losses(candidate: Candidate) -> Tensor:
            drift = (recover_noise(candidate.sampling.solver) - expected).clamp(-1, 1)
            return compute_tail_losses(drift.square().sum(dim=1).view(count, -1).mean(dim=1))

        return compute_losses

    def _select_consistency(self, plain: Candidate) -> Candidate:
        """Judged by `log_error` alone, since an inflation can restore the coverage afterwards."""
        model, misfit = self.model, self.model.settings.misfit
        options: dict[str, float] = {}
        if model.conditioner.has_consistency_step:
            candidates = [self._select_freedom(plain), plain]
            options = {"tolerance": MAX_CONSISTENCY_LOSS}
        elif misfit is None or not (misfit.linear and model.x.is_affine):
            return plain
        elif misfit.max_rms < MAX_NOISELESS_MISFIT * model.y.scale.mean():
            # Without noise y = A(x) holds exactly, so only evidence of harm counts against it.
            candidates = [plain.with_sampling(consistent=True), plain]
            options = {"tolerance": MAX_PROJECTION_LOSS, "critical_value": 0}
        else:
            candidates = [plain, plain.with_sampling(consistent=True)]
        return self._select(
            "consistency", candidates, lambda candidate: self.score(candidate).log_error, **options
        )

    def _select_freedom(self, current: Candidate) -> Candidate:
        """The smallest freedom with which draws fit y as the true x does.

        More would narrow what the flow has right. The longest restart that keeps that fit is then
        selected if it is significantly better.
        """
        model, scorer = self.model, self._get_scorer(1 / 2)
        self._load_weights(current)

        def compute_squared_misfit(x: Array, y: Array) -> Tensor:
            return model.conditioner.compute_misfit(model.x.encode(x), y).square()

        @functools.cache
        def compute_losses(candidate: Candidate) -> Tensor:
            draws = scorer.draw(model, candidate.sampling, candidate.step)
            squares = compute_squared_misfit(draws, scorer.pairs.y[scorer.index.numpy()])
            return linearize_log_mean(squares.view(len(scorer.pairs), -1).mean(dim=1))

        # Without noise, misfits are in units of the noise floor.
        true_square = max(float(compute_squared_misfit(scorer.pairs.x, scorer.pairs.y).mean()), 1)
        target_loss = math.log(MAX_MISFIT_RATIO**2 * true_square)
        freer = [
            current.with_sampling(consistent=True, freedom=freedom, restart=0.0)
            for freedom in FREEDOMS
            if not current.sampling.consistent or freedom > current.sampling.freedom
        ]
        selected = self._select(
            "freedom",
            [current, *freer],
            compute_losses,
            target_loss=target_loss,
            tolerance=MIN_MISFIT_GAIN,
            critical_value=0,
        )
        if not selected.sampling.consistent or selected.sampling.restart:
            return selected
        restarted = (selected.with_sampling(restart=restart) for restart in RESTARTS)
        fitting = (one for one in restarted if compute_losses(one).mean() <= target_loss)
        candidates = [selected, *itertools.islice(fitting, 1)]
        return self._select("restart", candidates, lambda one: self.score(one).log_error)

    def _select_guidance(self, plain: Candidate) -> Candidate:
        """Guidance for a field whose draws are too rough, if it lowers that and `log_error`."""
        roughness = self.score(plain).roughness
        if not (
            roughness and roughness[0] > 1 and plain.step and self.model.settings.preconditioned
        ):
            return plain
        guided = plain.with_sampling(guidance=GUIDANCE)
        guided_roughness = self.score(guided).roughness
        if not guided_roughness or abs(guided_roughness[0] - 1) >= roughness[0] - 1:
            return plain
        return self._select(
            "guidance", [plain, guided], lambda one: self.score(one).log_error, critical_value=0
        )

    def _restore_coverage(self, narrow: Candidate) -> Candidate:
        """By an inflation or, for a field, by a twist if that is significantly better."""
        selected = self._select_inflation(narrow)
        if self.model.x.grid and self.model.network.has_y_branch:
            twisted = [narrow.with_sampling(twist=twist) for twist in TWISTS]
            selected = self._select_significant("twist", selected, twisted, stop_on_rejection=True)
        if self.model.conditioner.has_consistency_step:
            # Wider draws may no longer fit y, and making them fit narrows them a little.
            inflated, selected = selected, self._select_consistency(selected)
            if selected != inflated and self.score(selected).is_overconfident:
                selected = self._select_inflation(selected)
        return selected

    def _select_inflation(self, narrow: Candidate) -> Candidate:
        wider = (
            narrow.with_sampling(inflation=inflation)
            for inflation in INFLATIONS
            if inflation > narrow.sampling.inflation
        )
        # Where spread is not what is lacking, as at pixels on a bound, more only does harm.
        allowed = itertools.takewhile(
            lambda candidate: self.score(candidate).spread_skill <= MAX_SPREAD_SKILL, wider
        )
        return self._select(
            "inflation",
            itertools.chain([narrow], allowed),
            lambda candidate: self.score(candidate).losses,
            critical_value=0,
            stop_on_rejection=True,
        )

    def _select_significant(
        self,
        name: str,
        current: Candidate,
        alternatives: list[Candidate],
        stop_on_rejection: bool = False,
    ) -> Candidate:
        """`current`, unless an alternative has a significantly lower loss."""

        def is_promising(alternative: Candidate) -> bool:
            """For a large field, it must first have the lower CRPS on a quarter of the pairs."""
            if not is_large_field(self.model):
                return True
            crps = self.score(alternative, 1 / 4).crps
            return bool(crps.mean() < self.score(current).crps[: len(crps)].mean())

        in_time = itertools.takewhile(lambda _: not self.deadline.has_passed, alternatives)
        screen = itertools.takewhile if stop_on_rejection else filter
        return self._select(
            name,
            itertools.chain([current], screen(is_promising, in_time)),
            lambda candidate: self.score(candidate).losses,
            stop_on_rejection=stop_on_rejection,
        )

    def _select(
        self,
        name: str,
        candidates: Iterable[Candidate],
        compute_losses: Callable[[Candidate], Tensor],
        **options: Any,
    ) -> Candidate:
        """Call `select_model` with `options`, and record the decision."""
        candidates, labels = itertools.tee(candidates)
        # A critical value of 0 compares means alone, and those losses may be on other pairs.
        groups = self._get_scorer().pairs.groups if options.get("critical_value") != 0 else None
        result = select_model(candidates, compute_losses, groups=groups, **options)
        self.decisions.append(record_decision(name, labels, result))
        return result.selected

    def _get_scorer(self, pair_fraction: float = 1.0) -> DrawScorer:
        count = min(max(round(pair_fraction * self.pair_count), 2), len(self.validation_pairs))
        if count not in self._scorers:
            self._scorers[count] = DrawScorer(self.model, self.validation_pairs[:count])
        return self._scorers[count]

    def _load_weights(self, candidate: Candidate) -> None:
        self.module.load_state_dict(self.weights[candidate.step])
