"""The command line as a whole."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


def test_help_has_no_heavy_imports():
    code = (
        "import sys, twistflow.cli; twistflow.cli.main(['--help']);"
        "assert not {'torch', 'numpy', 'scipy', 'h5py'} & set(sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    )
    assert "simulate" in result.stdout


@pytest.mark.usefixtures("short_stages")
def test_simulate_fit_sample_and_check(run):
    run("simulate ring -n 1500 -o pairs.h5 --x-names a,b")
    run("simulate ring -n 200 --seed 1 -o test.h5 --x-names a,b")
    assert "Chose" in run("fit pairs.h5 -o model.safetensors --steps 100 --low -4 --high 4,inf").err
    np.save("y.npy", 2.0)
    run("sample model.safetensors y.npy -n 50 --seed 0 -o draws.csv")
    assert list(table := pd.read_csv("draws.csv")) == ["a", "b"]
    assert (table["a"] ** 2 + table["b"] ** 2).mean() == pytest.approx(4, abs=0.5)
    assert json.loads(run("check model.safetensors test.h5 --json --draws 19").out)["informative"]
    assert "--seed 1" in run("check model.safetensors pairs.h5", fails=True).err
    run("simulate ring -n 30 -o pairs.npz")
    assert np.load("pairs.npz")["x"].shape == (30, 2)
    assert not list(Path().glob("*.partial"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit x.npy x.npy -o kept.safetensors", "--force"),
        ("fit x.npy x.npy -o new.safetensors --bounds 0:1", "rate=0:2"),
        ("fit nowhere.h5 -o kept.safetensors --force", "no file nowhere.h5"),
        ("fit x.npy -o new.safetensors", "only x or only y"),
        ("fit x.npy y.npy -o kept.safetensors --force", "(30,)"),
        ("fit x.npy x.npy -o missing/model.safetensors", "Cannot write"),
        ("fit x.npy x.npy -o new.safetensors --low zero", "--low takes numbers"),
        ("sample kept.safetensors x.npy -o x.npy --force", "also an input"),
        ("sample kept.safetensors x.npy -o draws.npy", "not a twistflow model"),
        ("simulate moons -o pairs.h5", "two-moons"),
        ("simulate ring -n 0 -o pairs.h5", "at least 1"),
        ("simulate lab:absent -o pairs.h5", "Cannot import"),
        ("simulate lab:broken -n 5 -o pairs.h5", "KeyError: 'rate'"),
    ],
)
def test_invalid_input_gives_one_message_and_changes_no_file(run, line, message):
    np.save("x.npy", np.arange(30))
    np.save("y.npy", np.arange(29))
    Path("lab.py").write_text("def broken(rng):\n    raise KeyError('rate')")
    Path("kept.safetensors").write_text("previous")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run(line, fails=True).err
    assert {
        path: path.read_bytes() for path in Path().iterdir() if path.name != "__pycache__"
    } == before
