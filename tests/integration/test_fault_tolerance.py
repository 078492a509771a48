"""Killed runs, workers and ranks: each must give the result of an uninterrupted run.

Starting an interpreter takes seconds, so only a command that is killed has its own process.
"""

import json
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from distributed import LocalCluster

import twistflow
from benchmarks.performance.faults import (
    SLOW_SIMULATOR,
    read_contents,
    start_command,
    stop_after_progress,
    wait_for_success,
)

SIMULATE = "simulate lab.py:simulate -n 1000"
STEP_COUNT = 40  # whose step_scale conftest does not limit, as it cannot in another process
FIT = f"fit whole.h5 --steps {STEP_COUNT} --batch-size 4096 --width 16 --device cpu"
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--master-addr=127.0.0.1",
]
PROGRAM = """
import json, pathlib
import numpy as np, torch.distributed as dist, twistflow
from twistflow.training import ranks

def compute_mean(sign):
    x, noise = np.random.default_rng(0).normal(size=(2, 500))
    model = twistflow.fit(x, sign * x + 0.1 * noise, steps=4, device="cpu")
    return float(model.posterior(1.0).sample(200, seed=0).mean())

dist.init_process_group("gloo")
rank = dist.get_rank()
means = [compute_mean(1 - 2 * rank), compute_mean(1)]
if rank == 0:
    ranks.USER_GROUP_TIMEOUT_SECONDS, ranks.JOIN_TIMEOUT_SECONDS = 0, None  # it must not be used
    means.append(compute_mean(1))
dist.barrier()
pathlib.Path(f"{rank}.json").write_text(json.dumps(means))
dist.destroy_process_group()
"""


@pytest.fixture
def directory(run, tmp_path):
    (tmp_path / "lab.py").write_text(SLOW_SIMULATOR)
    (tmp_path / "quick.py").write_text(SLOW_SIMULATOR.replace("time.sleep(0.002)", ""))
    run(SIMULATE.replace("lab.py", "quick.py") + " -o whole.h5")
    return tmp_path


def test_a_killed_simulation_resumes_on_two_workers(run, directory):
    stop_after_progress(start_command(f"{SIMULATE} -o killed.h5", directory), directory)
    assert "Resuming" in run(f"{SIMULATE} --workers 2 -o killed.h5").err
    assert read_contents(directory / "killed.h5") == read_contents(directory / "whole.h5")


def test_a_dask_run_survives_a_killed_worker(run, directory):
    def kill_worker():
        deadline = time.monotonic() + 120
        while not list(directory.glob("dask.h5.partial/*/[0-9]*.npz")):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        assert not (directory / "dask.h5").exists()
        os.kill(cluster.workers[0].pid, signal.SIGKILL)

    shots = "simulate seismic --preset quick --shape 16 24 --sources 2 -n 3 --test 0 --device cpu"
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, ThreadPoolExecutor(1) as thread:
        scheduler = f"--scheduler {cluster.scheduler_address}"
        killer = thread.submit(kill_worker)
        run(f"{SIMULATE} {scheduler} -o dask.h5")
        killer.result()
        run(f"{shots} {scheduler} -o shots.h5")
        edited = f"simulate edited:simulate -n 200 {scheduler} -o"
        (directory / "edited.py").write_text("from lab_helper import simulate")
        (directory / "lab_helper.py").write_text(SLOW_SIMULATOR)
        run(f"{edited} before.h5")
        (directory / "lab_helper.py").write_text(SLOW_SIMULATOR.replace("sum", "prod"))
        del sys.modules["edited"], sys.modules["lab_helper"]  # as in a new process
        error = run(f"{edited} after.h5", fails=True).err
        assert "another version of the module lab_helper" in error
    run(f"{shots} -o local.h5")
    assert read_contents(directory / "shots.h5") == read_contents(directory / "local.h5")
    assert read_contents(directory / "dask.h5") == read_contents(directory / "whole.h5")


def test_a_fit_resumes_after_a_kill(run, directory):
    run(f"{FIT} -o whole.safetensors")
    process = start_command(f"{FIT} -o killed.safetensors", directory)
    stop_after_progress(process, directory, suffix=".checkpoint")
    log = run(f"{FIT} -o killed.safetensors").err
    assert "Loaded the likelihood" in log
    assert "Resuming from step" in log
    assert read_contents(directory / "killed.safetensors") == read_contents(
        directory / "whole.safetensors"
    )


def test_two_ranks_take_the_same_steps_as_one(run, directory, unused_port):
    line = "fit whole.h5 --steps 8 --method conditional --device cpu -o"
    run(f"{line} one.safetensors")
    assert "across 2 ranks" in wait_for_success(
        start_command(
            f"--master-port={unused_port} -m twistflow {line} two.safetensors", directory, TORCHRUN
        )
    )
    one, two = (
        twistflow.load(directory / f"{name}.safetensors").network.state_dict()
        for name in ("one", "two")
    )
    assert one["x_network.last.weight"].abs().max() > 1e-3
    torch.testing.assert_close(one, two, atol=1e-4, rtol=0)


def test_two_killed_ranks_resume(directory, unused_port):
    line = f"--master-port={unused_port} -m twistflow {FIT} -o ranks.safetensors"
    launcher = start_command(line, directory, TORCHRUN)
    while launcher.poll() is None and not list(directory.glob("ranks.*/[!.]*.checkpoint")):
        time.sleep(0.02)
    for rank in psutil.Process(launcher.pid).children():
        rank.kill()
    launcher.communicate()
    assert "Resuming from step" in wait_for_success(start_command(line, directory, TORCHRUN))
    assert twistflow.load(directory / "ranks.safetensors").history.steps == STEP_COUNT


def test_ranks_of_a_program_cooperate_only_on_the_same_job(tmp_path, unused_port):
    (tmp_path / "program.py").write_text(PROGRAM)
    log = wait_for_success(
        start_command(f"--master-port={unused_port} program.py", tmp_path, TORCHRUN)
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == pytest.approx([1, 1, 1], abs=0.05)
    assert second == pytest.approx([-1, 1], abs=0.05)
    assert (log.count("across 2 ranks"), log.count("trains alone")) == (1, 3)


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
