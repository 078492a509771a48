"""Finding the device and dtype that a PyTorch function needs of its input, in one call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from twistflow.devices import CPU

# The names of PyTorch functions, without underscores at either end.
CONVERSIONS = {"to", "type_as", "copy", "new_tensor", "view_as", "expand_as", "reshape_as"}
NUMPY_EXPORTS = {"numpy", "array"}
DTYPE_PROMOTING = {"add", "sub", "rsub", "mul", "div", "pow", "where", "cat", "stack"}


class OperandTracer(TorchFunctionMode):
    """Records the device and dtype of the tensors that a function combines with its input.

    `device` and `dtype` start as the input's. When an operation mixes them with another device,
    or with another dtype that it would not promote, they become the other. The operands are
    converted, so that the call succeeds.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype
        self._input_device, self._input_dtype = device, dtype

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if name in CONVERSIONS:
            return func(*args, **kwargs)
        operands = _find_operands([args, list(kwargs.values())])

        devices = {operand.device for operand in operands}
        if name in NUMPY_EXPORTS:
            devices.add(CPU)
        mixes_devices = len(devices) > 1
        if mixes_devices:
            self.device = (devices - {self._input_device}).pop()

        dtypes = {operand.dtype.to_real() for operand in operands if _is_inexact(operand)}
        mixes_dtypes = len(dtypes) > 1 and name not in DTYPE_PROMOTING
        if mixes_dtypes:
            self.dtype = (dtypes - {self._input_dtype}).pop()

        def convert(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(convert(item) for item in value)
            if isinstance(value, Tensor) and mixes_devices:
                value = value.to(self.device)
            if isinstance(value, Tensor) and mixes_dtypes and _is_inexact(value):
                value = value.to(self.dtype.to_complex() if value.is_complex() else self.dtype)
            return value

        return func(*convert(args), **{key: convert(value) for key, value in kwargs.items()})


def _find_operands(value: Any) -> list[Tensor]:
    """Return the tensors in nested lists, except scalars and indices, which mix with any."""
    if isinstance(value, list | tuple):
        return [operand for item in value for operand in _find_operands(item)]
    if not isinstance(value, Tensor) or value.ndim == 0:
        return []
    return [] if value.is_cpu and value.dtype == torch.int64 else [value]


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
