"""`twistflow simulate`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import App, Parameter

from twistflow.cli import options, seismic
from twistflow.cli.options import RunOptions

app = App(name="simulate", help="Simulate pairs. Repeat the command to resume an interrupted run.")


@app.default
def run_simulator(
    problem: str,
    /,
    *,
    run: RunOptions,
    n: Annotated[int, Parameter(name=["--count", "-n"])] = 10_000,
    batched: bool = False,
    time_limit: options.TimeLimit = None,
    x_names: str = "",
    y_names: str = "",
    x_units: str = "",
    y_units: str = "",
    x_axes: str = "",
    y_axes: str = "",
    missing: bool = False,
) -> None:
    """Run a simulator.

    Args:
        problem: two-moons, ring, clusters, blurred-field, or your own module:function.
        n: The number of pairs.
        batched: The function takes (rng, n), rather than (rng).
        x_names: Names for x's variables: a,b.
        y_names: Names for y's variables.
        x_units: Units for x's variables.
        y_units: Units for y's variables. For a dict, prefix any label with its part: dose=mg.
        x_axes: A letter for each axis of one x, as in fit: effect=s.
        y_axes: The same for y. A set (s, sv), a series (t, tc) or groups of those (ss, stc) may
            vary in size or be padded with NaN. For a dict: trials=sv,curve=t.
        missing: Keep pairs in which some entries of y are NaN.
    """
    from twistflow.data.simulation.job import SimulationJob
    from twistflow.problems.linear import LinearProblem
    from twistflow.problems.toy import TOYS

    problems = TOYS | {"blurred-field": LinearProblem.create_blurred_field()}
    built_in = {name: instance.simulate for name, instance in problems.items()}
    texts = {"x_names": x_names, "y_names": y_names, "x_units": x_units, "y_units": y_units}
    labels: dict[str, Any] = {k: options.parse_by_part(text) for k, text in texts.items() if text}
    axes = {"x_axes": x_axes, "y_axes": y_axes}
    labels |= {key: options.parse_axes(text) for key, text in axes.items() if text}
    # A .npz file cannot store labels, nor the fact that entries may be missing.
    run.validate_output(extra_suffixes=() if labels or missing else (".npz",))
    job = SimulationJob(problem, n, run.seed, labels, batched, time_limit, built_in, missing)
    run.run_jobs(job)


@app.command(name="images")
def simulate_images(
    source: Path,
    /,
    *,
    run: RunOptions,
    operator: Literal["lowpass", "blur-downsample", "blur-mask"] = "blur-downsample",
    noise: float = 0.0,
    celeba: bool = False,
    crop: int | None = None,
    size: int | None = None,
    channels: Literal[1, 3] | None = None,
    value_range: options.Range = None,
) -> None:
    """Make pairs by degrading images. The last tenth, by name, is written to a test file.

    Args:
        source: A directory of images, or an array of images.
        operator: The degradation, which is one of the paper's three operators.
        noise: The sd of Gaussian noise added to y.
        celeba: Use the paper's CelebA settings: --crop 178 --size 64.
        crop: The side, in pixels, of a central square to crop to.
        size: The side, in pixels, of the square to resize to after cropping.
        channels: Convert all images to grey (1) or colour (3).
    """
    from twistflow.operators.imaging import ImageOperator
    from twistflow.problems.images import create_image_jobs, open_images, write_manifest

    run.validate_output(source)
    crop, size = (crop or 178, size or 64) if celeba else (crop, size)
    images = open_images(source.absolute(), channels, value_range, crop, size)
    job, test = create_image_jobs(images, ImageOperator(operator), noise, run.seed)
    run.run_jobs(job, test)
    write_manifest(test, run.output)


app.command(seismic.seismic)
app.command(seismic.openfwi)
