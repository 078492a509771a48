"""AdamW and Muon on one flat tensor of weights, so that a step is a few large operations."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from twistflow.devices import has_fast_bfloat16
from twistflow.training.config import TrainingConfig

MOMENTUM = 0.9


class FlatOptimizer(torch.optim.Optimizer):
    """Makes the parameters views of `weights`, in order, and their gradients views of `gradient`.

    The learning rate is a tensor, and all state is allocated at once, so that a step can be
    replayed from a CUDA graph and a checkpoint can be copied into it.
    """

    def __init__(self, parameters: Sequence[Tensor], config: TrainingConfig) -> None:
        self.config = config
        self.weights = parameters[0].new_zeros(count_values(parameters))
        self.gradient = self.weights.grad = torch.zeros_like(self.weights)
        offset = 0
        for parameter in parameters:
            layout = parameter.shape, parameter.stride(), offset
            parameter.data = self.weights.as_strided(*layout).copy_(parameter.detach())
            parameter.grad = self.gradient.as_strided(*layout)
            offset += parameter.numel()
        self.learning_rate = torch.tensor(config.learning_rate, device=self.weights.device)
        super().__init__([self.weights], {"lr": self.learning_rate})

    @property
    def buffers(self) -> dict[str, Tensor]:
        """The optimiser's state, by name."""
        buffers: dict[str, Tensor] = self.state[self.weights]
        return buffers

    # The base class's versions of these two import PyTorch's compiler, which takes over a second.
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.param_groups.append(self.defaults | param_group)

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.gradient.zero_()


class MuonAdamW(FlatOptimizer):
    """Orthogonalised momentum for hidden matrices and kernels, and fused AdamW for the rest.

    With `config.optimizer == "adamw"`, AdamW takes every parameter. The output layer is the one
    named `last`. `torch.optim.Muon` takes neither convolution kernels nor matrices in batches.
    """

    def __init__(self, module: nn.Module, config: TrainingConfig) -> None:
        adamw_parameters: list[Tensor] = []
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for name, parameter in module.named_parameters():
            if not parameter.requires_grad:
                continue
            is_hidden = parameter.ndim > 1 and not name.endswith("last.weight")
            if config.optimizer == "muon" and is_hidden:
                by_shape[parameter.shape].append(parameter)
            else:
                adamw_parameters.append(parameter)
        groups = [adamw_parameters, *by_shape.values()]
        super().__init__([parameter for group in groups for parameter in group], config)

        sizes = [count_values(group) for group in groups]
        self._adamw_weights, *weights = self.weights.split(sizes)
        self._adamw_gradient, *gradients = self.gradient.split(sizes)
        self.buffers["step"] = torch.zeros((), device=self.weights.device)
        self.buffers["mean"] = torch.zeros_like(self._adamw_weights)
        self.buffers["square"] = torch.zeros_like(self._adamw_weights)
        self._matrices = []
        for index, (shape, group) in enumerate(by_shape.items()):
            stacked = weights[index].view(len(group), shape[0], -1)
            self._matrices.append((stacked, gradients[index].view_as(stacked)))
            self.buffers[f"momentum {index}"] = torch.zeros_like(stacked)
        self._uses_bfloat16 = config.bfloat16 and has_fast_bfloat16(self.weights.device)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        config, rate = self.config, self.learning_rate
        if config.max_gradient_norm is not None:
            self.gradient /= (self.gradient.norm() / config.max_gradient_norm).clamp(min=1)
        adamw(
            [self._adamw_weights],
            [self._adamw_gradient],
            [self.buffers["mean"]],
            [self.buffers["square"]],
            [],
            [self.buffers["step"]],
            fused=True,
            capturable=rate.is_cuda,
            amsgrad=False,
            beta1=MOMENTUM,
            beta2=config.beta2,
            lr=rate,
            weight_decay=config.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        for index, (matrices, gradient) in enumerate(self._matrices):
            momentum = self.buffers[f"momentum {index}"].lerp_(gradient, 1 - MOMENTUM)
            update = gradient.lerp_(momentum, MOMENTUM)
            update = _orthogonalize_matrices(update.bfloat16() if self._uses_bfloat16 else update)
            # This factor gives the update the size of AdamW's, so that one rate serves both.
            factor = -0.2 * max(update.shape[1:]) ** 0.5 * rate
            matrices.mul_(1 - config.weight_decay * rate).addcmul_(update, factor)


def count_values(parameters: Sequence[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which take every singular value to about 1 (Jordan et al. 2024)."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
