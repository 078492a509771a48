"""Training on a dataset that does not fit in memory, one encoded window at a time."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.data.dataset import Dataset
from twistflow.devices import CPU
from twistflow.flow.batches import EncodedPairs
from twistflow.posterior.model import Model
from twistflow.training.config import Plan
from twistflow.workflows.flow_training.examples import Examples, encode_pairs


class PairStream:
    """The `Examples` of a dataset. Each pair of a window is used `conditioner.reuse_count` times.

    A thread prefetches the next window of a file. A simulator runs in the training thread when its
    pairs are due, since it may use the global generators, and training may stop early.

    Args:
        in_memory: The examples of the dataset's pairs in memory. They serve the first steps of a
            simulator, and every step of a dataset that is not streamed.
        excluded_groups: The validation set's groups.
    """

    def __init__(
        self,
        dataset: Dataset,
        in_memory: Examples,
        model: Model,
        excluded_groups: Array,
        plan: Plan,
    ) -> None:
        self._dataset = dataset
        self._in_memory = in_memory
        self._model = model
        self._window_size = dataset.reader.window_size if dataset.reader else 0
        pairs_per_step = max(plan.batch_size // model.conditioner.reuse_count, 1)
        self._steps_per_window = max(self._window_size // pairs_per_step, 1)
        self._first_step = math.ceil(len(dataset.x) / pairs_per_step) if dataset.is_simulated else 0
        step_count = plan.steps - self._first_step
        self._window_count = math.ceil(step_count / self._steps_per_window)
        self._source = dataset.open_stream(
            (model.x, model.y), excluded_groups, max_pair_count=step_count * pairs_per_step
        )
        self._executor = ThreadPoolExecutor(1)
        self._prefetched: dict[int, Future[tuple[Tensor, Tensor]]] = {}
        self._current: dict[int, list[EncodedPairs]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def __call__(self, step: int) -> list[EncodedPairs]:
        if self._source is None or step < self._first_step:
            return self._in_memory(step)
        index = (step - self._first_step) // self._steps_per_window
        if index not in self._current:
            future = self._prefetched.pop(index, None)
            sides = future.result() if future else self._encode_window(index)
            x, y = (rows.to(self._model.device, non_blocking=True) for rows in sides)
            self._current = {index: [EncodedPairs(self._model.triangle, x, y)]}
            if not self._dataset.is_simulated and index + 1 < self._window_count:
                future = self._executor.submit(self._encode_window, index + 1)
                self._prefetched = {index + 1: future}
        return self._current[index]

    def _encode_window(self, index: int) -> tuple[Tensor, Tensor]:
        assert self._source is not None
        model = self._model
        pairs = self._source.get_batch(index, self._window_size)
        x, y = encode_pairs(model.x, model.conditioner, pairs, np.random.default_rng(index), CPU)
        if model.device.type == "cuda":
            with torch.cuda.device(model.device):  # a new thread's default is the first GPU
                return x.pin_memory(), y.pin_memory()
        return x, y
