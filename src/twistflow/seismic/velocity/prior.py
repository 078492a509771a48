"""The velocity models of a set of pairs, and the background that they are migrated in."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import ndimage

from twistflow.arrays import Array
from twistflow.data.pairs import compute_validation_count
from twistflow.errors import InputError
from twistflow.seismic.survey import WATER_VELOCITY, Survey
from twistflow.seismic.velocity.crops import TEST, TRAINING, VALIDATION, CropSampler
from twistflow.seismic.velocity.geology import Geology
from twistflow.seismic.velocity.water import Sea, count_water_rows, is_water

GENERATED, GENERATED_TEST = "generated", "generated-test"
DEFAULT_PAIR_COUNT = 1500
DEFAULT_GENERATED_FRACTION = 0.5  # if the user's models are few enough to be augmented
SMOOTHING_CELLS = 10
MIN_WATER_CELLS = 3  # so that generated water covers the sources
SAMPLED_CROP_COUNT = 64  # to estimate the user's sea


class ModelId(NamedTuple):
    """`region` is a region of the user's file, GENERATED or GENERATED_TEST."""

    region: str
    number: int


class ModelSummary(NamedTuple):
    min_velocity: float
    max_velocity: float
    water_rows: int  # that all training models have, up to half of the grid
    background: Array  # the smoothed mean of the user's training models, or else of generated ones


@dataclass(frozen=True)
class VelocityPrior:
    """Generated `geology`, `crops` of the user's models, or both.

    If the crops have starting models, `smoothing` is their estimated Gaussian sd in cells.
    """

    geology: Geology
    crops: CropSampler | None = None
    smoothing: float | None = None

    @classmethod
    def create(cls, survey: Survey, seed: int, crops: CropSampler | None, sea: Sea | None) -> Self:
        """If `sea` is None, generated models get the range of water depths in `crops`."""
        min_velocity = min(1.001 * survey.min_resolved_velocity, WATER_VELOCITY)
        if crops is None:
            low, high = Sea.depth
            sea = sea or Sea((max(low, MIN_WATER_CELLS / survey.shape[0]), high))
            return cls(Geology(survey.shape, seed, sea, min_velocity))
        survey.check_velocities(crops.crop(TEST, 0))  # as in the file, without augmentation
        sample = np.stack([crops.crop(TRAINING, number) for number in range(SAMPLED_CROP_COUNT)])
        geology = Geology(survey.shape, seed, sea or Sea.from_models(sample[:, 0]), min_velocity)
        return cls(geology, crops, _estimate_smoothing(sample[:8]) if sample.shape[1] > 1 else None)

    @property
    def has_backgrounds(self) -> bool:
        """Whether each model has its own starting model."""
        return self.smoothing is not None

    def list_fit_models(self, count: int | None, generated_fraction: float | None) -> list[ModelId]:
        """Return `count` training and validation models. None selects a default for either."""
        crops = self.crops
        if generated_fraction is not None and not (0 <= generated_fraction < 1 and crops):
            raise InputError("--generated is a fraction from 0 to below 1, and needs --models.")
        if crops is None:
            return [ModelId(GENERATED, number) for number in range(count or DEFAULT_PAIR_COUNT)]
        if generated_fraction is None:
            generated_fraction = DEFAULT_GENERATED_FRACTION if crops.is_augmented else 0.0
        if count is None and crops.uses_whole_lines and not crops.is_augmented:
            crop_count = crops.get_region_size(TRAINING)
            validation_count = crops.get_region_size(VALIDATION)
            generated_count = round(crop_count * generated_fraction / (1 - generated_fraction))
        else:
            count = count or DEFAULT_PAIR_COUNT
            validation_count = max(compute_validation_count(count), 2)
            training_count = max(count - validation_count, 1)
            crop_count = math.ceil(training_count * (1 - generated_fraction))
            generated_count = training_count - crop_count
        counts = {TRAINING: crop_count, GENERATED: generated_count, VALIDATION: validation_count}
        return [ModelId(region, number) for region in counts for number in range(counts[region])]

    def list_test_models(self, count: int) -> list[ModelId]:
        """Return up to `count` test models, without repeating a whole line."""
        if self.crops and self.crops.uses_whole_lines:
            count = min(count, self.crops.get_region_size(TEST))
        return [ModelId(TEST if self.crops else GENERATED_TEST, number) for number in range(count)]

    def load_layers(self, model_id: ModelId) -> Array:
        """Return (layers, depth, lateral): the velocities, and then any starting model."""
        if self.crops and model_id.region in self.crops.blocks:
            return self.crops.crop(*model_id)
        model = self.geology.generate_model(*model_id)
        if not (self.crops and self.smoothing):
            return model[None]
        # A generated starting model gets the error of one of the user's.
        crop, crop_background = self.crops.crop(TRAINING, model_id.number)
        background = smooth_model(model - crop, self.smoothing) + crop_background
        return np.stack([model, np.where(is_water(model), model, background.clip(min=model.min()))])

    def get_group(self, model_id: ModelId) -> int:
        """Return 1 plus the index of a training model's block, and 0 for any other model."""
        if self.crops and model_id.region == TRAINING:
            return 1 + self.crops.get_block_index(*model_id)
        if self.crops and model_id.region == GENERATED:
            return 1 + model_id.number % max(len(self.crops.blocks[TRAINING]), 2)
        return 0

    def summarize(self, model_ids: list[ModelId]) -> ModelSummary:
        """Return the statistics of `model_ids`, from one pass over them."""
        averaged_region = TRAINING if self.crops else GENERATED
        total, count = np.zeros(self.geology.shape), 0
        minimum, maximum = math.inf, -math.inf
        water_rows = dict.fromkeys((TRAINING, GENERATED), self.geology.shape[0] // 2)
        for model_id in model_ids:
            layers, region = self.load_layers(model_id), model_id.region
            minimum, maximum = min(minimum, float(layers.min())), max(maximum, float(layers.max()))
            if region in water_rows:
                water_rows[region] = min(water_rows[region], count_water_rows(layers[0]))
            if region == averaged_region:
                total, count = total + layers[0], count + 1
        # The water is not smoothed, so that the background's record cancels the direct wave.
        water, rock = np.split(total / count, [water_rows[averaged_region]])
        background = np.concatenate([water, smooth_model(rock)], dtype=np.float32)
        return ModelSummary(minimum, maximum, min(water_rows.values()), background)

    def get_identity(self) -> Any:
        sea, crops = self.geology.sea, self.crops
        return [self.geology.seed, sea.depth, sea.velocity, crops and crops.get_identity()]


def smooth_model(model: Array, sd_cells: float = SMOOTHING_CELLS) -> Array:
    return ndimage.gaussian_filter(model, sd_cells, mode="nearest").astype(np.float32)


def _estimate_smoothing(crops: Array) -> float:
    """Return the sd in cells that best smooths layer 0 of `crops` (n, 2, ...) into layer 1."""

    def compute_misfit(sd_cells: float) -> float:
        return sum(np.var(background - smooth_model(x, sd_cells)) for x, background in crops)

    return min(np.geomspace(1, crops.shape[2] / 2, 10).tolist(), key=compute_misfit)
