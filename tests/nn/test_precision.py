"""The default precision on small grids, with NaN in all new memory.

On a CPU with native bfloat16, some padded convolutions of thin grids give weight gradients from
uninitialised memory, and a few write out of bounds. So the fits run in a process of their own.
"""

import multiprocessing
import platform
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from precision_worker import draw_in_each_precision

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's mallopt")


@pytest.fixture(scope="module")
def process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize(
    ("x_shape", "y_shape"),
    [
        ((1, 8, 8, 8), (1, 8, 8, 8)),  # the U-Net reaches a depth of 2
        ((2,), (1, 16, 16, 2)),  # the encoder strides over a width of 1
        ((2,), (1, 80, 2)),  # as it does in two dimensions
        ((2,), (1, 16, 2, 16)),  # and over a height of 1, which can corrupt the heap
    ],
    ids=str,
)
def test_a_small_grid_trains_as_in_float32(process, x_shape, y_shape):
    config = {"width": 16, "y_axes": "cdhw" if len(y_shape) == 4 else "chw"}
    actual, expected, untrained = process.submit(
        draw_in_each_precision, x_shape, y_shape, config
    ).result()
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected - untrained)
