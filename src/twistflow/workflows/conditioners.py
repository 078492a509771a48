"""The conditioners that `fit` chooses among."""

from dataclasses import replace

import numpy as np

from twistflow.conditioning.conditioner import Conditioner
from twistflow.conditioning.estimator_fitting import fit_estimators
from twistflow.conditioning.recipes import create_recipe
from twistflow.conditioning.summaries import MAX_RAW_LENGTH
from twistflow.devices import CPU
from twistflow.likelihood.fitting import fit_likelihood
from twistflow.training.deadline import Budget, Deadline
from twistflow.workflows.field_conditioner import select_field_conditioner
from twistflow.workflows.options import FitOptions
from twistflow.workflows.training_data import TrainingData

MIN_LIKELIHOOD_PAIR_COUNT, MAX_LIKELIHOOD_X_SIZE = 32, 256
MAX_PLAIN_SIZE = 256  # of a y that a dense network is given as it is
MAX_CHEAP_PLAIN_SIZE = 64  # up to which its trial costs no more than the others
LIKELIHOOD_TIME_FRACTION = 0.65


def fit_conditioners(
    data: TrainingData, options: FitOptions, deadline: Deadline, rng: np.random.Generator
) -> list[Conditioner]:
    """Return the candidate conditioners, simplest first: y itself, its summaries, and a start.

    Each holds the learned likelihood, if x is a vector that one can be fitted for.
    """
    x, y = data.x, data.conditioner.space
    if x.grid:
        return [select_field_conditioner(data, options, deadline)]
    has_likelihood = create_recipe(x, CPU).learns_likelihood and x.size <= MAX_LIKELIHOOD_X_SIZE
    if not has_likelihood or len(data.training_pairs) < MIN_LIKELIHOOD_PAIR_COUNT:
        return [data.conditioner]

    budget = Budget(options.step_scale, deadline, options.reporter)
    pairs = data.training_pairs, data.validation_pairs
    with options.reporter.show_progress("Fitting the likelihood"):
        likelihood = fit_likelihood(
            x, y, *pairs, budget.take_fraction(LIKELIHOOD_TIME_FRACTION), rng
        )
    plain = replace(data.conditioner, likelihood=likelihood)
    if not options.allows_summaries:
        return [plain]
    with options.reporter.show_progress("Fitting a first estimate of x"):
        estimators = fit_estimators(x, likelihood, *pairs, budget, rng)

    if y.trial_width:
        return list(estimators)
    starts = [estimator for estimator in estimators if estimator.has_start]
    if y.size <= MAX_RAW_LENGTH:  # its summaries are y itself
        return [plain, *starts]
    # Summaries can miss what a convolution finds in an image, and what a large x needs.
    needs_plain = len(y.grid) > 1 or y.size <= (MAX_CHEAP_PLAIN_SIZE if starts else MAX_PLAIN_SIZE)
    is_unimodal = len(starts) == len(estimators) == 1
    blocks = zip(likelihood.factors, likelihood.list_blocks(data.training_pairs.y), strict=True)
    omits_covariates = any(not factor and block.kind == "series" for factor, block in blocks)
    if not estimators or omits_covariates or (needs_plain and not is_unimodal):
        return [plain, *estimators]
    return list(estimators)
