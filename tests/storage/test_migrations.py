import math

import pytest
import torch

from twistflow.nn.architecture import NetworkSize
from twistflow.nn.unrolled import UnrolledNetwork
from twistflow.storage.migrations.unrolled_weights import split_unrolled_weights


def make_record(tile, multipliers, patch):
    unet = {"width": 4, "multipliers": multipliers, "patch": patch}
    conditioner = {"type": "unrolled", "x": {"names": ["a", "b"]}, "tile": tile, "unet": unet}
    return {"embedding": conditioner | {"stages": 2, "weights": {"tensor": "w"}}, "others": []}


@pytest.mark.parametrize(
    ("tile", "multipliers", "patch"),
    [((32,), (1, 2), 1), ((16, 16), (1, 2, 3), 2), ((8, 8, 8), (1, 2), 2)],
)
def test_flat_unrolled_weights_get_the_names_of_the_network(tile, multipliers, patch):
    """The fixtures pin the order for 2-D fields. This checks names and shapes at other sizes."""
    state = UnrolledNetwork((2, *tile), NetworkSize(4, 1, multipliers, patch), 2).state_dict()
    value_count = sum(math.prod(value.shape) for value in state.values())
    tensors = {"w": torch.zeros(value_count)}
    split_unrolled_weights(make_record(tile, multipliers, patch), tensors)
    shapes = {name.removeprefix("w."): value.shape for name, value in tensors.items()}
    assert shapes == {name: value.shape for name, value in state.items()}
    with pytest.raises(ValueError, match="1 values too many"):
        split_unrolled_weights(
            make_record(tile, multipliers, patch), {"w": torch.zeros(value_count + 1)}
        )
