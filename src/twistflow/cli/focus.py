"""`twistflow focus`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from twistflow.cli import options
from twistflow.cli.options import RunOptions
from twistflow.errors import InputError

if TYPE_CHECKING:
    from twistflow.spaces.space import Space

MAX_PAIR_COUNT = 10**6


def fit_focused_model(
    prior: str,
    simulator: str,
    observation: Path,
    /,
    *,
    run: RunOptions,
    n: Annotated[int, Parameter(name=["--simulations", "-n"])] = 10_000,
    bounds: str = "",
    pairs: Path | None = None,
    initial_model: Path | None = None,
    x: options.XNames = "",
    y: options.YNames = "",
    by: options.By = None,
    batched: bool = False,
    time_limit: options.TimeLimit = None,
    y_names: str = "",
    y_axes: str = "",
    missing: bool = False,
    categorical: options.Categorical = "",
    periodic: options.Periodic = "",
    steps: int | None = None,
    device: options.Device = None,
) -> None:
    """Learn a model for one observation. If it is stopped, the same command resumes it.

    Each round's pairs are kept in a directory beside the output. --force simulates them again.

    Args:
        prior: As module:name, a distribution or a sampler, or a list or dict of them.
        simulator: As module:function, which takes (x, rng) and returns y.
        observation: A file of one observation.
        n: The maximum number of simulations.
        bounds: The support of a prior that is only a sampler, as in rate=0:2,mass=0:inf.
        pairs: A file of pairs that you have already.
        initial_model: A model file of this prior and simulator, which chooses the first region.
        batched: The simulator takes and returns a batch.
        y_names: Names for y's variables: a,b.
        y_axes: A letter for each axis of one y, as in fit.
        missing: Entries of y may be NaN.
        steps: The exact number of training steps for the flow.
    """
    import twistflow
    from twistflow.data.simulation.importing import import_object
    from twistflow.io.images.format import ImageFormat
    from twistflow.io.overwriting import require_replaceable
    from twistflow.io.reading import read_observations, read_pairs
    from twistflow.workflows.focusing.run import DeferredInput

    inputs = observation, pairs, initial_model
    require_replaceable(run.output, (".safetensors",), inputs, run.force)
    for path in filter(None, (observation, pairs)):  # they are read after the first simulations
        if not path.exists():
            raise InputError(f"There is no file {path}.")
    selection = options.parse_selection(x, y, None, by)

    def load_observation(_: "Space", y_space: "Space") -> Any:
        return read_observations(observation, y_space, selection, ImageFormat()).values

    def load_pairs(x_space: "Space", y_space: "Space") -> Any:
        if pairs is None:
            return None
        spaces = x_space, y_space
        data = read_pairs([pairs], selection, spaces=spaces, max_pair_count=MAX_PAIR_COUNT)
        return data.x, data.y

    config = twistflow.Config(
        y_names=options.parse_by_part(y_names) or None,
        y_axes=options.parse_axes(y_axes) or None,
        missing=missing,
        categorical=options.parse_list(categorical),
        periodic=options.parse_list(periodic),
    )
    twistflow.focus(
        import_object(prior),
        simulator,
        DeferredInput(load_observation),
        simulations=n,
        bounds=options.parse_bounds(bounds),
        pairs=DeferredInput(load_pairs),
        initial_model=options.load_model(initial_model, device, None) if initial_model else None,
        batched=batched,
        workers=run.workers,
        scheduler=run.scheduler,
        time_limit=time_limit,
        folder=run.output.with_suffix(".rounds"),
        force=run.force,
        steps=steps,
        seed=run.seed,
        device=device,
        progress=not run.quiet,
        config=config,
    ).save(run.output)
