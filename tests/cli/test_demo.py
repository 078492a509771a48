"""`twistflow demo`."""

from pathlib import Path

import pytest


@pytest.mark.usefixtures("short_stages")
def test_demo_writes_a_model_figure_and_report(run):
    assert ", informative" in run("demo --steps 50").out
    assert {path.name for path in Path("twistflow-demo").iterdir()} == {
        "model.safetensors",
        "posterior.png",
        "report.html",
    }
