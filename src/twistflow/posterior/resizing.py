"""Applying a model that was trained on patches to a larger field."""

from dataclasses import replace
from typing import Any

from twistflow.flow.gaussian import LinearGaussian
from twistflow.flow.spectral import GaussianFit, SpectralGaussian
from twistflow.nn.network import SplitNetwork
from twistflow.nn.tiles import TiledNetwork
from twistflow.storage.state import ModelState


def resize_for_observation[State: ModelState](model: State, y: Any) -> State:
    """Return the model on the grid of the user's `y`: `model` itself, if nothing is resized."""
    resized = model.conditioner.resize_for(y)
    if resized is None:
        return model
    assert isinstance(model.network, SplitNetwork)
    network = SplitNetwork(
        TiledNetwork(model.network.x_network, model.x.grid, resized.x.grid), None
    )
    network.autocasts = model.network.autocasts
    x_fit: GaussianFit = LinearGaussian.create_standard(resized.x.size).to(model.device)
    if isinstance(model.x_fit, SpectralGaussian):
        x_fit = model.x_fit.with_grid(resized.x.grid)
    return replace(
        model,
        x=resized.x,
        conditioner=resized.conditioner,
        physics=resized.physics,
        network=network,
        x_fit=x_fit,
        others=tuple(resize_for_observation(member, y) for member in model.others),
    )
