"""`twistflow reproduce`."""

from importlib import import_module
from pathlib import Path
from typing import Literal

from twistflow.cli import options


def reproduce_study(
    study: Literal["toy", "images", "seismic"],
    /,
    *,
    preset: Literal["quick", "paper"] = "quick",
    output: options.Output = Path("results"),
    data: Path | None = None,
    model_spacing: tuple[float, float] | None = None,
    steps: int | None = None,
    seed: options.Seed = 0,
    device: options.Device = None,
) -> None:
    """Make one of the paper's tables and its figure, for all three methods.

    Pairs and models are kept in the output directory, so the same command resumes.

    Args:
        study: Table 1 and Figure 2, Table 2 and Figure 3, or Table 3 and Figure 4.
        preset: quick runs on two cores. paper has the paper's sizes, and needs a GPU.
        data: Images (CelebA's directory) or velocity models (Compass), in place of built-in ones.
        model_spacing: The velocity models' own cell size in metres: depth, then lateral.
        steps: The number of training steps for each model.
    """
    from twistflow.experiments.study import Study

    directory = output / f"{study}-{preset}"
    directory.mkdir(parents=True, exist_ok=True)
    settings = Study(directory, preset == "paper", data, model_spacing, steps, seed, device)
    table = import_module(f"twistflow.experiments.{study}").reproduce(settings)
    (directory / "table.md").write_text(table + "\n", encoding="utf-8")
    print(f"{table}\n\nThe table and the figures are in {directory}.")
