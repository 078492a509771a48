"""The first stage of `fit`: from arrays, a simulator or an operator to `TrainingData`."""

from typing import Any

import numpy as np
import torch

from twistflow.data.batches import Padding
from twistflow.data.pair_hashes import PairHashes, hash_pairs
from twistflow.data.simulator import Simulator
from twistflow.data.simulator_source import SimulatorSource
from twistflow.errors import InputError
from twistflow.storage.state import History
from twistflow.workflows.initial_model import (
    attach_model_operator,
    prepare_further_data,
)
from twistflow.workflows.operator_setup import (
    attach_operator,
    needs_measurement,
    simulate_measurements,
)
from twistflow.workflows.options import FitOptions
from twistflow.workflows.training_data import TrainingData, prepare_training_data

NOISE_STREAM = 0x5CA9  # the user's x may have come from a generator with the very same seed


def load_training_data(
    x: Any, y: Any, validation: Any, groups: Any, options: FitOptions, rng: np.random.Generator
) -> tuple[TrainingData, History]:
    """Return the validated and split pairs of `fit`'s arguments, and their history record."""
    config, initial_model = options.config, options.initial_model
    if validation is not None and not (
        isinstance(validation, tuple | list) and len(validation) == 2
    ):
        raise InputError("validation must be a tuple (x, y) of held-out pairs.")
    noise_rng = np.random.default_rng([options.seed, NOISE_STREAM])

    def complete_y(x: Any, y: Any) -> Any:
        if not needs_measurement(y, options.operator, options.noise):
            return y
        return simulate_measurements(
            x, y, options.operator, options.noise, options.device, config, noise_rng
        )

    given_y = y
    with options.reporter.show_progress("Preparing the pairs"):
        if callable(x) or isinstance(x, Simulator):
            x = open_simulator(x, options)
        else:
            y = complete_y(x, y)
        if validation is not None:
            validation = validation[0], complete_y(*validation)
        simulates_y = y is not given_y

        if initial_model is None:
            data = prepare_training_data(
                x,
                y,
                groups=groups,
                validation=validation,
                bounds=options.bounds,
                standardize=options.standardize,
                truncates=options.is_preconditioned,
                config=config,
                seed=options.seed,
                rng=rng,
                allows_summaries=options.allows_summaries and options.operator is None,
            )
        else:
            data = prepare_further_data(initial_model, x, y, validation, groups, options, rng)

        if options.operator is not None and initial_model is not None:
            data = attach_model_operator(initial_model, data, options, simulates_y)
        elif options.operator is not None:
            may_unroll = options.allows_summaries
            data = attach_operator(
                data, options.operator, options.noise, simulates_y, may_unroll, options.device
            )
        history = _create_history(data, simulates_y)
    _log_data(data, options)
    return data, history


def open_simulator(simulator: Any, options: FitOptions) -> SimulatorSource:
    config = options.config
    # A run's id covers its first pairs, so then their number must not depend on the clock.
    max_seconds = None if options.needs_run_id else options.max_seconds
    return SimulatorSource(
        simulator if isinstance(simulator, Simulator) else Simulator(simulator),
        Padding(config.y_axes, config.missing),
        options.steps,
        max_seconds,
        options.reporter,
    )


def _create_history(data: TrainingData, simulates_y: bool) -> History:
    """If y is simulated during training, a pair counts as seen whatever its y."""
    spaces = (data.x,) if simulates_y else (data.x, data.conditioner.space)
    return History(
        pair_count=data.pair_count,
        validation_count=len(data.validation_pairs),
        dropped_count=data.dropped_count,
        seen=PairHashes.from_pairs(spaces, data.training_pairs, data.validation_pairs),
        validation_hashes=torch.tensor(hash_pairs(spaces, data.validation_pairs)[-1]),
    )


def _log_data(data: TrainingData, options: FitOptions) -> None:
    count = "fresh" if data.source.is_simulated else f"{data.pair_count:,}"
    options.reporter.log(
        f"x is {data.x.describe()}, and y is {data.conditioner.space.describe()}. Training on "
        f"{count} pairs, with {len(data.validation_pairs):,} held out."
    )
    for note in data.notes:
        options.reporter.log(note)
