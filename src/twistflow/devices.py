"""Devices, precision, threads and random generators."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from twistflow.errors import InputError, require_count

CPU = torch.device("cpu")


def choose_device(
    device: str | torch.device | None, worker_index: int | None = None
) -> torch.device:
    """Return `device`, or by default CUDA if it is available.

    If `device` has no index, `worker_index` selects one of the machine's GPUs, round-robin.
    """
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}.") from error
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda" or (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {device!r} is not available: twistflow runs on 'cpu' and on CUDA, and "
            f"PyTorch sees {torch.cuda.device_count()} CUDA devices."
        )
    if chosen.index is not None:
        return chosen
    return torch.device(
        "cuda",
        torch.cuda.current_device()
        if worker_index is None
        else worker_index % torch.cuda.device_count(),
    )


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # Intel's AVX-512 BF16 is slower than its float32. Only AMD's processors have SSE4a.
    has_feature = torch.cpu.get_capabilities().get
    return bool(has_feature("amx_bf16") or (has_feature("avx512_bf16") and has_feature("sse4a")))


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Run PyTorch on one thread, for workloads of many small operations.

    With more, each operation waits for the slowest thread, so one busy core can slow a fit tenfold.
    """
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    if thread_count > 1:
        # That also became the default of threads that start later. Another thread can undo it.
        restorer = threading.Thread(target=torch.set_num_threads, args=(thread_count,))
        restorer.start()
        restorer.join()
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Turn off TF32, in which a GPU's float32 convolutions keep only three digits."""
    kernels: Any = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    tf32_kernels = [kernel for kernel in kernels if kernel.fp32_precision == "tf32"]
    for kernel in tf32_kernels:
        kernel.fp32_precision = "ieee"
    try:
        yield
    finally:
        for kernel in tf32_kernels:
            kernel.fp32_precision = "tf32"


def create_generator(seed: int | None) -> torch.Generator:
    """Return a new CPU generator, which leaves the global state alone. None is a random `seed`."""
    generator = torch.Generator()
    if seed is None:
        generator.seed()
        return generator
    return generator.manual_seed(require_count("seed", seed, minimum=0) % 2**63)


class _Defaults:
    """PyTorch has a default device for each thread, but one default dtype for the process.

    So the dtype is float32 for as long as any thread is inside the library.
    """

    def __init__(self) -> None:
        self._lock, self._dtype = threading.Lock(), torch.float32
        self._devices: dict[int, torch.device] = {}  # the caller's, for each thread inside

    @contextmanager
    def use_standard(self) -> Iterator[None]:
        if threading.get_ident() in self._devices:
            yield
            return
        self._enter(torch.get_default_device())
        try:
            with _set_default_device(CPU):
                yield
        finally:
            self._leave()

    @contextmanager
    def use_caller_defaults(self) -> Iterator[None]:
        """Restore the caller's defaults, for a call to the user's own function."""
        if threading.get_ident() not in self._devices:
            yield
            return
        device = self._leave()
        try:
            with _set_default_device(device):
                yield
        finally:
            self._enter(device)

    def _enter(self, device: torch.device) -> None:
        with self._lock:
            if not self._devices:
                self._dtype = torch.get_default_dtype()
                torch.set_default_dtype(torch.float32)
            self._devices[threading.get_ident()] = device

    def _leave(self) -> torch.device:
        with self._lock:
            device = self._devices.pop(threading.get_ident())
            if not self._devices:
                torch.set_default_dtype(self._dtype)
            return device


def _set_default_device(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context with that default. It slows every operation, so it is a no-op if it can."""
    return nullcontext() if torch.get_default_device() == device else device


_defaults = _Defaults()
restore_caller_defaults = _defaults.use_caller_defaults


def with_standard_defaults[Entry: Callable[..., Any]](entry: Entry) -> Entry:
    """Make a function, or a class's public methods, run with float32 and the CPU as defaults.

    The caller's defaults are restored on return, and between the items of a generator.
    """
    if isinstance(entry, type):
        for name, member in list(vars(entry).items()):
            if name.startswith("_") and name not in ("__init__", "__call__"):
                continue
            if isinstance(member, property) and member.fget:
                setattr(entry, name, member.getter(with_standard_defaults(member.fget)))
            elif inspect.isfunction(member):
                setattr(entry, name, with_standard_defaults(member))
        return entry

    def wrap_generator(items: Iterator[Any]) -> Iterator[Any]:
        advance, end = with_standard_defaults(next), object()
        while (item := advance(items, end)) is not end:
            yield item

    @functools.wraps(entry)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with _defaults.use_standard():
            result = entry(*args, **kwargs)
        return wrap_generator(result) if inspect.isgenerator(result) else result

    return wrapper  # type: ignore[return-value]
