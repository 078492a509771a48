"""The accuracy verdict: compares one posterior with a second estimate, and tests that estimate."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from twistflow.arrays import Array
from twistflow.data.pairs import Pairs
from twistflow.diagnostics.accuracy.estimate import PosteriorEstimator
from twistflow.diagnostics.calibration.local_errors import (
    ERROR_LIMITS,
    MAX_INACCURATE_FRACTION,
)
from twistflow.diagnostics.calibration.samples import create_posterior, sample_batch
from twistflow.diagnostics.report import Report
from twistflow.posterior.model import Model
from twistflow.stats.moments import compare_moments, compute_error_size

MAX_VARIABLE_COUNT = 32
MIN_PAIR_COUNT = 500
FLOW_DRAW_COUNT = 16
# "accurate" needs all three of these. The error is a multiple of the limits in `local_errors`.
MAX_ACCURATE_ERROR = 0.65
MAX_EXPONENT_RATIO = 1.5  # noise that lowers the exponent this far widens the estimate by 1.22
MAX_CORRELATION = 0.2  # of the estimate's residuals with any prediction of them


@dataclass(frozen=True)
class Accuracy:
    """A `verdict` of "accurate", "inaccurate" or "undetermined", and its `explanation`.

    `width_factor` and `shift` are by variable, and empty if there is no second estimate.
    """

    verdict: str
    explanation: str
    width_factor: dict[str, float] = field(default_factory=dict)
    shift: dict[str, float] = field(default_factory=dict)

    def with_caveat(self, caveat: str) -> Self:
        return replace(self, explanation=f"{self.explanation} {caveat}")


def assess_accuracy(
    model: Model, observed: Array, draws: Array, local_x: Array, local_y: Array, seed: int
) -> Accuracy:
    """Return the accuracy of the flat `draws` (n, D) for the flat row `observed`.

    `local_x` (R, D) are some of the draws, and `local_y` (R, M) the simulator's output for them.
    """
    if reason := _explain_unsupported(model):
        return Accuracy("undetermined", reason)
    if len(local_x) < MIN_PAIR_COUNT:
        return Accuracy("undetermined", f"The test needs {MIN_PAIR_COUNT} replicates or more.")
    # The split is contiguous, because consecutive pairs may share an x.
    pairs, count = Pairs(local_x, local_y, np.arange(len(local_x))), len(local_x) // 3
    training, validation = pairs[count:], pairs[:count]
    estimator = PosteriorEstimator.from_model(model, seed).with_local_pairs(training, validation)
    accuracy, error = _compare_draws(estimator, observed, draws)
    correction = estimator.correction
    assert correction is not None
    if not accuracy.shift:
        return accuracy

    posterior = create_posterior(model, model.settings.sampling, validation.y)
    flow_draws = sample_batch(posterior, FLOW_DRAW_COUNT, seed + 1)
    flow_scores = estimator.to_scores(flow_draws.reshape(-1, model.x.size)).view(flow_draws.shape)
    if correction.correlate_with_estimates(flow_scores.mean(dim=1)).max() > MAX_CORRELATION:
        return accuracy.with_caveat("But the model uses information in y that it misses.")
    if error > 1:
        return replace(accuracy, verdict="inaccurate")
    if error > MAX_ACCURATE_ERROR:
        return accuracy.with_caveat("That is too near the limit to decide.")
    is_recalibrated = abs(correction.exponents.sum().log()) > math.log(MAX_EXPONENT_RATIO)
    correlations = correction.correlate_with_data(model.y.encode(validation.y))
    if is_recalibrated or correlations.max() > MAX_CORRELATION:
        return accuracy.with_caveat("But the learned likelihood behind it is imprecise near y.")
    return replace(accuracy, verdict="accurate")


def assess_accuracy_by_pairs(
    model: Model, observed: Array, draws: Array, nearby: Report, seed: int
) -> Accuracy:
    """Return the accuracy without a simulator, from `check` on the test pairs near `observed`.

    Those pairs can confirm the learned likelihood's disagreements with the flow. They cannot show
    that the two share no error, so the verdict is never "accurate".
    """
    if reason := _explain_unsupported(model):
        return Accuracy("undetermined", reason)
    accuracy, error = _compare_draws(PosteriorEstimator.from_model(model, seed), observed, draws)
    if error > 1 and nearby.metrics.get("inaccurate_fraction", 0) > MAX_INACCURATE_FRACTION:
        return replace(accuracy, verdict="inaccurate")
    return accuracy.with_caveat("To test that estimate, give your simulator.")


def _explain_unsupported(model: Model) -> str:
    """Return why `model` has no second estimate, or an empty string if it has one."""
    space = model.x
    if model.conditioner.likelihood is None:
        return "This model has no learned likelihood."
    if model.effects is not None:
        return "The test takes no x with an entry for each group."
    is_supported = space.size <= MAX_VARIABLE_COUNT and bool(space.varies.all())
    if not is_supported or space.periodic or space.discrete.any():
        return (
            f"The test needs an x of at most {MAX_VARIABLE_COUNT} continuous variables, none of "
            "them periodic or constant."
        )
    return ""


def _compare_draws(
    estimator: PosteriorEstimator, observed: Array, draws: Array
) -> tuple[Accuracy, float]:
    """Return an undetermined `Accuracy`, and the worst error as a multiple of its limit."""
    reference, names = estimator.sample(observed, draws), estimator.model.x.names
    if reference is None:
        return Accuracy("undetermined", "Sequential Monte Carlo did not converge."), 0.0
    widths, shifts = compare_moments(draws, reference)
    error, worst = compute_error_size(shifts, widths, ERROR_LIMITS).max(dim=0)
    explanation = (
        f"Against a local estimate, the worst variable, {names[worst]}, has "
        f"{widths[worst]:.2f} times the width and a shift of {shifts[worst]:.2f} sd."
    )
    by_name = (dict(zip(names, values.tolist(), strict=True)) for values in (widths, shifts))
    return Accuracy("undetermined", explanation, *by_name), float(error)
