"""Order and pairing of image files."""

import numpy as np
import pytest
from PIL import Image

from twistflow import InputError
from twistflow.io.reading import read_pairs


def test_images_are_paired_by_the_varying_part_of_their_names(tmp_path):
    for directory, name, numbers in (
        ("high", "{:04}", (1, 2, 10)),
        ("low", "{:04}x4", (1, 2, 10)),
        ("other", "{:04}x4", (1, 3, 10)),
    ):
        (tmp_path / directory).mkdir()
        for number in numbers:
            Image.new("L", (2, 2), number).save(tmp_path / directory / f"{name.format(number)}.png")
    data = read_pairs([tmp_path / "high", tmp_path / "low"])
    assert np.array_equal(data.x, data.y)
    with pytest.raises(InputError, match=r"has none for .*0002.png"):
        read_pairs([tmp_path / "high", tmp_path / "other"])


def test_directory_is_in_natural_order(tmp_path):
    for level, name in enumerate(["a", "a2", "A10", "a10b", "b1"]):
        Image.new("L", (1, 1), level).save(tmp_path / f"{name}.png")
    assert 255 * read_pairs([tmp_path, tmp_path]).x[:].ravel() == pytest.approx(range(5))
