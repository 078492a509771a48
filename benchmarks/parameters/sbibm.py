"""twistflow, sbi and BayesFlow on the same pairs, on sbibm's ten tasks.

    python -m benchmarks sbibm [--methods twistflow] [--cases slcp] [--pairs 10000] [--seeds 0 1 2]

Each fit is a subprocess, which writes its draws to results/contest. twistflow is always fitted
again, and a peer only if its file is missing. Each fit is scored on sbibm's observations 6 to 10,
and on five fresh ones. The cases `oscillator` and `drift_diffusion` have long observations: they
run only if named, and their scores are printed and not stored.
"""

import os
import subprocess
import sys

import numpy as np
import torch

from benchmarks.c2st import compute_c2st, compute_quick_c2st
from benchmarks.common import ROOT, create_parser, print_table
from benchmarks.contenders.cases import LONG_CASES, UNDECLARED, get_task
from benchmarks.contenders.comparison import HEADER, METHODS
from benchmarks.contenders.run import DRAW_COUNT, get_result_path
from benchmarks.parameters import sharp
from benchmarks.problems.sbibm import PUBLISHED_NUMBERS, TASKS
from benchmarks.tables import record_table


def load_or_run_fit(options, name, pairs, method, seed):
    path = get_result_path(method, name, pairs, seed)
    if method == "twistflow" or not path.exists():
        python = options.bayesflow if method in ("coupling", "matching") else sys.executable
        settings = {
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "src")]),
            "OMP_NUM_THREADS": "1",
        }
        line = [python, "-m", "benchmarks.contenders.run", method, name, str(pairs), str(seed)]
        subprocess.run(line, env=os.environ | settings, check=True, stdout=sys.stderr)
    return np.load(path)


def list_fits(options, names):
    """Return each (case, pair count, method, seed). Only twistflow runs on `UNDECLARED`."""
    return [
        (name, pairs, method, seed)
        for pairs in options.pairs
        for name in options.cases
        for method in options.methods
        for seed in options.seeds
        if name in names and (name != UNDECLARED or method == "twistflow")
    ]


def score_task(options, name, *settings):
    result, references = load_or_run_fit(options, name, *settings), get_task(name).load_references()
    if options.sbibm_classifier:
        scores = list(map(compute_c2st, references[:, :DRAW_COUNT], result["draws"]))
    else:
        scores = compute_quick_c2st(references, result["draws"])
    means = (f"{part.mean():.3f}" for part in np.split(np.array(scores), [len(PUBLISHED_NUMBERS)]))
    return name, *settings, *means, f"{result['seconds']:.1f}"


def score_long_case(options, name, *settings):
    result = load_or_run_fit(options, name, *settings)
    scores = sharp.score_draws(sharp.PROBLEMS[name], result["draws"], result["seconds"])
    return name, *settings, *scores[:3]


def validate_reference(task):
    """Return the C2ST of our reference sampler against sbibm's published draws."""
    number = PUBLISHED_NUMBERS[0]
    draws = task.sample_reference(task.load_observation(number))[:DRAW_COUNT]
    return f"`{task.name}`", f"{compute_quick_c2st([task.load_reference(number)], [draws])[0]:.3f}"


def main():
    parser = create_parser(__doc__)
    cases = [*TASKS, UNDECLARED]
    parser.add_argument("--cases", nargs="+", choices=[*cases, *LONG_CASES], default=cases)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--pairs", nargs="+", type=int, default=[10_000, 1000])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the pairs and fits")
    parser.add_argument("--bayesflow", default=ROOT / ".venv-bayesflow/bin/python")
    parser.add_argument(
        "--sbibm-classifier", action="store_true", help="print scores by sbibm's own classifier"
    )
    parser.add_argument(
        "--references", action="store_true", help="only validate the reference samplers"
    )
    options = parser.parse_args()
    if options.references:
        rows = (validate_reference(TASKS[name]) for name in options.cases if name in TASKS)
        record_table("sbibm-references", ["Task", "C2ST"], rows)
        return
    if fits := list_fits(options, cases):
        rows = (score_task(options, *fit) for fit in fits)
        record_table("sbibm", HEADER, rows, key_count=4, store=not options.sbibm_classifier)
    if fits := list_fits(options, LONG_CASES):
        rows = (score_long_case(options, *fit) for fit in fits)
        print_table([*HEADER[:4], *sharp.HEADER[2:]], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # denormal weights make the classifier several times slower
    main()
