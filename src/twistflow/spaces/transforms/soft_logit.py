"""The transform that removes a variable's bounds."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from twistflow.spaces.transforms.base import ScalingOptions, SpaceTransform, make_infinite_limits

SOFTNESS_CANDIDATES = (0.004, 0.04, 0.4, 4.0)  # as fractions of a variable's range
# The gain, in nats per value, that a larger softness needs over the smallest, or over truncation.
MIN_GAIN, MIN_GAIN_OVER_TRUNCATION = 0.035, 0.15


@dataclass(frozen=True)
class SoftLogit(SpaceTransform):
    """v = x + w·log(1 − e^(−(x − low)/w)) − w·log(1 − e^(−(high − x)/w)), where w is `softness`.

    This is logarithmic within about w of a bound, and the identity further in. A large w makes it
    a logit, or a logarithm if there is one bound.

    Attributes:
        limits: (2, D), low and high.
        softness: (D,). Where it is 0, v = x.
        margin: (2, D). A smaller distance to a bound is raised to this: no training value was so
            near, and the derivative would turn the density's tail into a spike.
        snap: (2, D). `inverse` puts a value within this distance of a bound on the bound.
    """

    limits: Tensor
    softness: Tensor
    margin: Tensor
    snap: Tensor

    @classmethod
    def fit(cls, rows: Tensor, options: ScalingOptions) -> Self | None:
        """Select the softness that makes each variable most nearly linear in the context.

        The transform helps a linear fit and hinders the network. So the smallest softness is kept
        unless the gain, weighted by how well the linear fit explains the variable, is large enough.
        If the flow truncates, the smallest is 0, unless training values lie on the bound.
        Returns None if every softness is 0.
        """
        limits, context = options.limits, options.context
        if not limits.isfinite().any():
            return None
        distances = _compute_distances(rows, limits)
        nearest = distances.where(distances > 0, math.inf).amin(dim=1).nan_to_num(posinf=1.0)
        margin, snap = nearest / 8, torch.where((distances <= 0).any(dim=1), nearest / 2, 0.0)
        span = rows.amax(dim=0) - rows.amin(dim=0)
        candidates = torch.tensor(SOFTNESS_CANDIDATES).double()[:, None] * span.where(span > 0, 1.0)

        design = torch.cat([context, context.new_ones(len(context), 1)], dim=1)
        basis = torch.linalg.qr(design.double()).Q
        losses, r_squared = [], []
        for softness in candidates:
            values, log_derivative = cls(limits, softness, margin, snap).apply(rows[: len(context)])
            values = values - values.mean(dim=0)
            residual_sd = (values - basis @ (basis.T @ values)).std(dim=0)
            losses.append(residual_sd.log() - log_derivative.mean(dim=0))
            r_squared.append(1 - (residual_sd / values.std(dim=0)) ** 2)
        gains = (losses[0] - torch.stack(losses)) * torch.stack(r_squared).square().clamp(min=0.1)

        is_required = snap.any(dim=0) | (not options.truncates)
        candidates[0] *= is_required
        candidates[:, list(options.periodic)] = 0
        gains[0] = torch.where(is_required, MIN_GAIN, MIN_GAIN_OVER_TRUNCATION)
        softness = candidates.gather(0, gains.nan_to_num().argmax(dim=0, keepdim=True))[0]
        return cls(limits, softness, margin, snap) if softness.any() else None

    def apply(self, values: Tensor) -> tuple[Tensor, Tensor]:
        distances, is_used = _compute_distances(values, self.limits), self.softness > 0
        # Dividing by a softness of 0 would give the same depth, but NaN for its gradient.
        depth = distances.maximum(self.margin[:, None]) / self.softness.where(is_used, 1.0)
        depth = depth.where(is_used, math.inf)
        from_low, from_high = (-(-depth).expm1()).log()
        log_derivative = (1 / depth.expm1()).sum(dim=0).log1p()
        return values + self.softness * (from_low - from_high), log_derivative

    def inverse(self, values: Tensor) -> Tensor:
        softness = self.softness.where(self.softness > 0, 1.0)
        depth = (_compute_distances(values, self.limits).abs() / softness).clamp(max=200)
        from_low, from_high = (-depth).exp().log1p()
        result = values.clamp(*self.limits) + self.softness * (from_low - from_high)
        on_low, on_high = _compute_distances(result, self.limits) <= self.snap[:, None]
        result = result.where(~on_low, self.limits[0]).where(~on_high, self.limits[1])
        return result.where(self.softness > 0, values)

    def transform_limits(self, limits: Tensor) -> Tensor:
        return limits.where(self.softness == 0, make_infinite_limits(limits.shape[1]))


def _compute_distances(values: Tensor, limits: Tensor) -> Tensor:
    """Return the signed distances (2, n, D) inwards from the low and the high bound."""
    return torch.stack([values - limits[0], limits[1] - values])
