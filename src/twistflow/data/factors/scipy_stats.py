"""SciPy's distributions as factors: frozen ones, random variables, and multivariate ones."""

import math
from typing import Any

import numpy as np

from twistflow.arrays import Array, to_real_array
from twistflow.data.factors.factor import Factor, Support, is_instance_by_name

CONSTRAINT_TOLERANCE = 1e-5  # relative; accepts float32 values on a simplex or a sphere


class FrozenFactor(Factor):
    """A frozen univariate distribution, such as `norm(0, 1)`. Its parameters may be arrays."""

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        size = (count, *np.shape(self.distribution.support()[0]))
        return np.asarray(self.distribution.rvs(size=size, random_state=rng))

    def _find_support(self) -> Support:
        low, high = self.distribution.support()
        if hasattr(self.distribution, "logpdf"):
            return Support(low, high)
        # `rv_discrete(values=...)` lists its point masses in `xk`, and they may be fractional.
        points = getattr(getattr(self.distribution, "dist", None), "xk", None)
        integer = points is None or (np.all((points - points[0]) % 1 == 0) & (low % 1 == 0))
        return Support(low, high, discrete=True, integer=integer)

    def _compute_log_terms(self, values: Array) -> Any:
        if hasattr(self.distribution, "logpdf"):
            return self.distribution.logpdf(values)
        return self.distribution.logpmf(values)


class VonMisesFactor(FrozenFactor):
    """`vonmises`, on the period from −π·scale to π·scale, or `vonmises_line`, around `loc`.

    SciPy's `rvs` wraps both into (−π, π) whatever the scale and the support, so it is not used.
    """

    def __init__(self, distribution: Any) -> None:
        def parse_arguments(kappa: Any, loc: Any = 0.0, scale: Any = 1.0) -> Any:
            return np.broadcast_arrays(kappa, loc, scale)

        self._kappa, self._loc, scale = parse_arguments(*distribution.args, **distribution.kwds)
        self._half_period = math.pi * scale
        self._is_periodic = bool(np.isinf(distribution.support()).all())
        super().__init__(distribution)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        half_period = self._half_period
        angles = rng.vonmises(0.0, self._kappa, (count, *self._kappa.shape))
        draws = self._loc + half_period * angles / math.pi
        if self._is_periodic:
            draws = (draws + half_period) % (2 * half_period) - half_period
        return draws

    def _find_support(self) -> Support:
        if self._is_periodic:
            return Support(-self._half_period, self._half_period, periodic=True)
        return super()._find_support()


class RandomVariableFactor(Factor):
    """A random variable of SciPy's newer API, such as `Normal()` or `truncate(Normal(), 0)`."""

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        return np.asarray(self.distribution.sample(count, rng=rng))

    def _find_support(self) -> Support:
        # Every variable has both `pdf` and `pmf`, and `pmf` of a transformed one never returns.
        discrete = is_instance_by_name(self.distribution, "DiscreteDistribution")
        low, high = self.distribution.support()
        return Support(low, high, discrete, integer=discrete)

    def _compute_log_terms(self, values: Array) -> Any:
        if self.support.discrete.all():
            return self.distribution.logpmf(values)
        return self.distribution.logpdf(values)


class MultivariateFactor(Factor):
    """An unbounded distribution with `rvs` and `logpdf`, such as `multivariate_normal`.

    SciPy's multivariate distributions do not declare their support, so the subclasses do.
    """

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        size = max(count, 2)  # SciPy drops the batch axis of a single draw
        return to_real_array(self.distribution.rvs(size=size, random_state=rng), "A draw")[:count]

    def _find_support(self) -> Support:
        return Support()

    def _compute_log_terms(self, values: Array) -> Any:
        return self.distribution.logpdf(values)


class DirichletFactor(MultivariateFactor):
    def _find_support(self) -> Support:
        return Support(0.0, 1.0, constrained=True)

    def _compute_log_terms(self, values: Array) -> Any:
        """SciPy's `logpdf` raises off the simplex and at a pole, so it is not used."""
        from scipy.special import gammaln, xlogy

        alpha = self.distribution.alpha
        log_density = xlogy(alpha - 1, values).sum(axis=1)
        log_density += gammaln(alpha.sum()) - gammaln(alpha).sum()
        return np.where(abs(values.sum(axis=1) - 1) < CONSTRAINT_TOLERANCE, log_density, -np.inf)


class WishartFactor(MultivariateFactor):
    """`wishart` or `invwishart`. Their `logpdf` takes the batch axis last."""

    def _find_support(self) -> Support:
        if not self.shape:
            return Support(low=0.0)
        return Support(low=np.where(np.eye(self.shape[0]), 0, -np.inf), constrained=True)

    def _compute_log_terms(self, values: Array) -> Any:
        matrices = values.reshape(len(values), self.distribution.dim, self.distribution.dim)
        asymmetry = abs(matrices - matrices.mT).max(axis=(1, 2))
        valid = asymmetry <= CONSTRAINT_TOLERANCE * abs(matrices).max(axis=(1, 2))
        valid &= np.linalg.eigvalsh(matrices)[:, 0] > 0
        result = np.full(len(values), -np.inf)
        if valid.any():
            result[valid] = self.distribution.logpdf(np.moveaxis(matrices[valid], 0, -1))
        return result


class SphereFactor(MultivariateFactor):
    """`vonmises_fisher`, whose `logpdf` raises off the unit sphere."""

    def _find_support(self) -> Support:
        return Support(-1.0, 1.0, constrained=True)

    def _compute_log_terms(self, values: Array) -> Any:
        norms = np.linalg.norm(values, axis=1)
        valid = abs(norms - 1) < CONSTRAINT_TOLERANCE
        directions = np.where(valid[:, None], values / norms[:, None], self.distribution.mu)
        return np.where(valid, self.distribution.logpdf(directions), -np.inf)


class CountsFactor(MultivariateFactor):
    """Counts with a fixed total: `multinomial`, `multivariate_hypergeom` or `random_table`."""

    def _find_support(self) -> Support:
        total = float(self.probes[0].sum())
        return Support(0.0, total, discrete=True, integer=True, constrained=True)

    def _compute_log_terms(self, values: Array) -> Any:
        return self.distribution.logpmf(values.astype(int))


class NormalInverseGammaFactor(MultivariateFactor):
    """Its draws are (mean, variance), which SciPy passes as two arrays."""

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        return np.stack(self.distribution.rvs(size=count, random_state=rng), axis=1)

    def _find_support(self) -> Support:
        return Support(low=np.array([-np.inf, 0.0]))

    def _compute_log_terms(self, values: Array) -> Any:
        return self.distribution.logpdf(values[:, 0], values[:, 1])


MULTIVARIATE_FACTORS: dict[str, type[Factor]] = {
    "dirichlet_frozen": DirichletFactor,
    "wishart_frozen": WishartFactor,
    "invwishart_frozen": WishartFactor,
    "vonmises_fisher_frozen": SphereFactor,
    "multinomial_frozen": CountsFactor,
    "multivariate_hypergeom_frozen": CountsFactor,
    "random_table_frozen": CountsFactor,
    "normal_inverse_gamma_frozen": NormalInverseGammaFactor,
}


def find_scipy_factor(distribution: Any) -> type[Factor] | None:
    """Return the adapter for a distribution with one of SciPy's interfaces and a density."""

    def has_methods(*names: str) -> bool:
        return all(hasattr(distribution, name) for name in names)

    if type(distribution).__name__ in MULTIVARIATE_FACTORS:
        return MULTIVARIATE_FACTORS[type(distribution).__name__]
    if is_instance_by_name(getattr(distribution, "dist", None), "vonmises_gen"):
        return VonMisesFactor
    if has_methods("sample", "logpdf", "support"):
        return RandomVariableFactor
    if has_methods("rvs", "logpdf", "support") or has_methods("rvs", "logpmf", "support"):
        return FrozenFactor
    return MultivariateFactor if has_methods("rvs", "logpdf") else None


def is_family(distribution: Any) -> bool:
    """Return whether it is a family of SciPy's, such as `norm`, that still needs parameters."""
    if not is_instance_by_name(distribution, "rv_generic"):
        return is_instance_by_name(distribution, "multi_rv_generic")
    from scipy import stats

    return distribution.numargs > 0 or getattr(stats, distribution.name, None) is distribution


def freeze_distribution(distribution: Any) -> Any:
    """Freeze one that has no parameters, such as an `rv_histogram`. Return any other as it is."""
    return distribution() if is_instance_by_name(distribution, "rv_generic") else distribution
