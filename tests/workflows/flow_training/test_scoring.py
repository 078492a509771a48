"""Scores that see a field's structure."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import fit
from operator_helpers import TINY, make_patches

from twistflow.stats.ensemble import compute_coverage
from twistflow.stats.pooled import compute_cell_weights, compute_pooled_coverage
from twistflow.workflows.fit import describe_choices


@pytest.mark.parametrize("has_edges", [False, True])
def test_the_last_line_names_grain(rng, has_edges):
    """The start alone is exact for Gaussian fields, and far too rough for flat ones with edges."""
    x = make_patches(rng, 400) if has_edges else rng.normal(size=(400, 8, 8))
    model = fit(x, rng.normal(size=400), TINY | {"constraints": False}, steps=0)
    assert ("too rough" in describe_choices(model, 0)) == has_edges
    assert (model.history.roughness[0] == pytest.approx(1, abs=0.05)) != has_edges


def test_widening_leaves_a_background_of_zero(rng):
    """The mean is below the bound in many cells, from where a widening would lift the draws."""
    x = (rng.normal(size=(400, 1, 1)) + rng.normal(0, 0.3, (400, 8, 8))).clip(min=0)
    model = fit(x, x.mean(axis=(1, 2)), TINY, steps=0)
    context = model.conditioner.compute_context(np.full((1, 1), -0.05))
    flow, index = model.build_flow(), torch.zeros(50, dtype=torch.long)
    plain, widened = (
        model.wrap_flow(flow, replace(model.settings.sampling, inflation=inflation)).sample(
            context, index, torch.Generator().manual_seed(0)
        )
        for inflation in (1.0, 2.0)
    )
    assert 0.3 < np.mean(plain == 0) < 1
    assert np.array_equal(widened == 0, plain == 0)
    assert widened.max() > 1.5 * plain.max()


@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("draw_sd", [1.0, 0.6])
def test_a_known_background_does_not_dilute_the_coverage(rng, is_pooled, draw_sd):
    truth = torch.tensor(rng.normal(size=(40, 400)))
    draws = torch.tensor(rng.normal(0, draw_sd, (40, 10, 400)))

    def compute_field_coverage(draws, truth):
        if is_pooled:
            return compute_pooled_coverage(draws[:, :, None], truth, truth[0].isfinite()).mean()
        return (
            (compute_cell_weights(draws, truth) * compute_coverage(draws, truth)).sum(dim=1).mean()
        )

    coverage = float(compute_field_coverage(draws, truth))
    padded = (torch.nn.functional.pad(fields, (0, 1600)) for fields in (draws, truth))
    assert float(compute_field_coverage(*padded)) == pytest.approx(coverage, abs=0.02)
    assert coverage == pytest.approx(0.9, abs=0.01) if draw_sd == 1 else coverage < 0.8
