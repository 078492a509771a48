"""`focus`: a model for one observation, from simulations that are spent where its posterior is."""

import contextlib
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from twistflow.arrays import Array
from twistflow.data.priors import Prior
from twistflow.data.simulation.rounds import RoundJob, RoundResult
from twistflow.data.simulation.workers import create_executor
from twistflow.devices import choose_device, with_standard_defaults
from twistflow.errors import LIBRARY_PATH_PREFIXES, InputError, require_count
from twistflow.flow.methods import METHODS
from twistflow.posterior.model import Model
from twistflow.reporter import Reporter
from twistflow.workflows.config import Config
from twistflow.workflows.focusing.initial_model import validate_initial_model
from twistflow.workflows.focusing.prior import FocusPrior
from twistflow.workflows.focusing.run import MIN_SIMULATION_COUNT, DeferredInput, FocusRun
from twistflow.workflows.focusing.training import train_focused_model
from twistflow.workflows.options import FitOptions

MAX_X_SIZE = 256


@with_standard_defaults
def focus(
    prior: Any,
    simulator: Callable[[Any, np.random.Generator], Any] | str,
    y: Any,
    *,
    simulations: int = 10_000,
    bounds: Any = None,
    pairs: tuple[Any, Any] | DeferredInput | None = None,
    initial_model: Model | None = None,
    batched: bool = False,
    workers: int = 1,
    scheduler: str | None = None,
    time_limit: float | None = None,
    folder: str | PathLike[str] | None = None,
    force: bool = False,
    steps: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: bool = True,
    config: Config | None = None,
) -> Model:
    """Return a model for one observation y, from rounds of simulations that approach its posterior.

    The model serves y and observations close to it, and warns of any other.

    Args:
        prior: A SciPy or PyTorch distribution; any object with `rvs(size, random_state)` or
            `sample(shape)`; or a list or dict of independent ones.
        simulator: `simulator(x, rng) -> y` for one x, which is a dict if the prior is; or its name,
            as module:function.
        simulations: The most to run, failed ones included. Fewer run once two rounds agree.
        bounds: The support of a prior that is only a sampler, in any form that `fit` takes. By
            default it is inferred from the prior's draws.
        pairs: (x, y) that you have already. They need not come from the prior.
        initial_model: A model that `fit` trained on this prior and simulator. Its likelihood
            chooses the first region, so the prior needs no round of its own.
        batched: The simulator takes and returns a batch.
        workers: How many local processes simulate.
        scheduler: The address of a Dask cluster to simulate on.
        time_limit: The timeout of one call, in seconds. A call that exceeds it counts as failed.
        folder: The directory for each round's pairs. The same call then resumes from them.
        force: Simulate again, even if `folder` holds these rounds.
        steps: Train the flow exactly this long, as in `fit`.
    """
    require_count("simulations", simulations, MIN_SIMULATION_COUNT)
    require_count("seed", seed, minimum=0)
    require_count("steps", 1 if steps is None else steps)
    if not (callable(simulator) or isinstance(simulator, str)):
        raise InputError(f"The simulator must be a function, not {type(simulator).__name__}.")
    rng = np.random.default_rng(seed)
    focus_prior, config = _prepare_prior(prior, bounds, config or Config(), rng)
    if initial_model is not None:
        validate_initial_model(initial_model, focus_prior)
    options = FitOptions(
        method=METHODS["auto"],
        device=choose_device(device),
        config=config,
        bounds=focus_prior.bounds,
        steps=steps,
        seed=seed,
        reporter=Reporter(progress),
    )
    function = simulator if callable(simulator) else None
    name = getattr(function, "__name__", "simulator") if function else str(simulator)
    labels = {"y_axes": config.y_axes} if config.y_axes else {}
    job = RoundJob(
        name, 1, seed, labels, batched, time_limit, {}, config.missing, function=function
    )
    run = FocusRun(focus_prior, options, rng, initial_model)
    with torch.inference_mode(False), torch.enable_grad(), _open_rounds_directory(folder) as root:
        with create_executor(workers, scheduler) as executor:
            job.validate(executor)

            def simulate_round(x: Array, name: str, seed: int, is_focused: bool) -> RoundResult:
                round_job = replace(job, count=len(x), x=x, seed=seed, focused=is_focused)
                return round_job.run(root / f"{name}.h5", executor, options.reporter, force)

            run.run_rounds(simulate_round, simulations, y, pairs)
        if run.failed_count:
            warnings.warn(
                f"{run.failed_count:,} simulations failed. In one round: {run.failure_report}",
                skip_file_prefixes=LIBRARY_PATH_PREFIXES,
            )
        model = train_focused_model(run)
    model.posterior(run.y, progress=progress)  # issues its warnings
    return model


def _prepare_prior(
    prior: Any, bounds: Any, config: Config, rng: np.random.Generator
) -> tuple[FocusPrior, Config]:
    """Return the fitted prior, and `config` with the axes and periodic variables of its x."""
    source = Prior.from_distribution(prior)
    if source.size > MAX_X_SIZE:
        raise InputError(f"focus takes up to {MAX_X_SIZE} variables, not {source.size:,}.")
    config = replace(
        config,
        x_axes=None if source.keys else "v" * len(source.shape),
        periodic=[*config.periodic, *np.flatnonzero(source.periodic).tolist()],
        checkpoints=None,
    )
    return FocusPrior.fit(source, bounds, config, rng), config


@contextlib.contextmanager
def _open_rounds_directory(directory: str | PathLike[str] | None) -> Iterator[Path]:
    """Yield `directory`, or else a temporary one that is kept only if the call fails."""
    root = Path(tempfile.mkdtemp(prefix="twistflow-") if directory is None else directory)
    try:
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot keep the rounds in the directory {root}: {error}") from error
    try:
        yield root
    except BaseException as error:
        if any(root.rglob("*.h5")) or any(root.rglob("*.npz")):
            error.add_note(
                f"The simulations so far are kept. To resume, pass folder={str(root)!r}."
            )
        with contextlib.suppress(OSError):
            root.rmdir()
        raise
    if directory is None:
        shutil.rmtree(root)
