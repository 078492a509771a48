import contextlib
import gc
import io
import os
import sys
import warnings
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings

import twistflow
from twistflow.cli import main
from twistflow.problems.linear import LinearProblem
from twistflow.problems.toy import TOYS
from twistflow.workflows.options import FitOptions

MIN_STEP_SCALE, MAX_STEP_SCALE = 0.01, 0.12
MIN_START_STEPS = 10
SMALL_MLP = {"width": 32, "blocks": 3, "batch_size": 256, "learning_rate": 0.01}  # for a small x

os.environ["OMP_NUM_THREADS"] = "1"  # for the commands that tests start
torch.set_num_threads(1)
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects, which each full collection would walk through


def pytest_sessionfinish():
    gc.unfreeze()


def fit(x, y=None, config=None, **options):
    """On the CPU and in silence. With steps=0 the model is its linear-Gaussian start.

    No other start is tried in a run that is too short to train one.
    """
    config = config and twistflow.Config(**config)
    options = {"device": "cpu", "progress": False, "config": config} | options
    is_short = options.get("steps") in range(MIN_START_STEPS)
    with omit_starts() if is_short else contextlib.nullcontext():
        return twistflow.fit(x, y, **options)


def fit_flow(x, y=None, config=None, **options):
    """As `fit`, for a test of the flow: it has no start, and the likelihood barely trains."""
    with limit_step_scale(MIN_STEP_SCALE), omit_starts():
        return fit(x, y, config, **options)


def scalar_pairs(count, noise=0.5, seed=0):
    """x ~ N(0, 1), and y = x + N(0, noise²)."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(count)
    return x, rng.normal(x, noise)


@contextlib.contextmanager
def unfamiliar_allowed():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", twistflow.UnfamiliarObservationWarning)
        yield


def exact_wavelets():
    """Seismic pairs then have the survey's own wavelet, as shots that a test records do."""
    return mock.patch.multiple("twistflow.seismic.pairs", PHASE_ERROR=0, GAIN_ERROR=0)


def omit_starts():
    """The summaries are then the only estimator, which spares `fit` most of its trials."""
    return mock.patch("twistflow.conditioning.estimator_fitting.MAX_START_SIZE", 0)


def limit_step_scale(limit):
    step_scale = FitOptions.step_scale.fget
    return mock.patch.object(
        FitOptions, "step_scale", property(lambda self: min(step_scale(self), limit))
    )


@pytest.fixture(scope="session", autouse=True)
def limit_likelihood_steps():
    """A test that trains its flow for long does not also train the likelihood for long."""
    rounds = mock.patch("twistflow.workflows.focusing.run.ROUND_STEP_SCALE", MAX_STEP_SCALE / 3)
    with limit_step_scale(MAX_STEP_SCALE), rounds:
        yield


@pytest.fixture
def short_stages(monkeypatch):
    """For a test of no model's accuracy: the stages before and after the flow's do little work."""
    monkeypatch.setattr("twistflow.workflows.flow_training.train._choose_pair_count", lambda *_: 4)
    with limit_step_scale(MIN_STEP_SCALE), omit_starts():
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def linear():
    prior = np.array([[1.0, 0.6, 0.0], [0.6, 1.0, -0.3], [0.0, -0.3, 2.0]])
    return LinearProblem(prior, np.array([[1.0, 0.5, 0.0], [0.0, 1.0, -1.0]]), 0.3)


@pytest.fixture(scope="session")
def linear_model(linear):
    names = {"x_names": ["a", "b", "c"], "x_units": ["m", "s", ""], "y_names": ["u", "v"]}
    return fit(*linear.simulate(np.random.default_rng(1), 10_000), names, steps=60)


@pytest.fixture(scope="session")
def ring_model():
    return fit_flow(*TOYS["ring"].simulate(np.random.default_rng(1), 20_000), steps=2500)


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def run(line, fails=False):
        out, err, code = io.StringIO(), io.StringIO(), 0
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                main(line.split())
            except SystemExit as stop:
                code = stop.code
        result = Result(
            code, out.getvalue(), err.getvalue() + (code if isinstance(code, str) else "")
        )
        assert bool(code) == fails, result.err
        return result

    yield run
    # A later test may write another module of the same name.
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
