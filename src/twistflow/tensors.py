"""Fitted parameters as plain groups of tensors, which move between devices and into files."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class TensorGroup:
    """A frozen dataclass whose fields are all tensors."""

    def __post_init__(self) -> None:
        # Loaded tensors are contiguous, so this makes draws equal before and after saving.
        vars(self).update({name: value.contiguous() for name, value in vars(self).items()})

    def to(self, device: torch.device) -> Self:
        moved = {field.name: getattr(self, field.name).to(device) for field in fields(self)}
        return replace(self, **moved)


def apply_affine(values: Tensor, layer: Tensor) -> Tensor:
    """Return [values, 1] @ layer, for `values` (..., I) and `layer` (..., I + 1, O)."""
    weight, bias = layer.split([layer.shape[-2] - 1, 1], dim=-2)
    return values @ weight + (bias if layer.ndim > 2 else bias[0])


def compute_quantiles(values: Tensor, levels: Sequence[float]) -> Tensor:
    """Return `values.nanquantile(levels, dim=0)`, (L, D), for CPU `values` (n, D).

    NumPy's sort is many times faster than PyTorch's, and `np.nanquantile` loops over the columns.
    """
    ordered = torch.from_numpy(np.sort(values.T.contiguous().numpy())).T
    last_index = (len(values) - 1 - values.isnan().sum(dim=0)).clamp(min=0)
    indices = torch.tensor(levels, dtype=torch.float64)[:, None] * last_index
    below, above = (ordered.gather(0, one.long()) for one in (indices.floor(), indices.ceil()))
    return below.lerp(above, indices.frac().to(values))
