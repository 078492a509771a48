"""The worker processes that generate parts: local ones, or a Dask cluster's."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    wait,
)
from multiprocessing.sharedctypes import Synchronized

import torch

from twistflow.devices import choose_device
from twistflow.errors import InputError, import_extra, require_count

MAX_PENDING_TASKS = 256
_worker_index: int | None = None


@contextlib.contextmanager
def create_executor(workers: int, scheduler: str | None) -> Iterator[Executor | None]:
    """Yield an executor for the Dask `scheduler` or for local `workers`, or None for one."""
    if scheduler is not None:
        with import_extra("distributed", "cluster").Client(scheduler) as client:
            # Sorted by address, the workers of one machine get consecutive indices.
            client.run(_assign_dask_index, sorted(client.nthreads()), on_error="ignore")
            yield client.get_executor(pure=False)
    elif require_count("workers", workers) == 1:
        yield None
    else:
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(
            workers, context, _initialize_pool_worker, (context.Value("i", 0),)
        )
        try:
            yield pool
        except BrokenExecutor as error:
            raise InputError(
                "A worker crashed. With --time-limit, a crash fails only that call."
            ) from error
        except BaseException:
            for worker in multiprocessing.active_children():
                worker.kill()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def iter_results[Result](
    task: Callable[[int], Result], indices: Iterable[int], executor: Executor | None
) -> Iterator[tuple[int, Result]]:
    """Yield (index, task(index)) in order of completion. Without `executor`, run in-process."""
    if executor is None:
        yield from ((index, task(index)) for index in indices)
        return
    unsubmitted = iter(indices)
    running: dict[Future[Result], int] = {}
    while True:
        for index in itertools.islice(unsubmitted, MAX_PENDING_TASKS - len(running)):
            running[executor.submit(task, index)] = index
        if not running:
            return
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            yield running.pop(future), future.result()


def choose_worker_device(device: str | None) -> torch.device:
    """Assign a machine's GPUs round-robin, by worker index or, for a late worker, process id."""
    joined_late = _worker_index is None and multiprocessing.parent_process() is not None
    return choose_device(device, os.getpid() if joined_late else _worker_index)


def prepare_worker() -> None:
    """Limit this process to one PyTorch thread, and make it exit when its parent does."""

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _initialize_pool_worker(counter: "Synchronized[int]") -> None:
    global _worker_index
    with counter.get_lock():
        _worker_index, counter.value = counter.value, counter.value + 1
    prepare_worker()


def _assign_dask_index(addresses: list[str], dask_worker: object) -> None:
    global _worker_index
    _worker_index = sum(address < dask_worker.address for address in addresses)  # type: ignore[attr-defined]
