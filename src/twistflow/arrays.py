"""Conversion of the user's values to arrays, and of results back to the input's type."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from twistflow.errors import InputError

Array = NDArray[Any]


def to_real_array(values: Any, label: str) -> Array:
    """Return `to_numeric_array(values, label)`, or raise `InputError` if it is complex."""
    array = to_numeric_array(values, label)
    if array.dtype.kind == "c":
        raise InputError(
            f"{label} is complex. Pass its real and imaginary parts as two channels or columns."
        )
    return array


def to_numeric_array(values: Any, label: str) -> Array:
    """Return real or complex `values` as an array, without a loss of precision or a needless copy.

    None, pandas' NA and masked entries become NaN. `label` names the values in errors.
    """
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().resolve_conj()
        values = values.float() if values.dtype == torch.bfloat16 else values
    try:
        array = np.asarray(values)
        if array.dtype == object:
            array = np.vectorize(_to_float, [float])(array)
    except (TypeError, ValueError) as error:
        raise InputError(f"{label} is not an array of numbers: {error}.") from error
    if array.dtype.kind not in "biufc":
        raise InputError(f"{label} must hold numbers, not values of type {array.dtype}.")
    if isinstance(values, np.ma.MaskedArray):
        return np.where(values.mask, np.nan, array)
    return array


def to_float_tensor(values: Any, label: str) -> torch.Tensor:
    """Return a floating-point or complex tensor. A tensor keeps its device and its gradient."""
    if not isinstance(values, torch.Tensor):
        values = torch.from_numpy(np.array(to_numeric_array(values, label), order="C"))
    return values if values.is_floating_point() or values.is_complex() else values.float()


def to_float64_tensor(rows: Array) -> torch.Tensor:
    """Return a contiguous float64 copy of `rows`."""
    return torch.from_numpy(np.array(rows, dtype=np.float64, order="C"))


def _to_float(value: Any) -> float:
    return np.nan if value is None or type(value).__name__ == "NAType" else float(value)


def is_ragged(values: Any) -> bool:
    """Return whether `values` is a list of arrays that differ in length."""
    if not isinstance(values, list | tuple) and getattr(values, "dtype", None) != np.dtype(object):
        return False
    if getattr(values, "ndim", 1) != 1 or any(isinstance(item, str | Mapping) for item in values):
        return False
    try:
        return len(set(map(len, values))) > 1
    except TypeError:  # the items are scalars
        return False


def is_nested(values: Any) -> bool:
    """Return whether `values` is a list of lists of arrays, and those arrays differ in length.

    In an array of objects, they need not differ.
    """
    if not isinstance(values, list | tuple) and getattr(values, "dtype", None) != np.dtype(object):
        return False
    if isinstance(values, np.ndarray) and values.size and _is_list_of_arrays(values.flat[0]):
        return True
    lengths: set[int] = set()
    for item in values if getattr(values, "ndim", 1) == 1 else ():
        if isinstance(item, np.ndarray) and item.dtype != object:
            lengths.update(item.shape[1:2] if item.size else ())
        elif isinstance(item, list | tuple | np.ndarray):
            with suppress(TypeError):  # the items are scalars
                lengths.update(len(array) for array in item if not isinstance(array, str | Mapping))
    return len(lengths) > 1


def _is_list_of_arrays(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], np.ndarray)


def to_object_array(items: Sequence[Any]) -> Array:
    """Return an array (len(items),) of the items themselves, whatever their shapes."""
    return np.fromiter(items, object, len(items))


def stack_padded(arrays: Sequence[Array], label: str) -> Array:
    """Return `arrays`, each (T, ...) with its own T, as one NaN-padded batch (n, max T, ...)."""
    shapes = sorted({array.shape[1:] for array in arrays if len(array)})
    if len(shapes) > 1:
        raise InputError(f"The trials of {label} differ in shape: {shapes[0]} and {shapes[1]}.")
    if not shapes:
        return np.empty((len(arrays), 0))
    dtype = np.result_type(np.float32, *{array.dtype for array in arrays if len(array)})
    batch = np.full((len(arrays), max(map(len, arrays)), *shapes[0]), np.nan, dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array.reshape(len(array), *shapes[0])
    return batch


def get_named_parts(values: Any) -> dict[Any, Any] | None:
    """Return the parts of a dict, a list of dicts or a structured array, and otherwise None.

    The parts of deepinv's `TensorList` are named y0, y1, and so on.
    """
    if isinstance(values, Mapping):
        return dict(values)
    if type(values).__name__ == "TensorList":
        return {f"y{index}": part for index, part in enumerate(values)}
    if isinstance(values, np.ndarray | np.void) and values.dtype.names:
        return {name: values[name] for name in values.dtype.names}
    if isinstance(values, list | tuple) and values and all(isinstance(v, Mapping) for v in values):
        if any(set(item) != set(values[0]) for item in values):
            raise InputError("The dicts in a batch must all have the same keys.")
        return {name: [item[name] for item in values] for name in values[0]}
    return None


def convert_to_input_type(result: Any, reference: Any) -> Any:
    """Return `result`, or each of its parts, as a tensor if `reference` is or holds a tensor.

    The tensors are on the device of `reference`.
    """
    if isinstance(result, dict):
        return {name: convert_to_input_type(part, reference) for name, part in result.items()}
    if isinstance(reference, Mapping):
        tensors = (part for part in reference.values() if isinstance(part, torch.Tensor))
        reference = next(tensors, None)
    if isinstance(reference, torch.Tensor):
        return torch.as_tensor(np.asarray(result, order="C")).to(reference.device)
    return result


def make_slices(count: int, size: int) -> list[slice]:
    """Return consecutive slices of at most `size` rows that cover `count` rows."""
    size = max(size, 1)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
