"""Which saved work a call of `fit` resumes."""

import signal

import numpy as np
import pytest
import torch
from conftest import fit, fit_flow, scalar_pairs
from torch import nn


def test_a_preempted_fit_resumes_from_where_it_stopped(tmp_path, capsys):
    def train_weights(checkpoints, signals=()):
        pending = list(signals)

        def compute_rate(progress):
            if progress == 0.25 and pending:
                signal.raise_signal(pending.pop())
            return 1 - progress

        config = {"checkpoints": checkpoints, "schedule": compute_rate, "width": 8}
        model = fit_flow(*scalar_pairs(200), config, steps=40, method="conditional", progress=True)
        return model.network.state_dict()

    with pytest.raises(KeyboardInterrupt, match="Stopped at step") as stop:
        train_weights(tmp_path, [signal.SIGTERM])
    step = int(str(stop.value).split()[-1].strip("."))
    torch.testing.assert_close(train_weights(tmp_path), train_weights(None), atol=0, rtol=0)
    assert 10 < step < 40
    assert f"Resuming from step {step}." in capsys.readouterr().err


def test_a_checkpoint_from_other_data_is_not_resumed(tmp_path, capsys):
    for seed in (0, 1):
        fit(*scalar_pairs(200, seed=seed), {"checkpoints": tmp_path}, steps=8, progress=True)
    log = capsys.readouterr().err
    assert "other data or settings" in log
    assert "Resuming" not in log


class Encoder(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = nn.Linear(1, 3), activation

    def forward(self, y):
        return self.activation(self.linear(y))


def test_a_checkpoint_of_another_operator_or_network_is_not_resumed(tmp_path, capsys):
    def is_resumed(activation=torch.tanh, gain=1.0):
        config = {"checkpoints": tmp_path, "encoder": Encoder(activation)}
        options = {"steps": 4, "method": "conditional", "operator": lambda x: gain * x}
        fit(*scalar_pairs(200), config, progress=True, **options)
        return "Resuming" in capsys.readouterr().err

    assert [is_resumed(), is_resumed(torch.sin), is_resumed(gain=1.02), is_resumed()] == [
        False
    ] * 3 + [True]


def test_a_resumed_fit_loads_each_members_conditioner(tmp_path, rng, monkeypatch):
    x = rng.normal(size=(100, 2))
    y = rng.normal(x @ rng.normal(size=(2, 6)), 0.05)
    y[::3, -1] = np.nan
    directory = tmp_path / "checkpoints"

    def fit_ensemble():
        return fit(x, y, {"checkpoints": directory, "missing": True}, steps=8, ensemble=2)

    uninterrupted = fit_ensemble()
    for path in directory.glob("*.checkpoint"):  # as if it had stopped before training
        path.unlink()
    monkeypatch.setattr("twistflow.workflows.fit.fit_conditioners", None)
    fit_ensemble().save(tmp_path / "actual")
    assert not directory.exists()
    uninterrupted.save(tmp_path / "expected")
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()
