"""Shared layers."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from twistflow.nn.layers import fold_patches, unfold_patches


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 4))
def test_unfold_inverts_fold(grid, patch):
    field = torch.arange(2 * 3 * np.prod(grid)).view(2, 3, *grid).float()
    assert torch.equal(unfold_patches(fold_patches(field, patch), patch, grid), field)
