"""The paper's image operators."""

import numpy as np
import pytest

from twistflow import ImageOperator
from twistflow.operators.imaging import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_an_operator_is_linear(kind, rng):
    operator, (first, second) = ImageOperator(kind), rng.standard_normal((2, 3, 37, 51))
    assert operator(first - 2 * second) == pytest.approx(operator(first) - 2 * operator(second))


def test_the_operators_match_the_papers_definitions(rng):
    x = rng.standard_normal((64, 64))
    kept = np.abs(np.fft.fftfreq(64)) <= 0.09
    assert ImageOperator("lowpass")(x) == pytest.approx(
        np.fft.ifft2(np.fft.fft2(x) * np.outer(kept, kept)).real
    )
    masked = ImageOperator("blur-mask")(np.ones((64, 64)))
    assert (masked[20:44, 20:44] == 0).all()
    assert masked.sum() == pytest.approx(64**2 - 24**2)
    assert np.linalg.matrix_rank(ImageOperator("blur-downsample")(x)) == 16
