"""The global generators of Python, NumPy and PyTorch, for user code that draws from them."""

import functools
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from twistflow.devices import CPU

# ruff: noqa: NPY002

# The generators belong to the process, so a thread holds this lock from seeding to restoring them.
GLOBAL_RANDOM_LOCK = threading.RLock()


def seed_global_generators(seed: int, stream_index: int) -> None:
    """Give each `stream_index` its own streams. Call it inside `preserve_global_generators`.

    The libraries' seeds have 32 bits, so hashed seeds would collide within 100,000 calls. An affine
    bijection avoids that. NumPy and PyTorch share an algorithm, so they get different seeds.
    """
    factor, offset = _derive_affine_map(seed)
    numpy_seed = (factor * 2 * stream_index + offset) % 2**32
    torch_seed = (numpy_seed + factor) % 2**32
    random.seed(numpy_seed)
    np.random.seed(numpy_seed)
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(torch_seed)


def probe_global_generators() -> tuple[float, ...]:
    """Return a number for each generator. It repeats between calls only if they reseeded it."""
    return random.random(), np.random.random(), torch.initial_seed()


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Hold `GLOBAL_RANDOM_LOCK`, and restore the generators' states on exit."""
    with GLOBAL_RANDOM_LOCK:
        python_state = random.getstate()
        numpy_state = np.random.get_state(legacy=False)
        generators = torch.default_generator, *torch.cuda.default_generators
        torch_states = [generator.get_state() for generator in generators]
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in zip(generators, torch_states, strict=True):
                generator.set_state(state)


@contextmanager
def use_seeded_global_generators(rng: np.random.Generator) -> Iterator[None]:
    """Seed the global generators from `rng`, and restore them on exit."""
    with preserve_global_generators():
        seed_global_generators(int(rng.integers(2**32)), 0)
        yield


@functools.lru_cache(maxsize=1)
def _derive_affine_map(seed: int) -> tuple[int, int]:
    """Return an odd factor and an offset, which define a bijection modulo 2³²."""
    factor, offset = np.random.SeedSequence(seed).generate_state(2).tolist()
    return factor | 1, offset


@contextmanager
def seed_global_generator(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed PyTorch's generators of the CPU and of `device`, and restore them on exit.

    All threads share these generators, so another thread's block waits for this one to end.
    """
    gpus = [device] if device.type == "cuda" else []
    with GLOBAL_RANDOM_LOCK, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield
