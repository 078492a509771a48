"""`load`: from a model file to a model."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import nn

from twistflow.devices import choose_device, with_standard_defaults
from twistflow.posterior.joint import JointModel
from twistflow.posterior.model import Model
from twistflow.storage.model_file import read_model
from twistflow.storage.state import ModelState


@torch.inference_mode(False)  # log_prob and refine differentiate through what is loaded
@with_standard_defaults
def load(
    path: str | PathLike[str],
    *,
    device: str | torch.device | None = None,
    operator: Callable[[Any], Any] | None = None,
    network: nn.Module | None = None,
    encoder: nn.Module | None = None,
) -> Model:
    """Read a model saved on any device.

    A file holds no code. If you gave `fit` your own operator, network or encoder, pass it again;
    a network or encoder is copied, and the copy gets the stored weights.
    """
    state, fields = read_model(path, choose_device(device), operator, (network, encoder))
    for name, field in fields.items():
        return JointModel.from_factors(_create_model(state), _create_model(field), name)
    return _create_model(state)


def _create_model(state: ModelState) -> Model:
    others = tuple(Model(**vars(member)) for member in state.others)
    return replace(Model(**vars(state)), others=others)
