"""The job of `simulate seismic`: velocity models, and the migrated shots through them."""

import cmath
import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from twistflow.arrays import Array
from twistflow.data.simulation.workers import choose_worker_device
from twistflow.errors import require_count
from twistflow.io.pairs_file import Description
from twistflow.seismic import channels
from twistflow.seismic.modeling.migration import ShotMigration, balance_gathers
from twistflow.seismic.modeling.solver import WaveSolver, apply_gain
from twistflow.seismic.problem import serialize_problem
from twistflow.seismic.survey import Survey
from twistflow.seismic.velocity.crops import CropSampler
from twistflow.seismic.velocity.files import VelocityFile
from twistflow.seismic.velocity.prior import ModelId, VelocityPrior
from twistflow.seismic.velocity.water import Sea, count_water_rows

# The part size is in the layout of an interrupted run's files, so it is not a chunk size.
MAX_PART_CELLS, MAX_PART_SIZE = 2**21, 32
VELOCITY_BIN = 500.0  # m/s; models whose maxima are in one bin share a time step
# The sds of each pair's errors in the wavelet's phase, its log amplitude, and the SNR in dB.
PHASE_ERROR, GAIN_ERROR, SNR_ERROR = math.radians(20), 0.15, 3.0


@dataclass(frozen=True)
class SeismicJob:
    """Makes a pair for each of `model_ids`, with its own wavelet error and noise level."""

    survey: Survey
    background: Array
    prior: VelocityPrior
    model_ids: list[ModelId]
    seed: int
    device: str | None

    @property
    def part_size(self) -> int:
        return min(max(MAX_PART_CELLS // self.background.size, 1), MAX_PART_SIZE)

    @property
    def part_count(self) -> int:
        return math.ceil(len(self.model_ids) / self.part_size)

    @property
    def description(self) -> Description:
        problem = serialize_problem(self.survey, self.background)
        problem["own_backgrounds"] = self.prior.has_backgrounds
        return Description(channels.build_labels(self.survey, self.prior.has_backgrounds), problem)

    def get_identity(self) -> Any:
        return [self.prior.get_identity(), self.model_ids, self.seed]

    def make_part(self, part: int) -> dict[str, Array]:
        model_ids = self.model_ids[part * self.part_size : (part + 1) * self.part_size]
        layers = np.stack(list(map(self.prior.load_layers, model_ids)))
        rngs = [
            np.random.default_rng([self.seed, zlib.crc32(region.encode()), number])
            for region, number in model_ids
        ]
        x, y = layers[:, 0], []
        if not self.prior.has_backgrounds:
            shared_gathers = self.compute_gathers(x, self.background, rngs)
        for index, rng in enumerate(rngs):
            if self.prior.has_backgrounds:
                background = layers[index, 1]
                gathers = self.compute_gathers(x[[index]], background, [rng])[0]
            else:
                background, gathers = None, shared_gathers[index]
            logs = channels.simulate_logs(self.survey, x[index], rng)
            y.append(channels.stack_channels(gathers, background, logs))
        pairs = {"x": x, "y": np.stack(y)}
        if self.prior.crops:
            pairs["groups"] = np.array(list(map(self.prior.get_group, model_ids)))
        return pairs

    def compute_gathers(
        self, x: Array, background: Array, rngs: list[np.random.Generator]
    ) -> Array:
        """Return the gathers (n, offsets, depth, lateral) of models x (n, depth, lateral).

        All models share each shot's solve in `background`. `rngs` has one generator for each.
        """
        device = choose_worker_device(self.device)
        solver = WaveSolver(replace(self.survey, max_velocity=float(background.max())), device)
        bins = np.ceil(x.max(axis=(1, 2)) / VELOCITY_BIN) * VELOCITY_BIN
        bin_solvers = {
            velocity: WaveSolver(replace(self.survey, max_velocity=velocity), device)
            for velocity in np.unique(bins).tolist()
        }
        models, background_model = solver.to_tensor(x), solver.to_tensor(background)
        errors = list(map(_sample_acquisition_errors, rngs))
        gathers = models.new_zeros(len(x), self.survey.offset_count, *self.survey.shape)
        for shot in range(self.survey.source_count):
            migration = ShotMigration(solver, background_model, shot)
            records = models.new_empty(len(x), *migration.predicted.shape[1:])
            for velocity, bin_solver in bin_solvers.items():
                indices = np.flatnonzero(bins == velocity).tolist()
                records[indices] = bin_solver.record(models[indices], shot)
            for record, (gain, noise_factor), rng in zip(records, errors, rngs, strict=True):
                noise = noise_factor * solver.sample_noise(record, rng)
                record.copy_(apply_gain(record, gain) + noise)
            gathers += migration.migrate(records)
        return balance_gathers(self.survey, gathers, background_model)


def _sample_acquisition_errors(rng: np.random.Generator) -> tuple[complex, float]:
    """Return the complex gain of one pair's wavelet, and the factor on its noise."""
    error_scale = rng.random() ** 2 * 1.5  # often near 0, for surveys whose wavelet is known well
    gain = cmath.exp(error_scale * complex(*rng.normal(0, [GAIN_ERROR, PHASE_ERROR])))
    return gain, 10 ** (rng.normal(0, SNR_ERROR) / 20)


def create_seismic_jobs(
    survey: Survey,
    file: VelocityFile | None,
    count: int | None,
    test_count: int,
    seed: int,
    device: str | None,
    *,
    background_file: VelocityFile | None = None,
    generated_fraction: float | None = None,
    water_depths: tuple[float, float] | None = None,
) -> tuple[SeismicJob, SeismicJob | None]:
    """Return the jobs for the pairs to fit and for the test pairs, after checking every model.

    Args:
        file: The user's velocity models. If None, all models are generated.
        count: The number of pairs to fit, or None for the default.
        background_file: One background model for all pairs, or one for each model of `file`.
        generated_fraction: The fraction of the training models that is generated.
        water_depths: The minimum and maximum water depth of generated models, in metres.
    """
    require_count("seed", seed, minimum=0)
    channels.get_well_columns(survey)
    sea = Sea.from_depths(survey, *water_depths) if water_depths else None
    background = None
    if background_file and not (file and background_file.shape == file.shape):
        background, background_file = background_file.resample_to_grid(survey), None
        if sea is None and file is None:
            sea = Sea.from_models(background[None]).expand_depths()
    crops = CropSampler(file, survey, seed, background_file) if file else None
    prior = VelocityPrior.create(survey, seed, crops, sea)
    count = None if count is None else require_count("-n", count)
    fit_ids = prior.list_fit_models(count, generated_fraction)
    test_ids = prior.list_test_models(require_count("--test", test_count, minimum=0))
    summary = prior.summarize(fit_ids + test_ids)
    background = summary.background if background is None else background
    survey = survey.with_velocity_range(
        min(summary.min_velocity, float(background.min())),
        max(summary.max_velocity, float(background.max())),
        water_depth=min(summary.water_rows, count_water_rows(background)) * survey.spacing,
    )
    job = SeismicJob(survey, background, prior, fit_ids, seed, device)
    return job, replace(job, model_ids=test_ids) if test_ids else None
