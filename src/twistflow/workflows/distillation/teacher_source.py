"""The teacher's draws that a student learns from."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twistflow.data.sources import PairSource
from twistflow.devices import create_generator
from twistflow.posterior.model import Model

MAX_POOL_VALUES = 2**24


class TeacherBatch(NamedTuple):
    """For n observations: `features` (n, K), two `noise` rows (n, 2, D), and the `draws` of u."""

    features: Tensor
    noise: Tensor
    draws: Tensor


class TeacherSource:
    """Pairs each observation of a `PairSource` with the teacher's draws, and their noise.

    As with any source, a batch depends only on the seed and the step. A draw costs many network
    passes, so draws are made a pool at a time, and each is used `reuse_count` times.
    """

    def __init__(
        self, teacher: Model, observations: PairSource, steps: int, reuse_count: int, seed: int
    ) -> None:
        self._teacher, self._observations = teacher, observations
        self._steps, self._reuse_count, self._seed = steps, reuse_count, seed
        self._get_pool = functools.lru_cache(maxsize=1)(self._draw_pool)
        self._get_order = functools.lru_cache(maxsize=1)(self._shuffle_pool)

    def get_batch(self, step: int, batch_size: int) -> TeacherBatch:
        pair_size = self._teacher.x.size + self._teacher.y.size
        batch_count = min(
            self._steps // self._reuse_count, MAX_POOL_VALUES // (batch_size * pair_size)
        )
        batch_count = max(batch_count, 1)
        epoch, index = divmod(step, batch_count)
        pool = self._get_pool(epoch // self._reuse_count, batch_count * batch_size)
        rows = self._get_order(epoch, batch_count * batch_size).view(batch_count, -1)[index]
        return TeacherBatch(*(part[rows] for part in pool))

    def _shuffle_pool(self, epoch: int, count: int) -> Tensor:
        order = np.random.default_rng([self._seed, 1, epoch]).permutation(count)
        return torch.from_numpy(order).to(self._teacher.device)

    @torch.no_grad()
    def _draw_pool(self, pool_index: int, count: int) -> TeacherBatch:
        teacher, rng = self._teacher, np.random.default_rng([self._seed, 2, pool_index])
        context_count = min(count, teacher.conditioner.max_context_count or count)
        rows = self._observations.get_batch(pool_index, context_count).y
        context = teacher.conditioner.compute_training_context(rows, rng)
        context = context[np.arange(count) % context_count]
        generator = create_generator(int(rng.integers(2**63)))
        noise = torch.randn(2 * count, teacher.x.size, generator=generator)
        index = torch.arange(2 * count) // 2
        draws = teacher.build_sampler(teacher.settings.sampling).solve(noise, context, index)
        draws = context.start[index].whiten(draws)
        parts = context.features, noise.view(count, 2, -1), draws.view(count, 2, -1)
        return TeacherBatch(*(part.to(teacher.device) for part in parts))
