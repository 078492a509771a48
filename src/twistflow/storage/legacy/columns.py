"""The columns of y that a `StudentLikelihood` uses, and the power transform of each."""

from dataclasses import dataclass

import torch
from torch import Tensor

from twistflow.errors import InputError
from twistflow.tensors import TensorGroup


def apply_modulus_transform(u: Tensor, power: Tensor) -> Tensor:
    """Return sign(u) ((1 + |u|)^power − 1) / power: u at power 1, and a logarithm at power 0."""
    if (power == 1).all():
        return u
    log = u.abs().log1p()
    magnitude = torch.where(power == 0, log, (power * log).expm1() / power.clamp(min=1e-3))
    return torch.where(power == 1, u, magnitude.copysign(u))


def invert_modulus_transform(values: Tensor, power: Tensor) -> Tensor:
    magnitude = values.abs()
    log = magnitude.where(power == 0, (power * magnitude).log1p() / power.clamp(min=1e-3))
    return values.where(power == 1, log.clamp(max=80).expm1().copysign(values))


@dataclass(frozen=True)
class Columns(TensorGroup):
    """z = (modulus((y − origin) / unit, power) − centre) / scale, for R responses and C covariates.

    A response depends on x. A covariate does not, but predicts a response. The responses begin with
    the series, each laid out channels first.
    """

    responses: Tensor  # (R,), column indices
    covariates: Tensor  # (C,)
    unrelated: Tensor  # (M − R − C,)
    series: Tensor  # (S, 2), the channel count and length of each
    origin: Tensor  # (2, R + C), two terms whose sum has more digits than float32
    unit: Tensor  # (R + C,), as are the rest
    power: Tensor
    centre: Tensor
    scale: Tensor

    def encode(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the responses (n, R), NaN if missing, and the covariates (n, C), 0 if missing."""
        transformed = apply_modulus_transform(self._normalize(y), self.power)
        z = ((transformed - self.centre) / self.scale).float()
        z = z.nan_to_num(torch.nan, torch.nan, torch.nan).clamp(-1e6, 1e6)
        responses, covariates = z.tensor_split([len(self.responses)], dim=1)
        return responses, covariates.nan_to_num().clamp(-8, 8)

    def decode(self, z: Tensor) -> Tensor:
        """Return the responses z (n, R) in y's units, in float64."""
        responses = slice(len(self.responses))
        transformed = z.double() * self.scale[responses] + self.centre[responses]
        normalized = invert_modulus_transform(transformed, self.power[responses])
        return self.origin[:, responses].double().sum(dim=0) + normalized * self.unit[responses]

    def get_censoring_sides(self, z: Tensor) -> Tensor | None:
        """Return −1 where z is left-censored and 1 where right-censored, or None if none can be."""
        return None

    def compute_log_jacobian(self, y: Tensor) -> Tensor:
        """Return Σ log dz/dy (n,) over the responses that are present."""
        return self._compute_log_derivatives(y).sum(1).float()

    def split(self, z: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each series of z (..., R) as (..., channels, length), and the other columns."""
        shapes = self.series.tolist()
        sizes = [channel_count * length for channel_count, length in shapes]
        *parts, rest = z.split([*sizes, z.shape[-1] - sum(sizes)], -1)
        return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)], rest

    def _compute_log_derivatives(self, y: Tensor) -> Tensor:
        terms = (self.power - 1) * self._normalize(y).abs().log1p() - self.unit.log()
        return (terms - self.scale.log())[:, : len(self.responses)].nan_to_num(0, 0, 0)

    def _normalize(self, y: Tensor) -> Tensor:
        indices = torch.cat([self.responses, self.covariates])
        column_count = len(indices) + len(self.unrelated)
        if y.ndim != 2 or y.shape[1] != column_count:
            raise InputError(f"y must have shape (n, {column_count}), not {tuple(y.shape)}.")
        return (y.index_select(1, indices) - self.origin[0] - self.origin[1]) / self.unit


@dataclass(frozen=True)
class CensoredColumns(Columns):
    """Responses with detection limits. A value at a limit has a probability, not a density."""

    limits: Tensor  # (2, R), on z
    readings: Tensor  # (2, R), the value of y that is recorded beyond each limit

    def encode(self, y: Tensor) -> tuple[Tensor, Tensor]:
        z, covariates = super().encode(y)
        return z.clamp(*self.limits), covariates

    def decode(self, z: Tensor) -> Tensor:
        sides = self.get_censoring_sides(z)
        low, high = self.readings
        return super().decode(z).where(sides == 0, low.where(sides < 0, high))

    def get_censoring_sides(self, z: Tensor) -> Tensor:
        return (z >= self.limits[1]).float() - (z <= self.limits[0]).float()

    def _compute_log_derivatives(self, y: Tensor) -> Tensor:
        is_uncensored = self.get_censoring_sides(self.encode(y)[0]) == 0
        return super()._compute_log_derivatives(y) * is_uncensored
