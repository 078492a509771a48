"""Models of the noise in a measurement, and the forms of `fit`'s `noise` argument."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_float64_tensor, to_real_array
from twistflow.errors import InputError
from twistflow.spaces.parts import Parts
from twistflow.spaces.space import Space

POISSON = "poisson"
MIN_COUNT_VARIANCE = 0.5  # so that a mean count near 0 does not get an infinite weight
MAX_MEAN_COUNT = 1e15  # NumPy's Poisson sampler overflows not far above


class NoiseModel(Protocol):
    """Noise on the operator's result `mean` (n, M). `y` holds those scans' whole flat rows."""

    def compute_sd(self, mean: Tensor, y: Tensor) -> Tensor:
        """Return the sd of each entry, in a shape that broadcasts to the mean's."""

    def draw(self, mean: Tensor, y: Tensor, rng: np.random.Generator) -> Tensor:
        """Return noisy measurements (n, M). This default is Gaussian and independent."""
        return mean + self.compute_sd(mean, y) * torch.from_numpy(rng.standard_normal(mean.shape))


@dataclass(frozen=True)
class FixedNoise(NoiseModel):
    """Gaussian, with one sd or with one for each entry (M,)."""

    sds: Tensor

    def compute_sd(self, mean: Tensor, y: Tensor) -> Tensor:
        return self.sds.to(mean)


@dataclass(frozen=True)
class ReportedNoise(NoiseModel):
    """Gaussian. Each scan has its own sds, in the `columns` (M,) of y."""

    columns: Tensor

    def compute_sd(self, mean: Tensor, y: Tensor) -> Tensor:
        return y[:, self.columns.to(y.device)].to(mean)


@dataclass(frozen=True)
class PoissonGaussian(NoiseModel):
    """A camera's shot noise and read noise: y = gain · Poisson(A(x) / gain) + N(0, sd²).

    The variance is gain · A(x) + sd². A negative A(x) counts as 0.

    Attributes:
        gain: The value of y for one count, above 0.
        sd: That of the read noise, in y's units.
    """

    gain: float
    sd: float = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.gain, Real) and 0 < float(self.gain) < math.inf):
            raise InputError(f"gain must be a positive number, not {self.gain!r}.")
        if not (isinstance(self.sd, Real) and 0 <= float(self.sd) < math.inf):
            raise InputError(f"sd must be a number that is 0 or more, not {self.sd!r}.")
        object.__setattr__(self, "gain", float(self.gain))
        object.__setattr__(self, "sd", float(self.sd))

    def compute_sd(self, mean: Tensor, y: Tensor) -> Tensor:
        return _compute_linear_variance(mean, self.gain, self.sd**2).sqrt()

    def draw(self, mean: Tensor, y: Tensor, rng: np.random.Generator) -> Tensor:
        mean_counts = (mean / self.gain).nan_to_num().clamp(0, MAX_MEAN_COUNT)
        values = self.gain * rng.poisson(mean_counts.numpy())
        return to_float64_tensor(rng.normal(values, self.sd) if self.sd else values)


@dataclass(frozen=True)
class SimulatedNoise:
    """Noise that is known only through a function from noiseless to noisy batches.

    Training pairs come from the function. Data-consistency steps use a Gaussian approximation,
    whose variance is slope · A(x) + intercept.

    Attributes:
        is_operator_noise: Whether it is the operator's own `noise` and `sensor`.
        slopes, intercepts: One for each measurement, set by `fit_variance`.
        function: The user's. A model file does not hold it.
    """

    is_operator_noise: bool
    slopes: tuple[float, ...] = ()
    intercepts: tuple[float, ...] = ()
    function: Callable[[Any], Any] | None = field(default=None, repr=False)

    def fit_variance(self, means: list[Array], residuals: list[Array]) -> Self:
        """Return a copy that is fitted to the sampled entries of each measurement."""
        from scipy.optimize import nnls  # slow to import

        slopes, intercepts = [], []
        for mean, residual in zip(means, residuals, strict=True):
            signal = mean.clip(min=0)
            unit = float(signal.mean()) or 1.0
            design = np.column_stack([signal / unit, np.ones_like(signal)])
            (slope, intercept), _ = nnls(design, residual**2)
            slopes.append(float(slope) / unit)
            intercepts.append(float(intercept))
        return replace(self, slopes=tuple(slopes), intercepts=tuple(intercepts))


@dataclass(frozen=True)
class SimulatedNoiseModel(NoiseModel):
    """`simulate` implements `draw`. `sizes` are the numbers of entries of the measurements."""

    spec: SimulatedNoise
    sizes: list[int]
    simulate: Callable[[Tensor, Tensor, np.random.Generator], Tensor]

    def compute_sd(self, mean: Tensor, y: Tensor) -> Tensor:
        parts = zip(
            mean.split(self.sizes, dim=1), self.spec.slopes, self.spec.intercepts, strict=True
        )
        return torch.cat([_compute_linear_variance(*part) for part in parts], dim=1).sqrt()

    def draw(self, mean: Tensor, y: Tensor, rng: np.random.Generator) -> Tensor:
        return self.simulate(mean, y, rng)


# As it is stored. A float or a tensor is an sd, and a string is "poisson" or a part of y.
NoiseSpec = float | str | Tensor | PoissonGaussian | SimulatedNoise


def parse_noise(noise: Any, operator: Any = None) -> NoiseSpec | None:
    """Return the validated `noise` argument or, if that is None, the operator's own noise."""
    if noise is None:
        return SimulatedNoise(is_operator_noise=True) if _has_own_noise(operator) else None
    if isinstance(noise, str | PoissonGaussian):
        return noise
    if callable(noise):
        return SimulatedNoise(is_operator_noise=False, function=noise)
    sds = to_float64_tensor(to_real_array(noise, "noise"))
    if not (sds.numel() and sds.isfinite().all() and sds.min() >= 0):
        description = repr(noise) if sds.numel() < 5 else "this array"
        raise InputError(f"noise must be an sd or an array of them, 0 or more, not {description}.")
    return sds if sds.ndim else float(sds)


def create_noise_model(
    spec: float | str | Tensor | PoissonGaussian, y: Space, measured: Space
) -> NoiseModel:
    """Return the model of the noise on `measured`, which is all or part of `y`."""
    if isinstance(spec, float):
        return FixedNoise(torch.tensor(spec, dtype=torch.float64))
    if isinstance(spec, Tensor):
        return FixedNoise(to_float64_tensor(_broadcast_to_row(spec.numpy(), measured, "noise")))
    if isinstance(spec, str) and isinstance(y, Parts) and spec in y.parts:
        part = y.parts[spec]
        columns = part.unflatten(y.split(np.arange(y.size))[spec])
        return ReportedNoise(
            torch.tensor(_broadcast_to_row(columns, measured, f"y['{spec}']")).long()
        )
    if isinstance(spec, str) and spec.lower() != POISSON:
        raise InputError(
            f"noise is {spec!r}, which is neither 'poisson' nor the name of a part of y."
        )
    if any(part.is_complex for part in get_members(measured)):
        raise InputError("Poisson noise is for counts, but y is complex.")
    return spec if isinstance(spec, PoissonGaussian) else PoissonGaussian(gain=1.0)


def get_members(space: Space) -> tuple[Space, ...]:
    """Return the parts of `space`, or `space` itself if it has none."""
    return space.members if isinstance(space, Parts) else (space,)


def _has_own_noise(operator: Any) -> bool:
    """Return whether `operator` is a deepinv physics object with a noise or a sensor model."""
    if not all(callable(getattr(operator, name, None)) for name in ("A", "noise", "sensor")):
        return False
    if any(_has_own_noise(member) for member in getattr(operator, "physics_list", ())):
        return True
    noise_model = getattr(operator, "noise_model", None)
    has_noise = noise_model is not None and type(noise_model).__name__ != "ZeroNoise"
    return has_noise or not _is_identity(getattr(operator, "sensor_model", lambda x: x))


def _is_identity(function: Any) -> bool:
    """Return whether `function` is `lambda x: x`, which is deepinv's default sensor model."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_code == (lambda x: x).__code__.co_code


def _compute_linear_variance(mean: Tensor, gain: float, intercept: float) -> Tensor:
    return (gain * mean.clamp(min=0) + intercept).clamp(min=MIN_COUNT_VARIANCE * gain**2)


def _broadcast_to_row(values: Array, measured: Space, label: str) -> Array:
    """Return one flat row (M,). The real and imaginary parts of an entry share its value."""
    rows = []
    for part in get_members(measured):
        try:
            broadcast = np.broadcast_to(values, part.shape)
        except ValueError as error:
            raise InputError(
                f"{label} has shape {values.shape}, which does not broadcast to the measurement's "
                f"{part.shape}."
            ) from error
        rows.append(part.flatten(broadcast[None] * (1 + 1j if part.is_complex else 1))[0])
    return np.concatenate(rows)
