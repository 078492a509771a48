"""`focus` on sbibm: C2ST and CPU time, on one thread.

    python -m benchmarks focus lotka_volterra 1000 [--observations 1 2]
    python -m benchmarks focus lotka_volterra 10000 --observations 6 --peer npe
    python -m benchmarks focus coverage 300 [--truths 100] [--steps 150]

The time includes the draws, and not the simulator. `coverage` is over truths of a decay curve.
`--peer` runs sbi's sequential NPE or NLE instead.
"""

import contextlib
import io
import time
from functools import partial

import numpy as np
import torch
from scipy import stats

import twistflow
from benchmarks.c2st import compute_quick_c2st
from benchmarks.common import TimedSimulator, create_parser, print_table
from benchmarks.problems.sbibm import PUBLISHED_NUMBERS, TASKS
from benchmarks.tables import record_table

DRAW_COUNT = 5000
HEADER = ["Task", "Simulations", "Method", "Observation", "C2ST", "CPU-seconds"]


def make_prior(task):
    if task.bound:
        return [stats.uniform(-task.bound, 2 * task.bound)] * task.size
    if task.median is None:
        return stats.multivariate_normal(cov=task.covariance)
    return stats.lognorm(np.diag(task.covariance) ** 0.5, scale=task.median)


def score_draws(task, number, draws):
    return f"{compute_quick_c2st(task.load_reference(number)[None], draws[None])[0]:.3f}"


def score_observation(task, count, number, progress):
    y, simulator = task.load_observation(number), TimedSimulator(task.simulate)
    start_time = time.process_time()
    options = {"simulations": count, "batched": True, "device": "cpu", "progress": progress}
    model = twistflow.focus(make_prior(task), simulator, y, **options)
    draws = model.posterior(y).sample(DRAW_COUNT, seed=0)
    seconds, reference = (
        time.process_time() - start_time - simulator.seconds,
        task.load_reference(number),
    )
    modes = ""
    if task.name == "slcp":
        fractions = np.bincount((draws[:, 2:4] > 0) @ [1, 2], minlength=4) / len(draws)
        modes = "mode weights " + " ".join(f"{fraction:.2f}" for fraction in fractions)
    widths = " ".join(f"{ratio:.2f}" for ratio in draws.std(axis=0) / reference.std(axis=0))
    return score_draws(task, number, draws), f"{seconds:.0f}", f"widths {widths}", modes


def make_peer_prior(task):
    from sbi.utils import BoxUniform

    if task.bound:
        return BoxUniform(*(torch.full((task.size,), side) for side in task.bounds))
    covariance = torch.tensor(task.covariance, dtype=torch.float32)
    return torch.distributions.MultivariateNormal(torch.zeros(task.size), covariance)


def score_peer(task, count, number, method, round_count):
    """Run sbi's sequential NPE with a spline flow, or NLE with its default flow and slice sampling.

    A log-normal x is given to sbi as its log.
    """
    from sbi.inference import NLE, NPE

    from benchmarks.contenders.sbi_peer import QUIET

    def to_parameters(draws):
        return draws.numpy() if task.median is None else task.median * draws.exp().numpy()

    torch.manual_seed(0)
    rng, y = np.random.default_rng(0), torch.from_numpy(task.load_observation(number))
    proposal, simulator = make_peer_prior(task), TimedSimulator(task.simulate)
    trainer = NPE(proposal, "nsf", **QUIET) if method == "npe" else NLE(proposal, **QUIET)
    sizes = [count // round_count] * (round_count - 1) + [DRAW_COUNT]
    start_time, x = time.process_time(), proposal.sample((count // round_count,))
    for size in sizes:
        simulated = torch.tensor(simulator(to_parameters(x), rng)).float()
        options = {"proposal": proposal} if method == "npe" else {}
        with contextlib.redirect_stdout(io.StringIO()):
            trainer.append_simulations(x, simulated, **options).train()
        proposal = trainer.build_posterior().set_default_x(y)
        x = proposal.sample((size,), show_progress_bars=False)
    seconds = time.process_time() - start_time - simulator.seconds
    return score_draws(task, number, to_parameters(x)), f"{seconds:.0f}"


def simulate_decay(x, rng):
    return rng.normal(x[..., :1] * np.exp(-x[..., 1:] * np.linspace(0, 2, 5)), 0.05)


def generate_coverage_rows(count, truths, steps):
    prior, covered = stats.lognorm([0.5, 0.5]), []
    for seed in range(truths):
        rng = np.random.default_rng([1, seed])
        truth = prior.rvs(2, random_state=rng)
        y = simulate_decay(truth, rng)
        options = {"batched": True, "steps": steps, "seed": seed, "progress": False}
        model = twistflow.focus(
            prior, simulate_decay, y, simulations=count, device="cpu", **options
        )
        low, high = np.quantile(model.posterior(y).sample(2000, seed=0), [0.05, 0.95], axis=0)
        covered.append((low < truth) & (truth < high))
        if len(covered) % 10 == 0 or len(covered) == truths:
            yield str(len(covered)), f"{np.mean(covered):.3f}"


def main():
    parser = create_parser(__doc__)
    parser.add_argument("task", choices=[*TASKS, "coverage"])
    parser.add_argument("simulations", type=int)
    parser.add_argument("--observations", nargs="+", type=int, default=PUBLISHED_NUMBERS)
    parser.add_argument("--truths", type=int, default=100)
    parser.add_argument("--steps", type=int, help="for coverage")
    parser.add_argument("--progress", action="store_true")
    parser.add_argument("--peer", choices=["npe", "nle"])
    parser.add_argument("--rounds", type=int, default=10, help="of the peer; sbibm has 10")
    options = parser.parse_args()
    if options.task == "coverage":
        rows = generate_coverage_rows(options.simulations, options.truths, options.steps)
        return print_table(["Truths", "90% coverage"], rows)
    task, count = TASKS[options.task], options.simulations
    if options.peer:
        method = f"sbi's {options.peer.upper()}, {options.rounds} rounds"
        score = partial(score_peer, method=options.peer, round_count=options.rounds)
    else:
        method, score = "`focus`", partial(score_observation, progress=options.progress)
    rows = (
        (f"`{task.name}`", f"{count:,}", method, number, *score(task, count, number))
        for number in options.observations
    )
    return record_table("focus", HEADER, rows, key_count=4)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # denormal weights make the classifier several times slower
    main()
