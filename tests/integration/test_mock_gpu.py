"""The CUDA path: every tensor must be on the device where it is used.

The GPU is a mock unless there is a real one, which then also tests the mock.
"""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import fit, scalar_pairs
from mock_gpu import use_mock_gpu
from scipy import stats
from torch import nn

import twistflow

pytestmark = pytest.mark.filterwarnings("ignore::twistflow.UnfamiliarObservationWarning")
SMALL = {"width": 8, "batch_size": 8}


@pytest.fixture(autouse=True)
def gpu():
    with contextlib.nullcontext() if torch.cuda.is_available() else use_mock_gpu():
        yield


# Each takes a vector on the GPU and one on the CPU.
INVALID_CALLS = {
    "add": (lambda g, c: g + c, "same device"),
    "one value is no scalar": (lambda g, c: g * c[:1], "same device"),
    "a GPU's scalar": (lambda g, c: g.sum() * c, "same device"),
    "into a CPU's scalar": (lambda g, c: c.sum().add_(g.sum()), "same device"),
    "stacked scalars": (lambda g, c: torch.stack([g[0], c[0]]), "same device"),
    "keyword": (lambda g, c: g.clamp(min=c), "same device"),
    "view": (lambda g, c: g.chunk(2)[1].detach() + c[2:], "same device"),
    "module": (lambda g, c: nn.Linear(4, 1)(g), "same device"),
    "module's input": (lambda g, c: nn.Linear(4, 1).to(g.device)(c), "same device"),
    "index_select": (lambda g, c: g.index_select(0, c.long()), "same device"),
    "index_put": (lambda g, c: g.__setitem__(g > 0, c), "same device"),
    "grad": (lambda g, c: setattr(g, "grad", c), "same device"),
    "thread": (lambda g, c: ThreadPoolExecutor(1).submit(torch.add, g, c).result(), "same device"),
    "index": (lambda g, c: c[g.long()], "indices should be"),
    "numpy": (lambda g, c: g.numpy(), "to numpy"),
    "asarray": (lambda g, c: np.asarray(g), "to numpy"),
    "times an array": (lambda g, c: g * c.numpy(), "to numpy|same device"),
    "pin": (lambda g, c: g.pin_memory(), "cannot pin"),
    "CPU generator": (lambda g, c: g.normal_(generator=torch.Generator()), "a 'cuda' device"),
    "CPU generator in a factory": (
        lambda g, c: torch.rand(2, device="cuda", generator=torch.Generator()),
        "a 'cuda' device",
    ),
    "GPU generator": (lambda g, c: torch.rand(2, generator=torch.Generator("cuda")), "a 'cpu'"),
}
ALLOWED = {
    "scalar": (lambda g, c: c.sum() * g, "cuda"),
    "index": (lambda g, c: g[c.long()], "cuda"),
    "integer index": (lambda g, c: c[g.argmax()], "cpu"),
    "copy to": (lambda g, c: g.copy_(c), "cuda"),
    "copy from": (lambda g, c: c.copy_(g), "cpu"),
    "to": (lambda g, c: c.to(g), "cuda"),
    "dtype": (lambda g, c: g.to(torch.float64), "cuda"),
    "back": (lambda g, c: g.cpu(), "cpu"),
    "the source stays": (lambda g, c: [c.cuda(), torch.as_tensor(c, device="cuda"), c][2], "cpu"),
    "like": (lambda g, c: torch.zeros_like(g), "cuda"),
    "shape alone": (lambda g, c: c.view_as(g), "cpu"),
    "deepcopy": (lambda g, c: copy.deepcopy(nn.Linear(1, 1).cuda()).weight, "cuda"),
    "gradient": (lambda g, c: torch.autograd.grad(g.requires_grad_().cpu() @ c, g)[0], "cuda"),
    "vmap": (lambda g, c: torch.vmap(torch.sin)(g), "cuda"),
}


@pytest.mark.parametrize(("call", "message"), INVALID_CALLS.values(), ids=INVALID_CALLS)
def test_the_mock_raises_where_pytorch_would(call, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        call(torch.ones(4, device="cuda"), torch.ones(4))


@pytest.mark.parametrize(("call", "device"), ALLOWED.values(), ids=ALLOWED)
def test_the_mock_allows_what_pytorch_does(call, device):
    assert call(torch.ones(4, device="cuda"), torch.ones(4)).device.type == device


def fit_on_gpu(x, y=None, config=None, **options):
    model = fit(x, y, SMALL | (config or {}), **{"device": None, "steps": 4} | options)
    assert model.device.type == "cuda"
    return model


def assert_serves(model, x, y, directory, tolerance=1e-4, **arguments):
    """It samples, plots and is checked, and its file gives the same draws on either device."""
    draws = model.posterior(y[:2]).sample(3, seed=0)
    assert isinstance(draws, np.ndarray)
    model.save(directory / "model")
    for device in ("cuda", "cpu"):
        reloaded = twistflow.load(directory / "model", device=device, **arguments)
        assert reloaded.device.type == device
        assert reloaded.posterior(y[:2]).sample(3, seed=0) == pytest.approx(draws, abs=tolerance)
    posterior = model.posterior(torch.tensor(y[0], device="cuda"))
    assert posterior.sample(2, seed=0).is_cuda
    assert twistflow.plot(posterior, torch.tensor(x[0], device="cuda"), n=8).axes
    assert np.isfinite(twistflow.check(model, x[1:9], y[:8], draws=8).metrics["crps"])


def distill_student(model, x, y):
    student = twistflow.distill(model, x, y, passes=2, steps=2, progress=False)
    assert student.device.type == "cuda"
    return student


def test_a_vector(tmp_path):
    x, y = scalar_pairs(2000)
    model = fit_on_gpu(torch.tensor(x, device="cuda"), torch.tensor(y, device="cuda"))
    assert_serves(model, x, y, tmp_path)
    assert_serves(distill_student(model, x[:100], y[:100]), x, y, tmp_path)
    for solver in ("euler", "midpoint", "multistep", "adaptive"):
        posterior = model.posterior(1.0, solver=solver)
        assert posterior.sample(500, seed=0).mean() == pytest.approx(0.8, abs=0.1)
        assert posterior.log_prob(0.8) == pytest.approx(-0.114, abs=0.15)
    assert model.likelihood(1.0).sample(500, seed=0).mean() == pytest.approx(1, abs=0.1)
    assert model.residual(0.0, 0.5) == pytest.approx(1, abs=0.1)
    refined = model.posterior(1.0).refine(
        lambda x: stats.norm.logpdf(x) + stats.norm.logpdf(1, x, 0.5), 100, seed=0
    )
    assert refined.log_evidence == pytest.approx(stats.norm.logpdf(1, 0, 1.25**0.5), abs=0.02)
    transport, z_x, one = model.transport(twist=0.5), *torch.ones(2, 3, device="cuda")
    drawn, z_y = transport.forward(z_x, one)
    assert (transport.inverse(drawn, z_y)[0] - z_x).abs().max() < 0.05
    assert transport.misfit(drawn, z_y, one).abs().max() < 0.05
    assert transport.energy(drawn, z_y, z_x, one).is_cuda
    assert transport.in_ball(z_y).is_cuda


@pytest.mark.parametrize("method", ["auto", "twist", "conditional"])
@pytest.mark.usefixtures("short_stages")
def test_a_bounded_vector(rng, tmp_path, method):
    x = rng.random((200, 2))
    y = rng.normal(x, 0.2)
    model = fit_on_gpu(x, y, bounds=(0, 1), method=method)
    assert_serves(model, x, y, tmp_path)
    if method != "twist":
        assert np.isfinite(model.posterior(y[0]).log_prob(x[:2])).all()


@pytest.mark.parametrize("config", [{"y_axes": "s"}, {"missing": True}], ids=["trials", "missing"])
@pytest.mark.usefixtures("short_stages")
def test_an_observation_with_gaps(rng, tmp_path, config):
    x = rng.standard_normal(200)
    y = rng.normal(x[:, None], 1, (200, 4))
    y[::2, 3] = np.nan
    model = fit_on_gpu(x, y, config)
    assert_serves(model, x, y, tmp_path)
    assert np.isfinite(model.posterior(y[0]).log_prob(x[:2])).all()


@pytest.mark.parametrize(
    ("x_shape", "y_shape"), [((6, 6), (2,)), ((2,), (6, 6)), ((9, 9), (3, 3))], ids=str
)
@pytest.mark.usefixtures("short_stages")
def test_a_field(rng, tmp_path, x_shape, y_shape):
    x, y = rng.standard_normal((40, *x_shape)), rng.standard_normal((40, *y_shape))
    model = fit_on_gpu(x, y, validation=(x[:2], y[:2]))
    assert_serves(model, x, y, tmp_path, 0.02)  # not every CPU samples in bfloat16
    assert np.isfinite(model.posterior(y[0], twist=0, steps=2).log_prob(x[0]))


@pytest.mark.parametrize("own", [False, True], ids=["built in", "on the GPU"])
@pytest.mark.usefixtures("short_stages")
def test_a_field_with_an_operator(rng, tmp_path, own):
    x = rng.standard_normal((100, 1, 6, 6), np.float32)
    if own:
        mask = (torch.arange(6, device="cuda") % 2).float()
        operator, y = mask.mul, x * mask.cpu().numpy()
    else:
        operator = twistflow.ImageOperator("lowpass", keep=0.5)
        y = operator(x)
    model = fit_on_gpu(x, y, operator=operator, noise=0, validation=(x[:2], y[:2]))
    assert_serves(model, x, y, tmp_path, 0.02, operator=operator)
    for one in (model, distill_student(model, x[:30], y[:30])):
        draw = torch.tensor(one.posterior(y[0], consistent=True).sample(1, seed=0), device="cuda")
        assert operator(draw)[0].cpu().numpy() == pytest.approx(y[0], abs=1e-3)


@pytest.mark.usefixtures("short_stages")
def test_a_custom_encoder(rng, tmp_path):
    x, y = rng.standard_normal((2, 200, 2))
    model = fit_on_gpu(x, y, {"encoder": nn.Linear(2, 3)})
    assert_serves(model, x, y, tmp_path, encoder=nn.Linear(2, 3))


@pytest.mark.usefixtures("short_stages")
def test_a_simulator():
    def simulate(rng, n):
        x = rng.standard_normal(n)
        return torch.tensor(x, device="cuda"), torch.tensor(rng.normal(x, 0.5), device="cuda")

    model = fit_on_gpu(twistflow.Simulator(simulate, batched=True))
    assert model.posterior(1.0).sample(500, seed=0).mean() == pytest.approx(0.8, abs=0.1)


def test_resuming_from_a_checkpoint(tmp_path, capsys):
    pairs, config = scalar_pairs(200), {"checkpoints": tmp_path}
    models = [fit_on_gpu(*pairs, config, method="conditional", progress=True) for _ in range(2)]
    assert "Resuming" in capsys.readouterr().err
    assert np.array_equal(*(model.posterior(0.0).sample(3, seed=0) for model in models))


@pytest.mark.parametrize(
    ("fit_device", "operator_device"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")]
)
def test_an_operator_runs_on_the_device_of_its_tensors(rng, fit_device, operator_device):
    x = (rng.random((30, 6, 6)) < 0.3).astype(np.float32)
    mask, columns = torch.ones(6, 6, device=operator_device), torch.tensor([0, 2, 3])
    options = {"noise": 0.05, "steps": 0, "device": fit_device}
    model = fit(x, config=SMALL, operator=lambda x: (mask * x)[..., columns], **options)
    assert model.physics.operator.device.type == operator_device
    draws = model.posterior(x[0][:, [0, 2, 3]], consistent=True).sample(4, seed=0)
    assert np.abs(draws - x[0])[..., [0, 2, 3]].mean() < 0.1
