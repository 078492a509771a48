"""Copies of a module's weights, with their validation losses."""

from dataclasses import dataclass

from torch import Tensor, nn

from twistflow.stats.selection import select_model

MAX_PAIR_GAIN = 20.0  # so that one outlier cannot decide which snapshot is the best
MIN_OVERFITTING_STEPS = 200


@dataclass(frozen=True)
class Snapshot:
    step: int
    losses: Tensor  # one for each validation pair
    weights: dict[str, Tensor]


class SnapshotTracker:
    """Keeps one module's "first", "best" and "latest" snapshots."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.snapshots: dict[str, Snapshot] = {}

    def record(self, step: int, losses: Tensor) -> None:
        """Take a snapshot, which becomes the best one unless its mean loss is higher."""
        weights = {name: value.detach().clone() for name, value in self.module.state_dict().items()}
        latest = self.snapshots["latest"] = Snapshot(step, losses, weights)
        self.snapshots.setdefault("first", latest)
        gains = self.snapshots.setdefault("best", latest).losses - losses
        if gains.clamp(-MAX_PAIR_GAIN, MAX_PAIR_GAIN).mean() >= 0:
            self.snapshots["best"] = latest

    def is_overfitting(self) -> bool:
        """Whether a snapshot from the first half of the run is significantly the best."""
        best, latest = self.snapshots["best"], self.snapshots["latest"]
        is_early = latest.step >= 2 * best.step + MIN_OVERFITTING_STEPS
        return is_early and _select_snapshot([latest, best], critical_value=2.0) is best

    def select_snapshot(self, includes_first: bool) -> Snapshot:
        """Return the latest snapshot, unless the best is significantly better.

        If `includes_first`, return the initial weights unless those are significantly worse.
        """
        first, best, latest = (self.snapshots[role] for role in ("first", "best", "latest"))
        trained = _select_snapshot([latest, best], critical_value=1.5)
        return _select_snapshot([first, trained], critical_value=1.0) if includes_first else trained


def _select_snapshot(snapshots: list[Snapshot], critical_value: float) -> Snapshot:
    return select_model(
        snapshots, lambda snapshot: snapshot.losses, critical_value=critical_value
    ).selected
