"""`twistflow simulate` resumes its own finished parts, and never those of another job."""

import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from distributed import LocalCluster

from twistflow.data.simulation import time_limit
from twistflow.io.resuming import lock_output

INTERRUPTED_SIMULATOR = """
import os
import numpy as np
import runs_helper

def f(rng):
    x = rng.random()
    if x > 0.9 and os.path.exists("stop"):
        raise KeyboardInterrupt
    return x, runs_helper.forward(x) + float(open("offset").read()) + NOISE
"""


@pytest.fixture
def simulate(run, monkeypatch):
    """Return a function that simulates `f` of a source text, importing it afresh each time."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run_simulate(source, options="", fails=False):
        Path("runs_lab.py").write_text(source)
        try:
            return run(f"simulate runs_lab:f -o pairs.h5 {options}", fails).err
        finally:
            for name in ("runs_lab", "runs_helper"):
                sys.modules.pop(name, None)

    return run_simulate


def read_dataset(name):
    with h5py.File("pairs.h5") as pairs:
        return pairs[name][:]


@pytest.mark.parametrize("name", ["pairs.h5", "pairs.npz"])
def test_an_output_is_replaced_only_by_force(run, name):
    run(f"simulate ring -n 30 -o {name}")
    before = Path(name).read_bytes()
    assert "already holds" in run(f"simulate ring -n 30 -o {name}").err
    for other in ("ring -n 31", "ring -n 30 --seed 1", "two-moons -n 30"):
        assert "--force" in run(f"simulate {other} -o {name}", fails=True).err
    assert Path(name).read_bytes() == before
    assert "Wrote 31" in run(f"simulate ring -n 31 -o {name} --force").err
    Path(name).write_text("my notes")
    assert "--force" in run(f"simulate ring -n 30 -o {name}", fails=True).err
    assert os.listdir() == [name]  # noqa: PTH208


def test_a_second_run_on_one_output_is_rejected(run):
    with lock_output(Path("pairs.h5")):
        for _ in range(2):
            assert "Another run" in run("simulate ring -n 30 -o pairs.h5", fails=True).err
    run("simulate ring -n 30 -o pairs.h5")


@pytest.mark.parametrize(
    "change", ["nothing", "a rare branch", "a data file", "an unseeded generator"]
)
def test_only_parts_from_the_same_simulator_are_resumed(simulate, change):
    is_unseeded = change == "an unseeded generator"
    source = INTERRUPTED_SIMULATOR.replace(
        "NOISE", "np.random.default_rng().random()" if is_unseeded else "0"
    )
    Path("runs_helper.py").write_text("def forward(x): return x")
    Path("offset").write_text("0")
    Path("stop").touch()
    assert "Interrupted" in simulate(source, "-n 30", fails=True)
    Path("stop").unlink()
    if change == "a rare branch":
        Path("runs_helper.py").write_text("def forward(x): return x + (x > 0.99)")
    Path("offset").write_text("5" if change == "a data file" else "0")
    assert ("Resuming" in simulate(source, "-n 30")) == (change == "nothing" or is_unseeded)
    x = read_dataset("x")
    if change == "a data file":
        assert read_dataset("y") == pytest.approx(x + 5)
        Path("offset").write_text("6")
        assert "--force" in simulate(source, "-n 30", fails=True)


@pytest.mark.parametrize("batched", [False, True])
def test_duplicates_stop_a_run_early(simulate, batched):
    source = f"""
import numpy as np

def f(rng{", n" * batched}):
    open("calls", "a").write(".")
    np.random.seed(0)
    return np.random.normal(size=(2{", n" * batched}))[0], np.random.normal({"size=n" * batched})
"""
    assert "duplicate" in simulate(source, "-n 5000" + " --batched" * batched, fails=True)
    assert len(Path("calls").read_text()) == (2 if batched else 50)


def test_declared_missing_entries_are_kept(simulate):
    source = """
import numpy as np

def f(rng):
    y = rng.normal(size=(4, 2))
    y[rng.integers(1, 5):] = np.nan
    return rng.normal(), y
"""
    assert "--y-axes sv" in simulate(source, "-n 16")
    assert len(read_dataset("y")) < 10
    assert "Wrote 16" in simulate(source, "-n 16 --y-axes sv --force")
    assert "Wrote 16" in simulate(source, "-n 16 --y-axes vv --missing --force")


def test_named_parts_and_sets_of_any_size_are_stored(simulate):
    source = """
def f(rng):
    count = rng.poisson(2)
    events = [[count, rng.random()] for _ in range(count)]
    return {"rate": rng.random(), "count": count}, {"events": events, "dose": 3}
"""
    assert "--y-axes events=sv" in simulate(source, "-n 40", fails=True)
    log = simulate(source, "-n 40 --y-axes events=sv --y-names events=n,time --y-units dose=mg")
    assert "Resuming" in log
    count, events = read_dataset("x/count"), read_dataset("y/events")
    assert (count.min(), len(count), events.shape[1]) == (0, 40, count.max())
    assert np.array_equal(np.nansum(events[..., 0], axis=1), count**2)
    assert (read_dataset("y/dose") == 3).all()


def test_the_time_limit_works_without_alarms_or_forks(simulate, monkeypatch):
    monkeypatch.setattr(time_limit, "POSIX", False)
    source = "import time\ndef f(rng):\n    time.sleep(60)"
    assert "exceeding the time limit" in simulate(source, "-n 1 --time-limit 0.1", fails=True)


def test_a_truncated_part_is_simulated_again(simulate):
    source = INTERRUPTED_SIMULATOR.replace("NOISE", "0")
    Path("runs_helper.py").write_text("def forward(x): return x")
    Path("offset").write_text("0")
    simulate(source, "-n 30")
    expected = read_dataset("x")
    Path("pairs.h5").unlink()
    Path("stop").touch()
    simulate(source, "-n 30", fails=True)
    Path("stop").unlink()
    (part,) = Path().glob("pairs.h5.partial/*/0.npz")
    part.write_bytes(part.read_bytes()[:200])
    simulate(source, "-n 30")
    assert np.array_equal(read_dataset("x"), expected)


def test_worker_threads_do_not_share_the_global_generators(simulate, recwarn):
    source = """
import time
import numpy as np

def f(rng):
    x = np.random.normal()
    time.sleep(0.002)
    return x, x + np.random.normal()
"""
    simulate(source, "-n 40")
    expected = read_dataset("y")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=4, processes=False, **options) as cluster:
        simulate(source, f"-n 40 --force --scheduler {cluster.scheduler_address}")
    assert np.array_equal(read_dataset("y"), expected)
    assert not [warning for warning in recwarn if "re-seeds" in str(warning.message)]
