"""Where work runs and in what precision: on the mock GPU, and under a user's defaults."""

import contextlib
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import fit, scalar_pairs
from mock_gpu import Mode, use_mock_gpu
from torch import nn

import twistflow
from twistflow.data.simulation import workers
from twistflow.devices import with_standard_defaults
from twistflow.nn.unet import _Attention
from twistflow.training import ranks

pytestmark = pytest.mark.filterwarnings("ignore::twistflow.UnfamiliarObservationWarning")


@pytest.mark.parametrize(("shape", "threads"), [((2,), 1), ((8, 8), 2)])
def test_only_a_small_network_keeps_to_one_thread(rng, shape, threads):
    x, seen = rng.normal(size=(30, *shape)), set()

    def schedule(done):
        seen.add(torch.get_num_threads())
        return 0.1

    torch.set_num_threads(2)
    try:
        fit(
            x,
            x,
            {"schedule": schedule, "width": 8, "blocks": 1, "batch_size": 2},
            method="conditional",
            steps=1,
        )
        assert (min(seen), torch.get_num_threads()) == (threads, 2)
    finally:
        torch.set_num_threads(1)


@pytest.fixture
def gpu():
    with use_mock_gpu() as device:
        yield device


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_convolution_is_linear_and_projected_on_the_device(gpu, rng, monkeypatch, device):
    monkeypatch.setattr(Mode, "rounds", True)
    seen = set()

    def operator(x):
        seen.add(x.device.type)
        return F.conv1d(x[:, None], x.new_tensor([[[0.3, 0.7]]]), stride=2)[:, 0]

    x = rng.standard_normal((100, 6), np.float32)
    y = operator(torch.tensor(x)).numpy()
    assert np.abs(operator(torch.tensor(x, device=gpu)).cpu().numpy() - y).max() > 1e-4
    seen.clear()
    model = fit(x, y, operator=operator, device=device, steps=0, method="conditional")
    assert model.settings.misfit.linear
    draws = model.posterior(y[0], consistent=True).sample(3, seed=0)
    assert seen == {device}
    assert operator(torch.tensor(draws)).numpy() == pytest.approx(y[[0] * 3], abs=2e-3)
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


@torch.no_grad()
def test_attention_takes_more_rows_than_the_fused_kernel(gpu):
    attention, hidden = _Attention(2).to(gpu), torch.randn(70_000, 2, 2, device=gpu)
    attention.last.weight.fill_(1)
    assert torch.allclose(attention(hidden)[-3:], attention(hidden[-3:]), atol=1e-5)


def test_workers_take_the_gpus_in_turn(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for number in range(4):
        monkeypatch.setattr(workers, "_worker_index", number)
        chosen = [str(workers.choose_worker_device(name)) for name in (None, "cuda:0", "cpu")]
        assert chosen == [f"cuda:{number % 2}", "cuda:0", "cpu"]


@pytest.mark.parametrize(("device", "backend"), [("cpu", "gloo"), (None, "cpu:gloo,cuda:nccl")])
def test_ranks_get_a_backend_for_their_device(gpu, monkeypatch, device, backend):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.setenv(name, "2" if name == "WORLD_SIZE" else "1")
    made = []
    monkeypatch.setattr(ranks, "_reach_agreement", lambda *_: True)
    monkeypatch.setattr(
        ranks, "_get_process_group", ranks.functools.cache(ranks._get_process_group.__wrapped__)
    )
    for name in ("init_process_group", "new_group"):
        monkeypatch.setattr(ranks.dist, name, lambda backend: made.append(backend))
    launched, chosen = ranks.Ranks.from_environment(device)
    assert launched.join_process_group("job", chosen, 0).count == 2
    assert made == [backend] * 2


@contextlib.contextmanager
def use_unusual_defaults():
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    try:
        yield
        assert torch.empty(1).dtype == torch.float64
        assert torch.empty(1).is_meta
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_default_device(None)


def test_the_callers_defaults_hold_between_items_and_after_the_last_thread():
    inside, leave = threading.Event(), threading.Event()
    other = threading.Thread(target=with_standard_defaults(lambda: (inside.set(), leave.wait())))

    @with_standard_defaults
    def tensors():
        yield torch.empty(1)
        other.start()
        inside.wait()
        yield torch.empty(1)

    with use_unusual_defaults():
        seen = [(one.dtype, one.is_cpu, torch.get_default_dtype()) for one in tensors()]
        leave.set()
        other.join()
    assert seen == [(torch.float32, True, torch.float64), (torch.float32, True, torch.float32)]


def test_a_users_defaults_change_nothing(tmp_path):
    x, y = scalar_pairs(300)

    def results(dtype):
        def log_joint(x):
            assert torch.get_default_dtype() == dtype
            return -(x**2) / 2 - 2 * (1 - x) ** 2

        fit(x[20:], y[20:], {"width": 8}, steps=4).save(tmp_path / "model")
        model = twistflow.load(tmp_path / "model", device="cpu")
        posterior = model.posterior(1.0)
        student = twistflow.distill(model, x, y, steps=2, passes=2, progress=False)
        with torch.device("cpu"):
            encoder = nn.Linear(1, 2)
            nn.init.ones_(encoder.weight), nn.init.ones_(encoder.bias)
        own = fit(x, y, {"encoder": encoder}, steps=1, method="conditional")
        return [
            *(one.posterior(1.0).sample(3, seed=0) for one in (model, student, own)),
            next(iter(posterior.iter_chunks(3, 0)))[1],
            posterior.log_prob(x[:3]),
            posterior.refine(log_joint, 50, seed=0).draws,
            model.likelihood(1.0).sample(3, seed=0),
            model.residual(x[:3], y[:3]),
            twistflow.check(model, x[:20], y[:20], draws=8).metrics["crps"],
            len(twistflow.plot(posterior, n=20).axes),
            twistflow.ImageOperator("lowpass")(np.eye(7)),
        ]

    with use_unusual_defaults():
        unusual = results(torch.float64)
    for one, other in zip(unusual, results(torch.float32), strict=True):
        assert np.array_equal(one, other)
