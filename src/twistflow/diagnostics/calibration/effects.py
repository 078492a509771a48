"""The calibration of the parts of x that have one entry for each group of y."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from twistflow.devices import create_generator
from twistflow.diagnostics.calibration.samples import CalibrationSamples
from twistflow.posterior.hierarchical import EffectSampler, read_effects
from twistflow.spaces.parts import Parts


def add_effect_statistics(
    samples: CalibrationSamples, x: Any, y: Any, seed: int
) -> CalibrationSamples:
    """Return `samples` with a statistic for each effect: its value in one random group of a pair.

    x and y are the user's test pairs. The effects are drawn given the draws in `samples`.
    """
    model = samples.model
    if model.effects is None:
        return samples
    space, rows = model.effects.x, model.y.to_rows(y)[0]
    assert isinstance(space, Parts)
    is_usable = np.isfinite(model.x.to_rows(x)[0]).all(axis=1) & ~model.y.find_invalid(rows).any(1)
    effects = space.to_array(read_effects(list(space.parts), x, model.y, rows))[is_usable]
    keys = np.random.default_rng(seed).random(effects.shape[:2]) * np.isfinite(effects).all(axis=2)
    pair_indices, group_indices = np.arange(len(keys)), keys.argmax(axis=1)
    is_selected = np.arange(keys.shape[1]) == group_indices[:, None]

    sampler = EffectSampler(model.build_effect_sampler(), model.y, samples.pairs.y, is_selected)
    index = pair_indices.repeat(samples.examples.shape[1])
    draws = sampler.sample(samples.examples.reshape(len(index), -1), index, create_generator(seed))
    draws = draws[np.arange(len(index)), group_indices[index]].reshape(len(keys), -1, space.size)
    members = np.concatenate([effects[pair_indices, group_indices][:, None], draws], axis=1)
    statistics = dict(zip(space.names, torch.from_numpy(members).unbind(dim=2), strict=True))
    return replace(samples, statistics=statistics | samples.statistics)
