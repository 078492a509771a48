"""Summary tables of a posterior's variables."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tabulate import tabulate

from twistflow.arrays import Array, to_float64_tensor
from twistflow.spaces.space import Space
from twistflow.stats.moments import RunningMoments

SUMMARY_COLUMNS = ("mean", "sd", "5%", "median", "95%")
QUANTILE_LEVELS = (0.05, 0.5, 0.95)


@dataclass(frozen=True, repr=False)
class Summary:
    """`summary["rate"]["median"]` is one entry. A field has a row for each channel's average.

    `probabilities[name][value]` is that of a label or a point mass, and `summary[name]` gives those
    of a categorical variable. A periodic variable is summarised about its circular mean, so its 5%
    quantile may exceed its 95%.
    """

    space: Space
    table: Array
    probabilities: dict[str, dict[float, float]]

    @classmethod
    def from_draws(cls, space: Space, draws: Array) -> "Summary":
        """Return the summary of flat `draws` (n, D) of a vector."""
        probabilities = {
            name: {atom: float(np.mean(draws[:, column] == atom)) for atom in atoms}
            for column, name in enumerate(space.names)
            if (atoms := space.list_atoms(column))
        }
        center, variable_count = space.wrapping.compute_mean(draws), len(space.names)
        unwrapped = space.wrapping.unwrap(draws, center).reshape(len(draws), variable_count, -1)
        values = unwrapped.mean(axis=2, dtype=np.float64)
        mean = center.reshape(variable_count, -1).mean(axis=1)
        quantiles = to_float64_tensor(np.quantile(values, QUANTILE_LEVELS, axis=0))
        table = np.column_stack([mean, values.std(axis=0), *space.wrapping.wrap(quantiles).numpy()])
        return cls(space, table, probabilities)

    def __getitem__(self, name: str) -> dict[Any, float]:
        if name not in self.space.names:
            raise KeyError(f"There is no {name!r}: the variables are {list(self.space.names)}.")
        column = self.space.names.index(name)
        if column in self.space.categorical and name in self.probabilities:
            return self.probabilities[name]
        return dict(zip(SUMMARY_COLUMNS, map(float, self.table[column]), strict=True))

    def to_frame(self) -> Any:
        """Return a pandas data frame with a row for each variable, and a column for each statistic
        and probability. A categorical variable has only probabilities.
        """
        import pandas as pd

        index = pd.Index(self.space.names, name="variable")
        frame = pd.DataFrame(self.table, index, SUMMARY_COLUMNS)
        frame.iloc[list(self.space.categorical)] = np.nan
        for name, probabilities in self.probabilities.items():
            for value, probability in probabilities.items():
                frame.loc[name, f"P({value:.12g})"] = probability
        return frame

    def __repr__(self) -> str:
        rows = [
            [caption, *_format_statistics(*self.table[column])]
            for column, caption in enumerate(self.space.summary_captions)
            if column not in self.space.categorical
        ]
        lines = [
            f"P({name} = {value:g}) = {probability:.3f}"
            for name, probabilities in self.probabilities.items()
            for value, probability in probabilities.items()
        ]
        if rows:
            headers, alignment = ["", *SUMMARY_COLUMNS], ["left", *["right"] * len(SUMMARY_COLUMNS)]
            table = tabulate(rows, headers, "plain", disable_numparse=True, colalign=alignment)
            lines.insert(0, table)
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class FieldSummary(Summary):
    """A summary with maps of each cell's `mean` and `sd`, shaped as x."""

    mean: Array
    sd: Array

    @classmethod
    def from_chunks(cls, space: Space, chunks: Iterable[Array]) -> "FieldSummary":
        """Return the summary of `chunks` of flat draws, holding one chunk at a time."""
        moments, averages = RunningMoments(), []
        for rows in chunks:
            moments.add(rows)
            averages.append(rows.reshape(len(rows), len(space.names), -1).mean(2, np.float64))
        values = np.concatenate(averages)
        quantiles = np.quantile(values, QUANTILE_LEVELS, axis=0)
        table = np.column_stack([values.mean(axis=0), values.std(axis=0), *quantiles])
        mean, sd = (space.unflatten(row.astype(space.dtype)) for row in (moments.mean, moments.sd))
        return cls(space, table, {}, mean, np.abs(sd))


class SummaryList(list[Summary]):
    """A `Summary` for each observation of a batch."""

    def to_frame(self) -> Any:
        """Return a pandas data frame, indexed by the observation's index and the variable."""
        import pandas as pd

        frames = {index: summary.to_frame() for index, summary in enumerate(self)}
        return pd.concat(frames, names=["observation"])

    def __repr__(self) -> str:
        return "\n\n".join(f"Observation {index}\n{summary}" for index, summary in enumerate(self))


def _format_statistics(mean: float, sd: float, *quantiles: float) -> list[str]:
    """Return the cells of one row, with enough digits to show the spread at any offset."""
    digits = 4 + int(math.log10(abs(mean) / sd)) if abs(mean) > sd > 0 else 4
    return [f"{mean:.{digits}g}", f"{sd:.3g}", *(f"{value:.{digits}g}" for value in quantiles)]
