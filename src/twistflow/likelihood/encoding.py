"""The scale on which a block's values are modelled, and the interval that each value stands for."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from twistflow.tensors import TensorGroup, compute_quantiles

MAX_SAMPLE_VALUES = 2**20
MAX_ENCODED = 1e6  # represents an infinite end, and the clamp on outliers
MIN_LOG_SLOPE = -30.0  # for a value outside the logarithm's domain, which is then very unlikely
MIN_LOG_GAIN = 0.1  # nats an entry, for a logarithm to replace the identity
MAX_SHARED_SCALE_RATIO = 30  # positions whose scales differ by more are standardised apart
MIN_LIMIT_COUNT = 8  # repeats of an extreme value that make it a limit


class Targets(NamedTuple):
    """Encoded entries. All fields have one shape, and `values` is NaN where an entry is missing.

    Attributes:
        lower, upper: The interval that an entry stands for. Both are `values` for a real number.
        log_width: The log of the interval's width or, for a real number, log |d values / dy|.
    """

    values: Tensor
    lower: Tensor
    upper: Tensor
    log_width: Tensor


@dataclass(frozen=True)
class Encoding(TensorGroup):
    """z = (w(y) − center) / scale, where w is log(y + shift) or the identity.

    A value on a lattice, such as a count, stands for the interval that rounds to it. One at a
    limit, such as a censored reading or an excess zero, stands for all that lies beyond the limit.

    Each field is float64 and broadcasts against values (n, C, G, T).

    Attributes:
        shift: NaN where w is the identity.
        step, origin: The lattice is origin + step · k. `step` is 0 for a real number.
        minimum, maximum: The limits, infinite where there are none.
    """

    shift: Tensor
    center: Tensor
    scale: Tensor
    step: Tensor
    origin: Tensor
    minimum: Tensor
    maximum: Tensor

    @classmethod
    def fit(cls, values: Tensor, is_linear: Tensor | None = None) -> Self:
        """Fit to a block's values (n, C, G, T), with NaN for missing entries.

        The channels that `is_linear` (C,) marks get no logarithm.
        """
        sample = values.permute(0, 2, 1, 3).flatten(0, 1)
        sample = sample[~sample.isnan().flatten(1).all(dim=1)]
        is_linear = torch.zeros(values.shape[1]) if is_linear is None else is_linear
        channels = map(_fit_channel, sample.unbind(dim=1), is_linear.tolist())
        fields = zip(*channels, strict=True)
        return cls(*(torch.stack(field)[:, None] for field in fields))

    @property
    def has_intervals(self) -> bool:
        return bool((self.step > 0).any() or self.minimum.isfinite().any()) or bool(
            self.maximum.isfinite().any()
        )

    @property
    def rounding_sd(self) -> Tensor:
        """(C,): the sd in z of rounding a typical value to the lattice."""
        slope = (-self.center).exp().where(self.shift.isfinite(), 1.0) / self.scale
        return (self.step * slope / math.sqrt(12)).amin(dim=(1, 2)).float()

    def select(self, channels: slice | Tensor, positions: slice | Tensor = slice(None)) -> Self:
        fields = {name: field[channels][..., positions] for name, field in vars(self).items()}
        return replace(self, **fields)

    def remove_limits(self, is_unlimited: Tensor) -> Self:
        """Return the encoding without the limits of the channels that `is_unlimited` (C,) marks."""
        mask = is_unlimited[:, None, None]
        minimum, maximum = (
            self.minimum.masked_fill(mask, -math.inf),
            self.maximum.masked_fill(mask, math.inf),
        )
        return replace(self, minimum=minimum, maximum=maximum)

    def encode(self, values: Tensor) -> Tensor:
        """Return z in float32."""
        warped = _warp(values.double(), self.shift)
        return ((warped - self.center) / self.scale).clamp(-MAX_ENCODED, MAX_ENCODED).float()

    def create_targets(self, values: Tensor) -> Targets:
        values = values.double().clamp(self.minimum, self.maximum)
        encoded, log_width = self.encode(values), -self.scale.log()
        if self.shift.isfinite().any():
            log_slope = -_warp(values, self.shift).where(self.shift.isfinite(), 0.0)
            log_width = log_width + log_slope.masked_fill(values + self.shift <= 0, MIN_LOG_SLOPE)
        if not self.has_intervals:
            return Targets(encoded, encoded, encoded, log_width.float().expand_as(encoded))
        lower = self.encode(values - self.step / 2).masked_fill(
            values <= self.minimum, -MAX_ENCODED
        )
        upper = self.encode(values + self.step / 2).masked_fill(values >= self.maximum, MAX_ENCODED)
        log_width = log_width + self.step.where(self.step > 0, 1.0).log()
        return Targets(encoded, lower, upper, log_width.float().expand_as(encoded))

    def decode(self, encoded: Tensor) -> Tensor:
        """Return the values in float64, rounded to the lattice and clamped to the limits."""
        warped = self.center + self.scale * encoded.double()
        values = warped.where(self.shift.isnan(), warped.clamp(max=80).exp() - self.shift)
        rounded = self.origin + self.step * ((values - self.origin) / self.step).round()
        return values.where(self.step == 0, rounded).clamp(self.minimum, self.maximum)

    def round_to_boundaries(self, encoded: Tensor) -> Tensor:
        """Return the nearest z at which one value's interval ends and the next one's begins."""
        values = self.decode(encoded)
        is_below = (encoded < self.encode(values)) & (values > self.minimum)
        is_below |= values >= self.maximum
        return self.encode(values + self.step * (0.5 - is_below.double()))


def _warp(values: Tensor, shift: Tensor) -> Tensor:
    if shift.isnan().all():
        return values
    return values.where(shift.isnan(), (values + shift).clamp(min=1e-300).log())


def _fit_channel(values: Tensor, is_linear: bool) -> list[Tensor]:
    """Return the fields of `Encoding`, each (T,), for one channel's values (n, T)."""
    length = values.shape[1]
    sample = values[: max(MAX_SAMPLE_VALUES // length, 256)].double()
    shift = torch.tensor(math.nan).double() if is_linear else _select_shift(sample)
    warped = _warp(sample, shift)
    center, scale = _measure_spread(warped)
    varying = scale[scale > 0]
    typical = varying.median() if len(varying) else torch.tensor(1.0)
    offsets = (center - center.median()).abs() / typical
    ratios = torch.cat([varying / typical, typical / varying, offsets])
    # Lags are only comparable on a shared scale.
    if ratios.max() <= MAX_SHARED_SCALE_RATIO:
        values, sample = values.reshape(-1, 1), sample.reshape(-1, 1)
        center, scale = _measure_spread(warped.reshape(-1, 1)[:MAX_SAMPLE_VALUES])
    scale = scale.where(scale > 0, typical)
    fields = [shift, center, scale, *_find_lattice(sample), *_find_limits(values)]
    return [field.double().expand(length) for field in fields]


def _select_shift(values: Tensor) -> Tensor:
    """Return the shift of a logarithm under which `values` (n, T) are closer to normal, or NaN."""
    identity = torch.tensor(math.nan, dtype=torch.float64)
    positive = values[values > 0]
    if (values < 0).any() or not len(positive):
        return identity
    shift = positive.min() * (values == 0).any()
    logs = _warp(values, shift)
    gains = (_compute_sd(values) / _compute_sd(logs)).log() - logs.nanmean(dim=0)
    return shift if gains.nan_to_num(0, 0, 0).mean() > MIN_LOG_GAIN else identity


def _compute_sd(values: Tensor) -> Tensor:
    return (values - values.nanmean(dim=0)).square().nanmean(dim=0).sqrt()


def _measure_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's median, and its sd as its quantiles give it, if they differ."""
    low, median, high = compute_quantiles(values, (0.16, 0.5, 0.84)).nan_to_num()
    return median, ((high - low) / 2).where(high > low, _compute_sd(values).nan_to_num())


def _find_lattice(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the step and the origin of each column's lattice. The step is 0 if it has none."""
    ordered = torch.from_numpy(np.sort(values[: 2**14].numpy(), axis=0))
    origin, gaps = ordered[0].nan_to_num(), ordered.diff(dim=0, prepend=ordered[:1])
    step = gaps.where(gaps > 0, math.inf).amin(dim=0)
    multiples = (values - origin) / step
    has_ties = (gaps == 0).sum(dim=0) > (gaps > 0).sum(dim=0)
    is_lattice = ((multiples - multiples.round()).abs().nan_to_num() < 1e-3).all(dim=0)
    is_lattice &= has_ties & step.isfinite() & (multiples.nan_to_num().amax(dim=0) < 1e4)
    # Large floating-point numbers are all whole.
    is_whole = ((values % 1).nan_to_num() == 0).all(dim=0) & (origin.abs() < 2**22)
    return step.where(is_lattice, is_whole.double()), origin


def _find_limits(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's extremes where they repeat, and ∓inf elsewhere."""
    limits = []
    for sign in (-1, 1):
        extreme = (sign * values).nan_to_num(-math.inf).amax(dim=0)
        repeats = (sign * values == extreme).sum(dim=0) >= min(MIN_LIMIT_COUNT, len(values) / 4)
        limits.append(sign * extreme.where(repeats, math.inf))
    return limits[0], limits[1]
