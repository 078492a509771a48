"""BayesFlow's coupling flow and flow matching on JAX, set up as its guides advise.

The adapter unbounds x and logs a positive y. Trials get its deep set, and a series its time-series
network. The coupling flow has splines. A tenth of the pairs selects each one's epoch.
"""

import logging
import math
import os
import time

os.environ["KERAS_BACKEND"] = "jax"

import bayesflow
import keras
import numpy as np

from benchmarks.common import MAX_PEER_SECONDS

logging.getLogger("bayesflow").setLevel(logging.ERROR)
LEARNING_RATE = 1e-3


class TimedCosineDecay(keras.callbacks.Callback):
    """BayesFlow's cosine decay, but over CPU time."""

    def on_train_begin(self, logs=None):
        self.start_time = time.process_time()

    def on_epoch_begin(self, epoch, logs=None):
        self.model.optimizer.learning_rate = (
            LEARNING_RATE * math.cos(self.progress * math.pi / 2) ** 2
        )

    def on_train_batch_end(self, batch, logs=None):
        self.model.stop_training = self.progress >= 1

    @property
    def progress(self):
        return (time.process_time() - self.start_time) / MAX_PEER_SECONDS


class DeterministicValidation(keras.callbacks.Callback):
    """Logs `val_loss` on an unshuffled `dataset`, with the same noise and times in every epoch."""

    def __init__(self, dataset):
        super().__init__()
        self.dataset = dataset

    def on_epoch_end(self, epoch, logs):
        seed_state = self.model.inference_network.seed_generator.state
        training_state = seed_state.numpy()
        seed_state.assign(np.zeros_like(training_state))
        logs["val_loss"] = self.model.evaluate(self.dataset, verbose=0, return_dict=True)["loss"]
        seed_state.assign(training_state)


class BayesFlow:
    def __init__(self, method, case, seed):
        keras.utils.set_random_seed(seed)
        self.case, self.names = case, [f"x{k}" for k in range(case.x.shape[1])]
        networks, adapter = bayesflow.networks, bayesflow.Adapter()
        for name, (low, high) in zip(self.names, case.bounds.T.tolist(), strict=True):
            if np.isfinite(low):
                adapter.constrain(name, lower=low, upper=high if np.isfinite(high) else None)
        summary = {"trials": networks.DeepSet, "series": networks.TimeSeriesNetwork}.get(case.kind)
        adapter.convert_dtype("float64", "float32").concatenate(
            self.names, into="inference_variables"
        )
        adapter.rename("y", "summary_variables" if summary else "inference_conditions")
        coupling = method == "coupling"
        # Its adaptive solver takes 50 steps or more, and minutes for each observation.
        solver = {"integrate_kwargs": {"steps": 6}}
        flow = (
            networks.CouplingFlow(transform="spline")
            if coupling
            else networks.FlowMatching(**solver)
        )
        self.workflow = bayesflow.BasicWorkflow(
            adapter=adapter,
            inference_network=flow,
            summary_network=summary and summary(),
            initial_learning_rate=LEARNING_RATE,
            optimizer=keras.optimizers.AdamW(LEARNING_RATE, clipnorm=1.5) if case.is_long else None,
            standardize="all",
        )
        data = dict(zip(self.names, case.x.T[..., None], strict=True)) | self.prepare_conditions(
            case.y
        )
        validation_count, is_large = len(case.x) // 10, len(case.x) > 2000
        batch_size = 128 if is_large and not case.is_long else 64
        validation = {name: values[:validation_count] for name, values in data.items()}
        dataset = bayesflow.OfflineDataset(validation, batch_size, adapter, shuffle=False)
        callbacks = [
            DeterministicValidation(dataset),
            keras.callbacks.EarlyStopping(patience=20, restore_best_weights=True),
        ]
        self.workflow.fit_offline(
            {name: values[validation_count:] for name, values in data.items()},
            epochs=1000 if case.is_long else (30 if coupling else 60) * (1 if is_large else 2),
            batch_size=batch_size,
            callbacks=callbacks + [TimedCosineDecay()] * case.is_long,
            verbose=0,
        )

    def prepare_conditions(self, y):
        y = self.case.transform_y(y)
        return {"y": y[..., None] if self.case.kind == "series" else y}

    def sample(self, y, count):
        draws = self.workflow.sample(
            num_samples=count, conditions=self.prepare_conditions(y[None]), seed=0
        )
        return np.concatenate([draws[name][0] for name in self.names], axis=1)
