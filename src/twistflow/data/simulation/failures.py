"""Reporting where in x a simulator fails, since dropping those pairs changes the prior."""

from collections.abc import Sequence

import numpy as np

from twistflow.arrays import Array
from twistflow.data.simulator import Failure

MIN_LOCATED_COUNT = 5
MAX_REPORTED_VARIABLES = 3
SIGNIFICANCE_LEVEL = 0.001


def merge_failures(failures: Sequence[Failure]) -> Failure:
    """Return one failure with the first reason, the total count, and all known finite x."""
    known = [failure.x for failure in failures if failure.x is not None]
    rows = [x[np.isfinite(x).all(axis=1)] for x in known if x.shape[1] == known[-1].shape[1]]
    count = sum(failure.count for failure in failures)
    return Failure(failures[0].reason, count, np.concatenate(rows) if rows else None)


def describe_failures(
    failures: Sequence[Failure], usable_x: Array, usable_count: int, names: Sequence[str] | None
) -> str:
    """Return a message with the number of failures, and the variables in which they cluster.

    Args:
        usable_x: (N, D), a sample of the `usable_count` pairs that did not fail.
        names: Of x's variables or channels.
    """
    failed_count = sum(failure.count for failure in failures)
    summary = (
        f"Lost {failed_count:,} of {failed_count + usable_count:,} simulations, the first to "
        f"{failures[0].reason}."
    )
    if failed_count < MIN_LOCATED_COUNT:
        return summary
    known = [failure.x for failure in failures if failure.x is not None]
    failed_x = np.concatenate(
        [usable_x[:0], *(x for x in known if x.shape[1] == usable_x.shape[1])]
    )
    if len(failed_x) < MIN_LOCATED_COUNT:
        return f"{summary} To locate the failures, name the simulator's unknown `x`."
    names = names or [f"x{column + 1}" for column in range(usable_x.shape[1])]
    clauses = []
    for column in _find_clustered_columns(failed_x, usable_x):
        low, high = np.quantile(failed_x[:, column], [0.05, 0.95])
        clauses.append(f"{names[column % len(names)]} is mostly {low:.3g} to {high:.3g}")
    if not clauses:
        return f"{summary} They do not cluster in any one variable."
    return (
        f"{summary} They cluster where {' and where '.join(clauses)}. The pairs' prior lacks that "
        "region, and so will the posterior."
    )


def _find_clustered_columns(failed_x: Array, usable_x: Array) -> list[int]:
    """Return the columns in which the two samples differ, by a Kolmogorov-Smirnov test."""
    from scipy.stats import ks_2samp

    test = ks_2samp(failed_x, usable_x, method="asymp")
    columns = np.argsort(-test.statistic)[:MAX_REPORTED_VARIABLES].tolist()
    threshold = SIGNIFICANCE_LEVEL / failed_x.shape[1]
    return [column for column in columns if test.pvalue[column] < threshold]
