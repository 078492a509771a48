"""`twistflow fit`."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from twistflow.cli import options
from twistflow.errors import DivergedError, InputError

if TYPE_CHECKING:
    from twistflow.io.reading import ColumnSelection, PairData

Limits = Annotated[str, Parameter(allow_leading_hyphen=True)]


def fit_model(
    pairs: options.Pairs,
    /,
    *,
    output: options.Output,
    x: options.XNames = "",
    y: options.YNames = "",
    groups: options.Groups = None,
    by: options.By = None,
    validation: Path | None = None,
    low: Limits = "",
    high: Limits = "",
    bounds: str = "",
    categorical: options.Categorical = "",
    periodic: options.Periodic = "",
    method: Literal["auto", "twist", "conditional"] = "auto",
    latent_scale: float = 1.0,
    standardize: Annotated[bool, Parameter(negative="--no-standardize")] = True,
    operator: options.Operator = None,
    noise: str | None = None,
    x_axes: str | None = None,
    y_axes: str | None = None,
    missing: bool = False,
    value_range: options.Range = None,
    steps: int | None = None,
    max_seconds: float | None = None,
    ensemble: int = 1,
    initial_model: Path | None = None,
    width: int | None = None,
    batch_size: int | None = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    force: options.Force = False,
    quiet: options.Quiet = False,
) -> None:
    """Train a model on pairs. Repeat the command to resume an interrupted run.

    Args:
        validation: A file of validation pairs. By default, a random subset is held out.
        low: x's lower bound: one number, or one per variable, as in 0,-inf.
        high: x's upper bound.
        bounds: x's bounds by name, as in rate=0:2,mass=0:inf.
        method: auto supports every twist; twist is the paper's flow; conditional is its baseline.
        latent_scale: The sd of the latent z_y. It is not the measurement noise.
        standardize: Centre and scale each variable, and compress heavy tails.
        noise: The noise on the operator's output: an sd, a .npy file with an sd for each entry,
            the name of the part of y that holds the sd, or poisson. y may then be omitted.
        x_axes: A letter for each axis of one x: v for variables, c for channels, and d, h, w or t
            for a grid. effect=s declares a part named effect with one entry for each subject.
        y_axes: The same for y, where s is a set of exchangeable trials, and stc a set of
            subjects who each have a series. For a named part, write curve=t.
        missing: Train for observations with missing entries.
        steps: The exact number of training steps.
        max_seconds: A time limit in seconds for fitting.
        ensemble: The number of models to train. Draws are from their mixture.
        initial_model: A model file to fine-tune, on the same pairs or on more.
        width: The network's width.
        batch_size: The number of pairs in one step, summed over all processes.
    """
    import twistflow
    from twistflow.cli.model_inputs import read_model_pairs
    from twistflow.io.overwriting import require_replaceable
    from twistflow.io.resuming import get_partial_directory
    from twistflow.problems.images import get_operator_options

    require_replaceable(output, (".safetensors",), (*pairs, validation, initial_model), force)
    overrides = {
        "operator": options.import_optional_function(operator),
        "noise": _parse_noise(noise),
        "bounds": options.parse_bounds(bounds, low, high),
    }
    selection = options.parse_selection(x, y, groups, by)
    initial = options.load_model(initial_model, device, operator) if initial_model else None
    read: Callable[[list[Path], ColumnSelection], PairData]
    if initial is None:
        read = partial(
            _read_pairs, value_range=value_range, operator=overrides["operator"], noise=noise
        )
    else:
        read = partial(read_model_pairs, initial, value_range=value_range)
    data, validation_pairs = read(pairs, selection), None
    if validation:
        validation_data = read([validation], replace(selection, groups=None))
        validation_data.description.require_new_pairs(data.description.problem)
        validation_data.description.require_same_labels(data.description)
        validation_pairs = validation_data.x, validation_data.y
    problem = dict(data.description.problem)
    if problem.get("focused"):
        raise InputError(
            "These pairs are from a round of focus, so their x is not drawn from the prior, and "
            "fit would learn too narrow a posterior. Give them to focus, with --pairs."
        )
    if initial is not None:
        problem = dict(initial.problem) | problem
    if value_range:
        problem["value_range"] = value_range
    labels = dict(data.description.labels)
    for key, text in {"x_axes": x_axes, "y_axes": y_axes}.items():
        if text is not None:
            axes, stored = options.parse_axes(text), labels.get(key)
            if isinstance(axes, dict) and isinstance(stored, dict):
                axes = stored | axes
            labels[key] = axes
    checkpoint_directory = get_partial_directory(output)
    config = twistflow.Config(
        **labels,
        categorical=options.parse_list(categorical),
        periodic=options.parse_list(periodic),
        missing=missing or "missing" in problem,
        width=width,
        batch_size=batch_size,
        checkpoints=checkpoint_directory,
    )
    try:
        model = twistflow.fit(
            data.x,
            data.y,
            method=method,
            latent_scale=latent_scale,
            standardize=standardize,
            validation=validation_pairs,
            groups=data.groups,
            steps=steps,
            max_seconds=max_seconds,
            ensemble=ensemble,
            initial_model=initial,
            seed=seed,
            device=device,
            progress=not quiet,
            config=config,
            **get_operator_options(problem) | {k: v for k, v in overrides.items() if v is not None},
        )
        # Every rank saves: they have one model, or else each has trained its own.
        replace(model, problem=problem).save(output)
    except DivergedError as error:
        fallback_path = output.with_suffix(".last-good.safetensors")
        if error.model is not None:
            replace(error.model, problem=problem).save(fallback_path)
            raise DivergedError(f"{error} They are in {fallback_path}.") from error
        raise
    finally:
        with suppress(OSError):
            checkpoint_directory.rmdir()


def _read_pairs(
    paths: list[Path],
    selection: "ColumnSelection",
    value_range: tuple[float, float] | None,
    operator: Any,
    noise: str | None,
) -> "PairData":
    """Read training pairs. With an `operator`, a file may hold x without its measurement."""
    from twistflow.io.images.format import ImageFormat
    from twistflow.io.reading import read_pairs
    from twistflow.operators.noise import POISSON
    from twistflow.operators.signature import get_parameters

    has_counts = noise == POISSON  # their scale matters, so x's images get no default range
    x_format = ImageFormat(value_range=value_range or (None if has_counts else (0.0, 1.0)))
    formats, settings = (x_format, replace(x_format, counts=has_counts)), None
    if operator is not None:
        settings = dict.fromkeys(filter(None, (*get_parameters(operator), noise)))
    return read_pairs(paths, selection, formats, settings=settings)


def _parse_noise(text: str | None) -> Any:
    """Return an array from a .npy file, a number, or else `text` itself."""
    from twistflow.io.array_files.container import open_container

    if text is not None and text.lower().endswith(".npy"):
        if not Path(text).is_file():
            raise InputError(f"There is no file {text}.")
        return open_container(Path(text)).get_array("noise", allow_only_array=True)
    with suppress(ValueError):
        return text and float(text)
    return text
