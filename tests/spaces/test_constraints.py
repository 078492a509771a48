"""Constraints are found from draws of the prior, and every decoded row satisfies them."""

import numpy as np
import pytest
import torch
from scipy import stats

from twistflow.spaces.build import create_space
from twistflow.spaces.unknowns import infer_support

COUNT = 2000


def fit_space(x, **options):
    """Return the fitted space, and the note on its constraints."""
    names = list("abcdefgh"[: x.shape[1]]) if x.ndim == 2 and x.shape[1] <= 8 else None
    space = create_space("x", x, names=names)
    rows = space.flatten(x)
    space, notes = infer_support(space, rows, rows, **options)
    note = next((note for note in notes if note.startswith("Every pair has ")), "")
    found = note.removeprefix("Every pair has ").partition(", so draws")[0]
    return space.fit(rows, context=torch.zeros(len(x), 0), truncates=True), found


def sample_region(rng, size, is_inside, low=0, high=1):
    x = rng.uniform(low, high, (20 * COUNT, size))
    return x[is_inside(*x.T)][:COUNT]


def sample_correlated(rng, size, correlation):
    covariance = correlation ** np.abs(np.subtract.outer(range(size), range(size)))
    return rng.multivariate_normal(np.zeros(size), covariance, COUNT)


def sample_ring(rng):
    angles = rng.uniform(0, 2 * np.pi, COUNT)
    return rng.normal(2, 0.15, (COUNT, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])


def sample_smooth_curves(rng):
    grid = np.linspace(0, 1, 40)
    covariance = np.exp(-(np.subtract.outer(grid, grid) ** 2) / 0.2)
    return rng.multivariate_normal(0 * grid, covariance, COUNT, check_valid="ignore")


# For each expected note: the prior, and the residuals of a row, none of which may be negative.
CONSTRAINED = {
    "a + b + c + d + e = 1": (
        lambda rng: rng.dirichlet([0.5, 1, 2, 4, 20], COUNT).astype(np.float32),
        lambda *x: [*x, sum(x) - 1, 1 - sum(x)],
    ),
    "a + b + c = 100": (
        lambda rng: (100 * rng.dirichlet([20, 30, 40], COUNT)).round(3),
        lambda *x: [*x, sum(x) - 100, 100 - sum(x)],
    ),
    "b + d = 2·a + 3": (
        lambda rng: (
            rng.normal(size=(COUNT, 3)) @ [[1, 0, 0, 2], [0, 1, 0, -1], [0, 0, 1, 0]] + [0, 0, 0, 3]
        ),
        lambda a, b, c, d: [2 * a + 3 - b - d, b + d - 2 * a - 3],
    ),
    "a ≤ b, b ≤ c": (
        lambda rng: np.sort(rng.normal(size=(COUNT, 3))),
        lambda a, b, c: [b - a, c - b],
    ),
    "b ≤ a": (
        lambda rng: np.cumsum([rng.normal(size=COUNT), -rng.gamma(2, size=COUNT)], axis=0).T,
        lambda a, b: [a - b],
    ),
    "b + c ≤ 1": (
        lambda rng: sample_region(rng, 3, lambda a, b, c: b + c < 1),
        lambda a, b, c: [b, c, 1 - b - c],
    ),
    "2·a + 3·b ≤ 2.5": (
        lambda rng: sample_region(rng, 2, lambda a, b: 2 * a + 3 * b < 2.5),
        lambda a, b: [a, b, 1 - a, 2.5 - 2 * a - 3 * b],
    ),
    "a + b ≤ 1, b ≤ a + 1": (  # the stationary AR(2) processes; a and b are uncorrelated
        lambda rng: sample_region(rng, 2, lambda a, b: (b > -1) & (abs(a) + b < 1), -2, 2),
        lambda a, b: [1 - abs(a) - b],
    ),
    "a + b + c + d ≤ 1": (
        lambda rng: rng.dirichlet(np.ones(5), COUNT)[:, :4],
        lambda *x: [*x, 1 - sum(x)],
    ),
    "a + b + c = 1, a ≤ b": (
        lambda rng: np.column_stack(
            [np.sort((w := rng.dirichlet([1] * 3, COUNT))[:, :2]), w[:, 2]]
        ),
        lambda a, b, c: [a, b - a, c, 1 - a - b - c, a + b + c - 1],
    ),
}
UNCONSTRAINED = {
    "independent": lambda rng: rng.random((COUNT, 3)),
    "correlated": lambda rng: sample_correlated(rng, 5, 0.9),
    "nearly equal": lambda rng: sample_correlated(rng, 2, 0.999999),
    "ordered by chance": lambda rng: sample_correlated(rng, 2, 0.9) + np.array([0, 1.7]),
    "log-normal": lambda rng: np.exp(sample_correlated(rng, 3, 0.9)),
    "copula": lambda rng: stats.norm.cdf(sample_correlated(rng, 2, -0.9)),
    "few distinct": lambda rng: np.tile(rng.normal(size=(15, 20)), (100, 1)),
    "ring": sample_ring,
    "disc": lambda rng: sample_region(rng, 2, lambda a, b: a**2 + b**2 < 1, -1),
    "smooth curves": sample_smooth_curves,
    "Gaussian field": lambda rng: rng.normal(5, 1, (200, 8, 8)),
}


@pytest.mark.parametrize("expected", CONSTRAINED)
def test_a_constraint_is_found_and_kept(rng, expected):
    sample_prior, compute_residuals = CONSTRAINED[expected]
    x = sample_prior(rng)
    space, found = fit_space(x)
    assert found == expected
    assert space.decode(space.encode(x)) == pytest.approx(x, abs=2e-3 * float(x.std()))
    assert space.compute_log_jacobian(x).isfinite().all()
    draws = space.decode(torch.from_numpy(rng.normal(0, 4, x.shape)).float())
    assert np.min(compute_residuals(*draws.T)) > -4 * np.finfo(x.dtype).eps * np.abs(draws).max()


@pytest.mark.parametrize("sample_prior", UNCONSTRAINED.values(), ids=UNCONSTRAINED)
def test_dependence_is_no_constraint(rng, sample_prior):
    assert fit_space(sample_prior(rng))[1] == ""


def test_the_jacobian_of_a_simplex_is_that_of_its_free_variables(rng):
    x = rng.dirichlet([2, 3, 4], COUNT)
    space = fit_space(x)[0]

    def encode_free(free):
        return space.encode_tensor(torch.cat([free, 1 - free.sum()[None]])[None])[0, :2]

    jacobian = torch.autograd.functional.jacobian(encode_free, torch.from_numpy(x[0, :2]))
    expected = jacobian.slogdet().logabsdet - stats.norm.logpdf(0)  # of the noise column
    inside, outside = space.compute_log_jacobian(np.array([x[0], x[0] + [0, 0, 0.001]]))
    assert (inside, outside) == (pytest.approx(expected), -np.inf)


def test_a_large_simplex_of_sparse_weights_is_kept(rng):
    x = rng.dirichlet(np.full(100, 0.3), COUNT)
    space = fit_space(x)[0]
    draws = space.decode(torch.from_numpy(rng.normal(0, 2, x.shape)).float())
    assert (draws.min() >= 0, draws.sum(axis=1)) == (True, pytest.approx(1, abs=1e-12))
    assert space.compute_log_jacobian(x).isfinite().all()


def test_undoing_constraints_standardizes_the_variables(rng):
    x = np.column_stack([rng.dirichlet([2, 3, 4], COUNT), rng.exponential(size=COUNT)])
    space = fit_space(x)[0]
    encoded = space.encode(x[:20]).requires_grad_()
    plain = space.undo_constraints(encoded)
    assert plain.detach()[:, :3].numpy() == pytest.approx(stats.zscore(x)[:20, :3], abs=1e-4)
    assert torch.equal(plain[:, 3], encoded[:, 3])
    assert torch.autograd.grad(plain.sum(), encoded)[0].isfinite().all()


def test_a_field_keeps_the_sign_of_each_channel(rng):
    x = rng.normal(size=(200, 3, 6, 6))
    x[:, 0], x[:, 1] = np.exp(0.4 * x[:, 0]), x[:, 1].clip(max=0)
    space, found = fit_space(x)
    assert found == "x1 > 0, x2 ≤ 0"
    draws = space.unflatten(space.decode(torch.from_numpy(rng.normal(0, 4, (50, space.size)))))
    assert (draws[:, 0].min() > 0, draws[:, 1].max(), draws[:, 2].min() < -3) == (True, 0, True)
    assert fit_space(x, bounds=(None, None))[1] == ""


def test_a_field_is_bounded_where_it_saturates(rng):
    x = rng.normal(size=(200, 3, 6, 6))
    x[:, 0], x[:, 1] = x[:, 0].clip(-1.5, 2), x[:, 1].round(1)
    x[:, 2, 0, 0] = 9  # a constant cell is no saturation
    space, found = fit_space(x)
    assert found == "x1 ≥ -1.5, x1 ≤ 2"
    draws = space.unflatten(space.decode(torch.from_numpy(rng.normal(0, 4, (50, space.size)))))
    assert (draws[:, 0].min(), draws[:, 0].max()) == (-1.5, 2)
    assert fit_space(rng.normal(size=(5, 8, 8)).repeat(40, axis=0))[1] == ""


def test_constraints_can_be_turned_off(rng):
    for x in (rng.dirichlet([1, 1, 1], COUNT), rng.random((200, 8, 8))):
        assert fit_space(x)[1]
        assert fit_space(x, constraints=False)[1] == ""
