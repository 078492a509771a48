"""A deep set over exchangeable trials."""

import torch
from torch import Tensor, nn

WIDTH = 48
POOLED_SIZE = 32
MIN_VARIANCE = 1e-6


class TrialEncoder(nn.Module):
    """Maps the rows of `Completion.compute_features` to permutation-invariant summaries (n, size).

    One network takes each trial and its standard score within the set, and its outputs are
    averaged. The summary also holds the set's size and sd.
    """

    def __init__(self, variable_count: int) -> None:
        super().__init__()
        self.variable_count, self.size = variable_count, 3 * variable_count + POOLED_SIZE + 2
        self.each = nn.Sequential(
            nn.Linear(3 * variable_count, 2 * WIDTH),
            nn.GLU(),
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 2 * POOLED_SIZE),
            nn.GLU(),
        )

    def forward(self, rows: Tensor) -> Tensor:
        shared, trials = rows.tensor_split([2 * self.variable_count], dim=1)
        values, present = trials.unflatten(1, (2, self.variable_count, -1)).mT.unbind(dim=1)
        counts = present.sum(dim=1, keepdim=True).clamp(min=1)
        deviations = (values - values.sum(dim=1, keepdim=True) / counts) * present
        sd = (deviations.square().sum(dim=1, keepdim=True) / counts + MIN_VARIANCE).sqrt()
        log_sd = (sd.log() / 2 + 0.5).where(counts > 1, 0.0)[:, 0]
        is_trial = present.amax(dim=2, keepdim=True)
        trial_count = is_trial.sum(dim=1).clamp(min=1)
        inputs = torch.cat([values, deviations / sd, present - 1], dim=2)
        pooled = (self.each(inputs) * is_trial).sum(dim=1) / trial_count
        return torch.cat(
            [shared, log_sd, pooled, trial_count.log() - 1, 2 / trial_count.sqrt() - 1], dim=1
        )
