"""Scores of draws against true values."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from twistflow.stats.ensemble import compute_fair_crps, compute_prior_crps


@given(st.integers(2, 12), st.integers(0, 99))
def test_crps_matches_its_definition(count, seed):
    values = torch.randn(1, count + 1, 1, generator=torch.Generator().manual_seed(seed)).double()
    draws, truth = values[:, 1:], values[:, 0]
    mean_distance = (draws - draws.mT).abs().sum() / (count * (count - 1))
    assert compute_fair_crps(draws, truth).item() == pytest.approx(
        ((draws - truth).abs().mean() - mean_distance / 2).item()
    )
    assert compute_prior_crps(values[0])[0].item() == pytest.approx(
        compute_fair_crps(draws, truth).item()
    )
