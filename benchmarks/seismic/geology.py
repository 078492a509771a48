"""A seismic model on test pairs, and on real lines that it never saw, below the sea floor.

    python -m benchmarks geology MODEL PAIRS [LINE.npy DEPTH_STEP LATERAL_STEP]...

PAIRS is the file that the model was fitted to, with its test pairs beside it. Each LINE is cut into
disjoint crops, which are shot with the model's survey and migrated in its background. A picture of
the first test pair goes beside the model.
"""

import warnings
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

import twistflow
from benchmarks.common import create_parser
from benchmarks.tables import record_table
from twistflow.data.simulation.runner import get_test_path
from twistflow.experiments.seismic import (
    CALIBRATION_DRAW_COUNT,
    compute_calibration_scores,
    compute_reference_scores,
)
from twistflow.io.reading import read_pairs
from twistflow.seismic.pairs import create_seismic_jobs
from twistflow.seismic.problem import parse_problem
from twistflow.seismic.velocity.files import VelocityFile
from twistflow.seismic.velocity.water import is_water

HEADER = ["Velocity models", "Steps", "Test models", "RMSE of the mean, over the background's"]
HEADER += ["Over the training mean's", "Coverage", "CRPS, m/s", "Lateral roughness"]
HEADER += ["SSIM of a draw"]


def simulate_crops(model, path, spacing):
    """Each crop and its mirror image, with their gathers."""
    (survey, background), file = parse_problem(model.problem), VelocityFile(Path(path), spacing)
    width = survey.shape[1] * survey.spacing
    lefts = np.arange(0, file.shape[2] * spacing[1] - width, width)
    x = np.stack([file.resample_to_grid(survey, left) for left in lefts])
    x = np.concatenate([x, x[..., ::-1]])
    job = create_seismic_jobs(survey, None, 2, 0, 0, "cpu")[0]
    job = replace(job, survey=survey)
    return x, job.compute_gathers(x, background, np.random.default_rng(0).spawn(len(x)))


def score_case(name, model, x, y, training_mean):
    draws = model.posterior(y).sample(CALIBRATION_DRAW_COUNT, seed=0)
    scores = compute_calibration_scores(model, draws, x)
    background_error, trend_error = (
        np.sqrt(np.mean((one - x)[~is_water(x)] ** 2))
        for one in (parse_problem(model.problem)[1], training_mean)
    )
    ratio = scores["RMSE / background's"]
    return (
        name,
        model.history.steps,
        len(x),
        ratio,
        float(ratio * background_error / trend_error),
        scores["Coverage"],
        scores["CRPS [m/s]"],
        scores["Lateral roughness"],
        compute_reference_scores(draws[:, :2], x)["SSIM, draws"],
    )


def save_figure(path, model, x, y):
    from matplotlib.figure import Figure

    survey, draws = (
        parse_problem(model.problem)[0],
        model.posterior(y).sample(CALIBRATION_DRAW_COUNT, seed=0),
    )
    image, (depth, width) = y[len(y) // 2], np.array(survey.shape) * survey.spacing / 1000
    speeds, max_amplitude = {"vmin": x.min(), "vmax": x.max()}, np.quantile(np.abs(image), 0.99)
    panels = {
        "True velocity, m/s": (x, speeds),
        "One draw": (draws[0], speeds),
        "Another draw": (draws[1], speeds),
        "Migrated image": (image, {"cmap": "gray", "vmin": -max_amplitude, "vmax": max_amplitude}),
        "Posterior mean": (draws.mean(axis=0), speeds),
        "Posterior sd": (draws.std(axis=0), {"cmap": "magma", "vmax": 600}),
    }
    figure = Figure(figsize=(10.5, 4), layout="constrained")
    grid = figure.subplots(2, 3, sharex=True, sharey=True)
    for axes, (title, (values, style)) in zip(grid.flat, panels.items(), strict=True):
        artist = axes.imshow(values, extent=(0, width, depth, 0), **style)
        axes.set(title=title, xlabel="km", ylabel="km")
        axes.label_outer()
        if axes in grid[:, -1]:
            figure.colorbar(artist, ax=axes, shrink=0.8)
    figure.savefig(path, dpi=100)


def main(path, pairs, *lines):
    warnings.simplefilter("ignore", twistflow.UnfamiliarObservationWarning)
    model, test = twistflow.load(path), read_pairs([get_test_path(Path(pairs))])
    with h5py.File(pairs) as stored:
        x = stored["x"][:]
        groups = stored["groups"][:] if "groups" in stored else np.ones(len(x))
    # The user's own crops come first in the file, and are half of those that train.
    training = x[groups > 0]
    training_mean = training[: len(training) // 2].mean(axis=0)
    cases = {f"`{Path(pairs).stem}`": (test.x[:], test.y[:])}
    for line, *spacing in zip(lines[::3], lines[1::3], lines[2::3], strict=True):
        name = f"`{Path(line).stem}`, by the model of `{Path(pairs).stem}`"
        cases[name] = simulate_crops(model, line, tuple(map(float, spacing)))
    rows = (score_case(name, model, *case, training_mean) for name, case in cases.items())
    record_table("geology", HEADER, rows)
    save_figure(Path(path).with_suffix(".png"), model, test.x[0], test.y[0])


if __name__ == "__main__":
    parser = create_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("pairs")
    parser.add_argument("lines", nargs="*")
    options = parser.parse_args()
    main(options.model, options.pairs, *options.lines)
