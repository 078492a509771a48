"""Options that several commands share, and their parsers. This module has no slow imports."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from twistflow.errors import InputError

if TYPE_CHECKING:
    from twistflow.data.simulation.runner import Job
    from twistflow.io.reading import ColumnSelection
    from twistflow.posterior.model import Model

Output = Annotated[Path, Parameter(name=["--output", "-o"], help="Where to write the result.")]
Pairs = Annotated[list[Path], Parameter(help="One file of pairs, or x's file and then y's.")]
XNames = Annotated[str, Parameter(name="--x", help="The columns or the array of x: a,b or a:z.")]
YNames = Annotated[str, Parameter(name="--y", help="The columns or the array of y.")]
Groups = Annotated[
    str | None, Parameter(help="The column or array that labels pairs with a common source.")
]
By = Annotated[
    str | None,
    Parameter(
        help="In a table with one row per trial, the column of pair IDs. "
        "For groups of subjects, add the column of subject IDs: study,subject."
    ),
]
Force = Annotated[bool, Parameter(help="Overwrite an output that this command did not write.")]
Seed = Annotated[int, Parameter(help="The same seed gives the same result.")]
Device = Annotated[str | None, Parameter(help="cpu, cuda or cuda:N. CUDA is used if present.")]
Quiet = Annotated[bool, Parameter(name=["--quiet", "-q"], help="Show no progress.")]
Operator = Annotated[str | None, Parameter(help="Your forward operator, as module:function.")]
Twist = Annotated[float | None, Parameter(help="Override the twist: 0 is unbiased, 1 the paper's.")]
Categorical = Annotated[str, Parameter(help="The categorical variables of x.")]
Periodic = Annotated[str, Parameter(help="Periodic variables of x. Their bounds are one period.")]
TimeLimit = Annotated[
    float | None, Parameter(help="A timeout in seconds. A simulator call that exceeds it fails.")
]
Range = Annotated[
    tuple[float, float] | None,
    Parameter(
        name="--range", help="The values of black and white in images.", allow_leading_hyphen=True
    ),
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The options of a command that runs simulations."""

    output: Output
    seed: Seed = 0
    workers: Annotated[int, Parameter(help="The number of local processes.")] = 1
    scheduler: Annotated[str | None, Parameter(help="The address of a Dask cluster.")] = None
    force: Annotated[bool, Parameter(help="Replace the output if it exists.")] = False
    quiet: Quiet = False

    def validate_output(self, *sources: Path | None, extra_suffixes: tuple[str, ...] = ()) -> None:
        from twistflow.data.simulation.runner import get_test_path
        from twistflow.io.atomic import require_writable

        inputs = tuple(filter(None, sources))
        require_writable(self.output, (".h5", ".hdf5", *extra_suffixes), inputs)
        if inputs:
            require_writable(get_test_path(self.output), inputs=inputs)

    def run_jobs(self, job: "Job", test: "Job | None" = None) -> None:
        from twistflow.data.simulation.runner import run_jobs
        from twistflow.data.simulation.workers import create_executor
        from twistflow.reporter import Reporter

        with create_executor(self.workers, self.scheduler) as executor:
            run_jobs(job, test, self.output, executor, Reporter(not self.quiet), self.force)


def parse_list(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")] if text else []


def parse_by_part(text: str) -> list[str] | dict[str, list[str]]:
    """Parse 'a,b' as a list, and 'first=a,b,second=c' as a list for each named part."""
    items = parse_list(text)
    if not items or "=" not in items[0]:
        return items
    parts: dict[str, list[str]] = {}
    for item in items:
        if "=" in item:
            name, _, item = item.rpartition("=")
        parts.setdefault(name.strip(), []).append(item.strip())
    return parts


def parse_axes(text: str) -> str | dict[str, str]:
    """Parse 'sv', or 'trials=sv,curve=t' for named parts."""
    axes = parse_by_part(text)
    if isinstance(axes, list):
        return "".join(axes)
    return {name: "".join(letters) for name, letters in axes.items()}


def parse_numbers(text: str, option: str) -> list[float]:
    try:
        return [float(part) for part in parse_list(text)]
    except ValueError as error:
        raise InputError(f"{option} takes numbers separated by commas, not {text!r}.") from error


def import_optional_function(name: str | None) -> Any:
    from twistflow.data.simulation.importing import import_function

    return name and import_function(name)


def load_model(path: Path, device: str | None, operator: str | None) -> "Model":
    from twistflow.posterior.loading import load

    return load(path, device=device, operator=import_optional_function(operator))


def parse_selection(x: str, y: str, groups: str | None, by: str | None) -> "ColumnSelection":
    from twistflow.io.reading import ColumnSelection

    return ColumnSelection(parse_list(x), parse_list(y), groups, by)


def parse_bounds(text: str, low: str = "", high: str = "") -> Any:
    """Return `fit`'s `bounds` from --bounds, or from --low and --high, or None."""
    if text and (low or high):
        raise InputError("Give --bounds, or --low and --high, but not both.")
    if low or high:
        # Named sides, as in SciPy's Bounds, because two lists could also be one for each variable.
        lb, ub = parse_numbers(low, "--low"), parse_numbers(high, "--high")
        return SimpleNamespace(lb=lb or None, ub=ub or None)
    if not text:
        return None
    message = f"--bounds takes NAME=LOW:HIGH, as in rate=0:2,mass=0:inf, not {text!r}."
    intervals = parse_by_part(text)
    if not isinstance(intervals, dict):
        raise InputError(message)
    try:
        return {
            name: [float(limit) if limit else None for limit in interval.split(":")]
            for name, (interval,) in intervals.items()
        }
    except ValueError as error:
        raise InputError(message) from error
