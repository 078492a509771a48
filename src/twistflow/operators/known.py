"""The user's forward operator, as a map between flat rows."""

import copy
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.chunks import make_chunks
from twistflow.devices import create_generator, disable_tf32, restore_caller_defaults
from twistflow.errors import InputError
from twistflow.operators.batches import name_measurements, to_batch, to_rows, to_tensor
from twistflow.operators.signature import get_forward_function
from twistflow.operators.tracing import OperandTracer
from twistflow.spaces.space import Space

# What NumPy, SciPy and PyTorch raise when given another library's array. Any other error is the
# operator's own, and reaches the user unchanged.
ARRAY_LIBRARY_ERRORS = (TypeError, RuntimeError, AttributeError, ValueError)
AFFINITY_TEST_ROWS = 32

# The operator's arguments that change from scan to scan: for each name, its space and flat rows.
ScanSettings = Mapping[str, tuple[Space, Tensor]]
Transpose = Callable[[Tensor], Tensor]
NO_SETTINGS: ScanSettings = {}


class InputFormat(NamedTuple):
    """How to call an operator. `tensor_error` is why it is given NumPy arrays, if it is."""

    device: torch.device
    dtype: torch.dtype
    is_differentiable: bool = False
    tensor_error: str | None = None


class KnownOperator:
    """Calls a copy of `function` on batches in the user's shapes and units.

    It is given tensors if it maps them to tensors, and has either gradients or an `A_adjoint`.
    Otherwise it is given NumPy arrays.

    Args:
        y: The space of its result, which only `evaluate` does not need.
        example: One x, (1, D).
        device: Where tensors are passed, unless the function's own tensors are elsewhere.
        settings: Those of one scan.
    """

    def __init__(
        self,
        function: Any,
        x: Space,
        y: Space | None,
        example: Tensor,
        device: torch.device,
        settings: ScanSettings = NO_SETTINGS,
    ) -> None:
        self.function, self.x, self.y = _copy_operator(function), x, y
        self._forward = get_forward_function(self.function)
        self._adjoint = getattr(self.function, "A_adjoint", None)
        self._preferred_device = device
        self._example = example.expand(2, -1)
        self._example_settings = select_settings(settings, [0, 0])

    @property
    def device(self) -> torch.device:
        return self._format.device

    @property
    def dtype(self) -> torch.dtype:
        return self._format.dtype

    @property
    def is_differentiable(self) -> bool:
        return self._format.is_differentiable

    @property
    def has_transpose(self) -> bool:
        return self.is_differentiable or self._adjoint is not None

    @torch.no_grad()
    def __call__(self, rows: Tensor, settings: ScanSettings = NO_SETTINGS) -> Tensor:
        """Return A(x) (n, M) in float64, for any number of rows (n, D)."""
        results = []
        for chunk in make_chunks(len(rows), max(self.x.size, self._y.size), self.device):
            inputs = rows[chunk].to(self.dtype, copy=True)
            results.append(self.apply(inputs, select_settings(settings, chunk)).double())
        return torch.cat(results)

    def apply(self, rows: Tensor, settings: ScanSettings = NO_SETTINGS) -> Tensor:
        """Return A(x) (n, M) on the device of `rows` (n, D), from one differentiable call."""
        origin = f"For x shaped {(len(rows), *self.x.shape)}, the operator"
        return to_rows(self._y, self.evaluate(rows, settings), len(rows), origin).to(rows.device)

    def evaluate(self, rows: Tensor, settings: ScanSettings = NO_SETTINGS) -> Any:
        """Return the function's result for `rows` (n, D), in its own form."""
        if self._format.tensor_error is None:
            return self.call(self._forward, self.x, rows, settings)
        try:
            return self.call(self._forward, self.x, rows, settings)
        except ARRAY_LIBRARY_ERRORS as error:
            raise InputError(
                f"The operator failed on a batch of x shaped {(len(rows), *self.x.shape)}. As a "
                f"tensor: {self._format.tensor_error}. As a NumPy array: "
                f"{type(error).__name__}: {error}."
            ) from error

    def call(
        self, function: Callable[..., Any], space: Space, rows: Tensor, settings: ScanSettings
    ) -> Any:
        """Return `function(batch, **settings)`, with arguments in the operator's input format."""
        return self._call(function, space, rows, settings, self._format)

    def linearize(
        self, rows: Tensor, settings: ScanSettings = NO_SETTINGS
    ) -> tuple[Tensor, Transpose]:
        """Return A(x) (n, M), and the product (n, M) → (n, D) with the transposed Jacobian at x."""
        if not self.is_differentiable:
            gain = self._adjoint_gain
            image = self.apply(rows, settings)
            return image, lambda residual: gain * self._apply_adjoint(residual, settings)
        with torch.inference_mode(False), torch.enable_grad():
            point = rows.detach().clone().requires_grad_()
            image = self.apply(point, settings)

        def apply_transpose(residual: Tensor) -> Tensor:
            with disable_tf32():
                return torch.autograd.grad(image, point, residual.to(image), retain_graph=True)[0]

        return image.detach(), apply_transpose

    def is_affine(self, rows: Tensor, settings: ScanSettings = NO_SETTINGS) -> bool:
        """Return whether it commutes with interpolation and extrapolation between `rows`."""
        first = rows[:AFFINITY_TEST_ROWS].double()
        second = first.roll(1, dims=0)
        settings = select_settings(settings, slice(AFFINITY_TEST_ROWS))
        weight = torch.linspace(-1, 2, len(first), dtype=torch.float64)[:, None]
        first_image, second_image = self(first, settings), self(second, settings)
        try:
            blended_image = self(torch.lerp(first, second, weight), settings)
        except InputError:  # an affine map accepts every input
            return False
        error = (blended_image - torch.lerp(first_image, second_image, weight)).norm()
        return bool(error <= 1e-4 * (first_image - second_image).norm())

    def compute_matrix(self, origin: Tensor, scale: Tensor) -> Tensor:
        """Return an affine operator's response (M, D) to a step of `scale` (D,) in each value."""
        return (self(origin + torch.diag(scale)) - self(origin[None])).T

    @property
    def _y(self) -> Space:
        assert self.y is not None
        return self.y

    @cached_property
    @torch.inference_mode(False)
    @torch.enable_grad()
    def _format(self) -> InputFormat:
        """Nothing declares a callable's array library, so it is called once with a tensor."""
        preferred = InputFormat(self._preferred_device, getattr(torch, self.x.dtype))
        tracer = OperandTracer(preferred.device, preferred.dtype)

        def trace(batch: Tensor, **settings: Tensor) -> Any:
            with tracer:
                return self._forward(batch, **settings)

        probe = self._example.to(preferred.dtype, copy=True).requires_grad_()
        try:
            result = self._call(trace, self.x, probe, self._example_settings, preferred)
        except ARRAY_LIBRARY_ERRORS as error:
            return preferred._replace(tensor_error=f"{type(error).__name__}: {error}")
        results = list(name_measurements(result).values()) or [result]
        if not all(isinstance(part, Tensor) for part in results):
            return preferred._replace(tensor_error="its result is not a tensor")
        is_differentiable = all(part.requires_grad for part in results)
        if not is_differentiable and self._adjoint is None:
            return preferred._replace(tensor_error="its result has no gradient")
        return InputFormat(tracer.device, tracer.dtype, is_differentiable)

    def _call(
        self,
        function: Callable[..., Any],
        space: Space,
        rows: Tensor,
        settings: ScanSettings,
        input_format: InputFormat,
    ) -> Any:
        def convert(space: Space, rows: Tensor) -> Any:
            if input_format.tensor_error is None:
                return to_batch(space, rows.to(input_format.dtype).to(input_format.device))
            arrays = space.unflatten(rows.cpu().numpy().astype(space.dtype))
            return list(arrays.values()) if isinstance(arrays, dict) else arrays

        batch = convert(space, rows)
        keywords = {name: convert(*setting) for name, setting in settings.items()}
        if hasattr(self.function, "align_settings"):
            keywords = self.function.align_settings(keywords)
        with restore_caller_defaults(), disable_tf32():
            return function(batch, **keywords)

    def _apply_adjoint(self, residual: Tensor, settings: ScanSettings) -> Tensor:
        assert self._adjoint is not None
        result = to_tensor(self.call(self._adjoint, self._y, residual, settings))
        if result.is_complex() and not self.x.is_complex:
            result = result.real
        return to_rows(self.x, result, len(residual), "A_adjoint").to(residual)

    @cached_property
    def _adjoint_gain(self) -> float:
        """The factor that gives ⟨Av, Av⟩ = ⟨v, AᵀAv⟩: toolboxes often scale their adjoint."""
        noise = torch.randn(2, self.x.size, generator=create_generator(0), dtype=torch.float64)
        # One direction is white and one nearly constant, so a filter gives them different gains.
        directions = self.x.scale * torch.stack([noise[0], noise[1] / 4 + 1])
        settings = self._example_settings
        images = self(self._example + directions, settings) - self(self._example, settings)
        back_projections = self._apply_adjoint(images, settings)
        gains = images.square().sum(dim=1) / (directions * back_projections).sum(dim=1)
        if not (gains.min() > 0 and gains.max() < 1.5 * gains.min()):
            raise InputError(
                "A_adjoint is not the operator's transpose, even up to a factor. It must not "
                "filter, as an inverse or a filtered back-projection does."
            )
        return float(gains[1])


def select_settings(settings: ScanSettings, index: Any) -> ScanSettings:
    """Return the settings of the scans at `index`."""
    return {name: (space, rows[index]) for name, (space, rows) in settings.items()}


def create_scan_setting(space: Space, batch: Array) -> tuple[Space, Tensor]:
    return space, to_float64_tensor(space.flatten(np.asarray(batch)))


@torch.inference_mode(False)
def _copy_operator(operator: Any) -> Any:
    """Return a deep copy, or `operator` itself if it cannot be copied safely.

    deepinv's physics store their arguments, so a shared object would be changed by the model's
    calls and by the user's. `Physics.require_unchanged` guards what is not copied, such as the
    variables that a plain function refers to.
    """
    owner = getattr(operator, "__self__", operator)
    members = [owner, *getattr(owner, "__dict__", {}).values()]
    if any(hasattr(type(member), "__del__") for member in members):
        return operator  # the copy's finaliser would free a resource that both use
    try:
        return copy.deepcopy(operator)
    except (TypeError, ValueError, RuntimeError):  # a lock, a pointer or a tensor with a graph
        return operator
