"""The tables that compare the contenders, computed from the stored results of `sbibm`."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

HEADER = ["Task", "Pairs", "Method", "Seed", "C2ST", "Fresh C2ST", "CPU-seconds"]
METHODS = {
    "twistflow": "twistflow",
    "nsf": "NSF",
    "fmpe": "FMPE",
    "coupling": "Coupling",
    "matching": "Flow matching",
}
C2ST_TOLERANCE = 0.005  # a peer is more accurate only beyond the classifier's noise


class Score(NamedTuple):
    c2st: float
    seconds: float | None = None


def collect_scores(records, column):
    """Return each method's `Score` in `column`, averaged over the seeds in `records`.

    `records` are of one task and pair count. Times come from one host: twistflow's, if it has one.
    """
    timed = [row for row in records if row["CPU-seconds"] and column == "C2ST"]
    timed.sort(key=lambda row: row["Method"] != "twistflow")
    timed, scores = [row for row in timed if row["Host"] == timed[0]["Host"]], {}
    for method in METHODS:
        values = [float(row[column]) for row in records if row["Method"] == method]
        times = [float(row["CPU-seconds"]) for row in timed if row["Method"] == method]
        if values:
            scores[method] = Score(fmean(values), fmean(times) if times else None)
    return scores


def compute_mean_scores(tasks):
    """Return the mean C2ST over `tasks` of each method that was scored on all of them."""
    return {
        method: Score(fmean(scores[method].c2st for scores in tasks))
        for method in METHODS
        if all(method in scores for scores in tasks)
    }


def format_score(score):
    if score is None:
        return ""
    return f"{score.c2st:.3f}" + (f" ({score.seconds:.0f})" if score.seconds else "")


def format_speed_up(scores):
    """Return twistflow's speed-up over the fastest timed peer that is no more accurate."""
    ours = scores.get("twistflow")
    peers = [
        (peer.seconds, METHODS[method])
        for method, peer in scores.items()
        if ours and method != "twistflow" and peer.seconds
        if peer.c2st > ours.c2st - C2ST_TOLERANCE
    ]
    return f"{min(peers)[0] / ours.seconds:.1f} ({min(peers)[1]})" if peers else ""


def compare_contenders(records, argument):
    """Return a row for each task. `argument` is a pair count and a column, as in "1000 C2ST"."""
    pair_count, column = argument.split(maxsplit=1)
    groups = defaultdict(list)
    for record in records:
        if record["Pairs"] == pair_count and record[column]:
            groups[f"`{record['Task']}`"].append(record)
    table = {task: collect_scores(group, column) for task, group in groups.items()}
    if tasks := [scores for scores in table.values() if "nsf" in scores]:
        table[f"Mean of NSF's {len(tasks)} tasks"] = compute_mean_scores(tasks)
    rows = [
        {f"{int(pair_count):,} pairs": label}
        | {title: format_score(scores.get(method)) for method, title in METHODS.items()}
        | {"Speed-up": format_speed_up(scores)}
        for label, scores in table.items()
    ]
    return [{key: row[key] for key in row if any(other[key] for other in rows)} for row in rows]


VIEWS = {"sbibm": compare_contenders}
