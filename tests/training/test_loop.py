"""`train_module` with each optimiser, against least squares."""

import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn

from twistflow.data.global_random import seed_global_generator
from twistflow.training.config import TrainingConfig
from twistflow.training.loop import TrainingContext, train_module

OPTIMIZERS = ["adamw", "muon", "soap"]


class Regression(nn.Module):
    """Linear in its inputs, with one parameter of each kind that the optimisers tell apart."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear, self.offsets = nn.Linear(4, 3), nn.Embedding(400, 3)
        self.batched, self.scale = nn.Parameter(torch.zeros(2, 4, 3)), nn.Parameter(torch.ones(3))
        self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, inputs, labels):
        inputs = self.dropout(inputs)
        outputs = self.linear(inputs) + (inputs @ self.batched).sum(dim=0) + self.offsets(labels)
        return outputs * self.scale * self.frozen


def create_module(dropout=0.0):
    with seed_global_generator(0):
        return Regression(dropout)


def create_batch(step, count=64):
    """The inputs are strongly correlated, so the problem is ill-conditioned."""
    generator = torch.Generator().manual_seed(step)
    noise = torch.randn(count, 5, generator=generator)
    inputs, labels = noise[:, :1] + 0.1 * noise[:, 1:], torch.arange(count) % 5
    return inputs, labels, 3 * inputs.diff(dim=1) + labels[:, None] / 5


def compute_losses(module, batch):
    inputs, labels, targets = batch
    return (module(inputs, labels) - targets).square().mean(dim=1)


def train(module, config, get_batch=create_batch, context=None):
    validation_batch = create_batch(10**6, 200)
    return train_module(
        module,
        lambda module, batch: compute_losses(module, batch).mean(),
        get_batch,
        lambda module: compute_losses(module, validation_batch),
        config,
        context,
    )


@pytest.mark.parametrize(
    ("optimizer", "max_loss"), [("adamw", 0.02), ("muon", 0.02), ("soap", 2e-3)]
)
def test_training_fits_a_copy_and_keeps_frozen_weights(optimizer, max_loss):
    module = create_module()
    result = train(module, TrainingConfig(steps=300, learning_rate=0.1, optimizer=optimizer))
    assert compute_losses(result.module, create_batch(10**7)).mean() < max_loss
    assert result.module.frozen.tolist() == [1, 1, 1]
    torch.testing.assert_close(module.state_dict(), create_module().state_dict(), atol=0, rtol=0)


def test_plain_adamw_takes_the_steps_of_pytorch():
    config = TrainingConfig(steps=8, learning_rate=0.01, schedule=lambda _: 1.0, average=False)
    plain = replace(config, weight_decay=0.01, max_gradient_norm=None, beta2=0.999)
    expected = create_module()
    optimizer = torch.optim.AdamW(expected.parameters(), lr=0.01)
    for step in range(8):
        optimizer.zero_grad()
        compute_losses(expected, create_batch(step)).mean().backward()
        optimizer.step()
    result = train(create_module(), plain)
    torch.testing.assert_close(result.module.state_dict(), expected.state_dict())


def test_overfitting_stops_training_and_the_best_weights_are_returned():
    def get_batch(step):
        inputs, labels, targets = create_batch(step)
        return inputs, labels, targets + 5 * (step >= 100)

    config = TrainingConfig(steps=2000, learning_rate=0.1, stop_on_overfitting=True)
    result = train(create_module(), config, get_batch)
    # The last validation before the shift, and the first beyond twice its step plus 200.
    assert (result.selected_step, result.step_count) == (92, 480)
    loss = compute_losses(result.module, create_batch(10**6, 200)).mean()
    assert loss == pytest.approx(min(row[2] for row in result.loss_curve))


@pytest.mark.parametrize(("optimizer", "diverges"), [("adamw", True), ("soap", False)])
def test_a_nan_batch_never_reaches_the_returned_weights(optimizer, diverges):
    def get_batch(step):
        inputs, labels, targets = create_batch(step)
        return inputs, labels, targets * (torch.nan if step == 30 else 1)

    config = TrainingConfig(steps=60, learning_rate=0.05, optimizer=optimizer)
    result = train(create_module(), config, get_batch)
    assert result.diverged == diverges
    assert result.selected_step == (20 if diverges else 60)
    assert all(weight.isfinite().all() for weight in result.module.parameters())


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, optimizer):
    def interrupt(step):
        if step == 25:
            signal.raise_signal(signal.SIGTERM)
        return create_batch(step)

    module, context = create_module(0.2), TrainingContext(checkpoint_path=tmp_path / "run")
    config = TrainingConfig(steps=60, learning_rate=0.05, optimizer=optimizer, global_seed=1)
    with pytest.raises(KeyboardInterrupt, match="step 28"):
        train(module, config, interrupt, context)
    resumed, expected = train(module, config, interrupt, context), train(module, config)
    assert resumed.loss_curve == expected.loss_curve
    torch.testing.assert_close(
        resumed.module.state_dict(), expected.module.state_dict(), atol=0, rtol=0
    )


def test_a_small_module_limits_only_its_own_thread():
    thread_counts = set()

    def get_batch(step):
        with ThreadPoolExecutor(1) as executor:
            other_count = executor.submit(torch.get_num_threads).result()
        thread_counts.add((torch.get_num_threads(), other_count))
        return create_batch(step)

    torch.set_num_threads(2)
    try:
        train(create_module(), TrainingConfig(steps=1, learning_rate=0.1), get_batch)
    finally:
        torch.set_num_threads(1)
    assert thread_counts == {(1, 2)}
