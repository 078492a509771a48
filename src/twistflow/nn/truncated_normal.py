"""The truncated normal: an exact flow's distribution of the clean value near its bounds."""

import math

import torch
from torch import Tensor

MAX_BOUND_DISTANCE = 7.0  # in sds; float32 cannot follow the tail much further


def compute_inverse_mills(distance: Tensor) -> Tensor:
    """Return the mean of a standard normal that is truncated at −`distance`."""
    scaled = distance.clamp(-MAX_BOUND_DISTANCE, MAX_BOUND_DISTANCE) * -(0.5**0.5)
    return (math.log(2 / math.pi) / 2 - scaled * scaled).exp() / scaled.erfc()


class TruncatedNormal:
    """N(location, scale²), each (D, n), truncated unless `bound_distances` is None.

    `bound_distances` (2·D, n) run from zero down to the lower bounds, and then up to the upper.
    Each bound acts as if it were alone, which is exact when the scale is small beside their gap.
    """

    def __init__(self, location: Tensor, scale: Tensor, bound_distances: Tensor | None) -> None:
        self.mean, self._scale, self._bound_scores = location, scale, None
        if bound_distances is not None:
            distances = bound_distances + torch.cat([location, -location])
            self._bound_scores = distances.view(2, *location.shape) / scale
            self._mean_shifts = compute_inverse_mills(self._bound_scores)
            self.mean = torch.addcmul(location, scale, torch.sub(*self._mean_shifts))

    @property
    def sd(self) -> Tensor:
        if self._bound_scores is None:
            return self._scale
        with torch.no_grad():
            scores = self._bound_scores.clamp(-MAX_BOUND_DISTANCE, MAX_BOUND_DISTANCE)
            variance_ratios = 1 - self._mean_shifts * (self._mean_shifts + scores)
        return self._scale * torch.mul(*variance_ratios.clamp(min=0.02)).sqrt()
