"""The batches of every `PairSource` depend only on the seed and the step."""

import threading
from functools import partial

import numpy as np
import pytest
from conftest import fit, scalar_pairs

from twistflow.data.batches import Padding
from twistflow.data.dataset import open_dataset
from twistflow.data.pairs import build_pairs
from twistflow.data.simulator import Simulator
from twistflow.data.simulator_source import SimulatorSource
from twistflow.data.sources import MemorySource
from twistflow.reporter import Reporter
from twistflow.spaces.build import create_space


def simulate(rng, count):
    x = rng.normal(size=count)
    return x, 2 * x


@pytest.fixture(params=["memory", "file", "simulator"])
def open_source(request, tmp_path, monkeypatch):
    """Return a function from a seed to a source of pairs with y = 2x, and its excluded groups."""
    monkeypatch.setattr("twistflow.data.dataset.MAX_IN_MEMORY_VALUES", 0)
    monkeypatch.setattr("twistflow.data.file_reader.WINDOW_VALUES", 1000)
    monkeypatch.setattr("twistflow.data.file_reader.BLOCK_VALUES", 4)
    monkeypatch.setattr("twistflow.data.simulator_source.MAX_WINDOW_SIZE", 500)

    def open_with_seed(seed):
        x, y = simulate(np.random.default_rng(0), 4000)
        if request.param == "file":
            np.save(tmp_path / "x.npy", x)
            x = np.load(tmp_path / "x.npy", mmap_mode="r")
        elif request.param == "simulator":
            x, y = (
                SimulatorSource(Simulator(simulate, True), Padding(), 1, None, Reporter(False)),
                None,
            )
        dataset = open_dataset(x, y, None, seed, partial(create_space, "y"))
        spaces = create_space("x", dataset.x), create_space("y", dataset.y)
        pairs = build_pairs(dataset.x, dataset.y, spaces, dataset.groups)
        excluded = pairs.groups[:500]
        source = dataset.open_stream(spaces, excluded, seed) or MemorySource(pairs[500:], seed)
        return source, excluded

    return open_with_seed


def test_a_resumed_source_gives_the_same_batches(open_source):
    source, excluded_groups = open_source(0)
    batches = [source.get_batch(step, 100) for step in range(12)]
    for batch in batches:
        assert batch.x.shape == (100, 1)
        assert np.array_equal(batch.y, 2 * batch.x)
        assert not np.isin(batch.groups, excluded_groups).any()
    assert len(np.unique([batch.x for batch in batches])) > 600
    assert np.array_equal(open_source(0)[0].get_batch(11, 100).x, batches[11].x)
    assert not np.array_equal(open_source(1)[0].get_batch(11, 100).x, batches[11].x)


def test_no_prefetch_thread_outlives_a_streamed_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("twistflow.data.dataset.MAX_IN_MEMORY_VALUES", 0)
    np.save(tmp_path / "x.npy", scalar_pairs(500)[0])
    x, threads = np.load(tmp_path / "x.npy", mmap_mode="r"), set(threading.enumerate())
    fit(x, scalar_pairs(500)[1], steps=40, method="conditional")
    assert set(threading.enumerate()) <= threads
