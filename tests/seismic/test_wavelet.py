"""`--estimate-wavelet`, against the wavelet that the shots were modelled with."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from segy_helpers import write_shots

from twistflow.errors import InputError
from twistflow.seismic.field_data.geometry import read_survey
from twistflow.seismic.field_data.recording import Recording
from twistflow.seismic.field_data.wavelet import fit_wavelet
from twistflow.seismic.formats.segy_shots import ShotFile
from twistflow.seismic.survey import DT, Survey, compute_ricker

WAVELET = -40 * compute_ricker(9, DT * np.arange(70) - 0.12)
SURVEY = Survey(
    (24, 32), 20.0, source_count=2, source_depth=20, receiver_depth=40, duration=0.8, snr=20
).with_options(wavelet=tuple(WAVELET))
DEPTHS = "--source-depth 20 --receiver-depth 40"


def write_marine_shots(path, survey):
    """300 m of water over a hard sea floor. The headers give no depths."""
    model = torch.full(survey.shape, 1500.0)
    model[15:] = 2500
    write_shots(path, replace(survey, max_velocity=2500), model, np.random.default_rng(0))


def open_recording(path, survey):
    shots = ShotFile(path, receiver_byte=181)
    return Recording(shots, read_survey(shots, survey, origin=0, keeps_shape=True))


@pytest.mark.parametrize("free_surface", [False, True])
def test_the_wavelet_and_velocity_are_recovered(tmp_path, free_surface):
    survey = replace(SURVEY, free_surface=free_surface)
    write_marine_shots(tmp_path / "shots.sgy", survey)
    estimate = fit_wavelet(open_recording(tmp_path / "shots.sgy", replace(survey, wavelet=())))
    error = replace(survey, wavelet=tuple(estimate.wavelet)).signature - survey.signature
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(WAVELET)
    assert estimate.velocity == pytest.approx(1500, rel=0.02)


def test_noise_has_no_wavelet(tmp_path):
    write_marine_shots(tmp_path / "shots.sgy", replace(SURVEY, snr=-30))
    with pytest.raises(InputError, match="No wavelet explains"):
        fit_wavelet(open_recording(tmp_path / "shots.sgy", SURVEY))


def test_shots_with_an_unknown_wavelet_migrate_after_one_simulation(run):
    write_marine_shots(Path("shots.sgy"), SURVEY)
    simulate = (
        "simulate seismic --preset quick --spacing 20 --shape 24 32 --water-depth 300 300 -n 1 "
        "--test 0 --geometry shots.sgy --receiver-byte 181"
    )
    assert "--source-depth" in run(f"{simulate} --estimate-wavelet -o no.h5", fails=True).err
    warning = " ".join(run(f"{simulate} {DEPTHS} -o ricker.h5").err.split())
    assert "No --scale corrects that" in warning
    assert "Warning" not in run(f"{simulate} {DEPTHS} --estimate-wavelet -o pairs.h5").err

    migrate = "migrate pairs.h5 shots.sgy --receiver-byte 181 -o image.npy"
    assert "trained with sources 20 m deep" in run(f"{migrate} --source-depth 60", fails=True).err
    gain = re.search(r"direct wave is (\S+) times", run(f"{migrate} {DEPTHS}").err)[1]
    assert float(gain) == pytest.approx(1, abs=0.05)
