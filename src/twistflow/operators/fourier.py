"""Cartesian magnetic resonance imaging."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from twistflow.arrays import to_float_tensor
from twistflow.errors import InputError


@dataclass(frozen=True)
class KSpace:
    """From real or complex images to their k-space: the centred, orthonormal Fourier transform.

    Attributes:
        dimensions: How many of the last axes are transformed.
    """

    dimensions: int = 2

    def __post_init__(self) -> None:
        if self.dimensions not in (1, 2, 3):
            raise InputError(f"dimensions must be 1, 2 or 3, not {self.dimensions!r}.")

    def __call__(self, x: Any, mask: Any = None, coils: Any = None) -> Any:
        """For a batch x (n, *grid), k-space is (n, *grid), or (n, C, *grid) with coils.

        Args:
            mask: 1 where k-space is sampled and 0 elsewhere, as (*grid) or (n, *grid). Any axis
                of the grid but the last may be 1 or left out, as in column masks (W,) or (n, 1, W).
            coils: Their complex sensitivities, as (C, *grid) or (n, C, *grid).
        """
        images, axes = to_float_tensor(x, "x"), tuple(range(-self.dimensions, 0))
        if images.ndim < self.dimensions:
            raise InputError(f"KSpace transforms {self.dimensions} axes, and x has {images.ndim}.")
        grid = tuple(images.shape[-self.dimensions :])
        if coils is not None:
            coils = to_float_tensor(coils, "coils").to(images.device)
            if coils.shape[-self.dimensions :] != grid:
                raise InputError(
                    f"coils has shape {tuple(coils.shape)}, which must end in the images' grid "
                    f"{grid}."
                )
            images = images.unsqueeze(axes[0] - 1) * coils
        shifted = torch.fft.ifftshift(images, axes)
        result = torch.fft.fftshift(torch.fft.fftn(shifted, dim=axes, norm="ortho"), axes)
        if mask is not None:
            mask = to_float_tensor(mask, "mask").to(images.device)
            _validate_mask_shape(tuple(mask.shape), grid)
            while self.dimensions < mask.ndim < result.ndim:  # the coils share a scan's mask
                mask = mask.unsqueeze(1)
            result = result * mask
        return result if isinstance(x, Tensor) else result.numpy()

    def align_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return batched `settings` whose mask has all the grid's axes after its batch axis.

        A batch of column masks (n, W) could otherwise be read as one mask (H, W).
        """
        if "mask" not in settings:
            return settings
        mask = settings["mask"]
        while mask.ndim <= self.dimensions:
            mask = mask[:, None]
        return settings | {"mask": mask}


def _validate_mask_shape(shape: tuple[int, ...], grid: tuple[int, ...]) -> None:
    """The last axis may not be 1: fastMRI's (1, W, 1) would mask rows of a square image."""
    lengths = zip(reversed(shape), reversed(grid), strict=False)
    if shape[-1:] != grid[-1:] or any(length not in (1, expected) for length, expected in lengths):
        raise InputError(
            f"mask has shape {shape}, which must end in the images' grid {grid}, or be a column "
            f"mask shaped ({grid[-1]},) or (n, 1, {grid[-1]}). If its last axis is that of the "
            "real and imaginary parts, as in fastMRI, pass mask[..., 0]."
        )
