"""TIFF stacks: plain, ImageJ and OME."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import twistflow
from twistflow.io.images.format import ImageFormat
from twistflow.io.reading import read_pairs


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_all_pages_are_read(tmp_path, rng, dtype):
    pages = rng.integers(200, size=(6, 5, 7), dtype=dtype)
    (tmp_path / "stacks").mkdir()
    tifffile.imwrite(path := tmp_path / "stacks" / "1.tif", pages)
    form = ImageFormat(value_range=(0, np.iinfo(dtype).max))
    data = read_pairs([path, path.parent], formats=(form, form))
    assert data.x[:] == pytest.approx(pages[:, None], abs=0.01)
    assert data.y[:] == pytest.approx(pages[None, None], abs=0.01)


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"imagej": True, "truncate": True}),
        ("CTZYX", {"ome": True}),
    ],
)
def test_hyperstack_axes_follow_the_metadata(tmp_path, rng, axes, options):
    values = rng.integers(2**16, size=(3, 2, 4, 5, 6), dtype=np.uint16)
    stored = values.transpose(["TCZYX".index(axis) for axis in axes])
    tifffile.imwrite(tmp_path / "v.tif", stored, metadata={"axes": axes}, **options)
    assert np.array_equal(ImageFormat(None, (0, 65535)).read(tmp_path / "v.tif").values, values)


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"imagej": True, "truncate": True}])
def test_truncated_stack_is_rejected(tmp_path, options):
    tifffile.imwrite(path := tmp_path / "v.tif", np.ones((9, 30, 30), np.float32), **options)
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(twistflow.InputError, match="cannot be read"):
        ImageFormat().read(path)


def test_plain_palette_is_converted_to_rgb(tmp_path, rng):
    image = Image.fromarray(rng.integers(256, size=(5, 7, 3), dtype=np.uint8)).quantize(9)
    image.save(tmp_path / "p.tif", save_all=True, append_images=[image])
    found = ImageFormat(None, (0, 255)).read(tmp_path / "p.tif").slices[0]
    assert np.array_equal(found, [np.moveaxis(np.asarray(image.convert("RGB")), -1, 0)] * 2)


def read_counts(path, dtype=np.uint16):
    return ImageFormat(value_range=(0, np.iinfo(dtype).max)).read(path)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("table", ["green", "inverted"])
def test_imagej_display_table_does_not_change_values(tmp_path, rng, dtype, table):
    """ImageJ's TiffEncoder writes raw pixels with PALETTE (3) or MINISWHITE (0)."""
    path, counts = tmp_path / "v.tif", rng.integers(250, size=(2, 6, 5, 7), dtype=dtype)
    green = np.outer([0, 1, 0], np.arange(256) * 257) if table == "green" else None
    metadata = {"axes": "TZYX", "unit": "um", "spacing": 0.5}
    tifffile.imwrite(
        path, counts, imagej=True, colormap=green, resolution=(10, 5), metadata=metadata
    )
    if table == "inverted":
        with tifffile.TiffFile(path, mode="r+") as tiff:
            for page in tiff.pages:
                page.tags["PhotometricInterpretation"].overwrite(0)
    stack = read_counts(path, dtype)
    assert stack.values == pytest.approx(counts[:, None], abs=0.01)
    assert (*stack.geometry.voxel_size, stack.geometry.unit) == pytest.approx((0.5, 0.2, 0.1, "um"))


def test_plain_min_is_white_is_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "v.tif", np.full((5, 7), 1000, np.uint16), photometric="miniswhite")
    assert read_counts(tmp_path / "v.tif").values == pytest.approx(64_535, abs=0.01)


@pytest.mark.parametrize(
    ("axes", "position_count", "expected_shape"),
    [
        ("ZYX", 20, (20, 1, 6, 5, 7)),
        ("CYX", 20, (20, 6, 5, 7)),
        ("TYX", 2, (12, 1, 5, 7)),
        ("CYX", 1, (1, 6, 5, 7)),
        ("ZYX", 1, (6, 1, 5, 7)),
        ("EYX", 1, (1, 6, 5, 7)),
    ],
)
def test_ome_axes_are_as_named(tmp_path, rng, axes, position_count, expected_shape):
    values = rng.normal(size=(position_count, 6, 5, 7)).astype(np.float32)
    with tifffile.TiffWriter(path := tmp_path / "v.ome.tif") as writer:
        for position in values:
            writer.write(position, metadata={"axes": axes})
    assert np.array_equal(read_pairs([path, path]).x, values.reshape(expected_shape))


@pytest.mark.parametrize(
    ("metadata", "expected_shape"),
    [
        ({"axes": "CYX", "ImageJ": "1.54f"}, (1, 6, 1, 5, 7)),
        ({"axes": "TYX"}, (6, 1, 1, 5, 7)),
        ({}, (1, 1, 6, 5, 7)),  # tifffile calls the unnamed axis C
    ],
)
def test_imagej_axes_are_as_named(tmp_path, metadata, expected_shape):
    values = np.zeros((6, 5, 7), np.float32)
    tifffile.imwrite(tmp_path / "v.tif", values, imagej=True, metadata=metadata)
    assert ImageFormat().read(tmp_path / "v.tif").values.shape == expected_shape


def test_each_file_of_a_multi_file_ome_dataset_is_one_position(tmp_path, rng):
    values = rng.normal(size=(2, 6, 5, 7)).astype(np.float32)
    images = "".join(
        f'<Image ID="Image:{i}"><Pixels DimensionOrder="XYZCT" Type="float" SizeX="7" SizeY="5" '
        f'SizeZ="6" SizeC="1" SizeT="1"><TiffData IFD="0" PlaneCount="6">'
        f'<UUID FileName="{i}.ome.tif">urn:uuid:{i}</UUID></TiffData></Pixels></Image>'
        for i in range(2)
    )
    for i, volume in enumerate(values):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{i}">{images}</OME>'
        tifffile.imwrite(tmp_path / f"{i}.ome.tif", volume, description=xml, metadata=None)
    assert np.array_equal(read_pairs([tmp_path, tmp_path]).x, values[:, None])


def test_missing_ome_planes_are_rejected(tmp_path):
    path = tmp_path / "v.ome.tif"
    tifffile.imwrite(path, np.ones((6, 5, 7), np.float32), metadata={"axes": "ZYX"})
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="6"', 'SizeZ="9"'))
    with pytest.raises(twistflow.InputError, match=r"planes .* are missing"):
        ImageFormat().read(path)
