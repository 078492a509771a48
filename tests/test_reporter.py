import time

import pytest

from twistflow.reporter import Reporter


def test_a_log_names_only_work_that_outlasts_the_delay(capsys, monkeypatch):
    reporter = Reporter(True)
    with reporter.show_progress("Short"):
        pass
    monkeypatch.setattr("twistflow.reporter.ANNOUNCE_DELAY_SECONDS", 0)
    output, deadline = "", time.monotonic() + 5
    with reporter.show_progress("Long"):
        while not output and time.monotonic() < deadline:
            time.sleep(0.01)
            output = capsys.readouterr().err
    assert output == "Long...\n"


def test_a_log_gives_the_remaining_time(capsys, monkeypatch):
    clock = type("Clock", (), {"monotonic": iter([0, 0, 60]).__next__})
    monkeypatch.setattr("twistflow.reporter.time", clock)
    with Reporter(True).show_progress("Resumed") as update:
        update(0.5, "")
        update(0.6, "")
    assert "60% 0:04:00 left" in capsys.readouterr().err


@pytest.mark.parametrize("progress", [True, False])
def test_a_posterior_reports_its_work(capsys, monkeypatch, linear_model, progress):
    monkeypatch.setattr("twistflow.reporter.MIN_LOG_INTERVAL_SECONDS", -1)
    linear_model.posterior([0.4, -1.0], progress=progress).sample(20_000)
    assert ("Sampling: 100%" in capsys.readouterr().err) == progress
