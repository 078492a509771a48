"""The three ways to train: where (t, s) is drawn, the loss, and the network that serves them."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from twistflow.errors import InputError
from twistflow.flow.batches import Batch, EncodedPairs, create_interpolated_batches
from twistflow.flow.schedule import TimeSchedule
from twistflow.nn.architecture import Architecture, NetworkSize
from twistflow.nn.network import VelocityNetwork

# The fraction of each branch's examples that lies inside the triangle, off its edge.
X_INTERIOR_FRACTION = 0.1
Y_INTERIOR_FRACTION = 0.3
DIAGONAL_FRACTION = 1 / 3  # of those


class Method:
    """A way to train the triangle, or a part of it.

    Attributes:
        twist: The route that it samples with.
        tuned: Whether it has a preconditioner, a time schedule and all routes, and selects its
            sampling options on validation pairs. The paper's two methods do not.
        exact_route: How to get a posterior with twist 0, for error messages.
    """

    name: ClassVar[str]
    twist: ClassVar[float] = 0.0
    tuned: ClassVar[bool] = False
    exact_route: ClassVar[str] = "a model fitted with method='auto'"

    def create_architecture(
        self, x: NetworkSize, y: NetworkSize, light_y: NetworkSize | None, one_grid: bool
    ) -> Architecture:
        """Return the architecture, given the sizes of the networks for x and for y.

        Args:
            light_y: A smaller size for y's network, or None if there can be no y branch.
            one_grid: Whether x and y are both vectors, or share a grid.
        """
        raise NotImplementedError

    def create_batches(
        self, pairs: EncodedPairs, rows: Tensor, y_count: int, rng: np.random.Generator, edges: bool
    ) -> list[Batch]:
        """Return x's batch on `rows` and, with a y branch, y's on the first `y_count` of them.

        With `edges`, no example lies inside the triangle.
        """
        triangle = pairs.triangle
        schedule = triangle.x.schedule
        uses_interior = triangle.network.has_y_branch and not edges
        t = schedule.compute_time(_sample_stratified(len(rows), rng))
        fraction = X_INTERIOR_FRACTION if uses_interior else 0.0
        t, s = _move_to_interior(t, torch.zeros_like(t), fraction, schedule, rng)
        batches = create_interpolated_batches(pairs, rows, t, s, rng, branches=(0,))
        if triangle.network.has_y_branch:
            s = 1 - triangle.y.schedule.compute_time(_sample_stratified(y_count, rng))
            fraction = Y_INTERIOR_FRACTION if uses_interior else 0.0
            t, s = _move_to_interior(torch.ones_like(s), s, fraction, schedule, rng)
            batches += create_interpolated_batches(pairs, rows[:y_count], t, s, rng, branches=(1,))
        return batches

    def compute_errors(self, network: VelocityNetwork, batches: list[Batch]) -> list[Tensor]:
        """Return each branch's loss for each value, (n, D)."""
        raise NotImplementedError

    def compute_loss(self, errors: list[Tensor], y_weight: float) -> Tensor:
        x, *y = errors
        return x.mean() + y_weight * y[0].mean() if y else x.mean()

    def get_y_batch_size(self, x_batch_size: int, default: int) -> int:
        return default

    def get_independent_modules(self, network: VelocityNetwork) -> list[nn.Module]:
        """Return the modules that may each keep the weights of their own best step, x's first."""
        return network.get_branches()

    def require_clean_y(self, need: str) -> None:
        """Raise unless the network is trained on the edges, where one side has no noise."""

    def require_route(self, twist: float) -> None:
        raise InputError(
            f"method={self.name!r} trains only twist={self.twist:g}. "
            "Fit with method='auto' to choose a route afterwards."
        )

    def __repr__(self) -> str:
        return self.name


class TwistMethod(Method):
    """The paper's flow (z_x, y) → (x, z_y): the diagonal s = t.

        eq. 4   S: (z_x, y) ↦ (x, z_y), z_x ~ N(0, I), z_y ~ N(0, σ_y²·I)       `create_batches`
        eq. 5   loss = E ‖u(x_t, y_t, t) − (x − z_x, z_y − y)‖², t ~ U(0, 1)    `compute_loss`
        eq. 6   S(z_x, y) = (x, z_y), by integrating u from t = 0 to 1          `Route.forward`

    The path is straight: x_t = (1 − t)·z_x + t·x, and y_t = (1 − t)·y + t·z_y.
    """

    name, twist = "twist", 1.0

    def create_architecture(
        self, x: NetworkSize, y: NetworkSize, light_y: NetworkSize | None, one_grid: bool
    ) -> Architecture:
        return Architecture("joint", x, x) if one_grid else Architecture("split", x, y)

    def create_batches(
        self, pairs: EncodedPairs, rows: Tensor, y_count: int, rng: np.random.Generator, edges: bool
    ) -> list[Batch]:
        t = _sample_stratified(len(rows), rng)
        return create_interpolated_batches(pairs, rows, t, t, rng, branches=(0, 1))

    def compute_errors(self, network: VelocityNetwork, batches: list[Batch]) -> list[Tensor]:
        outputs = network.predict_both(*(batch.inputs for batch in batches))
        return [(u - batch.target).square() for u, batch in zip(outputs, batches, strict=True)]

    def compute_loss(self, errors: list[Tensor], y_weight: float) -> Tensor:
        return torch.cat(errors, dim=1).mean()

    def get_y_batch_size(self, x_batch_size: int, default: int) -> int:
        return x_batch_size

    def get_independent_modules(self, network: VelocityNetwork) -> list[nn.Module]:
        return [network]

    def require_clean_y(self, need: str) -> None:
        raise InputError(
            f"{need} needs an edge of the triangle, and method='twist' trains only its diagonal. "
            "Fit with method='auto'."
        )


class ConditionalMethod(Method):
    """The paper's baseline, CondFlow: the bottom edge s = 0, with E ‖u(x_t, y, t) − (x − z_x)‖²."""

    name = "conditional"

    def create_architecture(
        self, x: NetworkSize, y: NetworkSize, light_y: NetworkSize | None, one_grid: bool
    ) -> Architecture:
        return Architecture("split", x, None)

    def compute_errors(self, network: VelocityNetwork, batches: list[Batch]) -> list[Tensor]:
        return [(network.predict("x", batches[0].inputs) - batches[0].target).square()]


class TriangleMethod(Method):
    """The default: mostly the bottom and right edges, and some of every route between.

    Where the network gives an sd, the loss is (error² / sd + sd) / 2, which is minimal at the
    target's own mean and sd. Targets that are mostly noise, as between two modes, then do not
    dominate those that can be learned.
    """

    name, tuned, exact_route = "auto", True, "model.posterior(y, twist=0)"

    def create_architecture(
        self, x: NetworkSize, y: NetworkSize, light_y: NetworkSize | None, one_grid: bool
    ) -> Architecture:
        return Architecture("split", x, light_y)

    def compute_errors(self, network: VelocityNetwork, batches: list[Batch]) -> list[Tensor]:
        return [
            _compute_weighted_errors(network, branch, batch)
            for branch, batch in zip("xy", batches, strict=False)
        ]

    def require_route(self, twist: float) -> None:
        pass


METHODS = {method.name: method for method in (TriangleMethod(), TwistMethod(), ConditionalMethod())}


def _compute_weighted_errors(network: VelocityNetwork, branch: str, batch: Batch) -> Tensor:
    predicted = network.predict_distribution(branch, batch.inputs)
    if predicted is None:
        return (network.predict(branch, batch.inputs) - batch.target).square()
    sd = predicted.sd
    return torch.addcdiv(sd, (predicted.mean - batch.target.T).square(), sd).T / 2


def _sample_stratified(count: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy((rng.permutation(count) + rng.random(count))[:, None] / count)


def _move_to_interior(
    t: Tensor, s: Tensor, fraction: float, schedule: TimeSchedule, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Move a fraction of the points onto twisted routes, mostly small twists and the diagonal."""
    uniform, progress, twist = torch.from_numpy(rng.random((3, len(t), 1)))
    twisted_t = schedule.compute_twisted_time(progress)
    twist = (twist / (1 - DIAGONAL_FRACTION)).clamp(max=1) ** 2
    return twisted_t.where(uniform < fraction, t), (twist * twisted_t).where(uniform < fraction, s)
