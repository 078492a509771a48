"""The stream of training batches. Each follows from the seed and its step alone."""

import math

import numpy as np
import torch

from twistflow.flow.batches import Batch, concatenate_batches
from twistflow.flow.methods import Method
from twistflow.training.config import Plan
from twistflow.workflows.flow_training.examples import Examples

ROUND_VALUES = 2**19  # it fixes the seeded order of the data
MIN_ROUND_STEPS, MAX_ROUND_STEPS = 4, 32


class BatchLoader:
    """Prepares a round of many batches at once, which is far cheaper than one at a time.

    `pair_size` is the number of values in one encoded pair.
    """

    def __init__(
        self, examples: Examples, method: Method, pair_size: int, plan: Plan, seed: int
    ) -> None:
        self.examples, self.method, self.plan, self.seed = examples, method, plan, seed
        round_steps = ROUND_VALUES // (plan.batch_size * pair_size)
        self.round_steps = min(max(round_steps, MIN_ROUND_STEPS), MAX_ROUND_STEPS)
        self._round_index = -1
        self._batches: list[Batch] = []

    def __call__(self, step: int) -> list[Batch]:
        """Return the batch of x's branch and, on the steps where that trains, of y's."""
        round_index, offset = divmod(step, self.round_steps)
        if round_index != self._round_index:
            self._round_index, self._batches = round_index, self._prepare_round(round_index)
        plan = self.plan
        batches = [self._batches[0].get_minibatch(offset, plan.batch_size)]
        if len(self._batches) > 1 and offset % plan.y_interval == 0:
            y_offset = offset // plan.y_interval
            batches.append(self._batches[1].get_minibatch(y_offset, plan.y_batch_size))
        return batches

    @torch.no_grad()
    def _prepare_round(self, round_index: int) -> list[Batch]:
        rng = np.random.default_rng([self.seed, round_index])
        sources, plan = self.examples(round_index * self.round_steps), self.plan
        device, total_count = sources[0].x.device, sum(len(source.x) for source in sources)
        y_steps = math.ceil(self.round_steps / plan.y_interval)
        groups = []
        for source in sources:
            fraction = len(source.x) / total_count
            count = math.ceil(fraction * self.round_steps * plan.batch_size)
            y_count = math.ceil(fraction * y_steps * plan.y_batch_size)
            rows = torch.from_numpy(rng.choice(len(source.x), count, replace=count > len(source.x)))
            rows = rows.to(device, non_blocking=True)
            groups.append(self.method.create_batches(source, rows, y_count, rng, edges=False))
        if len(groups) == 1:
            return groups[0]
        # One seed for both shuffles keeps the branches aligned where they share examples.
        seed = rng.integers(2**63)
        batches = concatenate_batches(groups)
        orders = [np.random.default_rng(seed).permutation(len(batch.target)) for batch in batches]
        return [
            batch.select_rows(torch.from_numpy(order).to(device, non_blocking=True))
            for batch, order in zip(batches, orders, strict=True)
        ]
