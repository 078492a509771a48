"""Generated geology, and crops of the user's models."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

from twistflow.data.pairs import Pairs, split_pairs
from twistflow.seismic.pairs import create_seismic_jobs
from twistflow.seismic.survey import Survey
from twistflow.seismic.velocity.files import VelocityFile
from twistflow.seismic.velocity.geology import Geology
from twistflow.seismic.velocity.water import Sea, is_water

SURVEY = Survey((40, 64), 10.0, 15.0, source_count=1, duration=0.8, max_velocity=2400.0)
SMALL = "--preset quick --shape 24 40 --sources 2 --duration 1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--models km.npy", "from 1.5 to 1.5.*km/s"),
        ("--frequency 30", "a wavelength is 2.0 cells"),
        ("--source-depth 900", "900 m is off the grid, which runs from 0 to 575"),
        ("--models km.npy --model-spacing 5 25", "120 m deep, and the grid 600 m"),
    ],
)
def test_a_bad_survey_is_refused_before_any_work(run, options, message):
    np.save("km.npy", np.full((12, 24, 40), 1.5))
    assert re.search(
        message, run(f"simulate seismic {SMALL} -n 20 {options} -o pairs.h5", fails=True).err
    )
    assert not list(Path().glob("pairs*"))


def test_crops_of_a_line_come_from_disjoint_regions(tmp_path, monkeypatch):
    monkeypatch.setattr("twistflow.seismic.velocity.crops.VELOCITY_FACTOR_SD", 0)
    np.save(tmp_path / "line.npy", np.tile(2000 + np.arange(800.0), (100, 1)))
    job, tests = create_seismic_jobs(
        SURVEY, VelocityFile(tmp_path / "line.npy", (5.0, 5.0)), 200, 2, 0, None
    )
    crop_ids = [item for item in job.model_ids if item.region != "generated"]
    groups = np.array(list(map(job.prior.get_group, crop_ids)))
    crops = np.stack([job.prior.load_layers(item) for item in crop_ids + tests.model_ids])
    regions = [*(crops[:-2][groups == group] for group in (1, 2, 3, 4, 0)), crops[-2:]]
    assert len(crop_ids) == 117
    assert all(left.max() < right.min() for left, right in itertools.pairwise(regions))
    assert np.abs(np.diff(crops[-1, 0, 0])[1:-1]) == pytest.approx(2)
    all_groups = np.array(list(map(job.prior.get_group, job.model_ids)))
    for seed in range(10):
        pairs = Pairs(all_groups[:, None], all_groups[:, None], all_groups)
        assert (split_pairs(pairs, 33, np.random.default_rng(seed))[1].groups == 0).all()


def test_generated_geology_keeps_to_its_sea():
    models = np.stack(
        [Geology((40, 30), 0, Sea((0.2, 0.3))).generate_model("a", i) for i in range(50)]
    )
    depths = is_water(models).sum(axis=1)
    assert (depths.min(), np.median(depths)) == pytest.approx((8, 9.5), abs=1)
    assert 1400 <= models.min() < 4500 < models.max() <= 5000
