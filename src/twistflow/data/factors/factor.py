"""The interface of a prior's factor, and the factor that is known only through its sampler."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from twistflow.arrays import Array, to_real_array
from twistflow.data.global_random import use_seeded_global_generators
from twistflow.spaces.support.edges import find_edges, with_natural_limits
from twistflow.spaces.transforms.dequantizer import find_point_masses, is_whole

PROBE_COUNT = 8
SUPPORT_SAMPLE_SIZE = 10_000


class Support(NamedTuple):
    """The values that a distribution can take. Each field broadcasts to the shape of one draw.

    Attributes:
        low, high: The bounds, or one period of a periodic variable.
        discrete: Whether every value is a point mass.
        integer: Whether those point masses are all integers.
        periodic: Whether `low` and `high` are the same point of a circle.
        constrained: Whether the variable is constrained by others, as on a simplex or a sphere.
    """

    low: Any = -math.inf
    high: Any = math.inf
    discrete: Any = False
    integer: Any = False
    periodic: Any = False
    constrained: Any = False

    def broadcast(self, shape: Sequence[int]) -> "Support":
        return Support(*(np.broadcast_to(field, shape) for field in self))

    @classmethod
    def concatenate(cls, supports: Sequence["Support"]) -> "Support":
        """Return flat fields (D,), from supports that are broadcast to their shapes."""
        return cls(*(np.concatenate(fields, axis=None) for fields in zip(*supports, strict=True)))


class Factor(ABC):
    """One of a prior's independent distributions. Its values are batches (N, *shape).

    Attributes:
        probes: A few draws, for checking the distribution.
    """

    has_density = True

    def __init__(self, distribution: Any) -> None:
        self.distribution = distribution
        self.probes = self.sample(PROBE_COUNT, np.random.default_rng(0))
        if self.probes.shape[:1] != (PROBE_COUNT,):
            raise ValueError(f"{PROBE_COUNT} draws have shape {self.probes.shape}")
        self.shape: tuple[int, ...] = self.probes.shape[1:]
        self.size = math.prod(self.shape)
        self.support = self._find_support().broadcast(self.shape)

    @abstractmethod
    def sample(self, count: int, rng: np.random.Generator) -> Array: ...

    def log_prob(self, values: Array) -> Array:
        """Return (N,): the log density, which is −∞ outside the support."""
        support = self.support
        result = np.full(len(values), -np.inf)
        with np.errstate(all="ignore"):
            in_bounds = np.isfinite(values) & (support.low <= values) & (values <= support.high)
            possible = in_bounds & (~support.integer | (values % 1 == 0))
            inside = possible.reshape(len(values), self.size).all(axis=1)
            if inside.any():
                terms = np.reshape(self._compute_log_terms(values[inside]), (inside.sum(), -1))
                result[inside] = terms.sum(axis=1)
        return result

    @abstractmethod
    def _find_support(self) -> Support: ...

    def _compute_log_terms(self, values: Array) -> Any:
        """Return terms (N, ...) whose sum is the log density, for values within the bounds."""
        raise NotImplementedError


class SamplerFactor(Factor):
    """An object with `rvs(size, random_state)` or `sample(shape)`, and no density.

    Its bounds and discreteness are inferred from its draws, by the rules that `fit` applies to x.
    """

    has_density = False

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        size = max(count, 2)  # SciPy drops the batch axis of a single draw
        with use_seeded_global_generators(rng):
            if hasattr(self.distribution, "rvs"):
                draws = self.distribution.rvs(size=size, random_state=rng)
            else:
                draws = self.distribution.sample((size,))
        draws = np.atleast_1d(to_real_array(draws, "A draw"))
        if len(draws) != size:
            raise ValueError(f"{size} draws have shape {draws.shape}")
        return draws[:count]

    def _find_support(self) -> Support:
        draws = self.sample(SUPPORT_SAMPLE_SIZE, np.random.default_rng(0))
        if not np.isfinite(draws).all():
            raise ValueError("its draws contain NaN or infinity")
        columns = draws.reshape(len(draws), -1).T.astype(np.float64)
        support = Support.concatenate([_infer_support(column) for column in columns])
        return Support(*(field.reshape(self.shape) for field in support))


def _infer_support(column: Array) -> Support:
    low, high = with_natural_limits(column, *find_edges(column))
    integer = is_whole(column)
    discrete = integer or bool(np.isin(column, find_point_masses(column)).all())
    return Support(low, high, discrete, integer)


def is_instance_by_name(value: Any, *class_names: str) -> bool:
    """Return `isinstance` for classes that are private, or in a package that may be absent."""
    return any(base.__name__ in class_names for base in type(value).__mro__)
