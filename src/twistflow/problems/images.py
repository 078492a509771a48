"""Pairs for image restoration: clean images, and their measurements by an `ImageOperator`."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from twistflow.arrays import Array, to_real_array
from twistflow.chunks import make_chunks
from twistflow.data.simulation.runner import get_file_identity
from twistflow.errors import InputError
from twistflow.io.array_files.container import open_container
from twistflow.io.atomic import write_atomically
from twistflow.io.images.batches import (
    ImageBatch,
    ImageDirectory,
    open_image_batch,
)
from twistflow.io.images.format import ImageFormat
from twistflow.io.pairs_file import Description
from twistflow.io.suffixes import IMAGE_SUFFIXES, get_suffix
from twistflow.operators.imaging import ImageOperator
from twistflow.spaces.build import create_space
from twistflow.storage.schema import IMAGE_OPERATOR, pack_fields, unpack_fields

PART_VALUES = 2**22
MANIFEST_IMAGE_COUNT = 20
PAPER_RANGE = (-1.0, 1.0)


class ImageArray:
    """A stored array of images as (N, C, H, W), read on demand. Its values are not rescaled."""

    def __init__(self, path: Path, form: ImageFormat) -> None:
        self.path = path
        self.form = form
        stored = self._open()
        if len(stored.shape) not in (3, 4):
            raise InputError(
                f"{path} has shape {stored.shape}; images are (N, H, W), (N, C, H, W) or (N, "
                "H, W, C)."
            )
        self.space = create_space("x", to_real_array(stored[:1], str(path)))
        self.shape, self.dtype = (len(stored), *self[:1].shape[1:]), stored.dtype

    def __getitem__(self, rows: slice) -> Array:
        batch = self.space.flatten(to_real_array(self._open()[rows], str(self.path)))
        images = batch.reshape(-1, *self.space.layout)
        return np.stack([self.form.crop_and_resize(image, self.path) for image in images])

    def _open(self) -> Any:
        return open_container(self.path).get_array("x", allow_only_array=True)


Images = ImageBatch | ImageArray


def open_images(
    source: Path,
    channels: int | None,
    value_range: tuple[float, float] | None,
    crop: int | None,
    size: int | None,
) -> Images:
    """Return the images in a file or directory, as a lazy batch (N, C, H, W).

    Args:
        channels: The number of channels to convert image files to.
        value_range: Images with a white level are scaled to it, by default to the paper's range.
            Other images and arrays keep their values, which must lie within it.
        crop, size: The side of the central crop, and the side that it is resized to.
    """
    if source.is_dir() or get_suffix(source) in IMAGE_SUFFIXES:
        form = ImageFormat(channels, value_range or PAPER_RANGE, crop, size)
        batch = open_image_batch(source, form)
        if len(batch.shape) > 4:
            raise InputError(f"The files in {source} have several pages; these operators are 2-D.")
        if batch.first.white_level:
            return batch
        images: Images = batch
    else:
        images = ImageArray(source, ImageFormat(crop=crop, size=size))
    if images.dtype.kind == "c":
        raise InputError(f"{source} is complex, and these operators are for real images.")
    if channels not in (None, images.shape[1]):
        raise InputError(
            f"--channels applies to pictures; the array in {source} has {images.shape[1]}."
        )
    slices = make_chunks(images.shape[0], math.prod(images.shape[1:]))
    chunks = (images[rows].astype(np.float32) for rows in slices)
    extremes = np.array([(chunk.min(), chunk.max()) for chunk in chunks])
    low, high = float(extremes.min()), float(extremes.max())
    is_in_range = not value_range or value_range[0] <= low <= high <= value_range[1]
    if not (math.isfinite(high - low) and is_in_range):
        raise InputError(
            f"{source} runs from {low:g} to {high:g}; it must be finite, and within --range."
        )
    images.form = replace(images.form, value_range=value_range or (low, high))
    return images


@dataclass(frozen=True)
class DegradationJob:
    """Generates a pair for each of `rows`: the image, and `operator` of it plus Gaussian noise."""

    images: Images
    rows: range
    operator: ImageOperator
    noise: float
    seed: int

    @property
    def part_size(self) -> int:
        return max(PART_VALUES // math.prod(self.images.shape[1:]), 1)

    @property
    def part_count(self) -> int:
        return math.ceil(len(self.rows) / self.part_size)

    @property
    def description(self) -> Description:
        problem = {
            "name": "images",
            "operator": pack_fields(self.operator, IMAGE_OPERATOR, {}),
            "noise": self.noise,
            "value_range": self.images.form.value_range,
        }
        return Description({"x_axes": "chw", "y_axes": "chw"}, problem)

    def get_identity(self) -> Any:
        paths = self.images.paths if isinstance(self.images, ImageDirectory) else [self.images.path]
        return [
            repr(self.rows),
            self.seed,
            asdict(self.images.form),
            list(map(get_file_identity, paths)),
        ]

    def make_part(self, index: int) -> dict[str, Array]:
        rows = self.rows[index * self.part_size : (index + 1) * self.part_size]
        x = self.images[rows.start : rows.stop].astype(np.float32)
        x = x.clip(*self.images.form.required_range)
        noise = np.random.default_rng([self.seed, rows.start]).standard_normal(x.shape, np.float32)
        return {"x": x, "y": self.operator(x) + self.noise * noise}


def create_image_jobs(
    images: Images, operator: ImageOperator, noise: float, seed: int
) -> tuple[DegradationJob, DegradationJob]:
    """Return a job for the first 90% of the images, and a test job for the rest."""
    rows = range(images.shape[0])
    if len(rows) < 2 or not 0 <= noise < math.inf:
        raise InputError(
            f"It takes at least 2 images and a noise of 0 or more, not {len(rows)} and {noise:g}."
        )
    split = len(rows) * 9 // 10
    job = DegradationJob(images, rows[:split], operator, noise, seed)
    return job, replace(job, rows=rows[split:])


def write_manifest(test_job: DegradationJob, output: Path) -> None:
    """List the first test images beside `output`. They are the same for every operator."""
    rows, images = test_job.rows[:MANIFEST_IMAGE_COUNT], test_job.images
    names = [
        images.paths[row].name if isinstance(images, ImageDirectory) else str(row) for row in rows
    ]
    with write_atomically(output.with_suffix(".manifest.txt")) as temporary:
        temporary.write_text("\n".join(names) + "\n", encoding="utf-8")


def get_operator_options(problem: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fit`'s operator, noise and bounds, if `problem` is a `DegradationJob`'s."""
    if problem.get("name") != "images":
        return {}
    return {
        "operator": ImageOperator(**unpack_fields(problem["operator"], IMAGE_OPERATOR, {})),
        "noise": problem["noise"],
        "bounds": problem["value_range"],
    }
