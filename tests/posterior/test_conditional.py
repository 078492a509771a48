"""Sampling works in chunks, so its memory does not grow with the number of draws."""

import gc
import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from conftest import fit
from torch.autograd.profiler import profile


def trace_allocated_bytes(call):
    """Return the bytes that PyTorch, which tracemalloc cannot see, holds after each allocation."""
    gc.collect()
    gc.disable()  # or the result would depend on when it runs
    try:
        with profile(profile_memory=True) as profiler:
            call()
    finally:
        gc.enable()
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return list(itertools.accumulate(event.nbytes() for event in events))


def test_the_trace_records_allocations_and_frees():
    assert trace_allocated_bytes(lambda: [torch.empty(10) for _ in range(2)]) == [40, 80, 40, 0]


@pytest.mark.parametrize(("shape", "width", "n"), [((3,), 64, 3000), ((8, 8), 8, 1100)], ids=str)
def test_more_draws_take_no_more_working_memory(rng, shape, width, n):
    x = rng.standard_normal((200, *shape))
    model = fit(x, rng.normal(x), {"width": width}, steps=0, validation=(x[:2], x[:2]))

    def measure_peak(observations, n):
        posterior = model.posterior(x[:observations], solver="euler", steps=1)
        return max(trace_allocated_bytes(lambda: posterior.sample(n, seed=0)))

    baseline = measure_peak(1, n)
    assert measure_peak(1, 6 * n) < 1.5 * baseline
    assert measure_peak(60, n // 10) < 1.5 * baseline


def test_sampling_leaves_nothing_for_the_garbage_collector(linear_model):
    posterior = linear_model.posterior(np.zeros(2), solver="euler", steps=1)
    posterior.sample(1, seed=0)  # fills any caches
    assert trace_allocated_bytes(lambda: posterior.sample(10_000, seed=0))[-1] == 0


def test_numpy_holds_little_beyond_the_output(linear_model):
    posterior = linear_model.posterior(np.zeros((300, 2)), solver="euler", steps=1)
    tracemalloc.start()
    try:
        draws = posterior.sample(1000, seed=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * draws.nbytes
