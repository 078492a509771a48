"""The result of `check`."""

import json
import math
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from twistflow.arrays import Array
from twistflow.devices import with_standard_defaults
from twistflow.diagnostics.calibration.diagnosis import Diagnosis
from twistflow.diagnostics.calibration.samples import CalibrationSamples
from twistflow.io.atomic import PathName, write_atomically


@dataclass(frozen=True)
@with_standard_defaults
class Report:
    """The calibration of a model on test pairs.

    Attributes:
        verdict: "calibrated", "too narrow", "too wide", "biased", "wrong correlations",
            "wrong texture", "locally inaccurate" or "too few pairs".
        informative: Whether the draws score better than the prior's, which pass rank tests too.
        at_fault: The names of the variables, regions or statistics that show a fault.
        pairs, dropped, draws: The numbers of pairs used, of non-finite pairs, and of draws a pair.
        metrics: Scores over all of x.
        variables: The main scores of each variable or channel.
        statistics: The scores of a field's structural statistics, and of the user's own.
    """

    verdict: str
    informative: bool
    explanation: str
    advice: str
    at_fault: list[str]
    pairs: int
    dropped: int
    draws: int
    metrics: dict[str, float]
    variables: dict[str, dict[str, float]]
    statistics: dict[str, dict[str, float]]
    samples: CalibrationSamples = field(repr=False)
    diagnosis: Diagnosis = field(repr=False)
    replicates: Array | None = field(repr=False)  # flat, of the first pair's y
    sections: tuple[tuple[str, str, list[Any]], ...] = field(default=(), repr=False)  # extra ones

    def save(self, path: PathName) -> None:
        """Write one self-contained HTML page."""
        from twistflow.diagnostics.pages.rendering import render_check  # Matplotlib imports slowly

        with write_atomically(path) as temporary:
            temporary.write_text(render_check(self), encoding="utf-8")

    def to_json(self) -> str:
        """Return all fields but the figures' data. A non-finite number becomes null."""
        return serialize_report(self)

    @property
    def headline(self) -> str:
        if self.informative:
            return f"{self.verdict}, informative"
        if self.verdict == "too few pairs":  # they cannot show that the draws are uninformative
            return self.verdict
        return f"{self.verdict}, not informative"

    def __str__(self) -> str:
        metrics = self.metrics
        scores = [
            f"90% coverage {metrics['coverage_90']:.3f} ± {metrics['coverage_90_error']:.3f}",
            f"spread/skill {metrics['spread_skill']:.2f}",
        ]
        if "likelihood_rank" in metrics:
            scores.append(f"likelihood rank {metrics['likelihood_rank']:.2f}")
        if "disagreement" in metrics:
            scores.append(f"the members disagree by {metrics['disagreement']:.2f} sd")
        scores.append(f"CRPS {metrics['crps']:.3g}")
        scores.append(f"skill against the prior {metrics['skill_vs_prior']:.0%}")
        return f"Verdict: {self.headline}. {self.explanation}\n{'; '.join(scores)}.\n{self.advice}"


def serialize_report(report: Any) -> str:
    """Return the JSON of those fields of the dataclass `report` that its repr shows."""
    return json.dumps(_to_json_value(report), indent=2)


def _to_json_value(value: Any) -> Any:
    if is_dataclass(value):
        value = {entry.name: getattr(value, entry.name) for entry in fields(value) if entry.repr}
    if isinstance(value, list):
        return [_to_json_value(item) for item in value]
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
