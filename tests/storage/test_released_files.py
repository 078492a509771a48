"""Files written by released versions, with the values that they gave. Never rewrite one."""

import json

import numpy as np
import pytest
import torch
from conftest import unfamiliar_allowed
from storage_helpers import FIXTURES, load_and_resave
from torch import nn

import twistflow
from twistflow.io.reading import read_pairs
from twistflow.io.tensor_file import read_tensors
from twistflow.seismic.problem import parse_problem
from twistflow.storage.migrations.from_version_2 import find_records

EXPECTED_1 = json.loads((FIXTURES / "expected.json").read_text())
OUTPUTS_1 = dict(np.load(FIXTURES / "draws-1.npz"))


class CustomNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 8), nn.SiLU(), nn.Linear(8, 4))

    def forward(self, x_t, y_s, t, s):
        return self.layers(torch.column_stack([x_t, y_s, t, s])).chunk(2, dim=1)


CUSTOM_CODE = {
    "encoder": {"encoder": nn.Linear(2, 3)},
    "network": {"network": CustomNetwork()},
    "operator": {"operator": lambda x: (x[..., 1:] + x[..., :-1]) / 2},
}


def read_output(file_name, key):
    """Return a stored array, or a dict of its parts, which is empty if `key` is absent."""
    with np.load(FIXTURES / file_name) as stored:
        if key in stored:
            return stored[key]
        parts = (name for name in stored if name[: len(key) + 1] in (f"{key}.", f"{key}/"))
        return {name[len(key) + 1 :]: stored[name] for name in parts}


@pytest.mark.parametrize("name", EXPECTED_1["models"])
def test_the_first_models_of_format_1(name, tmp_path):
    case = EXPECTED_1["models"][name]
    for model in load_and_resave(name, tmp_path, **CUSTOM_CODE.get(name, {})):
        draws = model.posterior(np.array(case["y"])).sample(2, seed=0)
        assert draws.ravel()[:8] == pytest.approx(case["draws"], abs=1e-4)


@pytest.mark.parametrize("name", [key[:-2] for key in OUTPUTS_1 if key.endswith(".y")])
def test_every_kind_of_model_in_format_1(name, tmp_path):
    y, draws = OUTPUTS_1[f"{name}.y"], OUTPUTS_1[f"{name}.draws"]
    calls = {
        "draws": lambda model: model.posterior(y).sample(2, seed=0),
        "log_prob": lambda model: model.posterior(y).log_prob(draws),
        "replicates": lambda model: model.likelihood(draws[0]).sample(2, seed=0),
        "twisted": lambda model: model.posterior(y, twist=0.5).sample(2, seed=0),
    }
    if name == "seismic":  # its stored log_prob wrongly counted the water's constant cells
        del calls["log_prob"]
    for model in load_and_resave(name, tmp_path, **CUSTOM_CODE.get(name, {})):
        for key, call in calls.items():
            if (expected := OUTPUTS_1.get(f"{name}.{key}")) is not None:
                with unfamiliar_allowed():
                    errors = np.abs(call(model) - expected)
                if (name, key) == ("widened-vector", "log_prob"):
                    errors = errors[1:]  # the first is 0.005 sd from a bound, and was too high
                assert errors.max() < 2e-4 * np.abs(expected).max()


def test_pairs_of_format_1():
    data = read_pairs([FIXTURES / "pairs-1.h5"])
    assert (data.x[0].tolist(), data.y[0].tolist()) == (EXPECTED_1["x"], EXPECTED_1["y"])
    labels = data.description.labels
    assert (labels["x_names"], labels["x_units"]) == (("a", "b"), ("m", "s"))


def test_the_survey_in_seismic_files_of_format_1():
    pairs = read_pairs([FIXTURES / "seismic-pairs-1.h5"])
    model = twistflow.load(FIXTURES / "seismic-1.safetensors")
    for problem in (pairs.description.problem, model.problem):
        survey, background = parse_problem(problem)
        assert (survey.shape, survey.spacing, survey.duration) == ((16, 16), 25.0, 0.6)
        assert background[0] == pytest.approx(1500)


@pytest.mark.parametrize("name", ["local", "parts", "unrolled", "distilled"])
def test_models_of_format_2(name):
    model = twistflow.load(FIXTURES / f"{name}-2.safetensors", device="cpu")
    with unfamiliar_allowed():
        posterior = model.posterior(read_output("draws-2.npz", f"{name}.y"))
    draws = read_output("draws-2.npz", f"{name}.draws")
    if model.others:  # the seed fixes each member's draws, and not which member is chosen
        y, expected = posterior.given, model.x.to_rows(draws)[0]
        with unfamiliar_allowed():
            actual = [member.posterior(y).sample(2, seed=0) for member in model.members]
        errors = [np.abs(model.x.to_rows(values)[0] - expected).max(axis=1) for values in actual]
        assert np.min(errors, axis=0).max() < 2e-3
    else:
        torch.testing.assert_close(posterior.sample(2, seed=0), draws, atol=2e-3, rtol=0)
    if name == "distilled":
        assert posterior.log_prob(draws) == pytest.approx(
            read_output("draws-2.npz", f"{name}.log_prob"), abs=2e-3
        )


# For each model in outputs-2.npz, the stored types that it was made to hold.
STORED_TYPES = {
    "autoregressive": {"summaries"},
    "censored": {"censored columns"},
    "complex": {"complex field"},
    "covariates": {"estimator"},
    "edges": {"edges", "set statistics"},
    "ensemble": {"embedding"},
    "focused": {"embedding"},
    "kspace": {"k-space", "unrolled"},
    "masking": {"masking"},
    "regression": {"gaussian regression", "summaries"},
    "skewed": {"skewed scores"},
}


def get_output(name, key):
    return read_output("outputs-2.npz", f"{name}/{key}")


def assert_output(actual, name, key):
    expected = get_output(name, key)
    torch.testing.assert_close(
        actual, expected, atol=2e-3, rtol=1e-3, equal_nan=True, check_dtype=False
    )


def sample_with_format_2_consistency_noise(posterior):
    """Return 2 draws for seed 0. Release 0.2 seeded the consistency step from the flow's noise."""
    index = torch.arange(posterior.batch_size).repeat_interleave(2)
    noise = torch.randn(
        len(index), posterior.space.size, generator=torch.Generator().manual_seed(0)
    )
    generator = torch.Generator().manual_seed(
        int(noise[0, :4].view(torch.int32).long().abs().sum())
    )
    sampler, context = posterior.sampler, posterior.context
    x = posterior.model.conditioner.apply_consistency(
        sampler.solve(noise, context, index), context[index.numpy()], sampler.freedom, generator
    )
    rows = context.start.decode(posterior.space, x, index)
    return posterior.space.unflatten(rows.reshape(*posterior.batch_shape, 2, -1))


def assert_moments(draws, mean, sd, tolerance):
    """`draws` is (n, ...). The tolerance, in sds, covers the Monte Carlo error of both sides."""
    assert np.abs((draws.mean(axis=0) - mean) / sd).max() < tolerance
    assert np.abs(draws.std(axis=0) / sd - 1).max() < tolerance


@pytest.mark.parametrize("name", STORED_TYPES)
def test_a_fixture_of_format_2_holds_its_types(name):
    record = json.loads(read_tensors(FIXTURES / f"{name}-2.safetensors")[1]["twistflow"])
    assert record["format_version"] == 2
    assert all(any(find_records(record, type_name)) for type_name in STORED_TYPES[name])


@pytest.mark.filterwarnings("ignore::twistflow.UnfamiliarObservationWarning")
@pytest.mark.parametrize("name", STORED_TYPES)
def test_the_posterior_of_format_2(name, tmp_path):
    y, draws = get_output(name, "y"), get_output(name, "draws")
    posteriors = [model.posterior(y) for model in load_and_resave(name, tmp_path, version=2)]
    for posterior in posteriors:
        if name == "kspace":
            assert_output(sample_with_format_2_consistency_noise(posterior), name, "draws")
        elif name != "ensemble":  # only the distribution of its choice of member is fixed
            assert_output(posterior.sample(2, seed=0), name, "draws")
        if len(get_output(name, "log_prob")) and draws.ndim < 4:  # a field's is stochastic
            assert_output(posterior.log_prob(draws), name, "log_prob")
    count, tolerance = (2000, 0.15) if draws.ndim < 4 else (100, 0.5)
    draws = posteriors[1].sample(count, seed=2).swapaxes(0, 1)
    assert_moments(draws, get_output(name, "mean"), get_output(name, "sd"), tolerance)


@pytest.mark.parametrize("name", sorted(set(STORED_TYPES) - {"complex", "kspace"}))
def test_the_likelihood_of_format_2(name, tmp_path):
    x, y = get_output(name, "x"), get_output(name, "y")
    for model in load_and_resave(name, tmp_path, version=2):
        assert_output(model.likelihood(x).log_prob(y), name, "likelihood_log_prob")
        assert_output(model.likelihood(x).sample(2, seed=0), name, "replicates")
        assert_output(model.residual(x, y), name, "residual")


@pytest.mark.filterwarnings("ignore::UserWarning")  # these models had very little training
@pytest.mark.parametrize("name", sorted(set(STORED_TYPES) - {"complex", "kspace", "focused"}))
def test_pooling_in_format_2(name, tmp_path):
    pooled = load_and_resave(name, tmp_path, version=2)[1].pool(get_output(name, "pool_y"))
    assert pooled.widening == pytest.approx(get_output(name, "pool_widening"), rel=0.15)
    mean, sd = get_output(name, "pool_mean"), get_output(name, "pool_sd")
    assert_moments(pooled.sample(2000, seed=1), mean, sd, tolerance=0.15)


def test_covariates_are_located_in_a_row():
    model = twistflow.load(FIXTURES / "covariates-2.safetensors", device="cpu")
    mask = model.conditioner.likelihood.get_covariate_mask(4)
    assert mask.tolist() == [True, False, False, False]


def test_pairs_of_format_2():
    data = read_pairs([FIXTURES / "pairs-2.h5"])
    assert data.x["mean"][0] == 0.7193169762854567
    assert np.isfinite(data.y["trials"][:]).sum(axis=1).tolist() == [4, 4, 3, 3]
    assert data.description.labels == {"y_axes": {"trials": "s"}}
