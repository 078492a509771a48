"""`twistflow sample`."""

from pathlib import Path

import arviz
import h5py
import numpy as np
import pandas as pd
import pytest
from conftest import fit, scalar_pairs
from scipy.io import savemat

from twistflow.io.pairs_file import Description, write_pairs


@pytest.fixture
def saved_model(run, linear_model):
    linear_model.save("model.safetensors")
    np.save("y.npy", [0.4, -1.0])
    return linear_model


def test_all_output_formats_hold_the_same_draws(run, linear_model):
    linear_model.save("model.safetensors")
    Path("seen.csv").write_text("V;U\n-1,0;0,4\n0,5;2\n")
    expected = linear_model.posterior([[0.4, -1.0], [2.0, 0.5]]).sample(1500, seed=0)
    for suffix in ("npy", "npz", "h5", "csv", "nc"):
        run(f"sample model.safetensors seen.csv -n 1500 --seed 0 --device cpu -o draws.{suffix}")
    table, posterior = pd.read_csv("draws.csv"), arviz.from_netcdf("draws.nc").posterior
    with h5py.File("draws.h5") as stored:
        found = np.load("draws.npy"), np.load("draws.npz")["x"], stored["x"][:]
    assert all(np.array_equal(draws, expected) for draws in found)
    assert table["b [s]"].to_numpy() == pytest.approx(expected[..., 1].ravel())
    assert np.array_equal(posterior["c"].values[0].T, expected[..., 2])


def test_one_observation_prints_its_summary(run, saved_model):
    command = "sample model.safetensors y.npy -n 5 --seed 3 -o draws.npy"
    assert run(command).out == f"{saved_model.posterior([0.4, -1.0]).summary(seed=3)}\n"
    assert not run(f"{command} --quiet").out


def test_csv_heading_is_escaped_as_text(run):
    fit(*scalar_pairs(100), {"x_names": ["=1+1"]}, steps=0).save("model.safetensors")
    np.save("y.npy", 0.1)
    run("sample model.safetensors y.npy -o draws.csv")
    assert Path("draws.csv").read_text().startswith("'=1+1\n")


def test_sets_of_trials_are_read_from_files(run, rng):
    x = rng.standard_normal(1000)
    y = rng.normal(x[:, None, None], 0.1, (1000, 4, 2))
    fit(x, y, {"y_axes": "sv", "y_names": ["u", "v"]}, steps=0).save("model.safetensors")
    write_pairs(
        Path("seen.h5"), [{"x": x[:2], "y": y[:2]}], 2, Description({"y_names": ["u", "v"]})
    )
    np.savetxt("seen.txt", y[0, :3], header="u v")
    for name, expected in (("seen.h5", x[:2]), ("seen.txt", x[0])):
        run(f"sample model.safetensors {name} --seed 0 -o draws.npy")
        assert np.load("draws.npy").mean(axis=-1) == pytest.approx(expected, abs=0.07)


def test_printed_seed_reproduces_the_draws(run, saved_model):
    stderr = [run(f"sample model.safetensors y.npy -q -o {name}.h5").err for name in "ab"]
    with h5py.File("a.h5") as first, h5py.File("b.h5") as second:
        draws, others, seed = first["x"][:], second["x"][:], first.attrs["seed"]
    assert stderr[0] == f"Drawing with --seed {seed}\n"
    assert abs(np.corrcoef(draws[:, 0], others[:, 0])[0, 1]) < 0.2
    assert not run(f"sample model.safetensors y.npy -q --seed {seed} -o again.npy").err
    assert np.array_equal(np.load("again.npy"), draws)


@pytest.mark.parametrize("suffix", ["npy", "npz", "h5", "csv", "nc"])
def test_draws_overwrite_only_earlier_draws(run, saved_model, suffix):
    path, x = Path(f"kept.{suffix}"), np.ones((5, 3))
    if suffix in ("npy", "csv"):
        (np.save if suffix == "npy" else np.savetxt)(path, x)
    else:
        write_pairs(path, [{"x": x, "y": x}], 5, Description())
    line, before = f"sample model.safetensors y.npy -n 5 -o {path}", path.read_bytes()
    assert "--force" in run(line, fails=True).err
    assert path.read_bytes() == before
    run(f"{line} --force")
    run(line)


def test_empty_row_keeps_observation_indices(run, saved_model):
    Path("seen.csv").write_text("u,v\n0.4,-1\n,\n# odd\n2,0.5\n90,90\nMean,1\n")
    for suffix in ("csv", "npy", "nc"):
        stderr = run(f"sample model.safetensors seen.csv -n 3 --seed 0 -o draws.{suffix}").err
        assert "(rows 3)" in stderr
    table, draws = pd.read_csv("draws.csv"), np.load("draws.npy")
    assert table["observation"].unique().tolist() == [0, 2, 3]
    assert arviz.from_netcdf("draws.nc").posterior["observation"].values.tolist() == [0, 2, 3]
    assert np.isnan(draws[1]).all()
    assert draws[[0, 2, 3], :, 2].ravel() == pytest.approx(table["c"])
    Path("seen.csv").write_text("u,v\n0.4,-1\n\n2,\n")
    assert "line 4: '' in column 'v'" in run("sample model.safetensors seen.csv -o d.npy", True).err


@pytest.mark.parametrize(
    "given", ["bare.txt", "column.txt", "other.csv --y p,q", "two.npz --y seen", "named.mat"]
)
def test_observation_may_have_other_names_or_none(run, saved_model, given):
    Path("bare.txt").write_text("0.4 -1\n")
    Path("column.txt").write_text("0.4\n-1\n")
    Path("other.csv").write_text("q,u,p\n-1,7,0.4\n")
    np.savez("two.npz", y=[7, 7], seen=[0.4, -1])
    savemat("named.mat", {"v": -1.0, "u": 0.4})
    run(f"sample model.safetensors {given} -n 3 --seed 0 -o draws.npy")
    expected = saved_model.posterior([0.4, -1.0]).sample(3, seed=0)
    assert np.array_equal(np.load("draws.npy").reshape(3, 3), expected)
