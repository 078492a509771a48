"""Classical reconstructions, for a batch (n, H, W) and a linear operator on tensors."""

import torch
import torch.nn.functional as F


def solve_total_variation(operator, y, template, weight, poisson=False, iterations=500):
    """The x ≥ 0 that minimises the data term plus `weight` times its isotropic total variation.

    By FISTA, whose proximal step takes a few warm-started steps on its dual (Beck and Teboulle).
    The data term is half the squared residual, or the Poisson negative log likelihood.
    """
    transpose, offset = _make_adjoint(operator, template), operator(0 * template)
    probe = torch.rand_like(template)
    for _ in range(20):
        probe = transpose(operator(probe / probe.norm()) - offset)
    # A count's curvature is y / mean², which a background of 1 keeps near or below 1.
    rate = 1 / (1.05 * probe.norm())
    x = extrapolated = torch.zeros_like(template)
    dual, threshold = torch.zeros(2, *template.shape), weight * rate
    for iteration in range(iterations):
        mean = operator(extrapolated)
        updated = extrapolated - rate * transpose(
            1 - y / mean.clamp(min=0.5) if poisson else mean - y
        )
        for _ in range(3):
            dual += _compute_gradient(
                (updated + threshold * _compute_divergence(dual)).clamp(min=0)
            ) / (8 * threshold)
            dual /= dual.square().sum(dim=0).sqrt().clamp(min=1)
        previous, x = x, (updated + threshold * _compute_divergence(dual)).clamp(min=0)
        extrapolated = x + iteration / (iteration + 3) * (x - previous)
    return x


def run_richardson_lucy(operator, y, template, iterations):
    transpose = _make_adjoint(operator, template)
    x, sensitivity = torch.full_like(template, 0.5), transpose(torch.ones_like(y))
    for _ in range(iterations):
        x = x * transpose(y / operator(x)) / sensitivity
    return x


def select_setting(reconstruct, truth, choices):
    """The choice with the least error, which must not be the first or the last."""
    errors = [float((reconstruct(choice) - truth).square().mean()) for choice in choices]
    best = errors.index(min(errors))
    if best in (0, len(choices) - 1):
        raise RuntimeError(f"The best of {choices} is at an end: {errors}")
    return choices[best]


def _make_adjoint(operator, template):
    image = operator(point := torch.zeros_like(template).requires_grad_())
    return lambda residual: torch.autograd.grad(image, point, residual, retain_graph=True)[0]


def _compute_gradient(x):
    return torch.stack([F.pad(x.diff(dim=1), (0, 0, 0, 1)), F.pad(x.diff(dim=2), (0, 1))])


def _compute_divergence(dual):
    return F.pad(dual[0], (0, 0, 1, 0)).diff(dim=1) + F.pad(dual[1], (1, 0)).diff(dim=2)
