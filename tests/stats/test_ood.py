"""The OOD detector's false alarm rate, where few examples calibrate it."""

import numpy as np
import pytest
import torch

from twistflow.stats.ood import FALSE_ALARM_RATE, OODDetector


@pytest.mark.parametrize("count", [32, 128])
def test_skewed_features_of_few_scans_keep_the_false_alarm_rate(count, rng):
    def sample_features(row_count):
        return torch.tensor(rng.lognormal(0, 0.7, (row_count, 4))).float()

    rates, groups = [], (np.arange(count), np.arange(count // 2))
    for _ in range(60):
        detector = OODDetector.fit(sample_features(count), sample_features(count // 2), groups)
        rates.append((detector.score(sample_features(2000)) > detector.threshold).double().mean())
        assert detector.score(torch.full((1, 4), 40.0)) > detector.threshold
    assert np.mean(rates) < 1.2 * FALSE_ALARM_RATE
