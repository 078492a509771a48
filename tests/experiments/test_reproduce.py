"""The three reproductions, at a tiny size."""

from pathlib import Path

import numpy as np
import pytest

import twistflow
from twistflow.experiments import images, seismic, toy
from twistflow.problems.toy import TOYS
from twistflow.seismic.survey import Survey


def read_table(directory):
    header, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in (directory / "table.md").read_text("utf-8").splitlines()
        if line.startswith("|")
    )
    return {row[header.index("Method")]: dict(zip(header, row, strict=True)) for row in rows}


@pytest.mark.usefixtures("short_stages")
def test_toy_study_ranks_the_methods_by_misfit(run, monkeypatch):
    for name, value in {
        "TOYS": {"ring": TOYS["ring"]},
        "PAIR_COUNT": 2000,
        "DRAW_COUNT": 300,
    }.items():
        monkeypatch.setattr(toy, name, value)
    run("reproduce toy --steps 200")
    misfits = {
        name: float(row["Misfit / noise"].split()[0])
        for name, row in read_table(Path("results/toy-quick")).items()
    }
    assert misfits["Default"] < 2 < 3 < misfits["Twist (paper)"]
    assert Path("results/toy-quick/figure2.png").exists()


@pytest.mark.usefixtures("short_stages")
def test_image_study_reports_the_prior_spread(run, monkeypatch, rng):
    monkeypatch.setattr(images, "KINDS", ["lowpass"])
    np.save("images.npy", rng.uniform(-1, 1, (40, 8, 8)))
    run("reproduce images --data images.npy --steps 4")
    rows = read_table(Path("results/images-quick"))
    for title in ("Default", images.WITH_OPERATOR_TITLE):
        assert float(rows[title]["S_x"]) == pytest.approx(3**-0.5, rel=0.15)
    physics = [twistflow.load(path).physics for path in Path("results").glob("*/*-pairs-*")]
    assert physics == [None] * 3
    assert Path("results/images-quick/figure3-lowpass.png").exists()


def test_seismic_study_reports_calibrated_coverage(run, monkeypatch):
    survey = Survey((16, 24), 25.0, 7.5, source_count=1, duration=0.6, offset_count=3)
    for name, value in {
        "PRESETS": {"quick": survey},
        "TEST_COUNT": 60,
        "TABLE_DRAW_COUNT": 4,
    }.items():
        monkeypatch.setattr(seismic, name, value)
    monkeypatch.setattr("twistflow.seismic.velocity.prior.DEFAULT_PAIR_COUNT", 40)
    monkeypatch.setattr("twistflow.workflows.flow_training.build.PAPER_SOLVER_STEPS", 2)
    run("reproduce seismic --steps 4")
    assert float(read_table(Path("results/seismic-quick"))["Default"]["Coverage"]) == pytest.approx(
        0.9, abs=0.05
    )
    assert Path("results/seismic-quick/figure4.png").exists()
