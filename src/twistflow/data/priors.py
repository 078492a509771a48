"""The user's prior as a distribution of flat rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from twistflow.arrays import Array
from twistflow.data.factors.factor import Factor, SamplerFactor, Support
from twistflow.data.factors.pytorch import TorchFactor, has_torch_density
from twistflow.data.factors.scipy_stats import find_scipy_factor, freeze_distribution, is_family
from twistflow.errors import InputError


@dataclass(frozen=True)
class Prior:
    """Independent `factors`, whose values are concatenated into rows (N, D).

    Attributes:
        keys: The name of each factor, if the user gave a dict.
        shape: That of one x, if it is an array.
    """

    factors: tuple[Factor, ...]
    keys: tuple[str, ...] | None
    shape: tuple[int, ...]

    @classmethod
    def from_distribution(cls, prior: Any) -> "Prior":
        """Return the prior of one distribution, or of a list or dict of independent ones.

        Each is from SciPy, PyTorch or sbi, or has `rvs(size, random_state)` or `sample(shape)`.
        """
        if isinstance(prior, Prior):
            return prior
        if not isinstance(prior, Mapping | list | tuple):
            factor = _create_factor(prior, "The prior")
            return cls((factor,), None, factor.shape)
        if not prior:
            raise InputError("The prior is empty.")
        keys = tuple(prior) if isinstance(prior, Mapping) else None
        if keys:
            factors = tuple(_create_factor(prior[key], f"The prior of {key!r}") for key in keys)
        else:
            factors = tuple(
                _create_factor(one, f"Prior {index}") for index, one in enumerate(prior)
            )
        return cls(factors, keys, (sum(factor.size for factor in factors),))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_density(self) -> bool:
        """False if a factor is known only through its sampler, so that `log_prob` raises."""
        return all(factor.has_density for factor in self.factors)

    @cached_property
    def support(self) -> Support:
        """Each field is (D,)."""
        return Support.concatenate([factor.support for factor in self.factors])

    @property
    def bounds(self) -> Array:
        """(2, D), infinite where there is no bound."""
        return np.array([self.support.low, self.support.high], dtype=float)

    @property
    def discrete(self) -> Array:
        """(D,): which columns take only point masses, whether or not they are integers."""
        return self.support.discrete

    @property
    def periodic(self) -> Array:
        """(D,): which columns are angles. Their bounds are one period."""
        return self.support.periodic

    @property
    def is_constrained(self) -> bool:
        """Whether the draws lie on a set of lower dimension, such as a simplex."""
        return bool(self.support.constrained.any())

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Return rows (count, D) of float64."""
        draws = [factor.sample(count, rng).reshape(count, factor.size) for factor in self.factors]
        return np.concatenate(draws, axis=1, dtype=float)

    def log_prob(self, rows: Array) -> Array:
        """Return (N,) for rows (N, D): the log density, which is −∞ outside the support."""
        if not self.has_density:
            raise InputError(
                "This prior has a sampler and no density, which only focus accepts. Give a SciPy "
                "or PyTorch distribution."
            )
        total = np.zeros(len(rows))
        with np.errstate(invalid="ignore"):
            for factor, values in zip(self.factors, self._split(rows), strict=True):
                total += factor.log_prob(values)
        return np.where(np.isnan(total), -np.inf, total)

    def unflatten(self, rows: Array) -> Any:
        """Return a row (D,) or rows (N, D) as the user's x: a dict for a dict, or else an array.

        An array has an integer dtype only if all its columns are integers.
        """
        if self.keys is None:
            return _cast_values(rows.reshape((*rows.shape[:-1], *self.shape)), self.support)
        parts = zip(self.keys, self.factors, self._split(rows), strict=True)
        return {key: _cast_values(values, factor.support) for key, factor, values in parts}

    def _split(self, rows: Array) -> list[Array]:
        offsets = np.cumsum([factor.size for factor in self.factors])[:-1]
        return [
            columns.reshape((*rows.shape[:-1], *factor.shape))
            for factor, columns in zip(self.factors, np.split(rows, offsets, axis=-1), strict=True)
        ]


def _cast_values(values: Array, support: Support) -> Any:
    return values.astype(int if support.integer.all() else float)[()]


def _create_factor(distribution: Any, label: str) -> Factor:
    """Return the adapter for `distribution`, checked on a few of its own draws."""
    if isinstance(distribution, type) or is_family(distribution):
        name = getattr(distribution, "name", None) or getattr(distribution, "__name__", "it")
        raise InputError(f"{label} is a family of distributions. Call {name} with its parameters.")
    if not hasattr(distribution, "rvs") and not hasattr(distribution, "sample"):
        raise InputError(
            f"{label} must be a SciPy or PyTorch distribution, or have rvs(size, random_state) or "
            f"sample(shape), but it is a {type(distribution).__name__}."
        )
    distribution = freeze_distribution(distribution)
    kind = TorchFactor if has_torch_density(distribution) else find_scipy_factor(distribution)
    try:
        factor = (kind or SamplerFactor)(distribution)
        log_prob = factor.log_prob(factor.probes) if factor.has_density else np.zeros(1)
    except (ValueError, TypeError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"{label} cannot give draws and their density: {error}") from error
    if np.isnan(factor.probes).any() or np.isnan(log_prob).any():
        raise InputError(f"{label} gives NaN. Check its parameters.")
    if np.isneginf(log_prob).all():
        raise InputError(f"{label} gives its own draws a density of 0. Check its parameters.")
    return factor
