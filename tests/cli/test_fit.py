"""`twistflow fit`."""

import json
from pathlib import Path

import arviz
import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import savemat

import twistflow
from twistflow.io.pairs_file import Description, write_pairs


def test_fit_check_and_distill_read_a_table(run, linear, rng):
    x, y = linear.simulate(rng, 500)
    table = pd.DataFrame(np.column_stack([y, x]), columns=["u", "v", "a [m]", "b", "c"]).assign(
        site=np.arange(500) % 9
    )
    table.to_csv("runs.csv", sep=";", decimal=",")
    run("fit runs.csv --x a,b,c --y u,v --groups site -o model.safetensors --steps 0")
    assert twistflow.load("model.safetensors").x.captions == ["a [m]", "b", "c"]
    assert "given to fit" in run("check model.safetensors runs.csv", fails=True).err
    table[["a [m]", "b", "c"]], table[["u", "v"]] = linear.simulate(rng, 500)
    table.assign(site=np.arange(500) // 2).to_csv("new.csv")
    assert "calibrated" in run("check model.safetensors new.csv --groups site --draws 19").out
    assert (
        "Distilled to 1 pass"
        in run("distill model.safetensors runs.csv -o fast.safetensors --steps 20").err
    )


def test_fit_pairs_an_array_with_numbered_images(run, rng):
    x = rng.uniform(2, 9, 120)
    np.save("x.npy", x)
    Path("seen").mkdir()
    for number, value in enumerate(x):
        Image.fromarray(rng.normal(20 * value, 3, (6, 6)).astype(np.uint8)).save(
            f"seen/{number}.png"
        )
    run("fit x.npy seen --low 2 --high 9 --steps 0 -o model.safetensors")
    run("sample model.safetensors seen/17.png --seed 0 -o draws.npy")
    assert np.load("draws.npy").mean() == pytest.approx(x[17], abs=0.03)


def test_named_parts_pass_from_pairs_to_draws(run, rng):
    x = {"rate": rng.uniform(0, 2, 400), "shift": rng.standard_normal((400, 2))}
    y = {"curve": rng.normal(np.tile(x["shift"], 4), 0.1), "dose": rng.normal(x["rate"], 0.05)}
    for name, rows in (("pairs.h5", slice(300)), ("new.npz", slice(300, 400))):
        batch = {side: {k: v[rows] for k, v in own.items()} for side, own in (("x", x), ("y", y))}
        write_pairs(Path(name), [batch], 300, Description({"x_units": {"rate": ["1/s"]}}))
    run("fit pairs.h5 --y-axes curve=v --bounds rate=0:2 --steps 0 -o model.safetensors")
    model = twistflow.load("model.safetensors")
    assert model.x.limits[:, 0].tolist() == [0, 2]
    assert json.loads(run("check model.safetensors new.npz --json --draws 19").out)["informative"]
    seen = {name: part[:2] for name, part in y.items()}
    expected = model.posterior(seen).sample(20, seed=0)
    assert expected["rate"].mean(axis=1) == pytest.approx(x["rate"][:2], abs=0.15)
    savemat("seen.mat", {"y": seen})
    np.savez("seen.npz", given=seen["dose"], curve=seen["curve"])
    columns = {f"curve{i + 1}": column for i, column in enumerate(seen["curve"].T)}
    pd.DataFrame({"dose": seen["dose"]} | columns).to_csv("seen.csv")
    sources = {"npy": "seen.mat", "npz": "seen.npz --y given,curve", "h5": "seen.csv"}
    for suffix in ("npy", "npz", "h5", "nc", "csv"):
        given = sources.get(suffix, "seen.csv")
        run(f"sample model.safetensors {given} -n 20 --seed 0 -o draws.{suffix}")
    posterior = arviz.from_netcdf("draws.nc").posterior
    netcdf = {name: posterior[name].values[0].swapaxes(0, 1) for name in expected}
    with h5py.File("draws.h5") as stored:
        for draws in (np.load("draws.npy"), np.load("draws.npz"), stored["x"], netcdf):
            assert all(np.array_equal(draws[name], expected[name]) for name in expected)
    assert list(pd.read_csv("draws.csv")) == ["observation", "rate [1/s]", "shift1", "shift2"]


def test_long_table_is_grouped_by_label(run, rng):
    x = rng.standard_normal(400)
    subject_ids = rng.permutation(np.repeat(np.arange(400), rng.integers(2, 6, 400)))
    table = pd.DataFrame(
        {"id": subject_ids, "skill": x[subject_ids], "score": rng.normal(x[subject_ids], 0.1)}
    )
    table.to_csv("trials.csv")
    run("fit trials.csv --x skill --y score --by id --steps 0 -o model.safetensors")
    Path("seen.csv").write_text("who,score\n=Bo,1\nAl,-1\n=Bo,1.1\nAl,-0.9\nAl,-1.1\n")
    run("sample model.safetensors seen.csv --by who --seed 0 -o draws.csv")
    means = pd.read_csv("draws.csv").groupby("observation")["skill"].mean()
    assert dict(means) == pytest.approx({"'=Bo": 1.05, "Al": -1}, abs=0.05)
    stderr = run("fit trials.csv --x score --y skill --by id -o other.safetensors", fails=True).err
    assert "x differs between the rows of" in stderr


def test_initial_model_is_trained_further_on_columns_in_another_order(run, linear, rng):
    for name, order in (("first.csv", "abcuv"), ("more.csv", "vcaub")):
        table = pd.DataFrame(np.hstack(linear.simulate(rng, 1000)), columns=list("abcuv"))
        table[list(order)].to_csv(name)
    run("fit first.csv --x a,b,c --y u,v --steps 4 -o first.safetensors")
    line = "fit more.csv --initial-model first.safetensors --steps 4 -o"
    assert "also an input" in run(f"{line} first.safetensors", fails=True).err
    run(f"{line} second.safetensors")
    first, second = (twistflow.load(f"{name}.safetensors") for name in ("first", "second"))
    assert (second.x.names, second.history.steps) == (("a", "b", "c"), 8)
    means = [model.posterior([1, -1]).sample(2000, seed=0).mean(0) for model in (first, second)]
    assert means[1] == pytest.approx(means[0], abs=0.1)
