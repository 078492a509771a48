"""Training examples for flow matching: a network's inputs, and the velocity that it should give."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twistflow.flow.triangle import Side, Triangle
from twistflow.nn.network import BranchInputs


class Batch(NamedTuple):
    """One branch's inputs, and the output that they should give."""

    features: Tensor
    context: Tensor
    times: Tensor
    target: Tensor

    @property
    def inputs(self) -> BranchInputs:
        return BranchInputs(self.features, self.context, self.times)

    def select_rows(self, index: Tensor | slice) -> "Batch":
        return Batch(*(part[index] for part in self))

    def get_minibatch(self, index: int, size: int) -> "Batch":
        return self.select_rows(slice(index * size, (index + 1) * size))


@dataclass(frozen=True)
class EncodedPairs:
    """Pairs in model units, and a triangle whose preconditioner was not fitted to them.

    One that was would have smaller residuals in training than on new pairs.
    """

    triangle: Triangle
    x: Tensor
    y: Tensor


def create_interpolated_batches(
    source: EncodedPairs,
    rows: Tensor,
    t: Tensor,
    s: Tensor,
    rng: np.random.Generator,
    branches: tuple[int, ...],
) -> list[Batch]:
    """Return a batch at (x_t, y_s) for each of `branches`, where 0 is x and 1 is y.

    `rows` (n,) index the pairs of `source`, and `t` and `s` are (n, 1).
    """
    device = source.x.device
    generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))
    clean_values = source.x[rows], source.y[rows]
    noises = [
        torch.randn(clean.shape, generator=generator, device=device) for clean in clean_values
    ]
    noises[0] = source.triangle.x.preconditioner.color_noise(noises[0])
    sides = []
    for branch, a, clean, noise in zip(
        (source.triangle.x, source.triangle.y), (t, 1 - s), clean_values, noises, strict=True
    ):
        level = branch.get_noise_level(a.to(device, non_blocking=True))
        sides.append(Side(branch, level.blend(clean, noise), level))
    batches = []
    for index in branches:
        frame, _, inputs = sides[index].prepare_inputs(sides[1 - index])
        target = frame.compute_target(clean_values[index], noises[index], sides[index].level)
        batches.append(Batch(*inputs, target))
    return batches


def concatenate_batches(groups: list[list[Batch]]) -> list[Batch]:
    """Return one batch for each branch, from `groups` that each hold one for each branch."""
    return [
        Batch(*map(torch.cat, zip(*branch, strict=True))) for branch in zip(*groups, strict=True)
    ]
