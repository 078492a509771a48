"""The network for vectors."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twistflow.nn.layers import TimeFeatures, initialize_to_zero, is_frozen_at_zero
from twistflow.nn.truncated_normal import TruncatedNormal, compute_inverse_mills

GROUP_SIZE = 16


class MLP(nn.Module):
    """A residual network that predicts a normal distribution for each output, and returns its mean.

    Args:
        features, context, outputs: The sizes of the two inputs and of the output.
        encoder: The caller passes the context through it first.
        marginals: Whether to add a small network for each output.
        truncated: Whether the normal is truncated. Each output's distances from its lower and upper
            bounds then follow the `features`.
    """

    def __init__(
        self,
        features: int,
        context: int,
        outputs: int,
        width: int,
        blocks: int,
        encoder: nn.Module | None,
        marginals: bool,
        truncated: bool,
    ) -> None:
        super().__init__()
        self.encoder, self.output_size = encoder, outputs
        self.bound_count = 2 * outputs if truncated else 0
        features += self.bound_count
        self.time = TimeFeatures(4, max_frequency=16)
        self.first = _Linear(features + context + self.time.size, width)
        # Larger than PyTorch's default, so that sharp features are within reach from the start.
        _initialize_uniform(self.first.weight, (3 / self.first.in_features) ** 0.5)
        self.blocks = nn.ModuleList(_MLPBlock(width) for _ in range(blocks))
        self.last = initialize_to_zero(_Linear(width, 2 * outputs))
        self.marginals = _Marginals(outputs, features // outputs + 2) if marginals else None

    @property
    def is_idle(self) -> bool:
        """Whether it is frozen with an output of zero, so that the preconditioner acts alone."""
        return not self.bound_count and is_frozen_at_zero(self.last)

    def forward(self, features: Tensor, context: Tensor, times: Tensor) -> Tensor:
        return self.predict_distribution(features, context, times).mean.T

    def predict_distribution(
        self, features: Tensor, context: Tensor, times: Tensor
    ) -> TruncatedNormal:
        # Here each example is a column: on a CPU, operations along short rows are slow.
        features, bound_distances = features.T, None
        if self.bound_count:
            features, bound_distances = features.tensor_split([-self.bound_count])
            bound_distances = bound_distances.contiguous()
            features = torch.cat([features, compute_inverse_mills(bound_distances)])
        hidden = self.first(features, context.T, self.time(times).T)
        for block in self.blocks:
            hidden = block(hidden)
        result = self.last(hidden)
        if self.marginals is not None:
            result = result + self.marginals(features, times)
        location, log_scale = result.chunk(2)
        return TruncatedNormal(location, log_scale.clamp(-7, 5).exp(), bound_distances)


class JointMLP(nn.Module):
    """The paper's network for vectors: x_t and y_s in, both velocities out."""

    def __init__(self, x_size: int, y_size: int, width: int, blocks: int, marginals: bool) -> None:
        super().__init__()
        self.sizes, total = [x_size, y_size], x_size + y_size
        self.mlp = MLP(total, 0, total, width, blocks, None, marginals, truncated=False)

    def forward(self, x_t: Tensor, y_s: Tensor, t: Tensor, s: Tensor) -> tuple[Tensor, ...]:
        state, times = torch.cat([x_t, y_s], dim=1), torch.stack([t, 1 - s], dim=1)
        with torch.autocast(state.device.type, enabled=False):  # it would blur a sharp posterior
            return self.mlp(state, state[:, :0], times).split(self.sizes, dim=1)


class _Linear(nn.Linear):
    def forward(self, columns: Tensor, *extra_rows: Tensor) -> Tensor:
        """`extra_rows` continue `columns`. If all examples share them, they only shift the bias."""
        if extra_rows and all(part.shape[1] == 1 for part in extra_rows):
            weight, shared_weight = self.weight.tensor_split([len(columns)], dim=1)
            bias = torch.addmm(self.bias[:, None], shared_weight, torch.cat(extra_rows))
            return torch.addmm(bias, weight, columns)
        if extra_rows:
            columns = torch.cat(
                [columns, *(part.expand(-1, columns.shape[1]) for part in extra_rows)]
            )
        return torch.addmm(self.bias[:, None], self.weight, columns)


class _MLPBlock(nn.Module):
    """A residual block with few operations, since at this size their overhead dominates.

    Each example's units are normalised in small groups, not all together, which lets the network
    divide one feature by another's size. Unknown scales and sharp ridges need that.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.group_size = min(
            (n for n in range(GROUP_SIZE, width) if width % n == 0), default=width
        )
        self.inner = _Linear(width, width)
        self.outer = _initialize_uniform(torch.empty(width, width), (3 * width) ** -0.5)

    def forward(self, hidden: Tensor) -> Tensor:
        # batch_norm is the quickest kernel for this. It works by column, so examples do not mix.
        normalized = F.batch_norm(hidden.view(self.group_size, -1), None, None, training=True)
        inner = self.inner(normalized.view_as(hidden))
        if inner.requires_grad:
            return torch.addmm(hidden, self.outer, F.silu(inner))
        return hidden.addmm_(self.outer, F.silu(inner, inplace=True))  # sampling needs no copies


class _Marginals(nn.Module):
    """A tiny network for each variable, which sees only that variable's own features.

    Skew, a nearby bound or a varying width is then learned from few pairs, however many variables
    there are, where the shared network would first have to find which input matters.
    """

    WIDTH = 16

    def __init__(self, variable_count: int, inputs: int) -> None:
        super().__init__()
        width = self.WIDTH
        self.first = _initialize_uniform(torch.empty(variable_count, width, inputs), inputs**-0.5)
        self.first_bias = _initialize_uniform(torch.empty(variable_count, width, 1), 0.5)
        self.second = _initialize_uniform(torch.empty(variable_count, width, width), width**-0.5)
        self.last = nn.Parameter(torch.zeros(variable_count, 2, width))

    def forward(self, features: Tensor, times: Tensor) -> Tensor:
        variable_count, count = len(self.first), features.shape[1]
        own_features = features.view(-1, variable_count, count).transpose(0, 1)
        inputs = torch.cat(
            [own_features, (4 * times.T - 2).expand(variable_count, 2, count)], dim=1
        )
        silu = partial(F.silu, inplace=not torch.is_grad_enabled())
        hidden = silu(torch.baddbmm(self.first_bias, self.first, inputs))
        return (self.last @ silu(self.second @ hidden)).transpose(0, 1).flatten(0, 1)


def _initialize_uniform(weight: Tensor, sd: float) -> nn.Parameter:
    """Uniform, since a normal draw on the meta device would cost `load` a second of imports."""
    return nn.Parameter(nn.init.uniform_(weight, -(3**0.5) * sd, 3**0.5 * sd))
