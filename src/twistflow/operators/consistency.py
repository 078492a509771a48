"""Data consistency: matrix-free Gauss-Newton steps toward a measurement."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from twistflow.devices import create_generator
from twistflow.operators.physics import Physics

FINITE_DIFFERENCE_STEP = 0.01  # in model units, through a nonlinear operator
RESIDUAL_TOLERANCE = 1e-3  # relative, at which conjugate gradients stop early
RESAMPLING_ITERATIONS = 60  # of conjugate gradients
MAX_CLAMPING_MISFIT_RATIO = 1.1  # clamping to the bounds may raise the misfit by this factor
RELEASE_SCORE = 5.0  # in sds: a cell whose score points inward by more leaves its bound
FROZEN_LOG_SCALE = -20.0  # of a cell that must not move

MatrixProduct = Callable[[Tensor], Tensor]


class MeasurementLikelihood:
    """The Gaussian likelihood of n observations, as a function of x (n, D) in model units.

    Args:
        y: The observations' flat rows (n, y size), in the user's units.
        min_sd: A lower limit on the noise's sd.
        affine: Whether the operator is affine.
    """

    def __init__(self, physics: Physics, y: Tensor, min_sd: float, affine: bool) -> None:
        self.physics, self.y, self.min_sd, self.affine = physics, y, min_sd, affine
        self.settings = physics.get_settings(y)
        self.sampling_mask = physics.compute_sampling_mask(y)
        self.measurement = physics.get_measurement(y)
        self._offset = physics.x.offset.to(y.device, physics.operator.dtype)
        self._scale = physics.x.scale.to(y.device, physics.operator.dtype)
        # A nonlinear operator need not be defined beyond the bounds.
        self._clamps_input = physics.x.bounded and not affine

    def predict(self, x: Tensor) -> Tensor:
        """Return A(x) (n, M), in y's units."""
        return self.physics.operator.apply(self._to_user_units(x), self.settings)

    def compute_weights(self, predicted: Tensor) -> Tensor:
        """Return 1 / sd (n, M), with 0 for the entries that were not sampled."""
        sd = self.physics.noise.compute_sd(predicted, self.y).clamp(min=self.min_sd)
        return (self.sampling_mask / sd).nan_to_num()

    def clamp_to_bounds(self, x: Tensor) -> Tensor:
        if not self.physics.x.bounded:
            return x
        low, high = ((self.physics.x.limits.to(self._scale) - self._offset) / self._scale).to(x)
        return x.clamp(low, high)

    def compute_chi_square(self, x: Tensor) -> Tensor:
        predicted = self.predict(x)
        residual = (self.measurement - predicted) * self.compute_weights(predicted)
        return residual.nan_to_num().square().sum(dim=1).float()

    def compute_misfit(self, x: Tensor) -> Tensor:
        """Return each observation's rms residual (n,), in sds of its noise."""
        return (self.compute_chi_square(x) / self.sampling_mask.sum(dim=1).clamp(min=1)).sqrt()

    @cached_property
    def log_precision(self) -> Tensor:
        """log(1 + the mean diagonal of the Fisher information) (n,), by one random probe."""
        probe = torch.randn(1, self.physics.x.size, generator=create_generator(0))
        probe = probe.to(self.y.device).expand(len(self.y), -1)
        apply_fisher, _ = self._linearize(torch.zeros_like(probe), self.measurement)
        return (apply_fisher(probe) * probe).mean(dim=1).clamp(min=0).log1p()

    def compute_scaled_score(self, x: Tensor) -> Tensor:
        """Return the score (n, D), over the sd that the noise gives a typical cell's score."""
        _, score = self._linearize(x, self.measurement)
        return score * (-self.log_precision[:, None] / 2).exp()

    def step(
        self, x: Tensor, log_scale: Tensor, iterations: int, target: Tensor | None = None
    ) -> Tensor:
        """Return the Gauss-Newton update x + s·δ, where s = exp(`log_scale`) and δ minimises

            ‖(target − A(x + s·δ)) / sd‖² + ‖δ‖².

        `target` (n, M) defaults to the measurement. Gradients flow to `x` and `log_scale`.
        """
        target = self.measurement if target is None else target
        apply_fisher, score = self._linearize(x.detach(), target)
        scale = log_scale.exp()

        def apply_normal_matrix(delta: Tensor) -> Tensor:
            return delta + scale * _SymmetricProduct.apply(scale * delta, apply_fisher)

        score = _Score.apply(x, score, apply_fisher)
        return x + scale * solve_conjugate_gradients(apply_normal_matrix, scale * score, iterations)

    def resample(
        self, x: Tensor, mean: Tensor, log_scale: Tensor, generator: torch.Generator
    ) -> Tensor:
        """Return draws `x` (n, D) after a step toward the measurement plus fresh noise.

        Args:
            mean: An estimate of x (n, D), at which the noise's sd is evaluated.
            log_scale: As in `step`.
            generator: On the CPU.
        """
        sd = self.physics.noise.compute_sd(self.predict(mean), self.y)
        noise = torch.randn(self.measurement.shape, generator=generator).to(sd)
        target = self.measurement + sd * noise

        def move_cells(x: Tensor, is_free: Tensor, iterations: int) -> Tensor:
            free_log_scale = log_scale.where(is_free, FROZEN_LOG_SCALE)
            moved = self.step(self.clamp_to_bounds(x), free_log_scale, iterations, target)
            return moved.where(is_free, x)

        # Cells beyond a bound are frozen, or the others would compensate for what is later clipped.
        x = move_cells(x, self.clamp_to_bounds(x) == x, RESAMPLING_ITERATIONS)
        if not self.physics.x.bounded:
            return x
        clamped = self.clamp_to_bounds(x)
        is_released = self.compute_scaled_score(clamped) * (clamped - x).sign() > RELEASE_SCORE
        max_misfit = MAX_CLAMPING_MISFIT_RATIO * self.compute_misfit(x).clamp(min=1)
        needs_second_step = (self.compute_misfit(clamped) > max_misfit) | is_released.any(dim=1)
        if not needs_second_step.any():
            return x
        moved = move_cells(x, (clamped == x) | is_released, RESAMPLING_ITERATIONS // 3)
        return moved.where(needs_second_step[:, None], x)

    def _linearize(self, x: Tensor, target: Tensor) -> tuple[MatrixProduct, Tensor]:
        """Return the Fisher product v ↦ JᵀJ·v / sd², and the score Jᵀ·(target − A(x)) / sd²."""
        operator, point = self.physics.operator, self._to_user_units(x)
        predicted, apply_transpose = operator.linearize(point, self.settings)
        weights = self.compute_weights(predicted)
        step_length = 1.0 if self.affine else FINITE_DIFFERENCE_STEP

        def back_project(residual: Tensor) -> Tensor:
            weighted = (residual * weights * weights).nan_to_num()
            return (self._scale * apply_transpose(weighted)).float().nan_to_num(0, 0, 0)

        def apply_fisher(vector: Tensor) -> Tensor:
            # A finite difference needs neither forward-mode nor second derivatives of the operator.
            norm = vector.square().mean(dim=1, keepdim=True).sqrt() / step_length + 1e-20
            moved = operator.apply(torch.addcmul(point, self._scale, vector / norm), self.settings)
            return norm * back_project(moved - predicted)

        score = back_project(target - predicted)
        if self._clamps_input:
            # Beyond a bound the operator is extended along its tangent, as `_Score` assumes.
            score = score - apply_fisher(x - self.clamp_to_bounds(x))
        return apply_fisher, score

    def _to_user_units(self, x: Tensor) -> Tensor:
        point = torch.addcmul(self._offset, self._scale, x)
        return point.clamp(*self.physics.x.limits.to(point)) if self._clamps_input else point


class _SymmetricProduct(torch.autograd.Function):
    """The product with a symmetric matrix, whose backward pass is the same product."""

    @staticmethod
    def forward(context: Any, vector: Tensor, apply_matrix: MatrixProduct) -> Tensor:
        context.apply_matrix = apply_matrix
        return apply_matrix(vector)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.apply_matrix(gradient), None


class _Score(torch.autograd.Function):
    """The score as a function of x: its derivative is minus the Fisher information."""

    @staticmethod
    def forward(context: Any, x: Tensor, score: Tensor, apply_fisher: MatrixProduct) -> Tensor:
        context.apply_fisher = apply_fisher
        return score.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return -context.apply_fisher(gradient), None, None


def solve_conjugate_gradients(
    apply_matrix: MatrixProduct, right_side: Tensor, iterations: int
) -> Tensor:
    """Return v (n, D) with `apply_matrix(v) = right_side` in each row.

    The matrix must be symmetric, with no eigenvalue below 1.
    """
    solution, residual, direction = torch.zeros_like(right_side), right_side, right_side
    squared_norm = initial_squared_norm = right_side.square().sum(dim=1, keepdim=True)
    # A row that has converged then stays unchanged, with finite gradients.
    epsilon = 1e-10 * initial_squared_norm.detach() + 1e-18
    for iteration in range(iterations):
        product = apply_matrix(direction)
        curvature = (direction * product).sum(dim=1, keepdim=True)
        # The exact step length is at most 1. Rounding or a kink in the operator could exceed it.
        step_length = squared_norm / (curvature.maximum(squared_norm) + epsilon)
        solution = solution + step_length * direction
        residual = residual - step_length * product
        previous_squared_norm = squared_norm
        squared_norm = residual.square().sum(dim=1, keepdim=True)
        direction = residual + squared_norm / (previous_squared_norm + epsilon) * direction
        checks_convergence = iteration >= 8 and iteration % 4 == 0  # it waits for a GPU
        if (
            checks_convergence
            and (squared_norm <= RESIDUAL_TOLERANCE**2 * initial_squared_norm).all()
        ):
            break
    return solution
