"""The processes of a run under torchrun. They train jointly only if all have the same job."""

import atexit
import functools
import itertools
import os
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist

from twistflow.devices import choose_device

# How long a rank waits for the others to call `fit`. A program with a process group of its own
# has started everywhere already, and often calls `fit` on one rank.
JOIN_TIMEOUT_SECONDS, USER_GROUP_TIMEOUT_SECONDS = 120.0, 15.0
_vote_counter = itertools.count()
_owns_default_group = False  # whether `fit` initialised it, and not the user's program


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1
    group: "dist.ProcessGroup | None" = None

    @classmethod
    def from_environment(cls, device: str | torch.device | None) -> tuple["Ranks", torch.device]:
        """Return this process's rank and device. Under torchrun each rank takes its own GPU."""
        if "LOCAL_RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
            return cls(), choose_device(device)
        rank_device = choose_device(device, int(os.environ["LOCAL_RANK"]))
        if rank_device.type == "cuda":
            torch.cuda.set_device(rank_device)
        if dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size()), rank_device
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])), rank_device

    def join_process_group(self, job: str, device: torch.device, elapsed_seconds: float) -> "Ranks":
        """Return all ranks if each calls this with the same `job`, and otherwise this one alone.

        The timeout includes `elapsed_seconds`, since other ranks may need twice as long to prepare.
        """
        global _owns_default_group
        has_user_group = dist.is_initialized() and not _owns_default_group
        timeout = elapsed_seconds + (
            USER_GROUP_TIMEOUT_SECONDS if has_user_group else JOIN_TIMEOUT_SECONDS
        )
        if self.count == 1 or not _reach_agreement(f"{job} {device.type}", self.count, timeout):
            return Ranks()
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if not dist.is_initialized():
            dist.init_process_group(backend)
            _owns_default_group = True
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        return Ranks(self.index, self.count, _get_process_group(dist.group.WORLD, backend))

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    def all_reduce_max(self, *values: float) -> list[float]:
        """Return each value's maximum over the ranks, so that all take the same decision."""
        if self.count == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.group)
        return shared.tolist()


def _reach_agreement(job: str, count: int, timeout: float) -> bool:
    """Vote in the launcher's store: a collective call would hang if a rank never joins.

    The first verdict that is written applies to all ranks, including those that join later.
    """
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    world, deadline = dist.group.WORLD, time.monotonic() + timeout
    store = dist.PrefixStore(
        f"twistflow/{restart}/{next(_vote_counter)}",
        _get_launcher_store() if world is None else world.get_group_store(),
    )
    if store.compare_set("job", "", job) == job.encode():
        if store.add("present", 1) == count:
            store.compare_set("verdict", "", "together")
        while not store.check(["verdict"]) and time.monotonic() < deadline:
            time.sleep(0.02)
    return store.compare_set("verdict", "", "alone") == b"together"


@functools.cache
def _get_launcher_store() -> "dist.Store":
    return next(dist.rendezvous("env://"))[0]


@functools.cache
def _get_process_group(world: "dist.ProcessGroup", backend: str) -> "dist.ProcessGroup":
    """Return a new group: the program's may have NCCL alone, which takes no CPU tensors."""
    return dist.new_group(backend=backend)  # type: ignore[return-value]
