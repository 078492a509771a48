"""Random crops of the user's velocity models, on the survey's grid."""

import itertools
import math
from typing import Any

import numpy as np
from scipy import ndimage

from twistflow.arrays import Array
from twistflow.data.simulation.runner import get_file_identity
from twistflow.errors import InputError
from twistflow.seismic.survey import Survey
from twistflow.seismic.velocity.files import MIN_STACK_LINES, VelocityFile
from twistflow.seismic.velocity.geology import sample_relief
from twistflow.seismic.velocity.water import count_water_rows

# These strings seed each pair's noise, so changing one changes the pairs.
REGIONS = TRAINING, VALIDATION, TEST = "training", "held-out", "test"
MAX_TRAINING_BLOCKS = 4
MIN_UNAUGMENTED_CROPS = 100  # a file with fewer disjoint crops is augmented
# The sds of an augmented crop's log stretch and log velocity factor, and its maximum folding.
DEPTH_STRETCH_SD, LATERAL_STRETCH_SD, VELOCITY_FACTOR_SD, MAX_FOLDING = 0.15, 0.25, 0.15, 0.3


class CropSampler:
    """Crops from disjoint regions of `file`: about 80% to train, 10% to validate and 10% to test.

    Attributes:
        blocks: For each region, ranges of lines or of columns that no crop straddles. The training
            region has several, for cross-validation.
        splits_by_line: Whether the blocks are ranges of lines.
        uses_whole_lines: Whether each crop is one whole line.
        is_augmented: Whether the crops that are not for testing are warped and rescaled.
        steps: The number of the file's cells in one of the grid's, in depth and laterally.
        crop_width: The number of the file's columns that one crop spans.
    """

    def __init__(
        self,
        file: VelocityFile,
        survey: Survey,
        seed: int,
        background_file: VelocityFile | None = None,
    ) -> None:
        self.files = [file, background_file] if background_file else [file]
        self.shape, self.seed = survey.shape, seed
        line_count, _, width = file.shape
        self.steps = _compute_steps(file, survey)
        self.crop_width = math.ceil((self.shape[1] - 1) * self.steps[1] - 1e-6) + 1
        self.splits_by_line = line_count >= MIN_STACK_LINES
        min_width = self.crop_width * (1 if self.splits_by_line else len(REGIONS))
        if width < min_width:
            cell_width = file.get_cell_size(survey)[1]
            purpose = "" if self.splits_by_line else " to give three disjoint regions"
            raise InputError(
                f"{file.path} is {width * cell_width:g} m wide, and must be "
                f"{min_width * cell_width:g} m for this grid{purpose}. Give a narrower --shape."
            )
        if self.splits_by_line:
            # Neighbouring lines of a volume are nearly equal, so its regions have gaps between.
            self.blocks = _split_regions(line_count, min_size=1, has_gaps=file.is_segy)
        else:
            self.blocks = _split_regions(width, min_size=self.crop_width, has_gaps=False)
        self.uses_whole_lines = self.splits_by_line and width == self.crop_width
        self.is_augmented = line_count * (width // self.crop_width) < MIN_UNAUGMENTED_CROPS

    def get_region_size(self, region: str) -> int:
        """Return the number of lines or columns in `region`."""
        return sum(map(len, self.blocks[region]))

    def get_block_index(self, region: str, number: int) -> int:
        """Return the index of the block that holds crop `number` of `region`."""
        blocks = self.blocks[region]
        if not self.uses_whole_lines:
            return number % len(blocks)
        line = self._get_whole_line(region, number)
        return next(index for index, block in enumerate(blocks) if line in block)

    def crop(self, region: str, number: int) -> Array:
        """Return a crop (layers, depth, lateral): the velocities, and then any starting model."""
        rng = np.random.default_rng([self.seed, number, REGIONS.index(region)])
        filter_size = [1, *(2 * int(step / 2) + 1 for step in self.steps)]  # against aliasing
        section = self._read_section(region, number, rng)
        section = ndimage.uniform_filter(section, filter_size, mode="nearest")
        depth, lateral = np.indices(self.shape, dtype=float)
        epoch_size = self.get_region_size(region) if self.uses_whole_lines else MAX_TRAINING_BLOCKS
        if number // epoch_size % 2:
            lateral = lateral[:, ::-1]
        left = float(rng.integers(section.shape[2] - self.crop_width + 1))
        is_augmented = self.is_augmented and region != TEST
        if is_augmented:
            depth, lateral = _warp_coordinates(depth, lateral, rng)
            left += rng.uniform(-0.3, 0.3) * self.crop_width
        cells = depth * self.steps[0], left + lateral * self.steps[1]
        crop = np.stack(
            [ndimage.map_coordinates(layer, cells, order=1, mode="mirror") for layer in section]
        )
        return _rescale_velocities(crop, rng) if is_augmented else crop

    def get_identity(self) -> Any:
        return [[get_file_identity(file.path) for file in self.files], self.steps, self.seed]

    def _get_whole_line(self, region: str, number: int) -> int:
        return self.blocks[region][0].start + number % self.get_region_size(region)

    def _read_section(self, region: str, number: int, rng: np.random.Generator) -> Array:
        """Return the part (layers, depth, columns) of one line that is in the crop's block."""
        block, columns = self.blocks[region][self.get_block_index(region, number)], slice(None)
        if self.uses_whole_lines:
            line = self._get_whole_line(region, number)
        elif self.splits_by_line:
            line = int(rng.choice(block))
        else:
            line = int(rng.integers(self.files[0].shape[0]))
            columns = slice(block.start, block.stop)
        return np.stack([file.read_section(line)[:, columns] for file in self.files])


def _compute_steps(file: VelocityFile, survey: Survey) -> list[float]:
    cell_size, height = file.get_cell_size(survey), file.shape[1]
    if not min(cell_size) > 0:
        raise InputError(f"--model-spacing must be positive, not {cell_size}.")
    steps = [survey.spacing / size for size in cell_size]
    if (survey.shape[0] - 1) * steps[0] > height - 1 + 1e-6:
        if not file.stretch:
            raise InputError(
                f"{file.path} is {height * cell_size[0]:g} m deep, and the grid "
                f"{survey.shape[0] * survey.spacing:g} m. Give a shallower --shape, or --stretch, "
                f"or --model-spacing if its step is not {cell_size[0]:g} m."
            )
        steps[0] = (height - 1) / (survey.shape[0] - 1)
    return steps


def _split_regions(count: int, min_size: int, has_gaps: bool) -> dict[str, list[range]]:
    """Return the blocks of each region, of at least `min_size`, that partition range(count)."""
    size = max(count // 10, min_size)
    gap = size // 4 if has_gaps else 0
    training_size = count - 2 * size
    block_count = min(training_size // min_size, MAX_TRAINING_BLOCKS)
    edges = np.linspace(0, training_size, block_count + 1).astype(int).tolist()
    return {
        TRAINING: [range(start, stop) for start, stop in itertools.pairwise(edges)],
        VALIDATION: [range(training_size + gap, count - size)],
        TEST: [range(count - size + gap, count)],
    }


def _warp_coordinates(
    depth: Array, lateral: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return the cell coordinates stretched and folded at random, with the top row fixed."""
    height = len(depth)
    folds = sample_relief(rng, lateral / height, MAX_FOLDING * rng.random())
    knots = np.linspace(0, height, 4)
    log_stretch = np.interp(depth, knots, rng.normal(0, DEPTH_STRETCH_SD, len(knots)))
    warped_depth = np.cumsum(np.exp(log_stretch + folds * depth / height), axis=0)
    return warped_depth - warped_depth[0], lateral * rng.lognormal(0, LATERAL_STRETCH_SD)


def _rescale_velocities(crop: Array, rng: np.random.Generator) -> Array:
    """Return `crop` scaled about the water's velocity, by a factor that is linear in depth."""
    water_velocity = crop[0, 0].mean() if count_water_rows(crop[0]) else 0
    sd = VELOCITY_FACTOR_SD if water_velocity else VELOCITY_FACTOR_SD / 2
    top, bottom = rng.lognormal(0, sd, 2)
    factors = np.linspace(top, bottom, crop.shape[1], dtype=np.float32)
    return (water_velocity + (crop - water_velocity) * factors[:, None]).clip(min=crop.min())
