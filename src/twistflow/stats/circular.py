"""Unwraps periodic variables, so that the scores of real variables apply to them."""

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.spaces.space import Space


def align_periodic_draws(space: Space, draws: Array, truth: Array) -> Array:
    """Return `draws` (N, n, D) shifted by whole periods to lie around `truth` (N, D).

    The circle is cut opposite the mean of the draws and the truth together. That treats the truth
    as one more draw, so its rank stays uniform.
    """
    if not space.periodic:
        return draws
    members = np.concatenate([truth[:, None], draws], axis=1)
    members = space.wrapping.unwrap(members, space.wrapping.compute_mean(members)[:, None])
    return members[:, 1:] - (members[:, :1] - truth[:, None])


def encode_unwrapped(space: Space, rows: Array) -> Tensor:
    """Return `rows` (..., D) in model units, without wrapping. A uniform angle has an sd of 1."""
    encoded = space.encode(rows.reshape(-1, space.size)).view(rows.shape)
    columns = list(space.periodic)
    turns = torch.from_numpy(rows[..., columns]) / space.periods[columns]
    encoded[..., columns] = 12**0.5 * turns.float()
    return encoded
