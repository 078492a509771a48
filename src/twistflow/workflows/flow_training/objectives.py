"""The flow-matching loss, on training batches and on validation pairs."""

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import make_slices
from twistflow.flow.batches import Batch, EncodedPairs
from twistflow.flow.methods import Method
from twistflow.nn.network import VelocityNetwork
from twistflow.training.config import Plan

MAX_VALIDATION_VALUES = 2**19
FULL_VALIDATION_SECONDS = 30  # a run with less time validates on fewer examples
MIN_EXAMPLE_COUNT, MAX_EXAMPLE_COUNT, MAX_EXAMPLES_PER_PAIR = 32, 8192, 64
# The gradient is clipped as a whole, so a y branch that skips steps must barely count in its norm.
# Adam undoes the weight.
INTERMITTENT_Y_WEIGHT = 0.1


def count_validation_examples(pair_size: int, plan: Plan) -> int:
    """Return the number of validation examples, for pairs of `pair_size` values."""
    time_factor = min(plan.max_seconds / FULL_VALIDATION_SECONDS, 1.0)
    count = min(MAX_VALIDATION_VALUES // pair_size, MAX_EXAMPLE_COUNT)
    return max(int(time_factor * count), MIN_EXAMPLE_COUNT)


class FlowMatchingObjective:
    """The method's regression on the velocity.

    Validation uses fixed examples on the triangle's edges, so that its losses compare in pairs.
    """

    def __init__(self, method: Method, validation_pairs: EncodedPairs, plan: Plan) -> None:
        self.method = method
        self.y_weight = INTERMITTENT_Y_WEIGHT if plan.y_interval > 1 else 1.0
        x, y = validation_pairs.x, validation_pairs.y
        pair_size = x.shape[1] + y.shape[1]
        example_count = count_validation_examples(pair_size, plan)
        self.pair_count = min(len(x), example_count)
        self.chunk_size = min(max(2**17 // pair_size, min(2**20 // pair_size, 8)), 2048)
        repeat_count = min(example_count // self.pair_count, MAX_EXAMPLES_PER_PAIR)
        rows = torch.arange(self.pair_count, device=x.device).repeat(repeat_count)
        with torch.no_grad():
            self.validation_batches = method.create_batches(
                validation_pairs, rows, len(rows), np.random.default_rng(0), edges=True
            )

    def compute_loss(self, network: VelocityNetwork, batches: list[Batch]) -> tuple[Tensor, Tensor]:
        """Return the loss of both branches, and that of x's branch, which is reported."""
        errors = self.method.compute_errors(network, batches)
        return self.method.compute_loss(errors, self.y_weight), errors[0].detach().mean()

    def compute_validation_losses(self, network: VelocityNetwork) -> Tensor:
        """Return each branch's loss on each validation pair, (branches, n)."""
        chunks = []
        for rows in make_slices(len(self.validation_batches[0].target), self.chunk_size):
            batches = [batch.select_rows(rows) for batch in self.validation_batches]
            errors = self.method.compute_errors(network, batches)
            chunks.append(torch.stack([branch.mean(dim=1) for branch in errors]))
        return torch.cat(chunks, dim=1).unflatten(1, (-1, self.pair_count)).mean(dim=1)
