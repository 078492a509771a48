"""`migrate` on recorded shots, against the training pairs' images."""

from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import segyio
import torch
from conftest import exact_wavelets, unfamiliar_allowed
from scipy.signal import hilbert
from segy_helpers import write_segy, write_shots

import twistflow
from twistflow.cli import main
from twistflow.io.reading import read_pairs
from twistflow.seismic.formats.segy_volume import SegyVolume
from twistflow.seismic.geometry import Geometry
from twistflow.seismic.modeling.migration import apply_taper
from twistflow.seismic.modeling.solver import WaveSolver
from twistflow.seismic.problem import parse_problem
from twistflow.seismic.survey import Survey
from twistflow.seismic.velocity.geology import Geology
from twistflow.seismic.velocity.prior import smooth_model
from twistflow.seismic.velocity.water import Sea, is_water

CPU = torch.device("cpu")
FIELD = segyio.TraceField
SMALL = "--preset quick --shape 24 40 --sources 2 --duration 1"
SHARED = Path(__file__).parents[3] / "shared" / "data" / "seismic"
STREAMER = (
    "--preset quick --duration 1 --shape 64 44 --free-surface --snr inf --water-depth 128 128"
)


def make_coordinate_headers(points, x=FIELD.CDP_X, y=FIELD.CDP_Y):
    return [{x: round(item.real), y: round(item.imag)} for item in np.ravel(points)]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("seismic")
    with exact_wavelets():
        main(
            f"simulate seismic {SMALL} -n 30 --test 4 --snr inf -q -o {directory}/pairs.h5".split()
        )
    main(
        f"fit {directory}/pairs.h5 -o {directory}/model.safetensors --steps 4 --width 8 -q".split()
    )
    return directory


def record_shots(study, dead=()):
    """Writes the first test model's shots, and returns its image by the training route."""
    survey, _ = parse_problem(twistflow.load(study / "model.safetensors").problem)
    with h5py.File(study / "pairs.test.h5") as test:
        write_shots("shots.sgy", survey, test["x"][0], np.random.default_rng(0), dead)
        return test["y"][0]


@pytest.mark.parametrize(("dead", "tolerance"), [((), 0.01), ((3, 55), 0.05)])
def test_recorded_shots_migrate_to_the_training_image(run, study, dead, tolerance):
    expected = record_shots(study, dead)
    result = run(f"migrate {study}/model.safetensors shots.sgy --receiver-byte 181 -o image.npy")
    assert np.linalg.norm(np.load("image.npy") - expected) < tolerance * np.linalg.norm(expected)
    assert ("2 dead or missing" in result.err) == bool(dead)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--origin 60", "does not match"),
        ("--scale -3", "give --scale 1"),
        ("--source-byte 74", "byte 74"),
    ],
)
def test_shots_that_do_not_match_are_refused(run, study, options, message):
    record_shots(study)
    line = f"migrate {study}/model.safetensors shots.sgy --receiver-byte 181 {options} -o image.npy"
    assert message in run(line, fails=True).err.replace("--scale 0.99", "--scale 1")


def test_draws_are_written_as_segy_and_checked_against_shots(run, study):
    with h5py.File(study / "pairs.test.h5") as test:
        np.save("image.npy", test["y"][0])
    for output in ("draws.sgy", "draws.npy"):
        run(f"sample {study}/model.safetensors image.npy -n 5 --seed 0 -o {output}")
    draws = np.load("draws.npy")
    assert np.array_equal(SegyVolume(Path("draws.sgy"))[:], draws)
    assert SegyVolume(Path("draws.sd.sgy"))[:][0] == pytest.approx(
        draws.std(axis=0, ddof=1), abs=0.01
    )
    run(f"sample {study}/model.safetensors image.npy -n 100 --seed 0 -o many.npy")
    assert np.load("many.npy")[:, 0].mean() == pytest.approx(1500, abs=100)
    assert (
        "shot_coverage_90"
        in run(f"check {study}/model.safetensors {study}/pairs.test.h5 --json -o report.html").out
    )
    assert "Shot records" in Path("report.html").read_text(encoding="utf-8")


def test_a_wide_line_is_imaged_in_windows(run, study):
    survey, _ = parse_problem(twistflow.load(study / "model.safetensors").problem)
    line = Geology((24, 80), 0).generate_model("test", 0)
    write_shots(
        "shots.sgy", replace(survey, shape=(24, 80), source_count=4), line, np.random.default_rng(0)
    )
    migrate = f"migrate {study}/model.safetensors shots.sgy --receiver-byte 181"
    assert ".npz for its 3 windows" in run(f"{migrate} -o image.npy", fails=True).err
    run(f"{migrate} -o image.npz")
    run(f"{migrate} --origin 500 -o middle.npy")
    assert np.array_equal(np.load("image.npz")["y"][1], np.load("middle.npy"))
    run(f"sample {study}/model.safetensors image.npz -n 60 --seed 0 -o line.sgy")
    draws = SegyVolume(Path("line.sgy"))[:]
    with unfamiliar_allowed():
        model = twistflow.load(study / "model.safetensors")
        sds = model.posterior(np.load("image.npz")["y"]).sample(60, seed=1).std(axis=1)
    assert draws.shape == (60, 24, 80)
    assert draws[:, 12:, 25:35].std(axis=0).mean() == pytest.approx(sds[:2, 12:].mean(), rel=0.15)


def test_starting_models_and_logs_are_channels_of_y(run):
    line = Geology((24, 130), 0).generate_model("test", 0)
    np.save("line.npy", line)
    np.save("start.npy", np.where(is_water(line), line, smooth_model(line, 3)))
    options = "--models line.npy --background start.npy --wells 250 --offsets 1"
    with exact_wavelets():
        run(f"simulate seismic {SMALL} {options} -n 6 --test 1 --snr inf -o pairs.h5")
    test = read_pairs([Path("pairs.test.h5")])
    x, y, survey = test.x[0], test.y[0], parse_problem(test.description.problem)[0]
    assert test.description.labels["y_names"] == ("RTM", "background", "well logs")
    assert np.array_equal(y[1], np.load("start.npy")[:, 90:])
    assert y[2, y[2] > 0] == pytest.approx(x[y[2, :, 10] > 0, 10], rel=0.15)

    write_shots("shots.sgy", survey, x, np.random.default_rng(0))
    np.save("own.npy", y[1])
    Path("logs.csv").write_text("depth,well\n95,2000\n105,2200\n125,\n150,2500\n")
    migrate = "migrate pairs.h5 shots.sgy --receiver-byte 181 -o y.npy --logs logs.csv"
    assert "needs --background" in run(migrate, fails=True).err
    run(f"{migrate} --background own.npy")
    image, start, logs = np.load("y.npy")
    assert np.linalg.norm(image - y[0]) < 0.02 * np.linalg.norm(y[0])
    assert np.array_equal(start, y[1])
    assert (logs[4:7, 10].tolist(), logs.sum()) == ([2100, 0, 2500], 4600)


def write_streamer_shots(path, velocity, phase=0.0, gains=(1, 1, 1, 1)):
    """Four uneven shots along a line that runs north-west, modelled with a fine time step."""
    sources = np.array([[9, 520.3], [9, 644.1], [9, 903.0], [9, 1061.7]])
    spreads = tuple(
        np.column_stack([np.full(21, 14), x - 520 + 22.3 * np.arange(21)]) for _, x in sources
    )
    survey = Survey(
        (64, 44), 25.0, 7.5, source_count=4, duration=1.4, geometry=Geometry(sources, spreads)
    )
    solver = WaveSolver(replace(survey, free_surface=True), CPU, refinement=3)
    records = [
        gain * solver.record(solver.to_tensor(velocity)[None], i)[0] for i, gain in enumerate(gains)
    ]
    traces = (
        hilbert(apply_taper(solver.survey, torch.cat(records)).numpy(), 1400) * np.exp(1j * phase)
    ).real
    heading = (-0.6 + 0.8j) * 100
    headers = [
        make_coordinate_headers(source[1] * heading + 5e7 + 6e8j, FIELD.SourceX, FIELD.SourceY)[0]
        | make_coordinate_headers(receiver[1] * heading + 5e7 + 6e8j, FIELD.GroupX, FIELD.GroupY)[0]
        | {FIELD.SourceGroupScalar: -100, FIELD.SourceDepth: 9, FIELD.ReceiverGroupElevation: -14}
        for source, spread in zip(sources, spreads, strict=True)
        for receiver in spread
    ]
    write_segy(path, traces[::-1, :350], headers[::-1])


@pytest.fixture(scope="module")
def streamer(tmp_path_factory):
    directory, velocity = (
        tmp_path_factory.mktemp("streamer"),
        Geology((64, 44), 0, Sea((0.08, 0.08))).generate_model("generated-test", 0),
    )
    write_streamer_shots(directory / "shots.sgy", velocity)
    options = f"{STREAMER} --geometry {directory}/shots.sgy --origin 6e6"
    with exact_wavelets():
        main(f"simulate seismic {options} -n 20 --test 1 -q -o {directory}/pairs.h5".split())
    fit_options = "--steps 0 --width 8 --method conditional -q"
    main(f"fit {directory}/pairs.h5 -o {directory}/m.safetensors {fit_options}".split())
    with h5py.File(directory / "pairs.test.h5") as test:
        return directory / "m.safetensors", velocity, test["y"][0]


@pytest.mark.parametrize(("degrees", "tolerance"), [(0, 0.02), (20, 0.04)])
def test_a_streamer_migrates_to_the_training_image(run, streamer, degrees, tolerance):
    model, velocity, expected = streamer
    write_streamer_shots("shots.sgy", velocity, np.radians(degrees))
    output = " ".join(run(f"migrate {model} shots.sgy -o image.npy").err.split())
    assert "4 shots at 520.3 to 1,061.7 m, 9 m deep, with 21 receivers each, 14 m deep" in output
    assert ("corrected" in output) == bool(degrees)
    assert np.linalg.norm(np.load("image.npy") - expected) < tolerance * np.linalg.norm(expected)


def test_draws_lie_along_the_surveys_line(run, streamer):
    np.save("image.npy", streamer[2])
    run(f"sample {streamer[0]} image.npy -n 2 --steps 2 -o d.sgy")
    points = SegyVolume(Path("d.mean.sgy")).read_coordinates(FIELD.CDP_X)
    assert points[[0, 40]] == pytest.approx(np.array([[5e5, 6e6], [5e5 - 600, 6e6 + 800]]), abs=0.1)


@pytest.mark.parametrize(
    ("gain", "fault"), [(-1, "its direct wave is -"), (0, "over 25% of its traces")]
)
def test_a_bad_shot_is_flagged(run, streamer, gain, fault):
    model, velocity, _ = streamer
    write_streamer_shots("shots.sgy", velocity, gains=(1, 1, gain, 1))
    line, flag = f"migrate {model} shots.sgy -o image.npy", f"shot 3, at 903 m: {fault}"
    assert flag in run(line, fails=True).err
    assert flag in run(f"{line} --leave-out").err


def test_a_forgotten_free_surface_is_reported_before_simulating(run, streamer):
    options = f"--preset quick --geometry {streamer[0].parent}/shots.sgy -n 1 --test 0"
    output = run(f"simulate seismic {options} -o pairs.h5").err
    assert "free surface" in output.partition("Warning")[2].replace("-", " ")
    with h5py.File("pairs.h5") as pairs:
        assert pairs["x"].shape == (1, 64, 44)
