"""The filter at the head of a field's network."""

import pytest
import torch

from twistflow.nn.fields import FieldNetwork, encode_start
from twistflow.nn.layers import encode_noise_ratio
from twistflow.nn.network import BranchInputs, SplitNetwork


def create_smoothing_network(grid, head):
    """Return a network whose output is the sum of its neighbours' influences."""
    sizes = {"width": 8, "multipliers": (1, 2), "blocks": 1, "patch": 2}
    network = FieldNetwork((1, *grid), 3, (2, *grid), None, 0, head=head, **sizes)
    network.requires_grad_(False).filter.last.bias[2:] = 1
    return network


def apply_network(network, estimate, context):
    times = encode_noise_ratio(torch.full((1, 2), 0.01))
    features = torch.cat([0 * estimate, estimate, 0 * estimate], dim=1)
    return network(features, context, times)


@pytest.mark.parametrize("grid", [(9,), (7, 9), (7, 9, 7)])
def test_the_filter_smooths_noise_and_keeps_an_edge(grid):
    network, size = create_smoothing_network(grid, "filtered"), torch.Size(grid).numel()
    impulse, context = torch.eye(size)[[size // 2]], torch.zeros(1, 2 * size)
    small, large = (apply_network(network, h * impulse, context) for h in (0.001, 10.0))
    assert small[0, size // 2] == pytest.approx(-0.1 * len(network.offsets), rel=0.01)
    assert small.sum() == pytest.approx(0, abs=1e-6)
    assert large.abs().max() < 0.2 * small.abs().max()


def test_a_frozen_network_with_no_output_is_not_run():
    network = create_smoothing_network((4, 8), "filtered")
    assert not network.is_idle
    network.filter.last.bias.zero_()
    inputs = BranchInputs(torch.ones(1, 96), torch.ones(1, 64), torch.ones(1, 2))
    expected = network(*inputs)
    network.unet.forward = None
    assert torch.equal(SplitNetwork(network, None).predict("x", inputs), expected)


def test_the_filter_of_a_start_leaves_a_flat_field_unchanged():
    network = create_smoothing_network((4, 8), "filtered start")
    mean, log_sd = torch.rand(2, 1, 32, generator=torch.Generator().manual_seed(0))
    error, context = (0.5 - mean) / log_sd.exp(), encode_start(mean, log_sd)
    assert apply_network(network, error, context).abs().max() < 1e-3
    assert apply_network(network, 0 * error, context).abs().max() > 0.1
