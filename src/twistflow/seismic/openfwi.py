"""Pairs from OpenFWI's published files: velocities (N, 1, 70, 70) and shots (N, 5, 1000, 70).

The models have no common water layer, so no single background cancels their direct waves. Each pair
gets its own, from the velocity of its direct waves. y is the RTM image and that background.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from twistflow.arrays import Array, make_slices, to_real_array
from twistflow.data.simulation.runner import get_file_identity
from twistflow.data.simulation.workers import choose_worker_device
from twistflow.devices import CPU
from twistflow.errors import InputError, require_count
from twistflow.io.array_files.container import open_container
from twistflow.io.images.batches import get_natural_sort_key
from twistflow.io.pairs_file import Description
from twistflow.reporter import Reporter
from twistflow.seismic.geometry import Geometry
from twistflow.seismic.modeling.green import compute_transfer_function
from twistflow.seismic.modeling.migration import ShotMigration, apply_taper, balance_gathers
from twistflow.seismic.modeling.resampling import build_resampling_matrix
from twistflow.seismic.modeling.solver import WaveSolver
from twistflow.seismic.problem import parse_problem, serialize_problem
from twistflow.seismic.survey import DT, Survey, compute_ricker
from twistflow.seismic.velocity.prior import smooth_model

PROBLEM_NAME = "openfwi"
SPACING, SAMPLE_INTERVAL, FREQUENCY = 10.0, 0.001, 15.0
CANDIDATE_PEAK_TIMES = SAMPLE_INTERVAL * np.arange(70, 77)  # of the wavelet
CANDIDATE_VELOCITIES = np.geomspace(1000, 7000, 1000)
DIRECT_OFFSETS = np.arange(2, 7)  # in cells: outside the near field, and ahead of most reflections
PART_SIZE = 50
VERIFIED_PAIR_COUNT = 2  # of each file
MAX_RECORD_ERROR = 0.2


class FilePair(NamedTuple):
    velocities: Path
    shots: Path


class Imager:
    """Maps one pair's shots (sources, samples at 1 ms, receivers) to y (2, depth, lateral)."""

    def __init__(self, survey: Survey, mean_model: Array, device: torch.device) -> None:
        self.survey, self.mean_model, self.solver = survey, mean_model, WaveSolver(survey, device)
        times = SAMPLE_INTERVAL * np.arange(round(survey.duration / SAMPLE_INTERVAL))
        self.shots_shape = survey.source_count, len(times), survey.shape[1]
        self._to_samples = build_resampling_matrix(times, DT, survey.sample_count)
        self._source_columns = np.rint(survey.layout.sources[:, 1] / SPACING).astype(int)

    def to_records(self, shots: Array) -> Array:
        """Return `shots` as (sources, receivers, samples), as `WaveSolver` models them."""
        return shots.swapaxes(1, 2) @ self._to_samples

    def __call__(self, shots: Array) -> Array:
        survey, solver, records = self.survey, self.solver, self.to_records(shots)
        height, width = survey.shape
        velocities = list(map(self._estimate_velocity, records, self._source_columns))
        surface = np.interp(np.arange(width), self._source_columns, velocities)
        surface = surface.clip(max=survey.max_velocity)
        decay = np.exp(-2 * np.arange(height)[:, None] / height)
        scaled_mean = self.mean_model * (surface / self.mean_model[0]) ** decay
        background = solver.to_tensor(scaled_mean.clip(max=survey.max_velocity))
        unlayered = solver.to_tensor(surface).repeat(1, height, 1)
        image = torch.zeros_like(background)
        for shot, record in enumerate(solver.to_tensor(records)):
            reflections = apply_taper(survey, record - solver.record(unlayered, shot))
            image += ShotMigration(solver, background, shot).adjoint(reflections)[0, 0]
        return np.stack([balance_gathers(survey, image, background), background.cpu().numpy()])

    def _estimate_velocity(self, record: Array, source_column: int) -> float:
        """Return the homogeneous velocity whose direct wave best fits `record`."""
        misfits = np.zeros(len(CANDIDATE_VELOCITIES))
        for columns in (source_column - DIRECT_OFFSETS, source_column + DIRECT_OFFSETS):
            is_inside = (columns >= 0) & (columns < len(record))
            traces = record[columns[is_inside], : self._direct_waves.shape[-1]]
            misfits += ((self._direct_waves[:, is_inside] - traces) ** 2).sum(axis=(1, 2))
        return float(CANDIDATE_VELOCITIES[misfits.argmin()])

    @cached_property
    def _direct_waves(self) -> Array:
        """The analytic traces (velocities, offsets, early samples), up to half of Nyquist."""
        length = 512
        frequencies = np.fft.rfftfreq(length, DT)[: length // 4]
        travel_times = SPACING * DIRECT_OFFSETS / CANDIDATE_VELOCITIES[:, None]
        spectra = compute_transfer_function(travel_times, frequencies, SPACING)
        spectra *= np.fft.rfft(self.survey.signature, length)[: len(frequencies)]
        return np.fft.irfft(spectra, length)[..., : round(1.8 / FREQUENCY / DT)]


@dataclass(frozen=True)
class OpenFwiJob:
    """Migrates each of `parts`: consecutive rows of one pair of files."""

    survey: Survey
    mean_model: Array
    parts: list[tuple[FilePair, slice]]
    device: str | None

    @property
    def part_count(self) -> int:
        return len(self.parts)

    @property
    def description(self) -> Description:
        labels = {"x_names": ["velocity"], "x_units": ["m/s"]}
        labels |= {"y_names": ["RTM", "background"], "y_units": ["", "m/s"]}
        problem = serialize_problem(self.survey, self.mean_model) | {"name": PROBLEM_NAME}
        return Description(labels, problem)

    def get_identity(self) -> Any:
        return [
            [*map(get_file_identity, files), rows.start, rows.stop] for files, rows in self.parts
        ]

    def make_part(self, part: int) -> dict[str, Array]:
        files, rows = self.parts[part]
        imager = Imager(self.survey, self.mean_model, choose_worker_device(self.device))
        y = np.stack(list(map(imager, _read_rows(files.shots, rows))))
        return {"x": _read_rows(files.velocities, rows)[:, 0], "y": y}


def create_openfwi_jobs(
    paths: list[Path], test_count: int, device: str | None
) -> tuple[OpenFwiJob, OpenFwiJob | None]:
    """Return the jobs for the pairs to fit and for the last `test_count`, after checking each file.

    At most a fifth of the pairs are test pairs.
    """
    all_files = find_files(paths)
    survey = _read_survey(all_files)
    total_count = sum(_open_array(files.velocities).shape[0] for files in all_files)
    test_count = min(require_count("--test", test_count, minimum=0), total_count // 5)
    fit_count = remaining_count = total_count - test_count
    fit_parts, test_parts = [], []
    total, minimum, maximum = np.zeros(survey.shape), math.inf, -math.inf
    for files in all_files:
        models = _read_rows(files.velocities, slice(None))[:, 0]
        split = min(remaining_count, len(models))
        remaining_count -= split
        minimum, maximum = min(minimum, float(models.min())), max(maximum, float(models.max()))
        total += models[:split].sum(axis=0, dtype=float)
        fit_parts += [(files, rows) for rows in make_slices(split, PART_SIZE)]
        for rows in make_slices(len(models) - split, PART_SIZE):
            test_parts.append((files, slice(split + rows.start, split + rows.stop)))
    survey = survey.with_velocity_range(minimum, maximum, water_depth=0.0)
    mean_model = smooth_model(total / fit_count)
    job = OpenFwiJob(_select_wavelet(survey, mean_model, all_files), mean_model, fit_parts, device)
    return job, replace(job, parts=test_parts) if test_parts else None


def find_files(paths: list[Path]) -> list[FilePair]:
    """Return the two `paths`, or in directories model*.npy with data*.npy and vel* with seis*."""
    if len(paths) == 2 and not any(path.is_dir() for path in paths):
        return [FilePair(paths[0].absolute(), paths[1].absolute())]
    all_files = []
    for directory in paths:
        arrays = sorted(directory.absolute().rglob("*.npy"), key=get_natural_sort_key)
        model_paths = [path for path in arrays if re.match(r"(model|vel)\d", path.name)]
        if not model_paths:
            raise InputError(
                f"{directory} is not a directory with files such as model1.npy or vel2_1_0.npy. "
                "Give such directories, or one file of velocities and then its shots."
            )
        for path in model_paths:
            name = re.sub("^vel", "seis", re.sub("^model", "data", path.name))
            candidates = path.with_name(name), path.parent.with_name("data") / name
            if not (shots := next(filter(Path.exists, candidates), None)):
                raise InputError(f"{path} has no {name}, beside it or in ../data.")
            all_files.append(FilePair(path, shots))
    return all_files


def migrate_shot_file(
    problem: Mapping[str, Any], device: torch.device, path: Path, scale: float, reporter: Reporter
) -> Array:
    """Return y (n, 2, depth, lateral) for the n pairs' shots in `path`, multiplied by `scale`."""
    imager, shape = Imager(*parse_problem(problem), device), _open_array(path).shape
    if shape[1:] != imager.shots_shape or not shape[0]:
        raise InputError(
            f"{path} has shape {shape}, but the model takes a stack of shots that are each "
            f"{imager.shots_shape}."
        )
    indices = reporter.track_progress("Migrating", range(shape[0]), lambda i: (i + 1) / shape[0])
    return np.stack([imager(scale * _read_rows(path, slice(i, i + 1))[0]) for i in indices])


def _open_array(path: Path) -> Any:
    if path.suffix.lower() != ".npy":
        raise InputError(f"OpenFWI's files end in .npy, and {path} does not.")
    return open_container(path).get_array("", allow_only_array=True)


def _read_rows(path: Path, rows: slice) -> Array:
    values = to_real_array(_open_array(path)[rows], str(path)).astype(np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"{path} holds NaN or infinity.")
    return values


def _read_survey(all_files: list[FilePair]) -> Survey:
    """Return OpenFWI's survey at the size of the arrays, which must be equal in all files."""
    sizes = set()
    for velocities, shots in all_files:
        x, y = _open_array(velocities).shape, _open_array(shots).shape
        if len(x) != 4 or len(y) != 4 or x[1] != 1 or (x[0], x[3]) != (y[0], y[3]) or not x[0]:
            raise InputError(
                f"{velocities} has shape {x}, and {shots} has {y}. OpenFWI's 2-D files are "
                "velocities (N, 1, 70, 70), and then shots (N, 5, 1000, 70)."
            )
        sizes.add((*x[2:], *y[1:3]))
        if len(sizes) > 1:
            raise InputError(f"The grids or surveys of {all_files[0][0]} and {velocities} differ.")
    height, width, source_count, sample_count = sizes.pop()
    receivers = SPACING * np.column_stack([np.ones(width), np.arange(width)])
    sources = receivers[np.linspace(0, width - 1, source_count).round().astype(int)]
    return Survey(
        (height, width),
        SPACING,
        FREQUENCY,
        source_count=source_count,
        duration=sample_count * SAMPLE_INTERVAL,
        snr=math.inf,
        geometry=Geometry(sources, (receivers,) * source_count),
    )


def _select_wavelet(survey: Survey, mean_model: Array, all_files: list[FilePair]) -> Survey:
    """Return `survey` with the Ricker wavelet that reproduces the first shots of every file."""
    times, shot = survey.times[: round(3 / FREQUENCY / DT)], survey.source_count // 2
    # OpenFWI's source has the opposite sign to Deepwave's.
    wavelets = [-compute_ricker(FREQUENCY, times - peak) for peak in CANDIDATE_PEAK_TIMES]
    imagers = [Imager(replace(survey, wavelet=tuple(w)), mean_model, CPU) for w in wavelets]
    for files in all_files:
        models, all_shots = (_read_rows(path, slice(VERIFIED_PAIR_COUNT)) for path in files)
        recorded = np.stack([imagers[0].to_records(shots)[shot] for shots in all_shots])
        errors = []
        for imager in imagers:
            modelled = imager.solver.record(imager.solver.to_tensor(models[:, 0]), shot).numpy()
            errors.append(np.linalg.norm(modelled - recorded) / np.linalg.norm(modelled))
        if min(errors) > MAX_RECORD_ERROR:
            raise InputError(
                f"The first shots of {files.shots} are {min(errors):.0%} off those through "
                f"{files.velocities}. They must be OpenFWI's own, unscaled: 10 m cells, 1 ms "
                "samples, and a 15 Hz Ricker wavelet."
            )
        imagers = [imagers[int(np.argmin(errors))]]
    return imagers[0].survey
