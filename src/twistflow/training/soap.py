"""SOAP (Vyas et al. 2024): Adam in the eigenbasis of Shampoo's preconditioner.

On a small network it converges in far fewer steps than Adam.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from twistflow.training.config import TrainingConfig
from twistflow.training.optimizers import FlatOptimizer, count_values

MOMENTUM = 0.95
REFRESH_INTERVAL, INITIAL_REFRESH_COUNT = 30, 6  # in steps
MAX_ROTATED_SIZE = 320  # a longer axis, such as a large embedding's rows, keeps Adam's basis
MAX_UPDATE = 3.0  # for one entry in the eigenbasis, in learning rates
MAX_GRADIENT_GROWTH = 2.0  # the gradient is clipped at this multiple of its running mean norm


class SOAP(FlatOptimizer):
    """Preconditions each weight matrix along its rows and its columns; vectors get Adam.

    The bias of a linear or convolutional layer is one more column of its matrix. Any other
    parameter of shape (..., rows, columns) is a batch of matrices. A step whose gradient is not
    finite is skipped.
    """

    def __init__(self, module: nn.Module, config: TrainingConfig) -> None:
        groups = _group_parameters(module)
        parts = [part for group in groups.values() for part in group]
        super().__init__([parameter for part in parts for parameter in part], config)
        sizes = [count_values(part) for part in parts]
        weights, gradients = self.weights.split(sizes), self.gradient.split(sizes)
        self.buffers["step"] = torch.zeros(())
        self.buffers["gradient norm"] = torch.tensor(math.inf)
        self._blocks = []
        for index, (row_count, column_count, has_bias) in enumerate(groups):
            shapes = [(-1, row_count, column_count), (-1, row_count, 1)][: 1 + has_bias]
            block = _Block(
                [weights[2 * index + i].view(shape) for i, shape in enumerate(shapes)],
                [gradients[2 * index + i].view(shape) for i, shape in enumerate(shapes)],
                config.beta2,
            )
            self._blocks.append(block)
            self.buffers.update({f"{name} {index}": value for name, value in block.state.items()})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        norm, usual_norm = float(self.gradient.norm()), float(self.buffers["gradient norm"])
        if not 0 < norm < math.inf:
            return
        clipped_norm = min(norm, MAX_GRADIENT_GROWTH * usual_norm)
        if clipped_norm < norm:
            self.gradient *= clipped_norm / norm
        usual_norm = norm if usual_norm == math.inf else 0.9 * usual_norm + 0.1 * clipped_norm
        self.buffers["gradient norm"].fill_(usual_norm)
        step, rate = int(self.buffers["step"].add_(1)), float(self.learning_rate)
        if self.config.weight_decay:
            self.weights *= 1 - self.config.weight_decay * rate
        for block in self._blocks:
            block.update(step, rate)


@dataclass
class _Block:
    """A stack of matrices of one shape. `weights` holds them and, if there are any, their biases.

    The momentum and the squared gradient are kept in the eigenbasis.
    """

    weights: list[Tensor]
    gradients: list[Tensor]
    beta2: float

    def __post_init__(self) -> None:
        stacked = torch.cat(self.weights, dim=2)
        self.state = {"momentum": torch.zeros_like(stacked), "square": torch.zeros_like(stacked)}
        for side, size in zip(("left", "right"), stacked.shape[1:], strict=True):
            if 1 < size <= MAX_ROTATED_SIZE:
                identity = torch.eye(size).to(stacked).repeat(len(stacked), 1, 1)
                self.state[side] = identity
                self.state[f"{side} covariance"] = torch.zeros_like(identity)

    def update(self, step: int, rate: float) -> None:
        state, gradient = self.state, torch.cat(self.gradients, dim=2)
        for side, matrices in (("left", gradient), ("right", gradient.mT)):
            if side in state:
                covariance = state[f"{side} covariance"]
                covariance.baddbmm_(matrices, matrices.mT, beta=self.beta2, alpha=1 - self.beta2)
        if step % REFRESH_INTERVAL == 0 or step < INITIAL_REFRESH_COUNT:
            self._refresh_bases()
        gradient = self._rotate(gradient)
        state["momentum"].lerp_(gradient, max(1 - MOMENTUM, 1 / step))
        state["square"].lerp_(gradient.square(), max(1 - self.beta2, 1 / step))
        update = state["momentum"] / state["square"].sqrt().add_(1e-12)
        update = self._rotate_back(update.clamp_(-MAX_UPDATE, MAX_UPDATE))
        parts = update.split([weight.shape[2] for weight in self.weights], dim=2)
        for weight, part in zip(self.weights, parts, strict=True):
            weight.sub_(part, alpha=rate)

    def _refresh_bases(self) -> None:
        state = self.state
        momentum = self._rotate_back(state["momentum"])
        for side in ("left", "right"):
            if side in state:
                state[side].copy_(torch.linalg.eigh(state[f"{side} covariance"].double())[1])
        state["momentum"].copy_(self._rotate(momentum))

    def _rotate(self, matrices: Tensor) -> Tensor:
        if "left" in self.state:
            matrices = self.state["left"].mT.bmm(matrices)
        return matrices.bmm(self.state["right"]) if "right" in self.state else matrices

    def _rotate_back(self, matrices: Tensor) -> Tensor:
        if "left" in self.state:
            matrices = self.state["left"].bmm(matrices)
        return matrices.bmm(self.state["right"].mT) if "right" in self.state else matrices


def _group_parameters(
    module: nn.Module,
) -> dict[tuple[int, int, bool], tuple[list[Tensor], list[Tensor]]]:
    """Return the trainable (weights, biases) for each (row count, column count, has a bias).

    Each entry of a vector is a matrix of shape (1, 1).
    """
    layers = {
        layer.weight: layer
        for layer in module.modules()
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
    }
    biases = {
        weight: layer.bias
        for weight, layer in layers.items()
        if layer.bias is not None and layer.bias.requires_grad and weight.requires_grad
    }
    merged = set(biases.values())
    groups: dict[tuple[int, int, bool], tuple[list[Tensor], list[Tensor]]]
    groups = defaultdict(lambda: ([], []))
    for parameter in module.parameters():
        if not parameter.requires_grad or not parameter.numel() or parameter in merged:
            continue
        parameter.data = parameter.data.contiguous()
        if parameter in layers:
            row_count, column_count = parameter.flatten(1).shape
        else:
            row_count, column_count = parameter.shape[-2:] if parameter.ndim > 1 else (1, 1)
        group_weights, group_biases = groups[row_count, column_count, parameter in biases]
        group_weights.append(parameter)
        if parameter in biases:
            group_biases.append(biases[parameter])
    return groups
