"""The paper's three image operators (appendix A.5), at any image size."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from twistflow.devices import disable_tf32, with_standard_defaults
from twistflow.errors import InputError, require_choice

KINDS = ("lowpass", "blur-downsample", "blur-mask")
PAPER_IMAGE_SIZE = 64


@dataclass(frozen=True)
class ImageOperator:
    """A linear map from images (..., H, W) to images of the same shape, as arrays or tensors.

    Lengths are in pixels of a 64×64 image, and scale with the image. The defaults are the paper's.

    Attributes:
        kind: "lowpass" keeps the share `keep` of each frequency axis. "blur-downsample" blurs,
            shrinks by `factor` and enlarges again bilinearly. "blur-mask" blurs, then sets a
            central square of side `hole` to 0.
        kernel, sd: The Gaussian blur's width and sd. Edges are reflected.
    """

    kind: str
    keep: float = 0.18
    kernel: float = 21.0
    sd: float = 10.0
    factor: int = 4
    hole: float = 24.0

    # `fit` then keeps to the setting of the paper's study, with no unrolled estimator.
    prefers_gaussian_start: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_choice("The operator", self.kind, KINDS)
        if min(self.keep, self.kernel, self.sd, self.factor, self.hole) <= 0:
            raise InputError(f"Every setting of an image operator must be positive: {self}.")

    @disable_tf32()
    def __call__(self, x: Any) -> Any:
        images = _to_images(x)
        rows, columns = (
            _build_axis_matrix(self, length).to(images) for length in images.shape[-2:]
        )
        result = rows @ images @ columns.T
        if self.kind == "blur-mask":
            result = result * ~self._create_hole_mask(images)
        return result if isinstance(x, Tensor) else result.numpy()

    def weak(self, x: Any) -> Any:
        """Return u, the part of x that y constrains weakly: the hole's pixels, or else x − F(x)."""
        images = _to_images(x)
        result = (
            images * self._create_hole_mask(images)
            if self.kind == "blur-mask"
            else images - self(images)
        )
        return result if isinstance(x, Tensor) else result.numpy()

    def _create_hole_mask(self, images: Tensor) -> Tensor:
        masks = []
        for length in images.shape[-2:]:
            hole_length = round(self.hole * length / PAPER_IMAGE_SIZE)
            offset = torch.arange(length, device=images.device) - (length - hole_length) // 2
            masks.append((offset >= 0) & (offset < hole_length))
        return masks[0][:, None] & masks[1]


def _to_images(x: Any) -> Tensor:
    images = x if isinstance(x, Tensor) else torch.from_numpy(np.array(x))
    if images.ndim < 2 or min(images.shape[-2:]) <= 4:
        raise InputError(
            f"Image operators take (..., H, W), channels first and at least 5 pixels a side, "
            f"not {tuple(images.shape)}."
        )
    return images if images.is_floating_point() else images.float()


@lru_cache(maxsize=32)
@with_standard_defaults
@torch.inference_mode(False)
def _build_axis_matrix(operator: ImageOperator, length: int) -> Tensor:
    """Return the matrix (length, length) that acts on one axis: each operator is separable."""
    impulses, scale = torch.eye(length, dtype=torch.float64)[:, None], length / PAPER_IMAGE_SIZE
    if operator.kind == "lowpass":
        # Symmetric about frequency 0, so that y is real.
        is_kept = torch.arange(length // 2 + 1) <= operator.keep * length / 2
        return torch.fft.irfft(torch.fft.rfft(impulses) * is_kept, length)[:, 0].T
    radius = min(round((operator.kernel * scale - 1) / 2), length - 1)
    kernel = torch.exp(
        -((torch.arange(-radius, radius + 1).double() / (operator.sd * scale)) ** 2) / 2
    )
    responses = F.conv1d(
        F.pad(impulses, (radius, radius), mode="reflect"), kernel[None, None] / kernel.sum()
    )
    if operator.kind == "blur-downsample":
        downsampled = F.interpolate(responses, max(length // operator.factor, 1), mode="linear")
        responses = F.interpolate(downsampled, length, mode="linear")
    return responses[:, 0].T
