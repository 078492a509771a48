"""A log density from one pass of a small network, where a flow's takes a whole solve."""

import math
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twistflow.nn.layers import normalize_groups
from twistflow.tensors import apply_affine

WIDTH, BLOCK_COUNT = 64, 4
OUTPUT_GAIN = 0.3


class DirectDensity(nn.Module):
    """log p(q) = log N(q + a) + b, where q + a is a flow's noise and b its log-determinant.

    a (D,) and b are a residual network's functions of q (D,) and a context (K,). The parameters
    start frozen, as those of a loaded model are.

    Args:
        first: (D + K + 1, W). The last row of this, of `inner` and of `last` is a bias.
        inner, outer: (blocks, W + 1, W) and (blocks, W, W).
        last: (W + 1, D + 1).
    """

    def __init__(self, first: Tensor, inner: Tensor, outer: Tensor, last: Tensor) -> None:
        super().__init__()
        self.first = nn.Parameter(first)
        self.inner = nn.Parameter(inner)
        self.outer = nn.Parameter(outer)
        self.last = nn.Parameter(last)
        self.requires_grad_(False)

    @classmethod
    def create_standard(cls, size: int, context_size: int, generator: torch.Generator) -> Self:
        """Return a trainable density that equals the standard normal's, in `size` dimensions."""

        def draw_weights(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator) / math.sqrt(shape[-2])

        density = cls(
            first=1.7 * draw_weights(size + context_size + 1, WIDTH),
            inner=draw_weights(BLOCK_COUNT, WIDTH + 1, WIDTH),
            outer=0.6 * draw_weights(BLOCK_COUNT, WIDTH, WIDTH),
            last=torch.zeros(WIDTH + 1, size + 1),
        )
        return density.requires_grad_()

    def forward(self, q: Tensor, context: Tensor) -> Tensor:
        """Return log p (n,), for `q` (n, D) and `context` (n, K)."""
        hidden = apply_affine(torch.cat([q, context], dim=1), self.first)
        for inner, outer in zip(self.inner, self.outer, strict=True):
            normalized = normalize_groups(hidden)
            hidden = torch.addmm(hidden, F.silu(apply_affine(normalized, inner)), outer)
        outputs = OUTPUT_GAIN * apply_affine(hidden, self.last)
        noise = q + outputs[:, :-1]
        return outputs[:, -1] - (noise.square() + math.log(math.tau)).sum(dim=1) / 2
