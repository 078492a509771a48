"""The explanation and the advice in a report."""

from collections.abc import Sequence

import numpy as np

from twistflow.diagnostics.calibration.diagnosis import Diagnosis
from twistflow.diagnostics.calibration.local_errors import (
    BIN_COUNT,
    MAX_SHIFT,
    MAX_WIDTH_RATIO,
    LocalErrors,
)
from twistflow.diagnostics.calibration.samples import CalibrationSamples
from twistflow.diagnostics.calibration.verdict import Finding

MAX_LISTED_COUNT = 6
MIN_REPORTED_WIDTH_FACTOR = 1.1
MAX_MISFIT_RATIO = 1.25
MIN_PAIRS_PER_VARIABLE = 300
MIN_TRIAL_COUNT = 10
MIN_CONCENTRATION = 2.0  # a region is named if its inaccurate fraction is this times the rest's

ADVICE = {
    "calibrated": (
        "The posterior is calibrated on average, under the prior and the simulator that made the "
        "pairs. To test the posterior of your own observation, give check_observation the "
        "simulator."
    ),
    "too narrow": (
        "Do not trust the intervals. Train on more pairs. If pairs overlap or share a source, "
        "give fit their `groups`, so that it calibrates on independent ones."
    ),
    "too wide": "Train for more steps, or on more pairs.",
    "biased": (
        "Check that these pairs have the same prior, simulator and units as the training pairs. "
        "If so, train for more steps."
    ),
    "wrong correlations": (
        "Do not trust the intervals of sums, differences or region means. Train for more steps, or "
        "on more pairs."
    ),
    "wrong texture": (
        "Do not measure areas, peaks or edges on the draws. Train for more steps, or on more pairs."
    ),
    "locally inaccurate": (
        "Do not trust the posterior of any one observation. Train on more pairs, or use focus on "
        "your observation."
    ),
    "too few pairs": "Check again with 200 or more new pairs, from 50 or more groups.",
}


def write_explanation(diagnosis: Diagnosis, samples: CalibrationSamples) -> str:
    """Return the verdict's meaning, and any further faults."""
    sentences = [_describe_finding(finding, len(samples.pairs)) for finding in diagnosis.findings]
    if diagnosis.local_errors is not None and diagnosis.local_errors.fraction > 0:
        sentences.append(_describe_local_errors(diagnosis.local_errors, samples))
    return " ".join(sentences)


def write_advice(
    diagnosis: Diagnosis, samples: CalibrationSamples, informative: bool, misfit_ratio: float
) -> str:
    finding, loss = diagnosis.finding, diagnosis.loss
    sentences = []
    if not informative and finding.verdict != "too few pairs":
        sentences.append(
            "The draws are no better than the prior's: either y has little information about x, "
            "or the model has not learned it."
        )
    if misfit_ratio > MAX_MISFIT_RATIO and not finding.loses_information:
        sentences.append(
            f"The draws' misfit to y is {misfit_ratio:.1f} times the truth's: more training would "
            "reduce it."
        )
    if finding.is_fault and samples.sampling.twist:
        route = samples.model.method.exact_route
        sentences.append(f"A twist above 0 is not the exact posterior. Use {route}.")
    if finding.verdict == "calibrated" and diagnosis.local_errors is not None:
        if loss is None:
            sentences.append(
                "Whether the draws use all of y was not tested: that needs a learned likelihood, "
                "and no `mask`."
            )
        elif loss.is_significant and loss.width_factor > MIN_REPORTED_WIDTH_FACTOR:
            sentences.append(
                f"On average the intervals are {loss.width_factor:.2f} times as wide as y allows. "
                + _suggest_remedy(samples)
            )
    if finding.loses_information:
        sentences.append(
            "y supports narrower intervals, and a single posterior may be off centre. "
            + _suggest_remedy(samples)
        )
    else:
        sentences.append(ADVICE[finding.verdict])
    return " ".join(sentences)


def format_list(items: Sequence[str], separator: str = ", ") -> str:
    text = separator.join(items[:MAX_LISTED_COUNT])
    if len(items) > MAX_LISTED_COUNT:
        text += f"{separator}and {len(items) - MAX_LISTED_COUNT} more"
    return text


def _describe_finding(finding: Finding, pair_count: int) -> str:
    names = format_list(finding.at_fault)
    spread = f"about {finding.size:.2f} times the correct spread"
    if finding.loses_information:
        return (
            "The draws leave part of y unused: the truth has a higher likelihood than they do. "
            f"They have {spread}, or more, in {names}."
        )
    return {
        "calibrated": f"On {pair_count:,} pairs, the intervals cover the truth at their levels.",
        "too narrow": f"The draws are overconfident: {spread} in {names}.",
        "too wide": f"The draws are underconfident: {spread} in {names}.",
        "biased": (
            f"The draws lie to one side of the truth in {names}, by up to "
            f"{abs(finding.size):.2f} posterior sd."
        ),
        "wrong correlations": f"A linear combination of {names} has {spread}.",
        "wrong texture": (
            f"The draws' texture differs from the truth's in: {names}. In the first, the draws "
            f"average {finding.size:.2f} times the truth."
        ),
        "locally inaccurate": "The ranks are uniform only on average over the pairs.",
        "too few pairs": f"{pair_count:,} pairs show no fault, but are too few to rule one out.",
    }[finding.verdict]


def _describe_local_errors(errors: LocalErrors, samples: CalibrationSamples) -> str:
    text = (
        f"For about {errors.fraction:.0%} of the observations or more, the posterior is off by "
        f"over {MAX_WIDTH_RATIO} times in width or {MAX_SHIFT} sd in location"
    )
    means = samples.values["mean"]
    fractions = errors.average_by_bin(means)
    column, index = divmod(int(fractions.argmax()), BIN_COUNT)
    highest = float(fractions[column, index])
    elsewhere = (BIN_COUNT * errors.fraction - highest) / (BIN_COUNT - 1)
    if highest < MIN_CONCENTRATION * elsewhere:
        return f"{text}, throughout the prior."
    low, high = np.quantile(means[:, column], [index / BIN_COUNT, (index + 1) / BIN_COUNT])
    name = samples.scoring.names[column]
    return f"{text}: for {highest:.0%} of those with {name} from {low:.3g} to {high:.3g}."


def _suggest_remedy(samples: CalibrationSamples) -> str:
    """Return the remedy for the most likely cause of lost information in this model."""
    model, history = samples.model, samples.model.history
    if model.settings.distilled:
        return "Check the teacher too. If it is accurate, distill with more passes."
    if model.settings.architecture.own_summary:
        return "Your encoder may discard information: give it more outputs, or fit without one."
    if not model.settings.preconditioned:
        return "Fit with the default method and network, which start from an estimate of x."
    if _has_undeclared_trials(samples):
        axes = "sv"[: len(model.y.shape)]
        return f"y looks like a set of trials. If it is, fit with Config(y_axes={axes!r})."
    if history.pair_count < MIN_PAIRS_PER_VARIABLE * model.x.size:
        return f"{history.pair_count:,} pairs are few for this x: simulate several times as many."
    if history.selected_step >= 0.9 * history.steps:
        steps = max(4 * history.steps, 2000)
        return (
            f"Training was still improving when it ended: fit with steps={steps}. With "
            "initial_model=model, that continues from these weights."
        )
    return (
        "Longer training did not help. Simulate more pairs, or use focus on your observation. If "
        "the simulator has no noise, add the instrument's."
    )


def _has_undeclared_trials(samples: CalibrationSamples) -> bool:
    """Return whether y looks exchangeable: no trend, and equal differences at lags 1 and T / 2."""
    space = samples.model.y
    if space.trial_width or len(space.shape) not in (1, 2) or space.shape[0] < MIN_TRIAL_COUNT:
        return False
    y = space.unflatten(samples.pairs.y[:500])
    if isinstance(y, dict) or np.isnan(y).any():
        return False
    ranks = y.reshape(-1, *y.shape[2:]).argsort(axis=0).argsort(axis=0).reshape(y.shape)
    ranks = ranks / ranks.max()
    near, far = (np.abs(ranks[:, lag:] - ranks[:, :-lag]).mean() for lag in (1, y.shape[1] // 2))
    is_stationary = ranks.mean(axis=0).std(axis=0).max() < 0.5 / len(y) ** 0.5
    return bool(is_stationary and abs(near - far) < 0.03 * far)
