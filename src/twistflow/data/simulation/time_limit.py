"""Calling a simulator in a child process, so that a timeout or a crash fails only one call."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection

from twistflow.data.simulation.provenance import ModuleHashes, hash_user_modules
from twistflow.data.simulation.workers import prepare_worker
from twistflow.data.simulator import Failure, SimulationResult
from twistflow.errors import InputError

# On POSIX, SIGALRM interrupts a call and a fork server saves the imports. Windows has neither.
POSIX = os.name == "posix"
GRACE_SECONDS = 2.0  # after the alarm, before the child is killed
TIMEOUT_REASON = "exceeding the time limit"

Simulate = Callable[[range], SimulationResult]


def run_with_time_limit(
    simulate: Simulate, calls: list[range], seconds: float
) -> tuple[SimulationResult, ModuleHashes]:
    """Return the result of `simulate(rows)` for all `calls`, and the modules that it imported."""
    multiprocessing.current_process().daemon = False  # a daemon, as in Dask, cannot have children
    context = multiprocessing.get_context("forkserver" if POSIX else "spawn")
    if POSIX:
        context.set_forkserver_preload([__name__, "twistflow.data.simulation.job"])
    alarm_seconds = seconds if POSIX else None
    kill_seconds = seconds + GRACE_SECONDS if POSIX else seconds
    result = SimulationResult()
    module_hashes: ModuleHashes = {}
    pending = deque(calls)
    while pending:
        receiver, sender = context.Pipe(duplex=False)
        arguments = simulate, list(pending), alarm_seconds, sender
        child = context.Process(target=_run_calls, args=arguments, daemon=True)  # type: ignore[attr-defined]
        child.start()
        sender.close()
        try:
            module_hashes |= receiver.recv()  # the child has finished importing
            while pending and receiver.poll(kill_seconds):
                message = receiver.recv()
                if isinstance(message, InputError):
                    raise message
                call_result, call_hashes = message
                result.extend(call_result)
                module_hashes |= call_hashes
                pending.popleft()
            reason = TIMEOUT_REASON
        except (EOFError, BrokenPipeError):
            reason = "a crash"
        finally:
            child.kill()
            child.join()
        if pending:
            result.failures.append(Failure(reason, len(pending.popleft())))
    return result, module_hashes


def _run_calls(
    simulate: Simulate, calls: list[range], alarm_seconds: float | None, sender: Connection
) -> None:
    """Run in the child: send its module hashes, and then a message for each call."""

    def raise_timeout(*_: object) -> None:
        raise TimeoutError(TIMEOUT_REASON)

    def set_alarm(seconds: float | None) -> None:
        if alarm_seconds is not None:
            signal.signal(signal.SIGALRM, raise_timeout)
            signal.setitimer(signal.ITIMER_REAL, seconds or 0)

    prepare_worker()
    simulate(range(0))  # imports the simulator
    sender.send(hash_user_modules())
    for rows in calls:
        set_alarm(alarm_seconds)
        try:
            result = simulate(rows)
        except InputError as error:
            sender.send(error)
            return
        finally:
            set_alarm(None)
        sender.send((result, hash_user_modules()))
