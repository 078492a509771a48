"""The Gaussian mixture's density and EM, against SciPy and known parameters."""

import numpy as np
import pytest
import torch
from scipy import stats

from twistflow.devices import create_generator
from twistflow.stats.mixture import GaussianMixture

EXPECTED = GaussianMixture(
    torch.tensor([0.25, 0.75]).double().log(),
    torch.tensor([[-3.0, 0.0], [2.0, 1.0]]).double(),
    torch.tensor([[[0.01, 0.0], [0.02, 0.01]], [[1.0, 0.0], [-0.5, 0.3]]]).double(),
)


def test_log_prob_and_quadratic_forms_match_scipy():
    rows = EXPECTED.sample(50, create_generator(0))
    components = zip(EXPECTED.log_weights.exp(), EXPECTED.means, EXPECTED.covariances, strict=True)
    expected = np.log(
        sum(float(w) * stats.multivariate_normal(m, c).pdf(rows) for w, m, c in components)
    )
    assert EXPECTED.log_prob(rows).numpy() == pytest.approx(expected)
    extended = torch.cat([rows, torch.ones(50, 1)], dim=1)
    joint = torch.einsum("ni,kij,nj->nk", extended, EXPECTED.to_quadratic_forms(), extended)
    assert joint.logsumexp(dim=1).numpy() == pytest.approx(expected)


def test_fit_recovers_components_of_unequal_scale_at_a_large_offset():
    rows = EXPECTED.sample(5000, create_generator(0))
    mixture = GaussianMixture.fit(rows[:4000] + 1e6, rows[4000:] + 1e6)
    divergence = (EXPECTED.log_prob(rows) - mixture.log_prob(rows + 1e6)).mean()
    assert len(mixture.means) == 2
    assert float(divergence) == pytest.approx(0, abs=0.01)


def test_fewer_rows_than_columns_and_a_constant_column_stay_finite():
    rows = torch.randn(5, 20, generator=create_generator(0))
    rows[:, 0] = 1
    assert GaussianMixture.fit_components(rows, 3).log_prob(rows).isfinite().all()
