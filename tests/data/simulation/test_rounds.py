"""One round of `focus`: its failures are a result, and damaged files are replaced."""

import numpy as np
import pytest

from twistflow.data.simulation.rounds import RoundJob
from twistflow.reporter import Reporter

X = np.linspace(0, 1, 40)


def simulate(x, rng):
    if x > 0.8:
        raise ValueError("unstable")
    return rng.normal(x)


@pytest.fixture
def run_round(tmp_path, monkeypatch):
    monkeypatch.setattr(RoundJob, "part_size", 20)

    def run(force=False):
        job = RoundJob("simulate", len(X), 0, {}, function=simulate, x=X)
        return job.run(tmp_path / "round.h5", None, Reporter(False), force)

    return run


def test_a_new_and_a_resumed_round_return_their_failures(run_round):
    for result in (run_round(), run_round()):
        assert np.array_equal(result.x, X[X <= 0.8])
        assert result.failed_count == 8
        assert "ValueError: unstable" in result.failure_report
        assert "x1 is mostly 0.829 to 0.991" in result.failure_report


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("name", ["round.h5", "round.npy"])
def test_a_truncated_file_is_replaced(run_round, tmp_path, name, force):
    expected, path = run_round(), tmp_path / name
    for length in (path.stat().st_size // 2, 20, 0):
        path.write_bytes(path.read_bytes()[:length])
        assert np.array_equal(run_round(force).y, expected.y)
