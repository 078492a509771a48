"""`check`: tests a model's calibration on pairs that were not used in training."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import to_real_array
from twistflow.data.pairs import Pairs, build_pairs
from twistflow.devices import create_generator, with_standard_defaults
from twistflow.diagnostics.calibration.advice import write_advice, write_explanation
from twistflow.diagnostics.calibration.diagnosis import diagnose_samples
from twistflow.diagnostics.calibration.effects import add_effect_statistics
from twistflow.diagnostics.calibration.metrics import (
    compute_disagreement,
    compute_overall_metrics,
    compute_variable_metrics,
)
from twistflow.diagnostics.calibration.predictive import run_predictive_check, run_residual_check
from twistflow.diagnostics.calibration.samples import draw_samples
from twistflow.diagnostics.calibration.scoring import create_scoring
from twistflow.diagnostics.calibration.statistics import (
    StatisticFunctions,
    summarize_statistic,
    validate_statistics,
)
from twistflow.diagnostics.replication.replicators import (
    SimulatorFunction,
    create_known_replicator,
)
from twistflow.diagnostics.report import Report
from twistflow.errors import InputError, require_count
from twistflow.posterior.joint import JointModel
from twistflow.posterior.model import Model, require_model
from twistflow.posterior.resizing import resize_for_observation
from twistflow.reporter import Reporter
from twistflow.spaces.space import Space
from twistflow.stats.ensemble import is_better_than_prior

MIN_DRAW_COUNT = 8
MIN_PAIR_COUNT = 3
MAX_SCORED_VALUE_COUNT = 2**26


@with_standard_defaults
def check(
    model: Model,
    x: Any,
    y: Any = None,
    *,
    groups: Any = None,
    draws: int | None = None,
    twist: float | None = None,
    mask: Any = None,
    statistics: StatisticFunctions | None = None,
    simulator: SimulatorFunction | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Return a report on the model's calibration. Pairs that `fit` was given are refused.

    Args:
        x, y: A batch of test pairs. A model with an operator simulates y if it is omitted, or if
            it holds only each scan's settings.
        groups: A label for each pair, as in `fit`. Standard errors are over groups.
        draws: The number for each pair; by default 99 for vectors and 19 for fields.
        twist: A route other than the model's own.
        mask: True where x is to be scored, shaped as one x or as its grid.
        statistics: Further quantities to test, by name. Each function maps a batch of n values of
            x, as NumPy arrays, to n numbers.
        simulator: `simulator(x, rng) -> y` for one x, for a posterior predictive check. By default
            that uses the model's operator, if it has one.
    """
    rng = np.random.default_rng(require_count("seed", seed, minimum=0))
    functions = validate_statistics(statistics)
    y = require_model("model", model).complete_observations(x, y, rng)
    if isinstance(model, JointModel):
        if simulator is not None:
            raise InputError("simulator does not go with an x that holds a field and parameters.")
        check_factor = partial(check, groups=groups, draws=draws, seed=seed, progress=progress)
        field, parameters = model.split_unknowns(x)
        given = model.append_parameters(
            model.y.to_rows(y)[0], model.parameters.x.to_rows(parameters)[0]
        )
        return _merge_reports(
            check_factor(model.field, field, given, twist=twist, mask=mask, statistics=statistics),
            check_factor(model.parameters, parameters, y),
        )
    model = resize_for_observation(model, y)
    scored = _parse_mask(model.x, mask)
    replicator = create_known_replicator(model, simulator)
    pairs = gather_test_pairs(model, x, y, groups)
    scoring = create_scoring(model.x, scored, pairs.x)
    draws = scoring.default_draw_count if draws is None else draws
    draws = require_count("draws", draws, MIN_DRAW_COUNT)
    max_pair_count = MAX_SCORED_VALUE_COUNT // max(int(scored.sum()), draws)
    if not MIN_PAIR_COUNT <= len(pairs) <= max_pair_count:
        raise InputError(
            f"check takes from {MIN_PAIR_COUNT} to {max_pair_count:,} pairs for this model, and "
            f"has {len(pairs):,}."
        )

    sampling = model.resolve_sampling(twist)
    samples = draw_samples(model, pairs, sampling, scoring, draws, seed, functions, progress)
    samples = add_effect_statistics(samples, x, y, seed)
    show_progress = Reporter(progress).show_progress
    with show_progress("Testing the ranks"):
        diagnosis = diagnose_samples(samples, create_generator(seed))
    informative = is_better_than_prior(
        samples.values["crps"], samples.values["prior_crps"], pairs.groups, not model.x.grid
    )
    with show_progress("Computing the metrics"):
        metrics = compute_overall_metrics(samples, diagnosis) | run_residual_check(samples)
        if model.others:
            metrics["disagreement"] = compute_disagreement(samples, seed)
    replicates = None
    if replicator is not None:
        with show_progress("Simulating replicates"):
            predictive_metrics, replicates = run_predictive_check(samples, replicator, seed)
        metrics |= predictive_metrics
    misfit_ratio = metrics.get("predictive_misfit_ratio", 1.0)
    return Report(
        verdict=diagnosis.finding.verdict,
        informative=informative,
        explanation=write_explanation(diagnosis, samples),
        advice=write_advice(diagnosis, samples, informative, misfit_ratio),
        at_fault=diagnosis.at_fault,
        pairs=len(pairs),
        dropped=pairs.dropped_count,
        draws=draws,
        metrics=metrics,
        variables=compute_variable_metrics(samples),
        statistics={
            name: summarize_statistic(values)
            for name, values in (samples.structure | samples.statistics).items()
        },
        samples=samples,
        diagnosis=diagnosis,
        replicates=replicates,
    )


def _merge_reports(field: Report, parameters: Report) -> Report:
    """Return the report on a `JointModel`, which is calibrated if both of its factors are."""
    is_parameter_verdict = not field.diagnosis.finding.is_fault and (
        parameters.verdict != "calibrated"
    )
    deciding = parameters if is_parameter_verdict else field
    return replace(
        field,
        verdict=deciding.verdict,
        informative=field.informative or parameters.informative,
        explanation=(
            f"The parameters: {parameters.headline}. {parameters.explanation} "
            f"The field, given their true values: {field.headline}. {field.explanation}"
        ),
        advice=deciding.advice,
        at_fault=parameters.at_fault + field.at_fault,
        variables=field.variables | parameters.variables,
    )


def gather_test_pairs(model: Model, x: Any, y: Any, groups: Any = None) -> Pairs:
    """Return the user's pairs as flat rows. Raises if `fit` was given them."""
    pairs = build_pairs(x, y, (model.x, model.y), groups)
    if model.history.seen is not None:
        model.history.seen.require_unseen((model.x, model.y), pairs)
    return pairs


def _parse_mask(space: Space, mask: Any) -> Tensor:
    """Return which values of a flat x are scored: those in `mask` that are not constant."""
    scored = space.varies
    if mask is not None:
        selected = to_real_array(mask, "mask") != 0
        if selected.shape == space.shape:
            selected = space.flatten(selected[None])
        elif selected.shape != (space.grid or None):
            raise InputError(
                f"mask has shape {selected.shape}; it must be shaped as one x, {space.shape}, or "
                "as its grid."
            )
        scored = scored & torch.from_numpy(np.resize(selected, space.size))
    if not scored.any():
        raise InputError("There is nothing to check: x is constant wherever it is scored.")
    return scored
