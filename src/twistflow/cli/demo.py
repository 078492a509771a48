"""`twistflow demo`."""

from pathlib import Path
from typing import Literal

from twistflow.cli import options


def run_demo(
    kind: Literal["toy", "images"] = "toy",
    /,
    *,
    output: options.Output = Path("twistflow-demo"),
    steps: int | None = None,
    device: options.Device = None,
) -> None:
    """Fit, sample and check an example, and write its figure and report to a directory.

    Args:
        kind: toy takes under a minute. images restores photographs, in a few minutes.
        steps: The number of training steps.
    """
    from twistflow.experiments import demos

    output.mkdir(parents=True, exist_ok=True)
    print(demos.run_demo(kind, output, steps, device))
    print(f"See {output / 'posterior.png'} and {output / 'report.html'}.")
