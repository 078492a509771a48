"""Tiled evaluation."""

import torch

from twistflow.nn.tiles import apply_in_tiles


def test_tiles_of_a_local_map_agree_with_the_whole():
    field = torch.randn(2, 1, 30, 21, 8, generator=torch.Generator().manual_seed(0))
    actual = apply_in_tiles(
        lambda tiles: torch.cat([tiles.square(), tiles], dim=1), field, (9, 8, 8)
    )
    assert actual.allclose(torch.cat([field.square(), field], dim=1), atol=1e-5)
