"""Velocity networks: a module for each branch, or one module for both."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from twistflow.errors import InputError
from twistflow.nn.fields import FieldNetwork
from twistflow.nn.mlp import MLP
from twistflow.nn.truncated_normal import TruncatedNormal
from twistflow.nn.unet import UNet


class BranchInputs(NamedTuple):
    """The inputs of one branch's network, as flat rows."""

    features: Tensor  # (n, features per value × own size)
    context: Tensor  # (n, the other side's size)
    times: Tensor  # (n or 1, 2): its own, then the other side's; 1 is clean


class MixedPrecisionModule(nn.Module):
    """A module whose convolutions run in bfloat16 if `autocasts` is set."""

    autocasts = False

    def to_channels_last(self) -> Self:
        """Give the U-Nets' kernels the memory layout of their fields, which saves copies."""
        for unet in (module for module in self.modules() if isinstance(module, UNet)):
            for kernel in (weight for weight in unet.parameters() if weight.ndim > 3):
                kernel.data = kernel.data.movedim(1, -1).contiguous().movedim(-1, 1)
        return self

    def _create_autocast(self, rows: Tensor) -> torch.autocast:
        return torch.autocast(
            rows.device.type, torch.bfloat16, enabled=self.autocasts, cache_enabled=False
        )


class VelocityNetwork(MixedPrecisionModule):
    """Predicts each branch's output, in the direction of its clean side. A branch is "x" or "y"."""

    has_y_branch: bool

    def predict(self, branch: str, inputs: BranchInputs) -> Tensor:
        """Return the branch's output (n, its size)."""
        raise NotImplementedError

    def predict_distribution(self, branch: str, inputs: BranchInputs) -> TruncatedNormal | None:
        """Return the branch's output with its sd, if its network predicts one."""
        return None

    def condition_on(
        self, branch: str, context: Tensor, index: Tensor | slice
    ) -> tuple[Tensor, Callable[[BranchInputs], Tensor]]:
        """Return the summaries of `context[index]`, and the branch's function of them."""
        return context[index], partial(self.predict, branch)

    def predict_both(self, x_inputs: BranchInputs, y_inputs: BranchInputs) -> tuple[Tensor, Tensor]:
        """Return both outputs at the same points of the triangle."""
        return self.predict("x", x_inputs), self.predict("y", y_inputs)

    def is_idle(self, branch: str) -> bool:
        """Return whether the branch's output is known to be zero, so that it need not be run."""
        return False

    def get_branches(self) -> list[nn.Module]:
        """Return the modules that share no weights."""
        return [self]


class SplitNetwork(VelocityNetwork):
    """A module for each branch, so that the likelihood takes no capacity from the posterior."""

    def __init__(self, x_network: nn.Module, y_network: nn.Module | None) -> None:
        super().__init__()
        self.x_network, self.y_network = x_network, y_network
        self.has_y_branch = y_network is not None

    def predict(self, branch: str, inputs: BranchInputs) -> Tensor:
        summary, predict_output = self.condition_on(branch, inputs.context, slice(None))
        return predict_output(inputs._replace(context=summary))

    def condition_on(
        self, branch: str, context: Tensor, index: Tensor | slice
    ) -> tuple[Tensor, Callable[[BranchInputs], Tensor]]:
        module = getattr(self, f"{branch}_network")
        is_idle = self.is_idle(branch)

        def predict_output(inputs: BranchInputs) -> Tensor:
            if is_idle:
                return 0 * inputs.features[:, : module.output_size]
            if isinstance(module, MLP):  # bfloat16 would blur a sharp posterior
                return module(*inputs)
            with self._create_autocast(inputs.features):
                return module(*inputs).float()

        with self._create_autocast(context):
            summary = context if module.encoder is None else module.encoder(context).float()
        if isinstance(module, MLP) and len(summary) == 1:
            return summary, predict_output  # an MLP broadcasts one row, at less cost
        return summary[index], predict_output

    def predict_distribution(self, branch: str, inputs: BranchInputs) -> TruncatedNormal | None:
        module = getattr(self, f"{branch}_network")
        if not isinstance(module, MLP):
            return None
        summary = self.condition_on(branch, inputs.context, slice(None))[0]
        return module.predict_distribution(*inputs._replace(context=summary))

    def is_idle(self, branch: str) -> bool:
        module = getattr(self, f"{branch}_network")
        return isinstance(module, MLP | FieldNetwork) and module.is_idle

    def get_branches(self) -> list[nn.Module]:
        return list(self.children())


class JointNetwork(VelocityNetwork):
    """One network (x_t, y_s, t, s) → (u_x, u_y), or → u_x alone if it has no y branch."""

    def __init__(
        self, network: nn.Module, layouts: tuple[tuple[int, ...], ...], has_y_branch: bool
    ) -> None:
        super().__init__()
        self.network, self.layouts, self.has_y_branch = network, layouts, has_y_branch

    def predict(self, branch: str, inputs: BranchInputs) -> Tensor:
        if branch == "x":
            return self._call(inputs)[0]
        return -self._call(BranchInputs(inputs.context, inputs.features, inputs.times.flip(1)))[1]

    def predict_both(self, x_inputs: BranchInputs, y_inputs: BranchInputs) -> tuple[Tensor, Tensor]:
        u_x, u_y = self._call(x_inputs)
        return u_x, -u_y

    def _call(self, inputs: BranchInputs) -> list[Tensor]:
        states = [
            rows.unflatten(1, layout) for rows, layout in zip(inputs, self.layouts, strict=False)
        ]
        t, a = inputs.times.expand(len(states[0]), 2).unbind(dim=1)
        with self._create_autocast(inputs.features):
            outputs = self.network(*states, t, 1 - a)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        for output, state in zip(outputs, states, strict=False):
            if output.shape != state.shape:
                raise InputError(
                    f"The network returned a velocity shaped {tuple(output.shape)} "
                    f"for a state shaped {tuple(state.shape)}."
                )
        return [output.flatten(1).float() for output in outputs]
