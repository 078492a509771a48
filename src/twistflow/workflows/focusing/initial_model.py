"""`focus(initial_model=...)`: whether a fitted model can choose the first region."""

from typing import Any

import numpy as np

from twistflow.errors import InputError
from twistflow.posterior.model import require_model
from twistflow.workflows.focusing.prior import FocusPrior

DRAW_COUNT = 1000
MAX_SCORE = 4.0  # in sds of the model's prior
MAX_OUTSIDE_FRACTION = MAX_SCORE**-2  # Chebyshev's bound, which that prior meets


def validate_initial_model(model: Any, prior: FocusPrior) -> None:
    """Raise an `InputError` unless `model` has a likelihood that holds over all of `prior`."""
    model = require_model("initial_model", model)
    likelihood = model.conditioner.likelihood
    if likelihood is None:
        raise InputError("initial_model has no learned likelihood. Pass its pairs alone.")
    rows = prior.source.sample(DRAW_COUNT, np.random.default_rng(0))
    model_rows = model.x.to_batch_rows(prior.source.unflatten(rows))[0]
    if not np.allclose(model_rows, rows):
        raise InputError(
            f"The prior must list its variables as initial_model does: {', '.join(model.x.names)}."
        )
    is_outside = likelihood.scores.forward(model.x.encode(model_rows))[0].abs() > MAX_SCORE
    fraction, index = is_outside.double().mean(dim=0).max(dim=0)
    if fraction > MAX_OUTSIDE_FRACTION:
        raise InputError(
            f"{fraction:.0%} of the prior's draws of {model.x.names[index]} lie outside the range "
            "that initial_model was trained on. Pass its pairs alone."
        )
