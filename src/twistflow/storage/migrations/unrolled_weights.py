"""Version 2 stored an unrolled network's parameters as one vector. This module fixes its layout."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

type NamedShapes = Iterator[tuple[str, tuple[int, ...]]]


def split_unrolled_weights(record: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Replace the flat "weights" of each "unrolled" conditioner by a dict of named tensors."""
    for member in (record, *record["others"]):
        conditioner = member["embedding"]
        if conditioner["type"] != "unrolled":
            continue
        path = conditioner["weights"]["tensor"]
        remaining, items = tensors.pop(path), {}
        for name, shape in _iter_network_shapes(conditioner):
            values, remaining = remaining.tensor_split([math.prod(shape)])
            tensors[f"{path}.{name}"] = values.view(shape)
            items[name] = {"tensor": f"{path}.{name}"}
        if len(remaining):
            raise ValueError(f"{path} has {len(remaining)} values too many")
        conditioner["weights"] = {"type": "dict", "items": items}


def _iter_network_shapes(conditioner: dict[str, Any]) -> NamedShapes:
    unet, channel_count = conditioner["unet"], len(conditioner["x"]["names"])
    yield "offsets", (conditioner["stages"] + 1,)
    for stage in range(conditioner["stages"]):
        for name, shape in _iter_unet_shapes(unet, channel_count, rank=len(conditioner["tile"])):
            yield f"stages.{stage}.{name}", shape
    yield "embedding.0.weight", (4 * unet["width"], 1)
    yield "embedding.0.bias", (4 * unet["width"],)


def _iter_unet_shapes(unet: dict[str, Any], channel_count: int, rank: int) -> NamedShapes:
    """Every stage of version 2 has one block a level, and no normalisation or attention."""
    widths = [unet["width"] * multiplier for multiplier in unet["multipliers"]]
    kernel, patch_size = (3,) * rank, unet["patch"] ** rank

    def iter_block_shapes(name: str, inputs: int, outputs: int) -> NamedShapes:
        yield f"{name}.inner.weight", (outputs, inputs, *kernel)
        yield f"{name}.modulation.weight", (2 * outputs, 4 * unet["width"])
        yield f"{name}.modulation.bias", (2 * outputs,)
        yield f"{name}.outer.weight", (outputs, outputs, *kernel)
        if inputs != outputs:
            yield f"{name}.skip.weight", (outputs, inputs, *(1,) * rank)

    yield "first.weight", (widths[0], (2 * channel_count + 2) * patch_size, *kernel)
    yield "first.bias", (widths[0],)
    previous = widths[0]
    for level, width in enumerate(widths):
        yield from iter_block_shapes(f"down.{level}.0", previous, width)
        previous = width
    for level, width in enumerate(reversed(widths)):
        yield from iter_block_shapes(f"up.{level}.0", previous + width, width)
        previous = width
    yield from iter_block_shapes("middle.0", widths[-1], widths[-1])
    output_count = (3 * channel_count + 2) * patch_size
    yield "last.weight", (output_count, widths[0], *kernel)
    yield "last.bias", (output_count,)
