"""The mean of a block given x alone, where a linear regression cannot describe it.

    mean(t) = center(t) + Σ_k a_k(x) · curve_k(t) + Σ_j b_j(x) · exp(−(r_j(x) · (t − c_j(x)))²)

The curves are fixed. The peaks move with x, so a few of them describe a narrow feature that would
take dozens of fixed curves. It is trained before the entry network, whose steps cost more.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twistflow.nn.layers import normalize_groups, saturate
from twistflow.tensors import TensorGroup, apply_affine
from twistflow.training.config import TrainingConfig
from twistflow.training.deadline import Budget
from twistflow.training.loop import TrainingContext, train_module

WIDTH, DEPTH, OUTPUT_GAIN = 64, 5, 0.3
CURVES_PER_PEAK = 7
TRIAL_STEP_COUNT, USUAL_STEP_COUNT = 160, 1500
LEARNING_RATE, WEIGHT_DECAY = 1e-2, 300.0
BATCH_SIZE, BATCH_POSITION_COUNT, MAX_VALIDATION_COUNT = 128, 128, 512
DEGREES_OF_FREEDOM = 8  # Student-t tails in the loss, so that outliers have little influence
MIN_GAIN = 0.1  # in the log mean squared error, over the linear regression
MIN_TRAINING_GAIN = 0.05  # in nats a row, from doubling the steps
LAYER_NAMES = ("first", "hidden", "last")


@dataclass(frozen=True)
class MeanNetwork(TensorGroup):
    """For R channels of T positions, with K curves and J peaks. A layer's last row is its bias."""

    first: Tensor  # (I + 1, W)
    hidden: Tensor  # (DEPTH, W + 1, 2 · W)
    last: Tensor  # (W + I + 1, R · (1 + K + 3 · J))
    center: Tensor  # (R, T)
    curves: Tensor  # (R, K, T), each scaled to the values' spread along it
    scale: Tensor  # (R,), the values' largest spread at one position

    @classmethod
    def create_untrained(
        cls, input_size: int, center: Tensor, curves: Tensor, scale: Tensor
    ) -> Self:
        generator, (channel_count, curve_count, _) = torch.Generator().manual_seed(0), curves.shape
        first, hidden = (
            torch.randn(shape, generator=generator) / math.sqrt(3 * shape[-2])
            for shape in ((input_size + 1, WIDTH), (DEPTH, WIDTH + 1, 2 * WIDTH))
        )
        output_count = 1 + curve_count + 3 * (curve_count // CURVES_PER_PEAK)
        last = torch.zeros(WIDTH + input_size + 1, channel_count * output_count)
        return cls(first, hidden, last, center, curves, scale)

    def __call__(self, inputs: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean (R, n, E) at `positions` (E,), and its errors' log scale (R, n, 1)."""
        outputs = self.compute_outputs(inputs)
        return self.compute_mean(outputs, positions), outputs[..., :1]

    def compute_outputs(self, inputs: Tensor) -> Tensor:
        """Return (R, n, ·): the log scale, and the parameters of the curves and of the peaks."""
        hidden = F.silu(apply_affine(saturate(inputs), self.first))
        for layer in self.hidden:
            gate, value = apply_affine(normalize_groups(hidden), layer).chunk(2, dim=1)
            hidden = torch.addcmul(hidden, F.silu(gate), value)
        outputs = apply_affine(torch.cat([hidden, inputs], dim=1), self.last)
        return outputs.unflatten(1, (len(self.curves), -1)).transpose(0, 1)

    def compute_mean(self, outputs: Tensor, positions: Tensor) -> Tensor:
        _, curve_count, length = self.curves.shape
        coefficients, peaks = (OUTPUT_GAIN * outputs[..., 1:]).tensor_split([curve_count], dim=2)
        mean = self.center[:, None, positions].baddbmm(coefficients, self.curves[..., positions])
        if peaks.shape[2]:
            mean = mean + self.scale[:, None, None] * _sum_peaks(peaks, (positions + 0.5) / length)
        return mean


def train_mean_network(
    initial: MeanNetwork,
    inputs: Tensor,
    values: Tensor,
    linear_residuals: Tensor,
    min_sd: Tensor,
    budget: Budget,
) -> MeanNetwork | None:
    """Return the trained network, or None if it is no clear gain on the linear regression.

    A short trial comes first, so that a mean that is linear or constant costs little time.

    Args:
        inputs: (n, I), in random order.
        values, linear_residuals: (R, n, T), NaN where missing.
        min_sd: (R,), a lower bound on the noise.
    """
    generator, length = torch.Generator().manual_seed(0), values.shape[2]
    count = len(inputs) - min(len(inputs) // 8, MAX_VALIDATION_COUNT)

    def build_mean(layers: nn.ParameterDict) -> MeanNetwork:
        return replace(initial, **{name: layers[name] for name in LAYER_NAMES})

    def sample_batch(_: int) -> tuple[Tensor, Tensor]:
        rows = torch.randint(count, (BATCH_SIZE,), generator=generator)
        return rows, torch.randperm(length, generator=generator)[:BATCH_POSITION_COUNT]

    def compute_losses(layers: nn.ParameterDict, batch: tuple[Tensor, Tensor]) -> Tensor:
        rows, positions = batch
        targets = values[:, rows][..., positions]
        mean, log_scale = build_mean(layers)(inputs[rows], positions)
        log_scale = log_scale + layers["log_scales"].view(-1, 1, length)[..., positions]
        variance = initial.scale[:, None, None] ** 2 * (2 * log_scale.clamp(-15, 15)).exp()
        variance = variance + min_sd[:, None, None] ** 2
        squares = (targets.nan_to_num() - mean).square() / (DEGREES_OF_FREEDOM * variance)
        losses = (DEGREES_OF_FREEDOM + 1) * (1 + squares).log() + variance.log()
        return (losses * targets.isfinite()).mean(dim=(0, 2)) / 2

    validation = torch.arange(count, len(inputs)), sample_batch(0)[1]
    layers = nn.ParameterDict({name: vars(initial)[name] for name in LAYER_NAMES})
    layers["log_scales"] = torch.zeros(initial.center.numel())
    full_count = budget.limit_steps(300 + 10 * math.sqrt(count), USUAL_STEP_COUNT)
    for step_count in (min(TRIAL_STEP_COUNT, full_count), full_count):
        config = TrainingConfig(
            steps=step_count,
            learning_rate=LEARNING_RATE,
            optimizer="soap",
            weight_decay=min(WEIGHT_DECAY / count, 3.0),
            max_seconds=budget.max_seconds,
            stop_on_overfitting=True,
            min_gain=MIN_TRAINING_GAIN / initial.center.numel(),
        )
        layers = train_module(
            layers.requires_grad_(),
            lambda layers, batch: compute_losses(layers, batch).mean(),
            sample_batch,
            lambda layers: compute_losses(layers, validation),
            config,
            TrainingContext(budget.reporter),
            label="Training the likelihood's mean",
        ).module
        residuals = values[:, count:] - build_mean(layers)(inputs[count:], torch.arange(length))[0]
        if not _compute_gain(residuals, linear_residuals[:, count:]) > MIN_GAIN:
            return None
    return replace(initial, **{name: layers[name].data.clone() for name in LAYER_NAMES})


def _compute_gain(residuals: Tensor, baseline: Tensor) -> float:
    """Return the mean fall in a row's log mean square, from `baseline` to `residuals` (R, n, T)."""
    scale = baseline.abs().nanmean(dim=1, keepdim=True).clamp(min=1e-12)
    squares = (torch.stack([baseline, residuals]) / scale).square().nanmean(dim=(1, 3))
    # A row of few entries may fit by chance, as when the mean lies on one mode of a mixture.
    floor = squares[0].nanmedian() * (0.1 + 2 / residuals[:, 0].numel())
    before, after = (squares + floor).log()
    return float((before - after).nanmean())


def _sum_peaks(parameters: Tensor, times: Tensor) -> Tensor:
    """Return (R, n, E) at `times` (E,) in [0, 1], from `parameters` (R, n, 3 · J).

    With parameters of 0, the peaks are evenly spaced and overlap.
    """
    amplitudes, shifts, log_rates = parameters.chunk(3, dim=2)
    count = amplitudes.shape[2]
    rates = (log_rates + 0.5).clamp(max=8).exp()
    offsets = -rates * (torch.arange(count) + 0.5 + shifts)
    distances = torch.addcmul(offsets[..., None], rates[..., None], count * times)
    return (amplitudes[:, :, None] @ (-distances.square()).clamp(min=-30).exp())[:, :, 0]
