"""`twistflow sample`."""

import secrets
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from twistflow.cli import options
from twistflow.errors import InputError, UnfamiliarObservationWarning, require_count
from twistflow.io.suffixes import MAP_SUFFIXES, SEGY_SUFFIXES, get_suffix

if TYPE_CHECKING:
    from twistflow.io.draws.maps import MapFiles
    from twistflow.io.draws.stream import Draws
    from twistflow.io.images.batches import Stack
    from twistflow.posterior.posterior import Posterior

MAX_REPORT_PAIR_COUNT = 5000


def sample_posterior(
    model: Path,
    observation: Path,
    /,
    *,
    output: options.Output,
    n: Annotated[int, Parameter(name=["--draws", "-n"])] = 1000,
    y: options.YNames = "",
    by: options.By = None,
    seed: int | None = None,
    pool: bool = False,
    prior: str | None = None,
    report: Path | None = None,
    simulator: str | None = None,
    pairs: list[Path] | None = None,
    twist: options.Twist = None,
    solver: Literal["euler", "midpoint", "multistep", "adaptive"] | None = None,
    steps: int | None = None,
    operator: options.Operator = None,
    value_range: options.Range = None,
    device: options.Device = None,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Draw from the posterior, to .npy, .npz, .h5, .csv, .nc, .png, .tif, .nii.gz or .sgy.

    For one observation of a vector, it also prints each variable's mean, sd and quantiles.

    Args:
        model: A model file.
        observation: One observation or a batch: a file, or a directory of images.
        n: The number of draws for each observation.
        seed: The same seed gives the same draws. By default it is random, and is printed.
        pool: Treat the observations as independent measurements of a single x.
        prior: A prior that replaces the training prior, as module:name.
        report: Where to write a goodness-of-fit report on one observation: .html, .pdf, .png, .svg.
        simulator: For the report: module:function that maps (x, rng) to y.
        pairs: For the report: test pairs, to check calibration near the observation.
        solver: The ODE solver; by default the model's.
        steps: The number of solver steps; by default the model's.
    """
    from twistflow.cli.model_inputs import get_image_formats, read_model_pairs
    from twistflow.data.simulation.importing import import_object
    from twistflow.io.atomic import require_writable
    from twistflow.io.draws.stream import Draws
    from twistflow.io.draws.writing import DRAW_SUFFIXES, make_csv_header, write_draws
    from twistflow.io.overwriting import require_replaceable
    from twistflow.io.reading import read_observations
    from twistflow.posterior.hierarchical import HierarchicalSpace
    from twistflow.reporter import Reporter

    suffixes, inputs = DRAW_SUFFIXES + MAP_SUFFIXES, (model, observation, *(pairs or ()))
    require_writable(output, suffixes, inputs)
    if report is not None:
        from twistflow.diagnostics.observation import REPORT_SUFFIXES, check_observation

        require_replaceable(report, REPORT_SUFFIXES, inputs, force)
        if pool or prior:
            raise InputError(
                "--report checks one observation under the training prior: omit --pool and "
                "--prior, and report on each observation alone."
            )
        if report.resolve() == output.resolve():
            raise InputError("--report and -o must name two different files.")
    elif simulator or pairs:
        raise InputError("--simulator and --pairs are for the report: give --report FILE too.")
    if pool and (twist, solver, steps) != (None, None, None):
        raise InputError("--pool uses the learned likelihood, which has no twist, solver or steps.")
    fitted = options.load_model(model, device, operator)
    require_replaceable(output, suffixes, inputs, force, make_csv_header(fitted.x))
    x_format, y_format = get_image_formats(fitted, value_range)
    selection = options.parse_selection("", y, None, by)
    observed = read_observations(observation, fitted.y, selection, y_format)
    reporter, n = Reporter(not quiet), require_count("-n", n)
    keywords: dict[str, Any] = {"prior": prior and import_object(prior), "progress": not quiet}
    with warnings.catch_warnings(action="ignore", category=UnfamiliarObservationWarning):
        if pool:
            posterior: Posterior = fitted.pool(observed.values, **keywords)
        else:
            posterior = fitted.posterior(
                observed.values, twist=twist, solver=solver, steps=steps, **keywords
            )
    posterior.warn_if_unfamiliar(observed.labels)  # with the file's labels in place of indices
    if seed is None:
        seed = secrets.randbelow(2**53)
        print(f"Drawing with --seed {seed}", file=sys.stderr)  # a result, so -q does not hide it
    if report is not None:
        test_pairs = None
        if pairs:
            data = read_model_pairs(fitted, pairs, selection, value_range, MAX_REPORT_PAIR_COUNT)
            test_pairs = data.x, data.y, data.groups
        simulate = options.import_optional_function(simulator)
        result = check_observation(
            fitted, observed.values, simulate, test_pairs, seed=seed, progress=not quiet
        )
        with reporter.show_progress("Writing the report"):
            result.save(report)
        print(result)

    blocks, line_offset = posterior.iter_chunks(n, seed), 0.0
    space = posterior.space
    if isinstance(space, HierarchicalSpace) and observed.group_labels:
        space = space.create(space.population, space.effects, observed.group_labels)
    draws = Draws(space, posterior.batch_shape, n, blocks, seed, observed.labels)
    if "survey" in fitted.problem and get_suffix(observation) == ".npz":
        from twistflow.seismic.field_data.windows import Windows

        if windows := Windows.from_file(observation, fitted.problem):
            draws, line_offset = windows.sample_line(posterior, n, seed), float(windows.shifts[0])
    paths = [output]
    if get_suffix(output) in MAP_SUFFIXES:
        draws = draws.fill_empty_rows()
        files = _create_map_files(output, draws, observed.stacks, fitted.problem, line_offset)
        paths = files.paths
        for path in paths:
            require_replaceable(path, suffixes, inputs, force)
        files.write(draws)
    else:
        write_draws(output, draws, x_format)
    remainder = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    reporter.log(
        f"Wrote draws shaped {draws.shape} to {', '.join(map(str, paths[:3]))}{remainder}."
    )
    if not quiet and posterior.batch_size == 1 and not posterior.flow.x.grid:
        summary = posterior.summary(seed=seed)
        print(summary[0] if posterior.batch_shape else summary)


def _create_map_files(
    output: Path,
    draws: "Draws",
    stacks: Sequence["Stack"],
    problem: Mapping[str, Any],
    line_offset: float,
) -> "MapFiles":
    """`line_offset` is where seismic draws start, in metres from the survey's grid."""
    from twistflow.io.draws.maps import MapFiles

    if get_suffix(output) in SEGY_SUFFIXES:
        from twistflow.seismic.formats.segy_writer import create_section_files

        return create_section_files(output, draws, problem, line_offset)
    return MapFiles.from_observations(output, draws, stacks, problem)
