"""The contract of `Prior`, over every distribution that SciPy, PyTorch and sbi offer."""

import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.stats._distr_params import distcont, distdiscrete
from torch import distributions as td

from twistflow import InputError
from twistflow.data.priors import Prior

INF, PI = math.inf, math.pi
DRAW_COUNT = 24
ONE, TWO, THREE = torch.ones(1), torch.tensor([1.0, 2.0]), torch.tensor([1.0, 2.0, 3.0])
COVARIANCE = np.array([[2.0, 0.5], [0.5, 1.0]])
DIAGONAL_LOW = [0, -INF, -INF, 0]


@dataclass
class Case:
    """A distribution and its expected support, with a value for all columns or one for each."""

    distribution: object
    low: object = -INF
    high: object = INF
    discrete: object = False
    periodic: object = False
    constrained: bool = False
    log_prob: Callable | None = None  # where the library's own has another signature


def draw_from_library(distribution):
    if isinstance(distribution, td.Distribution):
        with torch.random.fork_rng([]):
            torch.manual_seed(1)
            return distribution.sample((DRAW_COUNT,))
    if hasattr(distribution, "rvs"):
        shape = np.shape(distribution.support()[0]) if hasattr(distribution, "support") else ()
        draws = distribution.rvs(
            size=(DRAW_COUNT, *shape) if shape else DRAW_COUNT,
            random_state=np.random.default_rng(1),
        )
        return np.stack(draws, axis=1) if isinstance(draws, tuple) else draws
    return distribution.sample(DRAW_COUNT, rng=1)


def compute_library_log_prob(case, draws):
    if case.log_prob is not None:
        return case.log_prob(draws)
    if isinstance(case.distribution, td.Distribution):
        return case.distribution.log_prob(draws)
    return getattr(case.distribution, "logpmf" if np.all(case.discrete) else "logpdf")(draws)


def check_contract(case):
    prior = Prior.from_distribution(case.distribution)
    draws = draw_from_library(case.distribution)
    rows = np.asarray(draws, dtype=float).reshape(DRAW_COUNT, -1)
    low, high = prior.bounds
    assert prior.size == rows.shape[1]
    assert low == pytest.approx(np.broadcast_to(case.low, prior.size), abs=1e-6)
    assert high == pytest.approx(np.broadcast_to(case.high, prior.size), abs=1e-6)
    assert (prior.discrete == case.discrete).all()
    assert (prior.periodic == case.periodic).all()
    assert prior.is_constrained == case.constrained

    expected = np.reshape(np.asarray(compute_library_log_prob(case, draws)), (DRAW_COUNT, -1))
    assert prior.log_prob(rows) == pytest.approx(expected.sum(axis=1), rel=1e-4, abs=1e-4)
    assert np.array_equal(np.reshape(prior.unflatten(rows), rows.shape), rows)

    own = prior.sample(DRAW_COUNT, np.random.default_rng(2))
    assert ((low <= own) & (own <= high)).all()
    for column in range(prior.size):
        ranks = stats.rankdata(np.r_[own[:, column], rows[:, column]]) / (2 * DRAW_COUNT + 1)
        assert ranks[:DRAW_COUNT].mean() == pytest.approx(0.5, abs=0.17)  # 4 standard errors
        impossible = [low[column] - 0.25, high[column] + 0.25]
        if prior.discrete[column] or case.constrained:
            impossible.append(rows[0, column] + 0.123)
        outside = np.repeat(rows[:1], len(impossible), axis=0)
        outside[:, column] = impossible
        is_wishart_diagonal = case.constrained and high[column] == INF and low[column] == 0
        checked = outside[:2] if is_wishart_diagonal else outside
        assert np.isneginf(prior.log_prob(checked)).all()


FROZEN = {name: shapes for name, shapes in distcont + distdiscrete if isinstance(name, str)}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", sorted(set(FROZEN) - {"studentized_range"}))
def test_scipy_frozen_distribution(name):
    """`studentized_range` is omitted, since SciPy needs 0.2 s for each of its draws."""
    distribution = getattr(stats, name)(*FROZEN[name])
    if name == "vonmises":
        check_contract(Case(distribution, -PI, PI, periodic=True))
    else:
        discrete = isinstance(distribution.dist, stats.rv_discrete)
        check_contract(Case(distribution, *distribution.support(), discrete))


def create_scipy_cases():
    normal, histogram = stats.Normal(), stats.rv_histogram(([1, 3], [0, 1, 2]))
    points = stats.rv_discrete(values=([1, 2.5, 4], [0.2, 0.5, 0.3]))
    dirichlet, inverse_gamma = stats.dirichlet([0.5, 2, 3]), stats.normal_inverse_gamma(0, 1, 3, 1)
    wishart, invwishart = stats.wishart(4, COVARIANCE), stats.invwishart(4, COVARIANCE)
    counts = {"low": 0, "discrete": True, "constrained": True}
    return {
        "array parameters": Case(stats.uniform([0, 2], [1, 3]), [0, 2], [1, 5]),
        "shifted vonmises": Case(stats.vonmises(2, loc=3), -PI, PI, periodic=True),
        "rv_discrete": Case(points, 1, 4, discrete=True),
        "frozen rv_discrete": Case(points(loc=1), 2, 5, discrete=True),
        "rv_histogram": Case(histogram, 0, 2),
        "Normal": Case(stats.Normal(mu=[0, 1], sigma=2)),
        "Logistic": Case(stats.Logistic()),
        "Uniform": Case(stats.Uniform(a=1, b=3), 1, 3),
        "Binomial": Case(stats.Binomial(n=5, p=0.3), 0, 5, discrete=True),
        "Mixture": Case(stats.Mixture([normal, normal + 3], weights=[0.3, 0.7])),
        "truncate": Case(stats.truncate(normal, 0, 2), 0, 2),
        "exp": Case(stats.exp(normal), low=0),
        "log": Case(stats.log(stats.Uniform(a=1, b=math.e)), 0, 1),
        "abs": Case(stats.abs(normal), low=0),
        "affine": Case(1 - 2 * stats.Uniform(a=0, b=1), -1, 1),
        "order_statistic": Case(stats.order_statistic(stats.Uniform(a=0, b=1), r=1, n=3), 0, 1),
        "make_distribution": Case(stats.make_distribution(stats.gamma)(a=2), low=0),
        "discrete make_distribution": Case(
            stats.make_distribution(stats.poisson)(mu=2), low=0, discrete=True
        ),
        "multivariate_normal": Case(stats.multivariate_normal([0, 1], COVARIANCE)),
        "multivariate_t": Case(stats.multivariate_t([0, 1], COVARIANCE, df=4)),
        "matrix_normal": Case(stats.matrix_normal(np.zeros((2, 3)))),
        "matrix_t": Case(stats.matrix_t(np.zeros((2, 3)), df=4)),
        "dirichlet": Case(
            dirichlet, 0, 1, constrained=True, log_prob=lambda x: dirichlet.logpdf(x.T)
        ),
        "wishart": Case(
            wishart, DIAGONAL_LOW, constrained=True, log_prob=lambda x: wishart.logpdf(x.T)
        ),
        "invwishart": Case(
            invwishart, DIAGONAL_LOW, constrained=True, log_prob=lambda x: invwishart.logpdf(x.T)
        ),
        "scalar invwishart": Case(stats.invwishart(4, 2.0), low=0),
        "vonmises_fisher": Case(stats.vonmises_fisher([0, 0, 1], 3), -1, 1, constrained=True),
        "multinomial": Case(stats.multinomial(6, [0.2, 0.3, 0.5]), high=6, **counts),
        "multivariate_hypergeom": Case(
            stats.multivariate_hypergeom([5, 6, 7], 4), high=4, **counts
        ),
        "random_table": Case(stats.random_table([3, 4], [2, 5]), high=7, **counts),
        "normal_inverse_gamma": Case(
            inverse_gamma, [-INF, 0], log_prob=lambda x: inverse_gamma.logpdf(*x.T)
        ),
    }


SCIPY_CASES = create_scipy_cases()
WITHOUT_DENSITY = {"ortho_group", "special_ortho_group", "uniform_direction"}
REJECTED = {
    "unitary_group": (stats.unitary_group(2), "complex"),
    "random_correlation": (stats.random_correlation([0.5, 1.5]), "size"),
    "dirichlet_multinomial": (stats.dirichlet_multinomial([1, 2], 3), "rvs"),
}


@pytest.mark.parametrize("name", SCIPY_CASES)
def test_scipy_distribution(name):
    check_contract(SCIPY_CASES[name])


def test_every_scipy_distribution_has_a_case():
    bases = {"rv_generic", "multi_rv_generic", "UnivariateDistribution"}
    offered = set()
    for name in stats.__all__:
        value = vars(stats).get(name)
        kind = value if isinstance(value, type) else type(value)
        if bases & {base.__name__ for base in kind.__mro__} and not name.startswith("rv_"):
            offered.add(name)
    assert offered <= {*FROZEN, *SCIPY_CASES, *WITHOUT_DENSITY, *REJECTED}


def create_torch_cases():
    unit, normal, weights = td.Uniform(0.0, 1.0), td.Normal(0.0, 1.0), td.Categorical(TWO)
    simplex = {"low": 0, "high": 1, "constrained": True}
    box = td.constraints.independent(td.constraints.interval(-TWO, TWO), 1)
    return {
        "Bernoulli": Case(td.Bernoulli(0.3), 0, 1, discrete=True),
        "Beta": Case(td.Beta(TWO, 2.0), 0, 1),
        "Binomial": Case(td.Binomial(THREE, torch.tensor(0.5)), 0, [1, 2, 3], discrete=True),
        "Categorical": Case(td.Categorical(THREE), 0, 2, discrete=True),
        "Cauchy": Case(td.Cauchy(0.0, 1.0)),
        "Chi2": Case(td.Chi2(3.0), low=0),
        "ContinuousBernoulli": Case(td.ContinuousBernoulli(0.3), 0, 1),
        "Dirichlet": Case(td.Dirichlet(THREE), **simplex),
        "Exponential": Case(td.Exponential(2.0), low=0),
        "FisherSnedecor": Case(td.FisherSnedecor(3.0, 5.0), low=0),
        "Gamma": Case(td.Gamma(TWO.double(), 1.0), low=0),
        "GeneralizedPareto": Case(td.GeneralizedPareto(1.0, 1.0, -0.5), 1, 3),
        "Geometric": Case(td.Geometric(0.3), low=0, discrete=True),
        "Gumbel": Case(td.Gumbel(0.0, 1.0)),
        "HalfCauchy": Case(td.HalfCauchy(1.0), low=0),
        "HalfNormal": Case(td.HalfNormal(1.0), low=0),
        "Independent": Case(td.Independent(td.Uniform(-TWO, TWO), 1), [-1, -2], [1, 2]),
        "InverseGamma": Case(td.InverseGamma(3.0, 1.0), low=0),
        "Kumaraswamy": Case(td.Kumaraswamy(2.0, 3.0), 0, 1),
        "LKJCholesky": Case(td.LKJCholesky(2), [0, -1, -1, 0], 1, constrained=True),
        "Laplace": Case(td.Laplace(0.0, 1.0)),
        "LogNormal": Case(td.LogNormal(0.0, 1.0), low=0),
        "LogisticNormal": Case(td.LogisticNormal(0 * TWO, TWO / 2), **simplex),
        "LowRankMultivariateNormal": Case(td.LowRankMultivariateNormal(TWO, TWO[:, None], TWO)),
        "MixtureSameFamily": Case(td.MixtureSameFamily(weights, td.Normal(TWO, 1.0))),
        "Multinomial": Case(td.Multinomial(4, THREE), 0, 4, discrete=True, constrained=True),
        "MultivariateNormal": Case(td.MultivariateNormal(TWO, torch.eye(2))),
        "NegativeBinomial": Case(td.NegativeBinomial(3.0, 0.4), low=0, discrete=True),
        "Normal": Case(td.Normal(torch.zeros(2, 3), 1.0)),
        "OneHotCategorical": Case(td.OneHotCategorical(THREE), discrete=True, **simplex),
        "OneHotCategoricalStraightThrough": Case(
            td.OneHotCategoricalStraightThrough(THREE), discrete=True, **simplex
        ),
        "Pareto": Case(td.Pareto(TWO, 3.0), low=[1, 2]),
        "Poisson": Case(td.Poisson(3.0), low=0, discrete=True),
        "RelaxedBernoulli": Case(td.RelaxedBernoulli(ONE, 0.3 * ONE), 0, 1),
        "RelaxedOneHotCategorical": Case(td.RelaxedOneHotCategorical(ONE, THREE), **simplex),
        "StudentT": Case(td.StudentT(3.0)),
        "TransformedDistribution": Case(
            td.TransformedDistribution(td.Uniform(-1.0, 2.0), td.ExpTransform()),
            math.exp(-1),
            math.exp(2),
        ),
        "Uniform": Case(unit, 0, 1),
        "VonMises": Case(td.VonMises(3.0, 2.0), -PI, PI, periodic=True),
        "Weibull": Case(td.Weibull(1.0, 2.0), low=0),
        "Wishart": Case(
            td.Wishart(torch.tensor(5.0), torch.eye(2)), DIAGONAL_LOW, constrained=True
        ),
        "decreasing transform": Case(
            td.TransformedDistribution(td.Exponential(1.0), td.AffineTransform(TWO, -1.0)),
            high=[1, 2],
        ),
        "scaled sigmoid": Case(
            td.TransformedDistribution(normal, [td.SigmoidTransform(), td.AffineTransform(1, 2)]),
            1,
            3,
        ),
        "biject_to": Case(
            td.TransformedDistribution(td.Normal(0 * TWO, 1.0), td.biject_to(box)), [-1, -2], [1, 2]
        ),
        "stick breaking": Case(
            td.TransformedDistribution(td.Normal(0 * TWO, 1.0), td.StickBreakingTransform()),
            **simplex,
        ),
        "scaled VonMises": Case(
            td.TransformedDistribution(td.VonMises(1.0, 2.0), td.AffineTransform(12, 12 / PI)),
            0,
            24,
            periodic=True,
        ),
        "VonMises mixture": Case(
            td.MixtureSameFamily(weights, td.VonMises(TWO, 2.0)), -PI, PI, periodic=True
        ),
    }


TORCH_CASES = create_torch_cases()


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("name", TORCH_CASES)
def test_torch_distribution(name):
    check_contract(TORCH_CASES[name])


def test_every_torch_distribution_has_a_case():
    classes = [value for value in vars(td).values() if isinstance(value, type)]
    offered = {kind.__name__ for kind in classes if issubclass(kind, td.Distribution)}
    assert offered - {"Distribution", "ExponentialFamily"} <= set(TORCH_CASES)


class CustomPrior:
    def sample(self, shape=()):
        return torch.rand(*shape, 2) * TWO

    def log_prob(self, value):
        return torch.full(value.shape[:-1], -math.log(2))


@pytest.mark.filterwarnings("ignore")
def test_sbi_distributions():
    utils = pytest.importorskip("sbi.utils")
    from sbi.utils.user_input_checks_utils import PytorchReturnTypeWrapper

    uniform, log_uniform = td.Uniform(0 * ONE, 3 * ONE), TORCH_CASES["TransformedDistribution"]
    binomial = td.Binomial(5, 0.5 * ONE)
    joint = utils.MultipleIndependent([uniform, binomial])
    nested = [
        td.VonMises(ONE, ONE),
        log_uniform.distribution.expand((1,)),
        td.MultivariateNormal(TWO, torch.eye(2)),
    ]
    bounds = {"lower_bound": 0 * TWO, "upper_bound": TWO}
    restricted = utils.RestrictedPrior(utils.BoxUniform(-TWO, TWO), lambda x: x[:, 0] > 0)
    for case in (
        Case(utils.BoxUniform(-TWO, TWO), [-1, -2], [1, 2]),
        Case(joint, 0, [3, 5], discrete=[False, True]),
        Case(utils.process_prior([uniform, td.Gamma(2 * ONE, ONE)])[0], 0, [3, INF]),
        Case(
            utils.process_prior(nested)[0],
            [-PI, log_uniform.low, -INF, -INF],
            [PI, log_uniform.high, INF, INF],
            periodic=[True, False, False, False],
        ),
        Case(utils.process_prior(td.VonMises(ONE, ONE))[0], -PI, PI, periodic=True),
        Case(utils.process_prior(CustomPrior(), bounds)[0], 0, [1, 2]),
        Case(PytorchReturnTypeWrapper(joint), 0, [3, 5], discrete=[False, True]),
        Case(restricted, [-1, -2], [1, 2]),
    ):
        check_contract(case)


def test_a_mixture_of_disjoint_components_has_no_mass_between_them():
    low = torch.tensor([0.0, 2.0])
    mixture = td.MixtureSameFamily(
        td.Categorical(torch.tensor([1.0, 3.0])), td.Uniform(low, low + 1)
    )
    prior = Prior.from_distribution(mixture)
    assert prior.bounds.ravel().tolist() == [0, 3]
    assert np.exp(prior.log_prob(np.array([[0.5], [1.5], [2.5]]))) == pytest.approx([0.25, 0, 0.75])


def test_a_scaled_count_keeps_its_probabilities(rng):
    scaled = td.TransformedDistribution(
        td.Binomial(20, torch.tensor(0.5)), td.AffineTransform(0, 0.1)
    )
    prior = Prior.from_distribution(scaled)
    rows = prior.sample(200, rng)
    assert prior.discrete.all()
    assert prior.unflatten(rows) == pytest.approx(rows[:, 0])
    expected = stats.binom.logpmf(np.round(10 * rows[:, 0]), 20, 0.5)
    assert prior.log_prob(rows) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "distribution", [stats.vonmises(2, 22, 12 / PI), stats.vonmises_line(2, 22, 12 / PI)]
)
def test_the_draws_of_a_scaled_von_mises_follow_its_density(distribution, rng):
    prior = Prior.from_distribution(distribution)
    counts, edges = np.histogram(prior.sample(20_000, rng), 48, prior.bounds[:, 0], density=True)
    assert edges[-1] - edges[0] == pytest.approx(24)
    assert counts == pytest.approx(np.exp(prior.log_prob(edges[:-1, None] + 0.25)), abs=0.015)


def test_each_part_of_a_dict_keeps_its_own_dtype(rng):
    points = stats.rv_discrete(values=([1, 2.5, 4], [0.2, 0.5, 0.3]))
    prior = Prior.from_distribution(
        {"dose": points, "count": stats.poisson(3), "b": td.Beta(TWO, 1)}
    )
    x = pickle.loads(pickle.dumps(prior)).unflatten(prior.sample(100, rng))
    assert set(x["dose"]) == {1, 2.5, 4}
    assert (x["count"].dtype.kind, x["b"].shape) == ("i", (100, 2))


class RvsSampler:
    def rvs(self, size, random_state):
        rng = np.random.default_rng(random_state)
        columns = rng.uniform(0, 2, size), rng.poisson(3, size), rng.choice([0.5, 2.5], size)
        return np.column_stack([*columns, rng.normal(size=size)])


class GlobalSampler:
    def sample(self, shape):
        return RvsSampler().rvs(shape[0], int(torch.randint(2**31, ())))


@pytest.mark.parametrize("sampler", [RvsSampler(), GlobalSampler()], ids=["rvs", "sample"])
def test_a_sampler_without_a_density_has_an_inferred_support(sampler):
    state = torch.get_rng_state()
    prior = Prior.from_distribution(sampler)
    first, second = (prior.sample(1, np.random.default_rng(3)) for _ in range(2))
    assert first.shape == (1, 4)
    assert np.array_equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)
    assert prior.discrete.tolist() == [False, True, True, False]
    assert prior.bounds.T.tolist() == [[0, 2], [0, INF], [0.5, 2.5], [-INF, INF]]
    assert not prior.has_density
    with pytest.raises(InputError, match="no density"):
        prior.log_prob(first)


@pytest.mark.parametrize("name", sorted(WITHOUT_DENSITY))
def test_a_scipy_distribution_without_a_density_is_a_sampler(name, rng):
    prior = Prior.from_distribution(getattr(stats, name)(2))
    assert not prior.has_density
    assert np.linalg.norm(prior.unflatten(prior.sample(3, rng)), axis=-1) == pytest.approx(1)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        *REJECTED.values(),
        (stats.norm, "family of distributions"),
        (stats.dirichlet, "family of distributions"),
        (td.Normal, "family of distributions"),
        ([], "empty"),
        ({"rate": 3.0}, "'rate' must be a SciPy or PyTorch distribution"),
        (stats.norm(0, -1), "cannot give draws"),
        (stats.poisson(3, loc=0.5), "its own draws a density of 0"),
    ],
)
def test_an_unusable_prior_is_rejected(prior, message):
    with pytest.raises(InputError, match=message):
        Prior.from_distribution(prior)
