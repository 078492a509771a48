"""Choosing among models by one paired test on validation pairs."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from twistflow.arrays import Array
from twistflow.stats.ensemble import is_significantly_lower

WORST_FRACTION = 0.1


@dataclass(frozen=True)
class SelectionResult[Candidate]:
    """The `selected` candidate, its `index`, and the `losses` (n,) of each that was evaluated."""

    selected: Candidate
    index: int
    losses: list[Tensor]


def select_model[Candidate](
    candidates: Iterable[Candidate],
    compute_losses: Callable[[Candidate], Tensor],
    *,
    groups: Array | None = None,
    tolerance: float = 0.0,
    critical_value: float = 2.0,
    target_loss: float = -math.inf,
    stop_on_rejection: bool = False,
) -> SelectionResult[Candidate]:
    """Return the first candidate, replaced in turn by each later one that is significantly better.

    Args:
        candidates: Simplest first. They are evaluated one at a time, and only as needed.
        compute_losses: Gives a candidate's loss on each of the same n validation pairs, (n,).
            A candidate with a loss that is not finite loses to any other.
        groups: A label for each pair, (n,). Pairs with one label are not independent.
        tolerance: A gain in the mean loss up to this does not justify a later candidate.
        critical_value: The standard errors by which the gain must exceed `tolerance`.
        target_loss: The first candidate whose mean loss is at most this is selected at once.
        stop_on_rejection: Whether to stop at the first candidate that is not selected, as suits
            increasing values of one parameter.
    """
    all_losses: list[Tensor] = []
    result: SelectionResult[Candidate] | None = None
    for index, candidate in enumerate(candidates):
        losses = compute_losses(candidate)
        all_losses.append(losses)
        if losses.isfinite().all() and losses.mean() <= target_loss:
            return SelectionResult(candidate, index, all_losses)
        if result is None:
            is_better = True
        elif not (losses.isfinite().all() and all_losses[result.index].isfinite().all()):
            is_better = bool(losses.isfinite().all())
        else:
            baseline = all_losses[result.index]
            is_better = is_significantly_lower(losses + tolerance, baseline, critical_value, groups)
        if is_better:
            result = SelectionResult(candidate, index, all_losses)
        elif stop_on_rejection:
            break
    if result is None:
        raise ValueError("select_model needs at least one candidate.")
    return result


def compute_tail_losses(losses: Tensor) -> Tensor:
    """Return a loss for each pair, (n,), whose mean is that of the worst tenth of `losses` (n,).

    This is the conditional value at risk in the form of Rockafellar and Uryasev (2000).
    """
    threshold = losses.quantile(1 - WORST_FRACTION, interpolation="higher")
    return threshold + (losses - threshold).clamp(min=0) / WORST_FRACTION
