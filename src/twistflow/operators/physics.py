"""A known forward operator with its noise, on the spaces of a model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, get_named_parts, to_float64_tensor
from twistflow.chunks import make_chunks
from twistflow.data.global_random import (
    GLOBAL_RANDOM_LOCK,
    preserve_global_generators,
    seed_global_generators,
)
from twistflow.devices import CPU, create_generator
from twistflow.errors import InputError
from twistflow.operators.batches import to_rows
from twistflow.operators.known import KnownOperator, ScanSettings
from twistflow.operators.noise import (
    POISSON,
    NoiseModel,
    NoiseSpec,
    SimulatedNoise,
    SimulatedNoiseModel,
    create_noise_model,
    get_members,
)
from twistflow.operators.projection import Projector
from twistflow.operators.signature import assign_parts
from twistflow.spaces.parts import Parts, SeparateParts
from twistflow.spaces.space import Space

MAX_MATRIX_VALUES = 2**26  # of an operator that has no adjoint
SIGNATURE_TOLERANCE = 1e-3  # relative


@dataclass(frozen=True)
class Misfit:
    """Statistics of y − A(x) on the training pairs, in y's units.

    Attributes:
        rms: Over the entries that were sampled.
        max_rms: The largest of any one pair, over all entries.
        linear: Whether the operator is affine, and draws can be projected onto y.
        signature: `Physics.signature`, which distinguishes the operator from another.
    """

    rms: float
    max_rms: float
    noiseless: bool
    linear: bool
    signature: float


class Physics:
    """An operator and its noise. Methods take flat rows in the user's units.

    If y has parts, the operator takes some as settings and predicts the others, which make up the
    space `measured`, of M values.
    """

    def __init__(
        self, function: Any, x: Space, y: Space, device: torch.device = CPU, noise: NoiseSpec = 0.0
    ) -> None:
        self.x, self.y, self.device, self.noise_spec = x, y, device, noise
        self._parts = y.parts if isinstance(y, Parts) else {}
        self._roles = assign_parts(function, list(self._parts), noise)
        self.measured = self._create_measured_space()
        self.origin = to_float64_tensor(x.decode(torch.zeros(1, x.size)))
        self._typical_y = to_float64_tensor(y.decode(torch.zeros(1, y.size)))
        self.operator = KnownOperator(
            function, x, self.measured, self.origin, device, self.get_settings(self._typical_y)
        )
        self.noise: NoiseModel
        if isinstance(noise, SimulatedNoise):
            sizes = [part.size for part in get_members(self.measured)]
            self.noise = SimulatedNoiseModel(noise, sizes, self._simulate_noise)
        else:
            self.noise = create_noise_model(noise, y, self.measured)

    @property
    def is_fixed(self) -> bool:
        """Whether y holds nothing but measurements, so that all scans have the same physics."""
        return self.measured is self.y

    @property
    def setting_spaces(self) -> dict[str, Space]:
        """The parts of y that are not measurements."""
        measurements = self._roles.measurements
        return {name: part for name, part in self._parts.items() if name not in measurements}

    @property
    def has_count_data(self) -> bool:
        return isinstance(self.noise_spec, str) and self.noise_spec == POISSON

    def with_spaces(self, x: Space, y: Space) -> "Physics":
        return Physics(self.operator.function, x, y, self.device, self.noise_spec)

    def with_noise(self, noise: NoiseSpec) -> "Physics":
        return Physics(self.operator.function, self.x, self.y, self.device, noise)

    def get_settings(self, y: Tensor) -> ScanSettings:
        parts = self._split(y)
        return {name: (self._parts[name], parts[name]) for name in self._roles.settings}

    def get_measurement(self, y: Tensor) -> Tensor:
        """Return the measured columns (n, M) of whole rows `y`."""
        return y if self.is_fixed else y[:, self._measured_columns.to(y.device)]

    def predict(self, x: Tensor, y: Tensor) -> Tensor:
        """Return A(x) (n, M), with the settings of the scans `y`."""
        return self.operator(x, self.get_settings(y))

    def compute_sampling_mask(self, y: Tensor) -> Tensor:
        """Return (n, M): False where the operator gives 0 for any x, as it does outside a mask."""
        if self._roles.settings:
            return self._find_responsive_entries(y)
        return self._fixed_sampling_mask.to(y.device).expand(len(y), -1)

    def simulate(self, x: Array, y: Array, rng: np.random.Generator) -> Array:
        """Return the rows `y` with new noisy measurements of `x`. Unsampled entries are kept."""
        simulated = np.empty(y.shape, self.y.dtype)
        for chunk in make_chunks(len(x), max(self.x.size, self.y.size), self.operator.device):
            rows = to_float64_tensor(y[chunk])
            noisy = self.noise.draw(self.predict(to_float64_tensor(x[chunk]), rows), rows, rng)
            is_sampled = self.compute_sampling_mask(rows)
            rows[:, self._measured_columns] = noisy.where(is_sampled, self.get_measurement(rows))
            simulated[chunk] = rows.numpy()
        return simulated

    def complete_observations(self, x: Any, y: Any, rng: np.random.Generator) -> Any:
        """Return the user's `y`, with simulated measurements of `x` if it has none."""
        settings = get_named_parts(y) or {}
        if y is not None and not (settings and set(settings) == set(self.setting_spaces)):
            return y
        x_rows, batch_shape = self.x.to_batch_rows(x)
        blanks = {
            part.label: np.zeros((*batch_shape, *part.shape), part.array_dtype)
            for part in get_members(self.measured)
        }
        y_rows, _ = self.y.to_valid_rows(blanks | settings if self._parts else blanks[self.y.label])
        return self.y.unflatten(self.simulate(x_rows, y_rows, rng))

    def measure_misfit(self, x: Tensor, y: Tensor) -> Misfit:
        measurement = self.get_measurement(y)
        squares = (measurement - self.predict(x, y)).square()
        is_sampled = self.compute_sampling_mask(y)
        rms = float(squares[is_sampled].mean().sqrt()) if is_sampled.any() else math.inf
        has_small_matrix = self.x.size * max(self.x.size, self.y.size) <= MAX_MATRIX_VALUES
        can_project = self.operator.has_transpose or has_small_matrix
        return Misfit(
            rms=rms,
            max_rms=float(squares.mean(dim=1).max().sqrt()),
            noiseless=rms <= 1e-4 * float(measurement.var(dim=0).mean().sqrt()),
            linear=can_project and self.operator.is_affine(x, self.get_settings(y)),
            signature=self.signature,
        )

    def project(self, draws: Tensor, y: Tensor, radius: float) -> Tensor:
        """See `Projector.project`."""
        self.require_unchanged()
        return self._projector.project(draws, y, radius)

    @cached_property
    def signature(self) -> float:
        """A weighted norm of the response to one fixed x, when it was first requested."""
        return self._compute_signature()

    def has_signature(self, signature: float) -> bool:
        return math.isclose(self.signature, signature, rel_tol=SIGNATURE_TOLERANCE)

    def require_unchanged(self) -> None:
        """Raise if the operator depends on state that has changed since `fit` or `load`."""
        if not self.has_signature(self._compute_signature()):
            raise InputError(
                "The operator's result has changed since the model was fitted or loaded: it is "
                "random, or a variable that it refers to has changed. Restore that variable, or "
                "pass the operator as an object, of which the model keeps a copy."
            )

    def _compute_signature(self) -> float:
        probe = torch.from_numpy(self.x.decode(torch.arange(self.x.size).cos()[None] / 2))
        response = self.predict(probe.expand(2, -1), self._typical_y.expand(2, -1))[0].nan_to_num()
        return float((response * torch.linspace(1, 2, len(response))).norm())

    def _create_measured_space(self) -> Space:
        members = tuple(self._parts[name] for name in self._roles.measurements)
        if self._parts and not members:
            raise InputError("The operator takes all of y, so none of it is a measurement.")
        if len(members) == 1:
            return members[0]
        if len(members) == len(self._parts):
            return self.y
        return SeparateParts.from_members(self.y.label, members)

    def _split(self, y: Tensor) -> Mapping[str, Tensor]:
        return self.y.split(y) if isinstance(self.y, Parts) else {}

    def _simulate_noise(self, mean: Tensor, y: Tensor, rng: np.random.Generator) -> Tensor:
        """Call a `SimulatedNoise`'s function, with the global generators seeded from `rng`."""
        spec, operator = self.noise_spec, self.operator
        assert isinstance(spec, SimulatedNoise)

        def add_noise(clean: Any, **settings: Any) -> Any:
            if spec.is_operator_noise:
                return operator.function.sensor(operator.function.noise(clean, **settings))
            if spec.function is None:
                raise InputError(
                    "This model's noise was a function, which a file cannot hold, so the loaded "
                    "model cannot simulate y. Pass y to check, a simulator to "
                    "check_observation, or `noise` to fit."
                )
            return spec.function(clean)

        with GLOBAL_RANDOM_LOCK, preserve_global_generators(), torch.no_grad():
            seed_global_generators(int(rng.integers(2**63)), 0)
            noisy = operator.call(add_noise, self.measured, mean, self.get_settings(y))
        return to_rows(self.measured, noisy, len(mean), "The noise function").to(mean)

    @cached_property
    def _measured_columns(self) -> Tensor:
        columns = torch.arange(self.y.size)
        if self.is_fixed:
            return columns
        return torch.cat([self._split(columns)[name] for name in self._roles.measurements])

    @cached_property
    def _projector(self) -> Projector:
        return Projector(self.operator, self.x, self.y, self.origin)

    @cached_property
    def _fixed_sampling_mask(self) -> Tensor:
        return self._find_responsive_entries(self._typical_y.expand(2, -1))[:1]

    @cached_property
    def _probes(self) -> Tensor:
        """A bright x and a dark x, (2, D), each of white noise."""
        noise = torch.rand(2, self.x.size, generator=create_generator(0))
        encoded = (1 + 2 * noise) * torch.tensor([[1.0], [-1.0]])
        return to_float64_tensor(getattr(self.x, "without_constants", self.x).decode(encoded))

    def _find_responsive_entries(self, y: Tensor) -> Tensor:
        bright, dark = (self.predict(x.expand(len(y), -1), y) for x in self._probes.to(y.device))
        return (bright != 0) | (dark != 0)
