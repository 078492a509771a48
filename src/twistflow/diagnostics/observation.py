"""`check_observation`: tests whether the simulator could have produced one real observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from twistflow.arrays import Array, to_real_array
from twistflow.devices import with_standard_defaults
from twistflow.diagnostics.accuracy.assessment import (
    Accuracy,
    assess_accuracy,
    assess_accuracy_by_pairs,
)
from twistflow.diagnostics.calibration.samples import create_posterior
from twistflow.diagnostics.check import check, gather_test_pairs
from twistflow.diagnostics.observation_report import (
    REPORT_SUFFIXES,
    ObservationReport,
    write_advice,
    write_explanation,
)
from twistflow.diagnostics.replication.comparison import Comparison
from twistflow.diagnostics.replication.entries import CurveComparison
from twistflow.diagnostics.replication.predictive_test import run_predictive_test
from twistflow.diagnostics.replication.replicators import (
    SimulatorFunction,
    create_known_replicator,
    create_learned_replicator,
    is_redrawing_covariates,
)
from twistflow.diagnostics.report import Report
from twistflow.errors import InputError, require_count
from twistflow.posterior.model import Model, require_model
from twistflow.posterior.posterior import Posterior
from twistflow.posterior.resizing import resize_for_observation
from twistflow.posterior.summary import SUMMARY_COLUMNS, Summary
from twistflow.reporter import Reporter
from twistflow.spaces.groups import has_groups
from twistflow.spaces.space import Space

__all__ = ["REPORT_SUFFIXES", "ObservationReport", "check_observation"]

MIN_REPLICATE_COUNT = 199
MAX_REPLICATE_COUNT = 999
MAX_REPLICATE_VALUE_COUNT = 2**23
VECTOR_DRAW_COUNT = 3000
FIELD_DRAW_COUNT = 24
PRIOR_DRAW_COUNT = 20_000
NEARBY_PAIR_COUNT = 200
MAX_TEST_PAIR_COUNT = 5000


@with_standard_defaults
def check_observation(
    model: Model,
    y: Any,
    simulator: SimulatorFunction | None = None,
    pairs: tuple[Any, ...] | None = None,
    *,
    positions: Any = None,
    replicates: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> ObservationReport:
    """Return a comparison of one observation `y` with replicates simulated from its posterior.

    With a `simulator`, the report also says whether that posterior is accurate.

    Args:
        simulator: `simulator(x, rng) -> y` for one x. It is also given the parts of y that it has
            further parameters for, such as a dose. The default is the model's operator if it has
            one, and otherwise its learned likelihood.
        pairs: Test pairs (x, y) or (x, y, groups). Calibration is checked on those nearest to y.
        positions: The abscissa of a curve, as an array or as {"time [s]": array}. The default is
            an increasing covariate of the same length, if y has one.
        replicates: Their number; by default 999, or as few as 199 for a large y.
    """
    model = resize_for_observation(require_model("model", model), y)
    if replicates is None:
        affordable = MAX_REPLICATE_VALUE_COUNT // model.y.size
        replicates = min(max(affordable, MIN_REPLICATE_COUNT), MAX_REPLICATE_COUNT)
    replicates = require_count("replicates", replicates, MIN_REPLICATE_COUNT)
    rng = np.random.default_rng(require_count("seed", seed, minimum=0))
    posterior = Posterior(model, model.build_sampler(model.settings.sampling), y)
    replicator, observed = create_known_replicator(model, simulator), posterior.rows[0]
    draw_count = FIELD_DRAW_COUNT if model.x.grid else VECTOR_DRAW_COUNT
    show_progress = Reporter(progress).show_progress
    with show_progress("Sampling"):
        draws = posterior.sample_rows(draw_count, seed, "check_observation")
        nearby = None if pairs is None else _check_nearby(model, draws, pairs, seed)

    is_unused = replicator is not None and is_redrawing_covariates(
        model, replicator, draws, observed
    )
    if replicator is None or is_unused:
        replicator = create_learned_replicator(model)
    with show_progress("Simulating replicates"):
        test = run_predictive_test(model, replicator, observed, draws, replicates, rng)
    unfamiliar = bool(np.any(posterior.unfamiliar.tolist()))

    is_fit = not test.discrepancies and not unfamiliar
    with show_progress("Testing the accuracy"):
        if not is_fit:
            accuracy = Accuracy("undetermined", "The test needs an observation that fits.")
        elif not replicator.is_learned:
            accuracy = assess_accuracy(model, observed, draws, test.x, test.y, seed)
        elif nearby is not None:
            accuracy = assess_accuracy_by_pairs(model, observed, draws, nearby, seed)
        else:
            accuracy = Accuracy("undetermined", "The test needs your simulator, or test pairs.")

    advice = write_advice(test, unfamiliar, accuracy.verdict)
    if is_unused:
        advice += (
            " The simulator was not used, because it draws its own covariates or sizes. Let it "
            "take y's by name, as in simulator(x, rng, dose)."
        )
    elif replicator.is_learned and test.discrepancies:
        advice += " Give the simulator, to rule out an error of the learned likelihood."
    elif accuracy.verdict == "undetermined" and accuracy.shift:
        advice += " To settle the accuracy, compare with twistflow.focus(prior, simulator, y)."
    if nearby is not None:
        advice += f" On test pairs near y, the verdict is “{nearby.verdict}”. {nearby.explanation}"
    mask = np.zeros(len(observed), bool)
    for discrepancy in test.discrepancies:
        mask[discrepancy.columns] = True
    responses = [part for part in test.comparisons if not part.is_fixed.all()] or test.comparisons
    prior = model.sample_prior(PRIOR_DRAW_COUNT, seed)
    return ObservationReport(
        verdict="fits" if is_fit else "does not fit",
        tail_probability=test.tail_probability,
        unfamiliar=unfamiliar,
        explanation=write_explanation(test, unfamiliar, replicator.source),
        advice=advice,
        at_fault=[discrepancy.where for discrepancy in test.discrepancies],
        discrepancies=test.discrepancies,
        source=replicator.source,
        replicates=len(test.y),
        accuracy=accuracy.verdict,
        accuracy_explanation=accuracy.explanation,
        width_factor=accuracy.width_factor,
        shift=accuracy.shift,
        variables=_summarize_variables(model, draws, prior),
        nearby=nearby,
        mask=_unflatten_mask(model.y, mask, observed),
        posterior=posterior,
        draws=draws,
        prior=prior,
        comparisons=responses,
        positions=_parse_positions(positions, responses) or _infer_positions(test.comparisons),
    )


def _unflatten_mask(space: Space, mask: Array, observed: Array) -> Any:
    """Return a flat `mask` shaped as y. Where groups end is known only from `observed`."""
    if not has_groups(space):
        return space.unflatten(mask)
    marks = space.unflatten(np.where(np.isnan(observed), np.nan, mask))
    return (
        {name: part == 1 for name, part in marks.items()} if isinstance(marks, dict) else marks == 1
    )


def _parse_positions(positions: Any, comparisons: list[Comparison]) -> dict[str, Array]:
    if positions is None:
        return {}
    named = positions if isinstance(positions, Mapping) else {"position": positions}
    arrays = {str(name): to_real_array(values, "positions") for name, values in named.items()}
    shapes = [part.columns.shape[1:] for part in comparisons if type(part) is CurveComparison]
    for values in arrays.values():
        if values.shape not in shapes or not np.isfinite(values).all():
            raise InputError(
                "positions must hold a finite number for each point of a curve in y. They are "
                f"shaped {values.shape}, and y has curves shaped {shapes}."
            )
    return arrays


def _infer_positions(comparisons: list[Comparison]) -> dict[str, Array]:
    """Return the channels of covariates that are strictly increasing, by label."""
    positions = {}
    for part in comparisons:
        if part.values.ndim != 3 or (len(part.columns) > 1 and type(part) is not CurveComparison):
            continue
        has_channel_names = part.space.grid or part.space.trial_width
        for channel in np.flatnonzero(part.is_fixed.all(axis=1)):
            label = part.space.captions[channel] if has_channel_names else part.space.label
            if (np.diff(part.values[0, channel]) > 0).all():
                positions[label] = part.values[0, channel]
    return positions


def _check_nearby(model: Model, draws: Array, test_pairs: tuple[Any, ...], seed: int) -> Report:
    """Check the pairs whose posteriors are nearest to `draws`. Selecting by x would bias ranks."""
    if not isinstance(test_pairs, tuple | list) or len(test_pairs) not in (2, 3):
        raise InputError("pairs must be a tuple (x, y) or (x, y, groups) of test pairs.")
    pairs, space = gather_test_pairs(model, *test_pairs)[:MAX_TEST_PAIR_COUNT], model.x
    if len(pairs) > NEARBY_PAIR_COUNT:
        draw_count = 1 if space.grid else 8
        mean = space.encode(draws).mean(dim=0)
        posterior = create_posterior(model, model.settings.sampling, pairs.y)
        squares = [
            (space.encode(rows) - mean).square().sum(dim=1).numpy()
            for _, rows in posterior.iter_chunks(draw_count, seed + 1)
        ]
        distances = np.concatenate(squares).reshape(-1, draw_count).mean(axis=1)
        pairs = pairs[distances.argsort()[:NEARBY_PAIR_COUNT]]
    x, y = space.unflatten(pairs.x), model.y.unflatten(pairs.y)
    return check(model, x, y, groups=pairs.groups, seed=seed, progress=False)


def _summarize_variables(
    model: Model, draws: Array, prior: Array | None
) -> dict[str, dict[str, float]]:
    """Return the summary of each variable, or of each channel's mean, and of its `prior`."""
    table: dict[str, dict[str, float]] = {name: {} for name in model.x.names}
    for prefix, rows in (("", draws), ("prior ", prior)):
        if rows is None:
            continue
        summary = Summary.from_draws(model.x, rows)
        for column, name in enumerate(table):
            row = dict(zip(SUMMARY_COLUMNS, summary.table[column].tolist(), strict=True))
            if column in model.x.categorical and (probabilities := summary.probabilities.get(name)):
                row["likeliest"] = max(probabilities, key=probabilities.__getitem__)
                row["probability"] = probabilities[row["likeliest"]]
            table[name] |= {prefix + key: value for key, value in row.items()}
    return table
