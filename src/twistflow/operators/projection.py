"""Projecting draws onto an observation, through a fixed affine operator."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from twistflow.devices import create_generator, disable_tf32
from twistflow.operators.known import KnownOperator
from twistflow.spaces.space import Space

MAX_ITERATIONS = 200
POWER_ITERATIONS = 30
# y is trusted to about 8 bits. A correction is damped in directions whose relative singular value
# is below this, where matching y exactly would turn rounding into errors larger than the image.
DAMPING = 0.01


@dataclass(frozen=True)
class Projector:
    """Works on flat rows in the user's units. `origin` (1, D) is the x of 0 in model units."""

    operator: KnownOperator
    x: Space
    y: Space
    origin: Tensor

    @disable_tf32()
    def project(self, draws: Tensor, y: Tensor, radius: float) -> Tensor:
        """Return `draws` (n, D), each moved within the bounds until its rms misfit is `radius`.

        No true pair has a misfit above `radius`, so a correct draw does not move, and `y` (n, M)
        is not counted twice.
        """
        residual = y - self.operator(draws)
        misfit = residual.square().mean(dim=1, keepdim=True).sqrt()
        needs_move = misfit[:, 0] > radius
        if not needs_move.any():
            return draws
        target = (residual * (1 - radius / misfit) / self._norm)[needs_move].float()
        start, (low, high) = draws[needs_move], self.x.limits
        min_step, max_step = (((limit - start) / self._scale).float() for limit in (low, high))
        step = self._solve(target, min_step, max_step)
        # Rounding must not move a value off the bound that it was clamped to.
        moved = (start + step * self._scale).where(step > min_step, low)
        projected = draws.clone()
        projected[needs_move] = moved.where(step < max_step, high)
        return projected.clamp(low, high)

    def _solve(self, target: Tensor, min_step: Tensor, max_step: Tensor) -> Tensor:
        """Return the step (n, D) of damped least squares, before it is clamped to its limits.

        This is FISTA on the dual problem, in float32. Its iterates may pass a bound, so a value
        that belongs on one gets there in far fewer iterations than on the primal.
        """
        device = self.operator.device
        target, min_step, max_step = target.to(device), min_step.to(device), max_step.to(device)
        compute_gradient = self._create_gradient(len(target), self._norm)
        step = lookahead = torch.zeros_like(min_step)
        for iteration in range(MAX_ITERATIONS):
            gradient = compute_gradient(lookahead.clamp(min_step, max_step), target)
            previous, step = step, lookahead - gradient.add_(lookahead, alpha=DAMPING**2)
            lookahead = torch.lerp(previous, step, 1 + iteration / (iteration + 3))
            if iteration % 8 == 1 and (step - previous).norm() <= 1e-4 * step.norm():
                break
        return step.cpu()

    @cached_property
    def _scale(self) -> Tensor:
        """One model unit (D,) of each value of x, and almost 0 for a constant value."""
        one_above = torch.from_numpy(self.x.decode(torch.ones(1, self.x.size), clip=False))
        return (one_above.double() - self.origin)[0].abs().clamp(min=1e-300)

    @cached_property
    def _matrix(self) -> Tensor:
        return self.operator.compute_matrix(self.origin[0], self._scale)

    @cached_property
    def _norm(self) -> float:
        """The scaled operator's largest singular value, by power iteration, with a 2% margin."""
        vector = torch.randn(1, self.x.size, generator=create_generator(0)).to(self.operator.device)
        unit = float(self.y.scale.mean())
        compute_gradient = self._create_gradient(1, unit)
        zero_target = vector.new_zeros(1, self.y.size)
        for _ in range(POWER_ITERATIONS):
            vector = compute_gradient(vector / vector.norm(), zero_target)
        return 1.02 * unit * math.sqrt(vector.norm())

    def _create_gradient(self, row_count: int, unit: float) -> Callable[[Tensor, Tensor], Tensor]:
        """Return (step, target) ↦ Bᵀ(B·step − target), for B = the scaled linear part / `unit`."""
        operator, device = self.operator, self.operator.device
        if not operator.has_transpose:
            matrix = (self._matrix / unit).float().to(device)
            return lambda step, target: (step @ matrix.T - target) @ matrix
        origin = self.origin.to(device, operator.dtype)
        scale = self._scale.to(device, operator.dtype)
        offset, apply_transpose = operator.linearize(origin.expand(row_count, -1))

        def compute_gradient(step: Tensor, target: Tensor) -> Tensor:
            image = operator.apply(torch.addcmul(origin, step, scale))
            return (apply_transpose((image - offset) / unit - target) * (scale / unit)).float()

        return compute_gradient
