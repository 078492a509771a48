"""New training pairs from the training x, through a known operator."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg, ndimage

from twistflow.arrays import Array, to_float64_tensor
from twistflow.data.pairs import Pairs
from twistflow.data.sources import PairSource
from twistflow.data.symmetries import Symmetries
from twistflow.operators.physics import Physics

RANDOM_STREAM = 1  # keeps its random numbers apart from those of a `source` with the same seed


@dataclass(frozen=True)
class OperatorPairSource:
    """A `PairSource` that applies a random symmetry to each x of `source`, and simulates its y.

    Each y has fresh noise, and the settings of another pair.

    Attributes:
        deformation_sd: The sd of the entries of a random strain of x. If it is above 0, x no
            longer follows the prior.
    """

    physics: Physics
    symmetries: Symmetries
    source: PairSource
    seed: int = 0
    deformation_sd: float = 0.0

    def with_source(self, source: PairSource, seed: int, deformation_sd: float = 0.0) -> Self:
        return replace(self, source=source, seed=seed, deformation_sd=deformation_sd)

    def get_batch(self, step: int, batch_size: int) -> Pairs:
        pairs = self.source.get_batch(step, batch_size)
        rng = np.random.default_rng([self.seed, step, RANDOM_STREAM])
        x, x_space = self.symmetries.apply(pairs.x, rng), self.physics.x
        if self.deformation_sd:
            fields = x.reshape(len(x), *self.symmetries.layout)
            deformed = [_deform_field(field, self.deformation_sd, rng) for field in fields]
            x = np.stack(deformed).reshape(x.shape)
        if x_space.bounded:  # the bounds may differ from cell to cell
            x = to_float64_tensor(x).clamp(*x_space.limits).numpy().astype(x_space.dtype)
        y = self.physics.simulate(x, np.roll(pairs.y, 1, axis=0), rng)
        return Pairs(x, y, pairs.groups)


def _deform_field(field: Array, strain_sd: float, rng: np.random.Generator) -> Array:
    """Return (channels, *grid) after a random linear map about its centre, within its own range."""
    rank = field.ndim - 1
    matrix = linalg.expm(rng.normal(0, strain_sd, (rank, rank)))
    center = (np.array(field.shape[1:]) - 1) / 2
    channels = []
    for channel in field:
        deformed = ndimage.affine_transform(
            channel, matrix, center - matrix @ center, mode="mirror"
        )
        channels.append(deformed.clip(channel.min(), channel.max()))
    return np.stack(channels)
