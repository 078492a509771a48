"""SEG-Y, against the tables of the standard."""

import struct
from pathlib import Path

import numpy as np
import pytest
import segyio
from segy_helpers import write_segy

from twistflow.errors import InputError
from twistflow.io.images.geometry import VoxelGeometry
from twistflow.io.images.hyperstack import Hyperstack
from twistflow.seismic.formats.segy_shots import ShotFile
from twistflow.seismic.formats.segy_volume import SegyVolume
from twistflow.seismic.formats.segy_writer import write_sections
from twistflow.seismic.survey import compute_ricker

FIELD = segyio.TraceField
SHARED = Path(__file__).parents[3] / "shared" / "data" / "seismic"


def set_binary_field(path, byte, kind, value):
    with Path(path).open("r+b") as stream:
        stream.seek(byte - 1)
        stream.write(struct.pack(f">{kind}", value))


def make_coordinate_headers(points, x=FIELD.CDP_X, y=FIELD.CDP_Y):
    return [{x: round(item.real), y: round(item.imag)} for item in np.ravel(points)]


@pytest.mark.parametrize("endian", ["big", "little"])
def test_a_volume_is_placed_by_its_coordinates(tmp_path, rng, endian):
    volume, order = rng.random((3, 7, 4)), rng.permutation(12)
    headers = [{FIELD.SourceY: 25 * (i // 4), FIELD.SourceX: 25 * (i % 4)} for i in order]
    write_segy(
        tmp_path / "v.sgy", volume.swapaxes(1, 2).reshape(12, 7)[order], headers, endian=endian
    )
    assert SegyVolume(tmp_path / "v.sgy")[:] == pytest.approx(volume)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the F3 crop and JUDI's shots")
def test_real_segy_files():
    big, little = (SegyVolume(SHARED / name)[:] for name in ("f3.sgy", "f3-lsb.sgy"))
    assert big.shape == (23, 75, 18)
    assert np.array_equal(big, little)
    assert np.array_equal(big, segyio.tools.cube(SHARED / "f3.sgy").swapaxes(1, 2))
    shots = ShotFile(SHARED / "judi_shots.segy")
    assert (
        len(np.unique(shots.sources[:, 1])),
        len(shots.receivers),
        shots.sample_count,
        shots.dt,
    ) == (
        2,
        240,
        501,
        0.002,
    )
    assert 100 < shots.receivers[:, 1].max() < 10_000


@pytest.mark.parametrize("degrees", [0, 31, -44])
def test_a_volume_is_placed_by_cdp_at_any_angle(tmp_path, rng, degrees):
    volume, order = rng.random((5, 7, 41)), rng.permutation(205)
    points = (12.5 * np.arange(41) + 50j * np.arange(5)[:, None]) * np.exp(1j * np.radians(degrees))
    traces, headers = (
        volume.swapaxes(1, 2).reshape(205, 7),
        np.array(make_coordinate_headers(points + 5e5 + 6e6j)),
    )
    write_segy(tmp_path / "v.sgy", traces[order], headers[order], dt=0.006)
    volume_file = SegyVolume(tmp_path / "v.sgy")
    assert volume_file[:] == pytest.approx(volume)
    assert volume_file.spacing == pytest.approx((6, 12.5), rel=0.002)
    write_segy(tmp_path / "v.sgy", traces[order[3:]], headers[order[3:]])
    with pytest.raises(InputError, match="202 traces, which do not fill its 5 × 41"):
        SegyVolume(tmp_path / "v.sgy")


def test_a_crooked_line_in_feet_with_delays(tmp_path):
    depths, tops = 20.0 * np.arange(30), 40 * (np.arange(60) % 3)
    headers = make_coordinate_headers(3000 * np.exp(1j * np.arange(60) / 30))
    headers = [
        item | {FIELD.DelayRecordingTime: top} for item, top in zip(headers, tops, strict=True)
    ]
    write_segy(tmp_path / "v.sgy", 5000 + depths + tops[:, None], headers, dt=0.02)
    set_binary_field(tmp_path / "v.sgy", 3255, "h", 2)
    line = SegyVolume(tmp_path / "v.sgy")
    assert line.spacing == pytest.approx((20 * 0.3048, 100 * 0.3048), rel=0.001)
    assert line[:][0] == pytest.approx(0.3048 * (5000 + np.maximum(depths[:, None], tops)))


def test_shots_in_feet_each_with_its_delay(tmp_path):
    delays = np.array([0, 405, 1000, -200])  # in tenths of a millisecond
    headers = [
        {FIELD.GroupY: 100 * i, FIELD.DelayRecordingTime: delay, FIELD.ScalarTraceHeader: -10}
        | {FIELD.ReceiverGroupElevation: -50, FIELD.SourceDepth: 2, FIELD.ElevationScalar: 10}
        for i, delay in enumerate(delays)
    ]
    times = 0.002 * np.arange(200) + delays[:, None] / 1e4
    write_segy(tmp_path / "s.sgy", compute_ricker(20, times - 0.25), headers, dt=0.002)
    set_binary_field(tmp_path / "s.sgy", 3255, "h", 2)
    shots = ShotFile(tmp_path / "s.sgy")
    assert (
        np.abs(
            shots.read_aligned_traces(np.arange(4)) - compute_ricker(20, shots.times - 0.25)
        ).max()
        < 1e-4
    )
    assert shots.receivers[3] == pytest.approx([152.4, 91.44, 0])
    assert shots.sources[0, 0] == pytest.approx(6.096)


@pytest.mark.parametrize(("step", "revision"), [(12.5, 1), (37.5, 2), (50.0, 1)])
def test_written_headers_follow_the_standard(tmp_path, rng, step, revision):
    values, path = rng.random((257, 1, 3, 128, 1), np.float32), tmp_path / "d.sgy"
    affine = np.array([[0, step, 0, 5e5], [0, 0, step, 6e6], [-step, 0, 0, 0], [0, 0, 0, 1]])
    write_sections(path, Hyperstack(values, None, VoxelGeometry(affine, "m"), 2), "a note")
    with segyio.open(path) as file:
        assert np.array_equal(segyio.tools.cube(file), values[:, 0, :, :, 0].swapaxes(1, 2))
        fields = (3213, 3215, 3221, 3225, 3255, 3501, 3503)
        assert [file.bin[byte] for byte in fields] == [1, 0, 3, 5, 1, revision, 1]
        assert file.text[0].endswith(b"C40 END TEXTUAL HEADER".ljust(80))
        assert file.header[-1][FIELD.CDP_Y] / -file.header[-1][71] == 6e6 + 256 * step
    assert SegyVolume(path).spacing == (step, step)


def test_revision_2_1_has_a_survey_type_after_the_count_of_extra_headers(tmp_path, rng):
    path, traces = tmp_path / "v.sgy", rng.random((4, 7))
    write_segy(path, traces, make_coordinate_headers(25.0 * np.arange(4)))
    set_binary_field(path, 3501, "H", 0x0201)
    set_binary_field(path, 3509, "H", 2)
    assert SegyVolume(path)[:][0] == pytest.approx(traces.T)
    set_binary_field(path, 3501, "H", 0x0200)  # in revision 2.0 all four bytes are the count
    with pytest.raises(InputError, match="beyond the standard's 240"):
        SegyVolume(path)
    set_binary_field(path, 3501, "H", 0x0201)
    set_binary_field(path, 3507, "H", 1)
    with pytest.raises(InputError, match="beyond the standard's 240"):
        SegyVolume(path)
