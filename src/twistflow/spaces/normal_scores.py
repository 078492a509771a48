"""From x in model units to normal scores v, whose prior is about standard normal and unbounded."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from twistflow.spaces.space import MAX_MAGNITUDE, Space
from twistflow.spaces.transforms import SoftLogit
from twistflow.spaces.transforms.base import make_infinite_limits
from twistflow.tensors import TensorGroup

SOFTNESS = 0.3  # in model units
MIN_BOUND_DISTANCE = 1e-7  # in model units: the resolution of float32
EDGE_SCORE = 2.5  # the normal score beyond which lies the outer 0.6% of a box
MIN_MEDIAN_OFFSET = 0.08  # of a skewed prior's median from the middle of its box, in widths
# Scores with a lower sd come from a prior that decays before it reaches its bounds.
MIN_SCORE_SD, MIN_SKEWED_SCORE_SD = 0.7, 0.8
MIN_POLE_SD = 1.25  # probits with a higher sd come from a prior with poles at its bounds


@dataclass(frozen=True)
class NormalScores(TensorGroup):
    """A `Transform` from x in model units to v = (f(x) − centre) / scale.

    f is a probit where x is `boxed`, as suits a uniform prior, and elsewhere a `SoftLogit` at any
    bound. Where x is `periodic`, v is in radians. `limits` is (2, D), and the rest are (D,).
    """

    limits: Tensor
    boxed: Tensor
    periodic: Tensor
    centre: Tensor
    scale: Tensor

    @staticmethod
    def fit(space: Space, x: Tensor) -> "NormalScores":
        """Fit to draws `x` (n, D) of the prior, encoded for training."""
        limits = make_infinite_limits(space.size)
        if space.support is not None:
            limits = space.support.double().where(space.support.abs() < MAX_MAGNITUDE, limits)
        periodic, zeros = space.periods > 0, torch.zeros(space.size, dtype=torch.float64)
        uniform = NormalScores(limits, limits.isfinite().all(dim=0), periodic, zeros, zeros + 1)
        scores = SkewedScores.from_median(uniform, x) or uniform
        scores = replace(scores, boxed=scores.find_filled_boxes(x, MIN_SCORE_SD))
        sd, mean = torch.std_mean(scores.forward(x)[0], dim=0)
        scale = sd.clamp(min=1e-3).where(~scores.boxed | (sd > MIN_POLE_SD), 1.0)
        radian = space.periods / space.scale / math.tau
        centre = mean.where(~(scores.boxed | periodic), 0.0)
        return replace(scores, centre=centre, scale=radian.where(periodic, scale))

    def find_filled_boxes(self, x: Tensor, min_sd: float) -> Tensor:
        """Return a mask (D,) of the boxed variables whose scores are about standard normal."""
        sd, mean = torch.std_mean(self.forward(x)[0], dim=0)
        return self.boxed & (mean.abs() < 0.4) & (sd > min_sd)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return v (..., D) in float64, and log |det dv / dx| (...)."""
        level, log_prior = self._compute_cdf(x)
        probit = torch.special.ndtri(level.clamp(MIN_BOUND_DISTANCE, 1 - MIN_BOUND_DISTANCE))
        log_probit = (probit**2 + math.log(math.tau)) / 2 + log_prior
        logit, log_logit = self._soft_logit.apply(x.flatten(0, -2).double())
        v = (probit.where(self.boxed, logit.view(x.shape)) - self.centre) / self.scale
        log_derivative = log_probit.where(self.boxed, log_logit.view(x.shape)) - self.scale.log()
        return v, log_derivative.sum(dim=-1)

    def inverse(self, v: Tensor) -> Tensor:
        v = self.centre + self.scale * v
        return self._invert_probit(v).where(self.boxed, self._soft_logit.inverse(v))

    def _compute_cdf(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the assumed prior's cumulative probability and log density at each boxed x."""
        low, width = self._box
        return (x - low) / width, -width.log()

    def _invert_probit(self, probit: Tensor) -> Tensor:
        low, width = self._box
        return low + width * torch.special.ndtr(probit)

    @property
    def _box(self) -> tuple[Tensor, Tensor]:
        """The low bounds and the widths, and (0, 1) where there is no box."""
        low, high = self.limits
        is_box = self.boxed & self.limits.isfinite().all(dim=0)
        return low.where(is_box, 0.0), (high - low).where(is_box, 1.0)

    @property
    def _soft_logit(self) -> SoftLogit:
        return make_soft_logit(self.limits, torch.full_like(self.centre, SOFTNESS))


@dataclass(frozen=True)
class SkewedScores(NormalScores):
    """Probits for priors whose mass lies near one bound.

    A `SoftLogit` would leave a long tail of v with few pairs in it, where a learned likelihood is
    inaccurate and a start collapses onto the bound.

    Attributes:
        skew: (D,), k. At t in a box, from 0 to 1, the prior is taken to be proportional to
            1 / (1 + k·t), as a log-uniform one is.
        reach: (D,). From a single bound the prior is taken to be exponential, with this signed
            scale. Either is 0 where it is not used.
    """

    skew: Tensor
    reach: Tensor

    @classmethod
    def from_median(cls, uniform: NormalScores, x: Tensor) -> Self | None:
        """Match each variable's median. Return None if that fits no variable's distribution."""
        median = x.median(dim=0).values
        position = uniform._compute_cdf(median)[0].clamp(1e-3, 1 - 1e-3)
        is_skewed = uniform.boxed & ((position - 0.5).abs() > MIN_MEDIAN_OFFSET + len(x) ** -0.5)
        skew = ((1 - 2 * position) / position**2).where(is_skewed, 0.0)
        is_one_sided = uniform.limits.isfinite().sum(dim=0) == 1
        reach = (median - _get_single_bound(uniform.limits)) / math.log(2)
        reach = reach.where(is_one_sided, 0.0)
        scores = cls(**vars(uniform), skew=skew, reach=reach)
        scores = replace(scores, boxed=uniform.boxed | (reach != 0))

        is_kept = scores.find_filled_boxes(x, MIN_SKEWED_SCORE_SD) & ~uniform.periodic
        is_clipped = scores._compute_depth(x).amax(dim=0) >= -math.log(MIN_BOUND_DISTANCE)
        is_kept &= ~(is_one_sided & is_clipped)
        skew, reach = skew * is_kept, reach * is_kept
        if not (skew.any() or reach.any()):
            return None
        return replace(scores, boxed=uniform.boxed | (reach != 0), skew=skew, reach=reach)

    def _compute_cdf(self, x: Tensor) -> tuple[Tensor, Tensor]:
        t, log_prior = super()._compute_cdf(x)
        k, reach = _replace_zeros(self.skew), _replace_zeros(self.reach)
        log_denominator = (k * t.clamp(0, 1)).log1p()
        level = (log_denominator / k.log1p()).where(self.skew != 0, t)
        log_prior = log_prior + ((k / k.log1p()).log() - log_denominator) * (self.skew != 0)

        depth, is_exponential = self._compute_depth(x), self.reach != 0
        level = (-(-depth).expm1()).where(reach > 0, (-depth).exp()).where(is_exponential, level)
        return level, (-depth - reach.abs().log()).where(is_exponential, log_prior)

    def _invert_probit(self, probit: Tensor) -> Tensor:
        low, width = self._box
        k, level = _replace_zeros(self.skew), torch.special.ndtr(probit)
        t = ((level * k.log1p()).expm1() / k).clamp(max=1).where(self.skew != 0, level)
        depth = -torch.special.log_ndtr(-self.reach.sign() * probit)
        exponential = _get_single_bound(self.limits) + self.reach * depth
        return exponential.where(self.reach != 0, low + width * t)

    def _compute_depth(self, x: Tensor) -> Tensor:
        """Return the distance from a single bound, in units of `reach`."""
        return ((x - _get_single_bound(self.limits)) / _replace_zeros(self.reach)).clamp(min=0)


def make_soft_logit(limits: Tensor, softness: Tensor) -> SoftLogit:
    """Return a `SoftLogit` for values in model units, which never snaps to a bound."""
    margin = torch.full((2, limits.shape[-1]), MIN_BOUND_DISTANCE, dtype=torch.float64)
    return SoftLogit(limits, softness, margin, torch.zeros_like(margin))


def _get_single_bound(limits: Tensor) -> Tensor:
    return limits.nan_to_num(0, 0, 0).sum(dim=0)


def _replace_zeros(values: Tensor) -> Tensor:
    return values.where(values != 0, 1.0)
