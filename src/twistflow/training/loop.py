"""`train_module`: the one training loop."""

import contextlib
import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from twistflow.data.global_random import seed_global_generator
from twistflow.devices import limit_to_one_thread
from twistflow.reporter import Reporter
from twistflow.training.checkpoint import Checkpoint, CheckpointContent
from twistflow.training.config import TrainingConfig
from twistflow.training.optimizers import count_values
from twistflow.training.ranks import Ranks
from twistflow.training.snapshots import Snapshot, SnapshotTracker
from twistflow.training.stepper import LossFunction, Stepper

AVERAGING_INTERVAL = 4  # in steps
AVERAGING_WINDOW = 1 / 20  # of the steps so far
VALIDATION_COUNT, MIN_VALIDATION_INTERVAL = 12, 20
MIN_CONVERGED_STEPS = 400  # the loss may be flat for a while before it first falls
COOLDOWN_FACTOR = 1.5  # a converged run ends at this multiple of its steps, so that its rate decays
MAX_SMALL_WEIGHT_COUNT = 2**18


@dataclass(frozen=True)
class TrainingContext:
    """Where a run shows its progress, the ranks that share it, and the file that resumes it."""

    reporter: Reporter = field(default_factory=Reporter)
    ranks: Ranks = field(default_factory=Ranks)
    checkpoint_path: Path | None = None

    @property
    def checkpoint_paths(self) -> tuple[Path, ...]:
        return () if self.checkpoint_path is None else (self.checkpoint_path,)


@dataclass(frozen=True)
class TrainingResult[Module: nn.Module]:
    """The outcome of `train_module`.

    Attributes:
        module: A frozen copy in evaluation mode, with the weights of `selected_step`: those of
            the lowest validation loss or, without validation, the last.
        loss_curve: Rows of (step, training loss, validation loss).
        diverged: Whether training ended because the loss was not finite.
        timed_out: Whether it ended because `max_seconds` had passed.
        trackers: The snapshots of `module`, or of each of its submodules, for later selection.
    """

    module: Module
    step_count: int
    selected_step: int
    loss_curve: tuple[tuple[float, ...], ...]
    diverged: bool
    timed_out: bool
    trackers: list[SnapshotTracker]


def train_module[Module: nn.Module, Batch](
    module: Module,
    compute_loss: LossFunction[Module, Batch],
    get_batch: Callable[[int], Batch],
    compute_validation_losses: Callable[[Module], Tensor] | None,
    config: TrainingConfig,
    context: TrainingContext | None = None,
    *,
    label: str = "Training",
    get_submodules: Callable[[Module], Sequence[nn.Module]] = lambda module: [module],
) -> TrainingResult[Module]:
    """Train a copy of `module` from its present weights. Frozen parameters stay as they are.

    Args:
        compute_loss: Maps (module, batch) to the scalar to minimise, or to that and the part of
            it to report.
        get_batch: Maps a step to its batch. Resuming is exact if that depends on the step alone.
            Ranks and CUDA graphs need a batch of tensors, in any nesting of tuples and lists.
        compute_validation_losses: Maps the module to the loss of each validation pair, (n,). It
            runs without gradients. A loss that is not finite ends the run as diverged.
        label: The title of the progress bar.
        get_submodules: The parts that each keep their own best weights. The validation losses are
            then (k, n), and the first part's decide when to stop.
    """
    context = context or TrainingContext()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if _is_small(module):
            stack.enter_context(limit_to_one_thread())
        if config.global_seed is not None:
            device = next(module.parameters()).device
            stack.enter_context(seed_global_generator(config.global_seed, device))

        stepper = Stepper(copy.deepcopy(module), compute_loss, config, context.ranks)
        run = _TrainingRun(stepper, compute_validation_losses, get_submodules, config)
        checkpoint = None
        if context.checkpoint_path is not None:
            checkpoint = Checkpoint(context.checkpoint_path, context.ranks)
            if checkpoint.path.exists():
                run.restore(checkpoint.load())
                context.reporter.log(f"Resuming from step {run.state.step:,}.")
            stack.enter_context(checkpoint.handle_signals())
        update_progress = stack.enter_context(context.reporter.show_progress(label))

        run.start()
        while not run.is_finished:
            run.advance(get_batch)
            update_progress(run.progress, run.describe_loss())
            if checkpoint and checkpoint.save_if_due(run.capture, run.is_finished):
                raise KeyboardInterrupt(f"Stopped at step {run.state.step:,}.")
        return run.finish()


@dataclass
class _TrainingState:
    """What a checkpoint stores beside tensors. `time_fraction` is that of `max_seconds` used."""

    step_limit: int
    step: int = 0
    time_fraction: float = 0.0
    loss_curve: list[tuple[float, ...]] = field(default_factory=list)
    diverged: bool = False
    stopped_early: bool = False


class _TrainingRun:
    """Steps, averages, validates and decides when to stop. All ranks make the same decisions."""

    def __init__(
        self,
        stepper: Stepper,
        compute_validation_losses: Callable[[Any], Tensor] | None,
        get_submodules: Callable[[Any], Sequence[nn.Module]],
        config: TrainingConfig,
    ) -> None:
        self.stepper, self.config, self.ranks = stepper, config, stepper.ranks
        self.compute_validation_losses = compute_validation_losses
        self.state = _TrainingState(config.steps)
        self.average = AveragedModel(stepper.module, multi_avg_fn=self._blend_weights)
        self.average.eval().requires_grad_(False)
        self.trackers = [SnapshotTracker(part) for part in get_submodules(self.average.module)]

    @property
    def progress(self) -> float:
        """The fraction of the steps or of the time that is used, whichever is larger."""
        state = self.state
        step_fraction = state.step / state.step_limit if state.step_limit else 1.0
        return min(max(step_fraction, state.time_fraction), 1.0)

    @property
    def is_finished(self) -> bool:
        return self.progress >= 1 or self.state.diverged or self.state.stopped_early

    def start(self) -> None:
        self._last_time = time.monotonic()
        if not self.state.loss_curve:
            loss = self._record_snapshots(training_loss=0.0)
            self.state.loss_curve.append((0, loss, loss))
            self.state.diverged = not math.isfinite(loss)
            # The first validation's time counts twice, to leave as much for the last.
            fraction = (time.monotonic() - self._last_time) / self.config.max_seconds
            (self.state.time_fraction,) = self.ranks.all_reduce_max(min(fraction, 0.5))

    def advance(self, get_batch: Callable[[int], Any]) -> None:
        """Take the steps up to the next update of the average, and validate if that is due."""
        state, config = self.state, self.config
        for _ in range(min(AVERAGING_INTERVAL, state.step_limit - state.step)):
            factor = config.schedule(self.progress)
            self.stepper.step(get_batch(state.step), config.learning_rate * factor)
            state.step += 1
            self._update_time_fraction()
            if state.time_fraction >= 1:
                break
        self.average.update_parameters(self.stepper.module)
        if self.progress >= 1 or self._is_validation_due():
            self._validate()

    def describe_loss(self) -> str:
        kind = "validation" if self.compute_validation_losses else "training"
        return f"{kind} loss {self.state.loss_curve[-1][2]:.4f}"

    def finish(self) -> TrainingResult[Any]:
        state = self.state
        role = "best" if self.compute_validation_losses else "latest"
        for tracker in self.trackers:
            tracker.module.load_state_dict(tracker.snapshots[role].weights)
        return TrainingResult(
            module=self.average.module,
            step_count=state.step,
            selected_step=self.trackers[0].snapshots[role].step,
            loss_curve=tuple(tuple(row) for row in state.loss_curve),
            diverged=state.diverged,
            timed_out=state.time_fraction >= 1,
            trackers=self.trackers,
        )

    def capture(self) -> CheckpointContent:
        groups = self._get_live_tensors() | {"random": {"cpu": torch.get_rng_state()}}
        snapshot_steps = []
        for index, tracker in enumerate(self.trackers):
            snapshot_steps.append({role: one.step for role, one in tracker.snapshots.items()})
            for one in tracker.snapshots.values():
                groups[f"snapshot {index} {one.step}"] = one.weights | {"": one.losses}
        return groups, {"state": asdict(self.state), "snapshot_steps": snapshot_steps}

    def restore(self, content: CheckpointContent) -> None:
        groups, record = content
        self.state = _TrainingState(**record["state"])
        for group, named in self._get_live_tensors().items():
            for name, tensor in named.items():
                tensor.copy_(groups[group][name])
        if self.config.global_seed is not None:
            torch.set_rng_state(groups["random"]["cpu"])
        for index, tracker in enumerate(self.trackers):
            for role, step in record["snapshot_steps"][index].items():
                weights = dict(groups[f"snapshot {index} {step}"])
                tracker.snapshots[role] = Snapshot(step, weights.pop(""), weights)

    def _update_time_fraction(self) -> None:
        state, max_seconds = self.state, self.config.max_seconds
        if math.isfinite(max_seconds):
            previous_time, self._last_time = self._last_time, time.monotonic()
            fraction = state.time_fraction + (self._last_time - previous_time) / max_seconds
            (state.time_fraction,) = self.ranks.all_reduce_max(fraction)

    def _get_live_tensors(self) -> dict[str, dict[str, Tensor]]:
        return {
            "module": self.stepper.module.state_dict(),
            "average": self.average.state_dict(),
            "optimizer": self.stepper.optimizer.buffers,
            "loss": {"sum": self.stepper.loss_sum},
        }

    def _blend_weights(self, averaged: Any, current: Any, _: object) -> None:
        weight = min(AVERAGING_INTERVAL / (AVERAGING_WINDOW * self.state.step), 1.0)
        torch._foreach_lerp_(averaged, current, weight if self.config.average else 1.0)

    def _is_validation_due(self) -> bool:
        """Validate often at first, when a small dataset may already overfit, and then evenly."""
        step, last_step = self.state.step, self.state.loss_curve[-1][0]
        interval = min(last_step / 2, step / self.progress / VALIDATION_COUNT)
        return step >= last_step + max(interval, MIN_VALIDATION_INTERVAL)

    def _validate(self) -> None:
        state, config = self.state, self.config
        training_loss = float(self.stepper.loss_sum) / (state.step - state.loss_curve[-1][0])
        self.stepper.loss_sum.zero_()
        loss = self._record_snapshots(training_loss)
        if math.isfinite(loss):
            state.loss_curve.append((state.step, training_loss, loss))
        diverged, is_overfitting, has_converged = self.ranks.all_reduce_max(
            not math.isfinite(loss),
            config.stop_on_overfitting and self._is_overfitting(),
            self._has_converged(),
        )
        state.diverged = bool(diverged)
        state.stopped_early = bool(is_overfitting)
        if has_converged:
            state.step_limit = min(state.step_limit, round(COOLDOWN_FACTOR * state.step))

    @torch.no_grad()
    def _record_snapshots(self, training_loss: float) -> float:
        """Return the first part's mean validation loss."""
        if self.compute_validation_losses is None:
            losses = torch.full((len(self.trackers), 1), training_loss)
        else:
            losses = torch.atleast_2d(self.compute_validation_losses(self.average.module)).cpu()
        if self.state.step > 0 and not losses.isfinite().all():
            return math.nan
        for tracker, part_losses in zip(self.trackers, losses, strict=False):
            tracker.record(self.state.step, part_losses)
        return float(losses[0].mean())

    def _is_overfitting(self) -> bool:
        """Whether the first part overfits, and no other part is still improving."""
        first, *others = self.trackers
        step = self.state.step
        return first.is_overfitting() and all(one.snapshots["best"].step < step for one in others)

    def _has_converged(self) -> bool:
        """Whether the second half of the steps so far lowered the validation loss too little."""
        state, config = self.state, self.config
        if config.min_gain is None or state.step < max(MIN_CONVERGED_STEPS, config.steps / 6):
            return False
        halfway_loss = min(loss for step, _, loss in state.loss_curve if step <= state.step / 2)
        return halfway_loss - min(loss for _, _, loss in state.loss_curve) < config.min_gain


def _is_small(module: nn.Module) -> bool:
    """Whether its steps are mostly overhead, so that more threads gain nothing."""
    convolutions = nn.Conv1d | nn.Conv2d | nn.Conv3d
    has_convolution = any(isinstance(layer, convolutions) for layer in module.modules())
    return not has_convolution and count_values(list(module.parameters())) <= MAX_SMALL_WEIGHT_COUNT
