"""`select_model`, on losses whose differences are known."""

import numpy as np
import pytest
import torch

from twistflow.stats.selection import compute_tail_losses, select_model

PAIR_COUNT = 400
DIFFICULTY = 100 * torch.linspace(0, 1, PAIR_COUNT)  # the same for all candidates
NOISE = torch.tensor([1.0, -1.0]).repeat_interleave(PAIR_COUNT // 2)  # its standard error is 0.05


def select(mean_losses, **options):
    def compute_losses(index):
        return DIFFICULTY + mean_losses[index] + NOISE * (index % 2)

    return select_model(range(len(mean_losses)), compute_losses, **options)


@pytest.mark.parametrize(
    ("mean_losses", "options", "expected_index", "evaluated_count"),
    [
        ([0, -0.09], {}, 0, 2),
        ([0, -0.11], {}, 1, 2),
        ([0, -0.09], {"critical_value": 0}, 1, 2),
        ([0, -0.3], {"tolerance": 0.25}, 0, 2),
        ([0, -0.3], {"groups": np.arange(PAIR_COUNT) // 100}, 0, 2),
        ([0, 1, -1], {}, 2, 3),
        ([0, 1, -1], {"stop_on_rejection": True}, 0, 2),
        ([0, -1, -2], {"target_loss": 49.5}, 1, 2),
        ([np.nan, 5, np.inf], {}, 1, 3),
    ],
)
def test_a_later_candidate_needs_a_significant_gain(
    mean_losses, options, expected_index, evaluated_count
):
    result = select(mean_losses, **options)
    assert result.selected == result.index == expected_index
    assert len(result.losses) == evaluated_count


def test_tail_losses_average_to_the_mean_of_the_worst_tenth(rng):
    losses = torch.from_numpy(rng.exponential(size=200))
    assert compute_tail_losses(losses).mean() == pytest.approx(losses.topk(20).values.mean())
