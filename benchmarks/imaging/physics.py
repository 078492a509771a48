"""Imaging through a known operator, beside classical methods: 50 test images, 19 draws each.

    python -m benchmarks physics {ct,polygons,mri,microscope,saturation,FILE.npz}
                                 [--steps N] [--tests N] [--picture F]

FILE.npz holds 8-bit images of 64×64, as `train` and `test`, which are scanned as in `ct`.
Models and baseline scores are cached in results/physics; delete a file to recompute it.
"""

import resource
import time
import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import twistflow
from benchmarks.common import RESULTS, create_parser, load_or_compute, print_table
from benchmarks.imaging import physics_data as data
from benchmarks.imaging.classical import run_richardson_lucy, select_setting, solve_total_variation
from benchmarks.tables import record_table
from twistflow.nn.tiles import compute_tile_slices
from twistflow.stats.ensemble import compute_coverage, compute_fair_crps, compute_spread_and_error

TEST_COUNT, DRAW_COUNT, REGION_SIZES = 50, 19, (4, 8, 16)
CENTER = slice(20, 44)
STORED_SCORES = {  # the table's heading for each
    "CRPS": "CRPS",
    "Roughness": "Roughness",
    "Coverage inside, 1×1": "Coverage of pixels",
    "Coverage of the central area above 0.5": "Of an area",
    "Coverage of the central peak": "Of a peak",
}


@dataclass
class Problem:
    """Baselines are tuned on `tuning`, from the training images. Only `scored` columns count."""

    operator: Any
    noise: Any
    training: np.ndarray
    tests: np.ndarray
    tuning: np.ndarray
    weights: tuple = ()
    groups: Any = None
    masked: bool = False
    scored: slice = field(default_factory=lambda: slice(None))

    def make_settings(self, count, seed):
        return {"mask": data.make_line_masks(count, seed)} if self.masked else {}

    def scan(self, x, seed):
        """Return the operator for images `x`, their measurement, and the y that a model takes."""
        settings, rng = self.make_settings(len(x), seed), np.random.default_rng(seed)
        operator = partial(self.operator, **{k: torch.tensor(v) for k, v in settings.items()})
        mean = operator(torch.tensor(x)).numpy()
        if self.noise == "poisson":
            y = rng.poisson(mean)
        elif self.masked:
            y = mean + settings["mask"] * (rng.normal(0, self.noise, (*mean.shape, 2)) @ [1, 1j])
        else:
            y = rng.normal(mean, self.noise)
        y = y.astype(mean.dtype)
        return operator, torch.tensor(y), {"y": y} | settings if settings else y

    def compute_misfit(self, mean, y):
        """The rms residual of the sampled entries, over the noise's sd."""
        residual = (mean - y) / (mean.sqrt() if self.noise == "poisson" else self.noise)
        residual = torch.view_as_real(residual[y != 0]) if self.masked else residual
        return float(residual.square().mean().sqrt())


def make_ct_problem(training, tests):
    weights = (0.03, 0.06, 0.12, 0.17, 0.25, 0.35, 0.5, 0.7, 1.0, 1.4, 2.0)
    return Problem(twistflow.Radon(24), 0.2, training, tests, training[:8], weights)


def make_ct():
    return make_ct_problem(data.make_phantoms(2000, 0), data.make_phantoms(TEST_COUNT, 1))


def make_polygons():
    return make_ct_problem(data.make_polygons(2000, 0), data.make_polygons(TEST_COUNT, 1))


def load_ct(path):
    with np.load(path) as stored:
        images = (stored["train"], stored["test"][:TEST_COUNT])
    return make_ct_problem(*(levels.astype(np.float32) / 255 for levels in images))


def make_mri():
    x, positions, tests = data.load_brain_slices()
    weights = (1e-4, 3e-4, 6e-4, 1.2e-3, 2.5e-3, 5e-3)
    return Problem(twistflow.KSpace(), 0.01, x, tests, x[20::12], weights, positions // 10, True)


def make_microscope():
    x, groups, whole = data.load_micrographs()
    tuning, weights = whole[None, 128:384, :256].copy(), (0.7, 1.4, 2, 2.8, 4, 5.6)
    tests, scored = whole[None], slice(256, None)
    return Problem(
        data.apply_microscope, "poisson", x, tests, tuning, weights, groups, scored=scored
    )


def make_saturation():
    x = data.make_phantoms(2000, 0)
    return Problem(data.apply_saturation, 0.01, x, data.make_phantoms(TEST_COUNT, 1), x[:0])


def create_problem(name):
    makers = (make_ct, make_polygons, make_mri, make_microscope, make_saturation)
    problems = {make.__name__.removeprefix("make_"): make for make in makers}
    return problems.get(name, partial(load_ct, name))()


def get_cache_path(name, suffix):
    return RESULTS / "physics" / f"{Path(name).stem}-{suffix}"


def load_or_train_model(name, problem, steps):
    """Return the cached model of the problem called `name`, and the CPU-seconds of its `fit`."""
    path = get_cache_path(name, f"{steps}.safetensors")

    def train_model():
        start_time, x = time.process_time(), problem.training
        options = {"operator": problem.operator, "noise": problem.noise, "groups": problem.groups}
        y = problem.make_settings(len(x), 0) or None
        path.parent.mkdir(parents=True, exist_ok=True)
        twistflow.fit(x, y, steps=steps, **options).save(path)
        return time.process_time() - start_time

    seconds = load_or_compute(path.with_suffix(".json"), train_model)
    return twistflow.load(path, operator=problem.operator), seconds


def score_baselines(problem):
    """Return each classical method's tuned setting and its RMSE."""
    poisson, results = problem.noise == "poisson", {}
    methods = {"TV": (partial(solve_total_variation, poisson=poisson), problem.weights)}
    methods |= {"Richardson-Lucy": (run_richardson_lucy, (1, 2, 3, 4, 5, 7, 10))} if poisson else {}
    for name, (method, choices) in methods.items() if problem.weights else ():
        truth, tests = torch.tensor(problem.tuning), torch.tensor(problem.tests)
        tuning = partial(method, *problem.scan(problem.tuning, 2)[:2], truth)
        best = select_setting(tuning, truth, choices)
        errors = method(*problem.scan(problem.tests, 1)[:2], tests, best) - tests
        results[name] = best, float(errors[..., problem.scored].square().mean().sqrt())
    return results


def compute_scores(problem, draws, truth):
    """The mean's error is given without the part that is due to the number of draws."""
    draws, truth = draws[..., problem.scored], truth[..., problem.scored]
    flat, inside = (draws.flatten(2), truth.flatten(1)), (truth > 0.01).float()
    spread, error = compute_spread_and_error(*flat)
    yield "RMSE of the mean", float((error - spread / (DRAW_COUNT + 1)).mean().sqrt())
    yield "CRPS", float(compute_fair_crps(*flat).mean())
    for side in (1, *REGION_SIZES):
        drawn, true, fraction = (F.avg_pool2d(one, side) for one in (draws, truth, inside))
        covered = compute_coverage(drawn.flatten(2), true.flatten(1))[fraction.flatten(1) > 0.5]
        yield f"Coverage inside, {side}×{side}", float(covered.mean())
    yield "Roughness", float(compute_mean_step(draws) / compute_mean_step(truth))
    # The central square holds no rim. Ties in an area, which is a count, are broken by rank.
    members = torch.cat([truth[:, None], draws], dim=1)[..., CENTER, CENTER]
    for name, values in (
        ("Coverage of the central area above 0.5", (members > 0.5).sum(dim=(2, 3))),
        ("Coverage of the central peak", members.amax(dim=(2, 3))),
    ):
        yield name, float(compute_coverage(values[:, 1:, None], values[:, :1]).mean())


def compute_mean_step(images):
    return images.diff(dim=-1).abs().mean() + images.diff(dim=-2).abs().mean()


def measure_seams(problem, draws, truth):
    """Where tiles overlap, over elsewhere: the draws' error, and their steps between neighbours."""
    covers = torch.zeros(2, truth.shape[-1])
    for span in compute_tile_slices(truth.shape[-1], data.PATCH):
        covers[:, span] += 1
    seam = (covers[0, :, None] * covers[1] > 1)[:, problem.scored]
    errors = (draws - truth[:, None])[0, ..., problem.scored]
    steps = (draws - draws.mean(dim=1))[0, ..., problem.scored].diff(dim=-1)
    for name, values, at in (("Error", errors, seam), ("Roughness", steps, seam[:, 1:])):
        ratio = values[:, at].square().mean() / values[:, ~at].square().mean()
        yield f"{name} at seams, over elsewhere", float(ratio.sqrt())


def save_figure(path, truth, y, classical, draws):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10.5, 5.2), layout="constrained")
    mean, errors = draws.mean(dim=0), {"cmap": "magma", "vmin": 0, "vmax": 0.06}
    title, y = ("k-space, log magnitude", y.abs().log1p()) if y.is_complex() else ("Sinogram", y)
    panels = {
        title: (y, {"aspect": "auto", "vmax": None}),
        "True image": (truth, {}),
        "Total variation": (classical, {}),
        "Posterior mean": (mean, {}),
        "One draw": (draws[0], {}),
        "Another draw": (draws[1], {}),
        "The mean's error": ((mean - truth).abs(), errors),
        "Posterior sd": (draws.std(dim=0), errors),
    }
    for axes, (title, (image, style)) in zip(
        figure.subplots(2, 4).flat, panels.items(), strict=True
    ):
        artist = axes.imshow(image, **{"cmap": "gray", "vmin": 0, "vmax": 1} | style)
        axes.set(title=title, xticks=[], yticks=[], box_aspect=1)
    figure.colorbar(artist, ax=axes, shrink=0.7)
    figure.savefig(path, dpi=90)


def record_scores(options, scores, baseline_error):
    """Store the headline `scores` of the run with `options`, beside TV's `baseline_error`."""
    error = scores["RMSE of the mean"]
    record = {
        "Problem": f"`{Path(options.problem).stem}`",
        "Steps": options.steps or "Default",
        "CPU-minutes": scores["CPU-seconds of fit"] / 60,
        "Test images": options.tests,
        "RMSE of the mean": error,
        "Over TV's": error / baseline_error,
    } | {heading: scores[name] for name, heading in STORED_SCORES.items()}
    record_table("physics", list(record), [record.values()])


def main():
    parser = create_parser(__doc__)
    parser.add_argument("problem")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--tests", type=int, default=TEST_COUNT, help="at most 50")
    parser.add_argument("--picture")
    options = parser.parse_args()
    warnings.simplefilter("ignore", twistflow.UnfamiliarObservationWarning)
    problem = create_problem(options.problem)
    problem.tests = problem.tests[: options.tests]
    model, seconds = load_or_train_model(options.problem, problem, options.steps)
    truth = torch.tensor(problem.tests)
    operator, measured, y = problem.scan(problem.tests, 1)
    start_time, posterior = time.process_time(), model.posterior(y)
    draws = torch.tensor(posterior.sample(DRAW_COUNT, seed=0))
    rate = len(truth) * DRAW_COUNT / (time.process_time() - start_time)
    misfits = [problem.compute_misfit(operator(one), measured) for one in draws.unbind(dim=1)]
    rows = [
        ("CPU-seconds of fit", seconds),
        ("Draws a CPU-second", rate),
        ("Peak GB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20),
        ("Fraction unfamiliar", float(posterior.unfamiliar.mean())),
        ("Misfit", float(np.mean(misfits))),
        *compute_scores(problem, draws, truth),
        *(measure_seams(problem, draws, truth) if truth.shape[1:] != model.x.grid else ()),
    ]
    print_table(["Measure", "Value"], rows)
    results = load_or_compute(
        get_cache_path(options.problem, f"baselines-{options.tests}.json"),
        partial(score_baselines, problem),
    )
    print_table(
        ["Baseline", "Setting", "RMSE"], ((name, *values) for name, values in results.items())
    )
    if "TV" in results:
        record_scores(options, dict(rows), results["TV"][1])
    if options.picture:
        classical = solve_total_variation(operator, measured[:1], truth[:1], results["TV"][0])
        save_figure(options.picture, truth[0], measured[0], classical[0], draws[0])


if __name__ == "__main__":
    main()
