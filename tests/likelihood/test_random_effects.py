import numpy as np
import pytest
import torch
from scipy import stats

from twistflow.likelihood.history import History
from twistflow.likelihood.random_effects import predict_effects

SIZES = [3, 1, 9, 2]


@pytest.fixture
def groups(rng):
    """Each (2, size): times, and then responses."""
    return [torch.from_numpy(rng.normal(size=(2, size))).float() for size in SIZES]


def join_groups(groups):
    separator = torch.full((2, 1), torch.nan)
    return torch.cat([one for group in groups for one in (group, separator)], dim=1)[None, :, None]


def test_a_records_past_is_that_of_its_own_group_whether_whole_or_step_by_step(groups):
    history, joined = History([1, 2], timed_count=1, regressors=(0,)), join_groups(groups)
    is_present = joined[0, 0, 0].isfinite()
    alone = [history.compute_features(group[None, :, None])[0] for group in groups]
    steps, state = [], None
    for record in joined.split(1, dim=3):
        features, state = history.compute_features(record, state)
        steps.append(features)
    for features in (history.compute_features(joined)[0], torch.cat(steps, dim=4)):
        expected = torch.cat(alone, dim=4)
        torch.testing.assert_close(features[..., is_present], expected, equal_nan=True)


def test_the_predictions_multiply_to_the_density_of_a_linear_mixed_model(groups):
    history, joined = History([1], regressors=(0,)), join_groups(groups)
    sums = history.compute_features(joined)[0][-history.sum_count :, 0]
    root = np.array([[np.exp(0.2), 0], [0.7, np.exp(-0.6)]])
    weights = torch.tensor([0.1, 0, 0.7, -0.3, 0, 0, 0, 0]).view(-1, 1, 1, 1)
    times, responses = joined[0, :, 0]
    covariates = torch.stack([times.nan_to_num(), 0 * times.nan_to_num()])[:, None]
    slopes, intercept = torch.tensor([-0.4, 1]).view(2, 1, 1, 1), torch.full((1, 1, 1, 1), 0.5)
    shift, factor = predict_effects(weights, (0,), covariates, sums, slopes, intercept)
    mean, sd = 0.5 + 0.4 * times + shift.flatten(), 0.3 * factor.flatten().sqrt()

    expected = 0
    for own_times, own_responses in map(np.asarray, groups):
        design = np.c_[np.ones(len(own_times)), own_times]
        covariance = np.eye(len(design)) + design @ np.linalg.solve(root @ root.T, design.T)
        expected += stats.multivariate_normal(0.5 + 0.4 * own_times, 0.09 * covariance).logpdf(
            own_responses
        )
    assert np.nansum(stats.norm.logpdf(responses, mean, sd)) == pytest.approx(expected, rel=1e-4)
