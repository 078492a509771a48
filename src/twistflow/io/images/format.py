"""Conversion between the levels in image files and the values that a model uses."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from twistflow.arrays import Array
from twistflow.errors import InputError, require_count
from twistflow.io.images.decoding import read_hyperstack
from twistflow.io.images.hyperstack import Hyperstack

LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601


@dataclass(frozen=True)
class ImageFormat:
    """How to read images. Floats, signed integers and NIfTI values are never rescaled.

    Attributes:
        channels: Convert to 1 (grey) or 3 (colour).
        value_range: The values of black and white, if they are known.
        crop: The side of a central square, which is taken before resizing.
        size: The side of the square to resize to.
        orientation: The axis codes to reorient NIfTI volumes to.
        counts: Whether to keep unsigned integers unscaled too.
    """

    channels: int | None = None
    value_range: tuple[float, float] | None = (0.0, 1.0)
    crop: int | None = None
    size: int | None = None
    orientation: str | None = None
    counts: bool = False

    def __post_init__(self) -> None:
        if self.value_range and not self.value_range[0] < self.value_range[1]:
            raise InputError(f"--range LOW HIGH needs LOW < HIGH, not {self.value_range}.")
        for name in ("crop", "size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))

    @property
    def required_range(self) -> tuple[float, float]:
        if self.value_range is None:
            raise InputError(
                "The values of black and white are not known. Give --range LOW HIGH; "
                "--range 0 65535 keeps the counts of a 16-bit file."
            )
        return self.value_range

    def read(self, path: Path) -> Hyperstack:
        stack = read_hyperstack(path, self.orientation)
        if self.counts or stack.white_level is None:
            dtype = np.result_type(stack.values.dtype, np.float32)
            stack = replace(stack, white_level=None)
            return stack.map_slices(lambda values: self.crop_and_resize(values.astype(dtype), path))

        def convert_slice(levels: Array) -> Array:
            fractions = self._convert_channels(levels / stack.white_level)
            return self.scale_to_range(self.crop_and_resize(fractions, path))

        return stack.map_slices(convert_slice)

    def crop_and_resize(self, image: Array, source: object) -> Array:
        """Apply `crop` and `size` to `image` (channels, height, width)."""
        height, width = image.shape[1:]
        if self.crop:
            if self.crop > min(height, width):
                raise InputError(
                    f"{source} is {height}×{width}, too small for a crop of {self.crop}."
                )
            top, left = (height - self.crop) // 2, (width - self.crop) // 2
            image = image[:, top : top + self.crop, left : left + self.crop]
        if self.size and image.shape[1:] != (self.size, self.size):
            planes = (Image.fromarray(plane.astype(np.float32)) for plane in image)
            size, method = (self.size, self.size), Image.Resampling.BILINEAR
            image = np.stack([np.asarray(ImageOps.fit(plane, size, method)) for plane in planes])
        return image

    def scale_to_range(self, fractions: Array) -> Array:
        """Map [0, 1] to `value_range`, in float32."""
        low, high = self.required_range
        values = low + (high - low) * fractions.astype(np.float64)
        return values.clip(low, high).astype(np.float32)

    def to_image(self, values: Array) -> Image.Image:
        """Return `values` (channels, height, width) as an 8-bit image."""
        if values.ndim != 3 or len(values) not in (1, 3):
            raise InputError(f"An image needs 1 or 3 channels on a 2-D grid, not {values.shape}.")
        low, high = self.required_range
        levels = np.clip(np.rint((values - low) / (high - low) * 255), 0, 255).astype(np.uint8)
        return Image.fromarray(levels[0] if len(levels) == 1 else np.moveaxis(levels, 0, -1))

    def _convert_channels(self, image: Array) -> Array:
        if self.channels == 1 and len(image) == 3:
            return np.tensordot(LUMA_WEIGHTS, image, axes=1)[None]
        return image.repeat(3, axis=0) if self.channels == 3 and len(image) == 1 else image
