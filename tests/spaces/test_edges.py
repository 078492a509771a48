"""Detection of a prior's hard edges."""

import numpy as np
import pytest
from scipy import stats

from twistflow.spaces.support.edges import find_edges


@pytest.mark.parametrize("count", [20, 100, 1000, 30_000])
@pytest.mark.parametrize("prior", [stats.norm(3), stats.lognorm(0.5), stats.lognorm(2), stats.t(2)])
def test_a_tail_is_no_edge(rng, prior, count):
    x = prior.rvs(count, random_state=rng)
    rounded = np.sign(x) * np.exp(np.round(np.log(np.abs(x)), 2))
    for values in (x, x.repeat(20), rounded):
        assert find_edges(values) == (-np.inf, np.inf)


@pytest.mark.parametrize(
    ("prior", "edges"),
    [
        (stats.uniform(0.1, 1.9), (0.1, 2)),
        (stats.loguniform(1e-3, 10), (1e-3, 10)),
        (stats.expon(), (0, np.inf)),
        (stats.halfnorm(), (0, np.inf)),
        (stats.beta(0.5, 0.5, -1, 3), pytest.approx((-1, 2), abs=1e-3)),
        (stats.beta(0.3, 0.3, -1, 3), pytest.approx((-1, 2), abs=1e-3)),
        (stats.poisson(2), (0, np.inf)),
        (stats.randint(-40, 61), (-40, 60)),
    ],
)
def test_hard_edges_are_found(rng, prior, edges):
    assert find_edges(prior.rvs(5000, random_state=rng)) == edges
