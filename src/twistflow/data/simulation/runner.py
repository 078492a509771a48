"""Running a job in parts, on any executor, so that it can be stopped and resumed."""

import contextlib
import itertools
import json
import shutil
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Protocol

from twistflow.data.simulation.parts import Part, PartStore, decode_json
from twistflow.data.simulation.provenance import (
    Provenance,
    Stamp,
    find_changed_module,
    read_stamp,
    write_stamp,
)
from twistflow.data.simulation.workers import iter_results
from twistflow.errors import InputError
from twistflow.io.atomic import write_atomically
from twistflow.io.pairs_file import Description
from twistflow.io.resuming import compute_fingerprint, get_partial_directory, lock_output
from twistflow.reporter import Reporter


class Job(Protocol):
    """Generates pairs in parts that depend only on their index. A job must be picklable.

    A job that runs the user's code adds `origin` and `trace` to its parts, and has a method
    `replay_call(row)` for `Provenance.is_current`.
    """

    @property
    def part_count(self) -> int: ...

    @property
    def description(self) -> Description: ...

    def get_identity(self) -> Any:
        """Return what the pairs depend on besides `description`, in a form that JSON can hold."""

    def make_part(self, index: int, /) -> Part:
        """Return the arrays `x`, `y` and optionally `groups`, or others that `PartStore` reads."""


def get_file_identity(path: Path) -> list[Any]:
    status = path.stat()
    return [path.name, status.st_size, status.st_mtime_ns]


def get_test_path(output: Path) -> Path:
    return output.with_suffix(".test" + output.suffix)


def run_jobs(
    job: Job,
    test_job: Job | None,
    output: Path,
    executor: Executor | None,
    reporter: Reporter,
    force: bool = False,
) -> None:
    """Write the pairs of `job` to `output` and those of `test_job` beside it, and log the result.

    A file that already holds a job's pairs is kept. Replacing any file needs `force`.
    """
    runs = [JobRun(job, output, executor, reporter)]
    if test_job is not None:
        runs.append(JobRun(test_job, get_test_path(output), executor, reporter))
    with contextlib.ExitStack() as locks:
        for run in runs:
            locks.enter_context(lock_output(run.output))
        # Both outputs are checked before any work starts.
        stamps = [None if force else run.find_finished() for run in runs]
        for run, stamp in zip(runs, stamps, strict=True):
            if stamp is None:
                pair_count, failure_report = run.execute()
                if failure_report:
                    reporter.log(failure_report)
                reporter.log(f"Wrote {pair_count:,} pairs to {run.output}.")


class JobRun:
    """One job and its output file. The caller must hold `lock_output(output)`."""

    def __init__(
        self, job: Job, output: Path, executor: Executor | None, reporter: Reporter
    ) -> None:
        self.output = output
        self._job = job
        self._executor = executor
        self._reporter = reporter
        self._description = job.description
        problem, labels = self._description.problem, self._description.labels
        # Labels and `missing` do not change the parts, so a run can be resumed with other ones.
        settings = {key: value for key, value in problem.items() if key != "missing"}
        self._parts_id = _hash_json([job.get_identity(), settings, job.part_count])
        self._output_id = _hash_json([self._parts_id, problem, labels])

    def find_finished(self) -> Stamp | None:
        """Return the output's stamp, or None if there is none. Raise if another job wrote it."""
        if not self.output.exists():
            return None
        stamp = read_stamp(self.output)
        if not (
            stamp and stamp.output_id == self._output_id and self._is_current(stamp.provenance)
        ):
            raise InputError(
                f"{self.output} exists, and is not what this command and simulator would make. "
                "Choose another output, or give --force to replace it."
            )
        self._reporter.log(f"{self.output} already holds these pairs.")
        # A run may have been killed between writing the output and removing its parts.
        for store in self._list_stores():
            if store.read_provenance() == stamp.provenance:
                shutil.rmtree(store.directory)
        return stamp

    def execute(self) -> tuple[int, str]:
        """Write the output. Return the number of pairs, and a report of any failures."""
        store = self._open_store()
        self._make_missing_parts(store)
        try:
            with write_atomically(self.output) as temporary:
                pair_count, failure_report = store.write_pairs(temporary)
                stamp = Stamp(self._output_id, store.read_provenance(), failure_report)
                write_stamp(temporary, stamp)
        finally:
            if not store.has_pairs:  # every call failed, so there is nothing to resume
                shutil.rmtree(store.directory)
        shutil.rmtree(store.directory)
        return pair_count, failure_report

    def _make_missing_parts(self, store: PartStore) -> None:
        missing = store.resume()
        total = self._job.part_count
        finished_count = total - len(missing)
        if finished_count:
            self._reporter.log(f"Resuming: {finished_count} of {total} parts are done.")
        with self._reporter.show_progress("Simulating") as update:
            update(finished_count / total, "")
            for index, part in iter_results(self._job.make_part, missing, self._executor):
                _require_same_modules(part)
                store.add(index, part)
                finished_count += 1
                update(finished_count / total, "")

    def _open_store(self) -> PartStore:
        """Return the parts from this version of the simulator, or else an empty store."""
        for store in self._list_stores():
            if self._is_current(store.read_provenance()):
                return store
        root = get_partial_directory(self.output)
        if any(root.glob("*/*.npz")):
            self._reporter.log(
                f"{root} holds results from other settings, or another version of the simulator. "
                "They are kept, and not resumed."
            )
        candidates = (root / f"{self._parts_id}-{version}" for version in itertools.count())
        directory = next(path for path in candidates if not path.exists())
        return PartStore(directory, self._job.part_count, self._description)

    def _list_stores(self) -> list[PartStore]:
        directories = sorted(get_partial_directory(self.output).glob(f"{self._parts_id}-*"))
        return [PartStore(path, self._job.part_count, self._description) for path in directories]

    def _is_current(self, provenance: Provenance) -> bool:
        def replay(row: int) -> list[float]:
            return next(iter_results(self._job.replay_call, [row], self._executor))[1]  # type: ignore[attr-defined]

        return provenance.is_current(replay)


def _require_same_modules(part: Part) -> None:
    if "origin" not in part:
        return
    provenance = Provenance(*decode_json(part["origin"]))
    if name := find_changed_module(provenance.module_hashes):
        raise InputError(
            f"A worker has another version of the module {name} than this command. "
            "Restart Dask's workers after editing a simulator, and run it again."
        )


def _hash_json(value: Any) -> str:
    return compute_fingerprint(json.dumps(value, sort_keys=True))
