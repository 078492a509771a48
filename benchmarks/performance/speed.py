"""The calls after training, beside sbi's spline flow, in CPU-seconds on one thread.

    python -m benchmarks speed [TASK ...]

It uses the models that `sbibm` fitted to 10,000 pairs, and distils each new model once.
"""

import statistics
import time
import warnings

import numpy as np
import torch

import twistflow
from benchmarks.c2st import compute_quick_c2st
from benchmarks.common import parse_names
from benchmarks.contenders.cases import get_task, make_case
from benchmarks.contenders.run import DRAW_COUNT, get_result_path
from benchmarks.problems.sbibm import PUBLISHED_NUMBERS
from benchmarks.tables import record_table

TASKS = ("two_moons", "slcp", "bernoulli_glm", "lotka_volterra")
ROUND_COUNT = 7
HEADER = ["Task", "Call", "NSF, ms", "twistflow, ms", "Speed-up", "Distilled, ms", "Its speed-up"]


def make_calls(model, case, points):
    y = case.observations[0]
    return {
        "10,000 draws": lambda: model.posterior(y).sample(10_000),
        "A new y, 1,000 draws": lambda: [model.posterior(y).sample(1000) for y in case.y[:5]],
        "`log_prob` of 1,000": lambda: model.posterior(y).log_prob(points),
    }


def make_peer_calls(name, case, points):
    peer = torch.load(get_result_path("nsf", name, 10_000, suffix=".model"), weights_only=False)
    y, others = (
        torch.tensor(case.transform_y(one[:5]))[:, None] for one in (case.observations, case.y)
    )
    points = torch.tensor(np.log(points) if case.offset is not None else points)
    return [
        lambda: peer.sample((10_000,), x=y[0], show_progress_bars=False),
        lambda: [peer.sample((1000,), x=one, show_progress_bars=False) for one in others],
        # It would otherwise take 10,000 draws to learn how much of its mass is inside the prior.
        lambda: peer.log_prob(points, x=y[0], norm_posterior=False),
    ]


def time_interleaved(calls):
    """Return each call's median in milliseconds. Calls alternate, to share the machine's drift."""
    times = [[] for _ in calls]
    for _ in range(ROUND_COUNT):
        for call, own in zip(calls, times, strict=True):
            start_time = time.process_time()
            call()
            own.append(1000 * (time.process_time() - start_time))
    return [statistics.median(own) for own in times]


def load_models(name):
    case, path = (
        make_case(name, 10_000),
        get_result_path("twistflow", name, 10_000, suffix=".model"),
    )
    model, student_path = twistflow.load(path), path.with_suffix(".distilled")
    if not student_path.exists() or student_path.stat().st_mtime < path.stat().st_mtime:
        twistflow.distill(model, case.x, case.y).save(student_path)
    return case, model, twistflow.load(student_path)


def generate_speed_rows(name):
    case, model, student = load_models(name)
    points = get_task(name).load_references()[0, :1000]
    ours, distilled = make_calls(model, case, points), make_calls(student, case, points)
    for job, peer in zip(ours, make_peer_calls(name, case, points), strict=True):
        has_student = student.density is not None or "log_prob" not in job
        times = time_interleaved([peer, ours[job], *[distilled[job]] * has_student])
        theirs, *own = np.array(times) / (5 if "new" in job else 1)
        cells = [cell for elapsed in own for cell in (f"{elapsed:.1f}", f"{theirs / elapsed:.1f}")]
        yield f"`{name}`", job, f"{theirs:.1f}", *cells, *["", ""] * (not has_student)


def make_accuracy_row(name):
    case, *models = load_models(name)
    references = get_task(name).load_references()[: len(PUBLISHED_NUMBERS)]
    posteriors = [one.posterior(case.observations[: len(references)]) for one in models]
    draws = [one.sample(DRAW_COUNT, seed=0) for one in posteriors]
    scores = [f"{np.mean(compute_quick_c2st(references, own)):.3f}" for own in draws]
    gaps = "none", ""
    if models[1].density is not None:
        gap = np.subtract(*(one.log_prob(draws[0][:, :1000]) for one in posteriors))
        gaps = f"{gap.mean():.2f}", f"{np.abs(gap).mean():.2f}"
    return f"`{name}`", models[0].settings.sampling.solver.steps, *scores, *gaps


if __name__ == "__main__":
    names = parse_names(__doc__, TASKS)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    header = ["Task", "Passes", "C2ST", "Distilled", "Mean gap in `log_prob`", "Mean absolute gap"]
    record_table("speed-accuracy", header, map(make_accuracy_row, names))
    rows = (row for name in names for row in generate_speed_rows(name))
    record_table("speed", HEADER, rows, key_count=2)
