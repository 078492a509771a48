"""`fit`, `focus`, or sbi's NPE or NLE, against Stan's reference draws on published data.

    python -m benchmarks posteriordb --database DIR [NAME ...] [--focus | --peer npe|nle]

DIR is the directory of a posteriordb checkout (github.com/stan-dev/posteriordb) that holds data/
and reference_posteriors/. Width is the ratio of the 68% intervals, and shift is the median's, in
halves of the reference's interval. Each is that of the worst variable.
"""

import json
import time
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import twistflow
from benchmarks.common import TimedSimulator, create_parser
from benchmarks.contenders.cases import Case
from benchmarks.problems.posteriordb import MODELS
from benchmarks.problems.problem import compute_center_and_sd
from benchmarks.tables import record_table

MIN_WIDTH, MAX_WIDTH, MAX_SHIFT = 0.8, 1.25, 0.35
DRAW_COUNT, MCMC_DRAW_COUNT = 4000, 1000
HEADER = ["Model", "Simulations", "Width", "Shift", "CPU-seconds"]


def read_zipped_json(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(path.stem))


def get_paths(database, name):
    """Return the paths of the data and of the reference draws of model `name`."""
    posterior_name = MODELS[name][1]
    return (
        database / "data" / "data" / f"{posterior_name.partition('-')[0]}.json.zip",
        database / "reference_posteriors" / "draws" / "draws" / f"{posterior_name}.json.zip",
    )


def load_model(database, name):
    """Return the model, and the reference draws within its prior's bounds, as (draw, variable)."""
    data, chains = map(read_zipped_json, get_paths(database, name))
    model = MODELS[name][0]({key: np.array(value, float) for key, value in data.items()})
    draws = np.concatenate(
        [np.transpose([chain[key] for key in model.variables]) for chain in chains]
    )
    return model, draws[np.isfinite(model.prior.log_prob(draws))]


def compare_draws(draws, reference):
    """Return the width and the shift of the worst variable."""
    centre, sd = compute_center_and_sd(draws.T, robust=True)
    exact_centre, exact_sd = compute_center_and_sd(reference.T, robust=True)
    widths, shifts = sd / exact_sd, np.abs(centre - exact_centre) / exact_sd
    return float(widths[np.abs(np.log(widths)).argmax()]), float(shifts.max())


def simulate_pairs(model, options):
    rng = np.random.default_rng(options.seed)
    x = model.prior.sample(options.pairs, rng)
    return x, model.simulate(x, rng)


def train_twistflow(model, options):
    """Return a function that draws from the posterior of the published data."""
    y_axes = "sv"[: np.ndim(model.observation)] if model.kind == "trials" else None
    settings = {
        "bounds": tuple(model.prior.bounds.tolist()),
        "config": twistflow.Config(y_axes=y_axes),
        "seed": options.seed,
        "steps": options.steps,
        "device": "cpu",
        "progress": False,
    }
    if options.focus:
        sampler = SimpleNamespace(
            rvs=lambda size, random_state: model.prior.sample(size, random_state)
        )
        settings |= {"simulations": options.pairs, "batched": True}
        fitted = twistflow.focus(sampler, model.simulate, model.observation, **settings)
    else:
        fitted = twistflow.fit(*simulate_pairs(model, options), **settings)
    return lambda: fitted.posterior(model.observation).sample(DRAW_COUNT, seed=0)


def train_peer(model, options):
    """Return a function that draws from the posterior of the published data."""
    from benchmarks.contenders.sbi_peer import Sbi, SbiLikelihood

    x, y = simulate_pairs(model, options)
    shape = (len(model.observation), -1) if model.kind == "trials" else (-1,)
    observation = np.float32(model.observation).reshape(shape)
    y = np.float32(y).reshape(len(y), *shape)
    bounds = model.prior.bounds
    case = Case(np.float32(x), y, bounds, observation[None], model.kind, model.log_offset)
    if options.peer == "npe":
        peer, count = Sbi("nsf", case, options.seed, options.max_seconds), DRAW_COUNT
    else:
        peer = SbiLikelihood(model.prior, case, options.seed, options.max_seconds)
        count = MCMC_DRAW_COUNT
    return lambda: peer.sample(observation, count)


def score_model(name, options):
    model, reference = load_model(options.database, name)
    model = replace(model, simulate=TimedSimulator(model.simulate))
    start = time.process_time()
    sample = (train_peer if options.peer else train_twistflow)(model, options)
    end = time.process_time()
    with warnings.catch_warnings(record=True, action="always") as caught:
        draws = sample()
    sampling_seconds = time.process_time() - end
    width, shift = compare_draws(draws, reference)
    return (
        f"`{name}`",
        f"{options.pairs:,}",
        f"{width:.2f}",
        f"{shift:.2f}",
        f"{end - start - model.simulate.seconds:.0f}",
        "yes" if caught else "no",
        "pass" if MIN_WIDTH <= width <= MAX_WIDTH and shift <= MAX_SHIFT else "fail",
        f"sampled in {sampling_seconds:.3g} CPU-seconds",
    )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", choices=list(MODELS))
    parser.add_argument("--database", type=Path, required=True, metavar="DIR")
    parser.add_argument("--pairs", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0, help="of the pairs and the fit")
    parser.add_argument("--steps", type=int, help="a fixed number of twistflow's training steps")
    parser.add_argument("--focus", action="store_true", help="with the prior as a sampler alone")
    parser.add_argument("--peer", choices=["npe", "nle"], help="run sbi in place of twistflow")
    parser.add_argument(
        "--max-seconds", type=float, default=120, help="CPU time after which a peer starts no epoch"
    )
    options = parser.parse_args()
    names = options.names or list(MODELS)
    for path in (path for name in names for path in get_paths(options.database, name)):
        if not path.exists():
            parser.error(f"{path} is missing: --database must hold data/ and reference_posteriors/")
    if options.peer:
        from benchmarks.contenders import sbi_peer  # noqa: F401  (so that its import is not timed as training)
    rows = (score_model(name, options) for name in names)
    store = options.seed == 0 and options.steps is None
    if options.peer:
        peer = f"{options.peer.upper()}, {options.max_seconds:.0f} s"
        header = [HEADER[0], "Peer and time limit", *HEADER[1:4]]
        rows = ((model, peer, *cells) for model, *cells in rows)
        record_table("posteriordb-peers", header, rows, key_count=3, store=store)
    elif options.focus:
        record_table("posteriordb-focus", [*HEADER, "Warns"], rows, key_count=2, store=store)
    else:
        record_table("posteriordb", HEADER, rows, key_count=2, store=store)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main()
