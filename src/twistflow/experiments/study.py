"""The settings, cached models and table formatting that the three reproductions share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from twistflow.data.simulation.runner import Job, get_test_path, run_jobs
from twistflow.io.reading import PairData, read_pairs
from twistflow.io.resuming import get_partial_directory
from twistflow.posterior.loading import load
from twistflow.posterior.model import Model
from twistflow.reporter import Reporter
from twistflow.workflows.config import Config
from twistflow.workflows.fit import fit

TITLES = {"conditional": "CondFlow", "twist": "Twist (paper)", "auto": "Default"}


@dataclass(frozen=True)
class Study:
    """The options of `twistflow reproduce`. `paper` selects the paper's sizes over quick ones."""

    output_directory: Path
    paper: bool = False
    data: Path | None = None
    model_spacing: tuple[float, float] | None = None
    steps: int | None = None
    seed: int = 0
    device: str | None = None

    def get_path(self, name: str, suffix: str) -> Path:
        """Return the path of a cached file. Its name holds the settings that it depends on."""
        parts = name, self.data and self.data.stem, *(self.model_spacing or ()), f"seed{self.seed}"
        return self.output_directory / ("-".join(str(part) for part in parts if part) + suffix)

    def simulate_or_load(
        self, name: str, create_jobs: Callable[[], tuple[Job, Job | None]]
    ) -> tuple[PairData, PairData]:
        """Return the training and test pairs of an earlier run, or run the jobs that make them."""
        path = self.get_path(name, ".h5")
        if not get_test_path(path).exists():
            run_jobs(*create_jobs(), path, None, Reporter(True))
        return read_pairs([path]), read_pairs([get_test_path(path)])

    def fit_or_load(
        self,
        name: str,
        method: str,
        x: Any,
        y: Any,
        *,
        config: Config | None = None,
        problem: Mapping[str, Any] | None = None,
        steps: int | None = None,
        **options: Any,
    ) -> Model:
        """Return the model of an earlier run, or fit and save it. `options` go to `fit`."""
        path = self.get_path(f"{name}-{method}-{self.steps or 'default'}", ".safetensors")
        if not path.exists():
            config = replace(config or Config(), checkpoints=get_partial_directory(path))
            model = fit(
                x,
                y,
                method=method,
                steps=self.steps or steps,
                seed=self.seed,
                device=self.device,
                config=config,
                **options,
            )
            replace(model, problem=dict(problem or {})).save(path)
        return load(path, device=self.device)


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    cells = [[f"{v:.3g}" if isinstance(v, float) else v for v in row.values()] for row in rows]
    return tabulate(cells, list(rows[0]), "github", disable_numparse=True)


def format_mean_and_sd(values: Any) -> str:
    return f"{np.mean(values):.3f} ± {np.std(values):.3f}"
