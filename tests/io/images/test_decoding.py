"""Values and bit depths of image files."""

import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile

from twistflow.io.images.format import ImageFormat
from twistflow.io.reading import read_pairs


@pytest.mark.parametrize("name", ["p.png", "p.tif", "planes.tif", "turned.tif"])
def test_color_images_keep_16_bits(tmp_path, rng, name):
    path, levels = tmp_path / name, rng.integers(2**16, size=(3, 5, 7), dtype=np.uint16)
    pixels = np.ascontiguousarray(np.moveaxis(levels, 0, -1))
    if name == "p.png":
        path.write_bytes(imagecodecs.png_encode(pixels))
    elif name == "planes.tif":
        tifffile.imwrite(path, levels, photometric="rgb", planarconfig="separate")
    elif name == "turned.tif":
        tifffile.imwrite(path, np.rot90(pixels), extratags=[(274, "H", 1, 6)])
    else:
        tifffile.imwrite(path, pixels, compression="lzw")
    assert ImageFormat(value_range=(0, 65535)).read(path).slices[0, 0] == pytest.approx(
        levels, abs=0.01
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, np.complex64])
@pytest.mark.parametrize("name", ["v.tif", "v.nii.gz"])
def test_floats_and_signed_values_are_not_rescaled(tmp_path, rng, dtype, name):
    values = (rng.normal(0, 900, (5, 6, 7)) * (1 + 2j if dtype == np.complex64 else 1)).astype(
        dtype
    )
    if name == "v.tif":
        tifffile.imwrite(tmp_path / name, values)
    else:
        nibabel.Nifti1Image(values.transpose(1, 2, 0), np.eye(4)).to_filename(tmp_path / name)
    data = read_pairs([tmp_path / name] * 2)
    assert np.array_equal(data.x[:], values[:, None])
    assert "value_range" not in data.description.problem
