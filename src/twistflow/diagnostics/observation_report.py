"""The result of `check_observation`, and its explanation and advice."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from twistflow.arrays import Array
from twistflow.devices import with_standard_defaults
from twistflow.diagnostics.calibration.advice import format_list
from twistflow.diagnostics.replication.comparison import Comparison
from twistflow.diagnostics.replication.discrepancies import Discrepancy
from twistflow.diagnostics.replication.predictive_test import PredictiveTest
from twistflow.diagnostics.report import Report, serialize_report
from twistflow.errors import require_choice
from twistflow.io.atomic import PathName, write_atomically
from twistflow.posterior.posterior import Posterior

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HTML_SUFFIXES = (".html", ".htm")
REPORT_SUFFIXES = (*HTML_SUFFIXES, ".pdf", ".png", ".svg")
BORDERLINE_PROBABILITY = 0.05


@dataclass(frozen=True)
@with_standard_defaults
class ObservationReport:
    """The comparison of one observation with its replicates.

    Attributes:
        verdict: "fits" or "does not fit".
        tail_probability: The fraction of the R replicates that fit as badly as y; at least
            1 / (R + 1).
        unfamiliar: Whether y is out of the training distribution.
        at_fault: The names of the entries that do not fit. `discrepancies` describes them, and
            `mask`, which is shaped as y, is true at them.
        source: What simulated the replicates.
        accuracy: Whether the posterior of this y is "accurate", "inaccurate" or "undetermined".
        width_factor, shift: By variable, the posterior's sd over that of a second, local estimate,
            and the difference of their means in the latter's sds. Empty without that estimate.
        variables: Each variable's mean, sd, median and 90% interval, and the prior's.
        nearby: The `check` of the test pairs nearest to y, if any were given.
    """

    verdict: str
    tail_probability: float
    unfamiliar: bool
    explanation: str
    advice: str
    at_fault: list[str]
    discrepancies: list[Discrepancy]
    source: str
    replicates: int
    accuracy: str
    accuracy_explanation: str
    width_factor: dict[str, float]
    shift: dict[str, float]
    variables: dict[str, dict[str, float]]
    nearby: Report | None
    mask: Any = field(repr=False)
    posterior: Posterior = field(repr=False)
    draws: Array = field(repr=False)
    prior: Array | None = field(repr=False)
    comparisons: list[Comparison] = field(repr=False)
    positions: dict[str, Array] = field(repr=False)

    def save(self, path: PathName) -> None:
        """Write one self-contained HTML page, or its figure as .pdf, .png or .svg."""
        from twistflow.diagnostics.pages.rendering import render_observation  # slow to import

        suffix = Path(path).suffix.lower()
        require_choice("The report's suffix", suffix, REPORT_SUFFIXES)
        with write_atomically(path) as temporary:
            if suffix in HTML_SUFFIXES:
                temporary.write_text(render_observation(self), encoding="utf-8")
            else:
                # A command recognises its own earlier figure by this entry.
                metadata = {"Comment" if suffix == ".png" else "Creator": "twistflow"}
                self.figure().savefig(temporary, dpi=200, metadata=metadata)

    def figure(self) -> "Figure":
        """Return the data over its replicates, and the posterior against the prior."""
        from twistflow.diagnostics.plots.observation import plot_report

        return plot_report(self)

    def to_json(self) -> str:
        """Return all fields but the figures' data. A non-finite number becomes null."""
        return serialize_report(self)

    def __str__(self) -> str:
        return (
            f"Verdict: {self.verdict}. {self.explanation}\n"
            f"Accuracy: {self.accuracy}. {self.accuracy_explanation}\n{self.advice}"
        )


def write_explanation(test: PredictiveTest, unfamiliar: bool, source: str) -> str:
    is_minimum = test.tail_probability * (len(test.y) + 1) < 1.5
    replicates = (
        f"{len(test.y):,} replicates from the {source} (tail probability "
        f"{'≤ ' if is_minimum else ''}{test.tail_probability:.2g})"
    )
    text = f"y is consistent with its {replicates}."
    if test.discrepancies:
        listed = format_list([str(item) for item in test.discrepancies], "; ")
        text = f"y is an outlier among {replicates}: {listed}."
    if unfamiliar:
        text += " It is unlike all the observations in training."
    return text


def write_advice(test: PredictiveTest, unfamiliar: bool, accuracy: str) -> str:
    if accuracy == "inaccurate":
        return (
            "Do not report this posterior. Use twistflow.focus(prior, simulator, y, "
            "initial_model=model), which spends the simulations on this observation."
        )
    if test.discrepancies:
        return (
            "Do not report this posterior yet. Check those entries for errors in the data. If they "
            "are real, add their cause to the simulator (a missing term, an unknown noise level, "
            "outliers) or widen the prior, and fit again."
        )
    if unfamiliar:
        return "The posterior is an extrapolation. Check y's units, or fit with a wider prior."
    if test.tail_probability <= BORDERLINE_PROBABILITY:
        return (
            f"This is borderline: about 1 ordinary y in {1 / test.tail_probability:.0f} is as "
            "extreme. Check the figure for a bad measurement, which would bias the posterior."
        )
    return (
        "y gives no evidence against the prior and the simulator. That does not prove them: "
        "another model may fit as well, and a fault that mimics a change in x is undetectable."
    )
