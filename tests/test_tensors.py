"""Functions of plain tensors."""

import math

import torch

from twistflow.tensors import compute_quantiles


def test_quantiles_equal_those_of_pytorch_with_any_number_of_missing_values():
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(9, 10, generator=generator).double()
    values[torch.ones(9, 10).triu(1).bool()] = math.nan  # column k has 9 − k values
    levels = 0, 0.1, 0.5, 0.84, 1
    expected = values.nanquantile(torch.tensor(levels, dtype=torch.float64), dim=0)
    torch.testing.assert_close(compute_quantiles(values, levels), expected, equal_nan=True)
