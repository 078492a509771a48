"""The map (z_x, y) ↔ (x, z_y) for a model whose network has no y branch."""

from dataclasses import dataclass

from torch import Tensor

from twistflow.conditioning.conditioner import Conditioner, ResidualMap
from twistflow.errors import InputError
from twistflow.flow.routes import Edge, Route
from twistflow.likelihood.protocol import LikelihoodModel
from twistflow.spaces.space import Space


class ExplicitRoute(Route):
    """Twist 0, with an operator or a learned likelihood in place of the right edge, on the CPU."""

    def __init__(self, route: Route, conditioner: Conditioner) -> None:
        super().__init__(route.triangle, 0.0, route.solver)
        self.conditioner = conditioner
        self.residual_map = conditioner.create_residual_map() or _create_learned_map(conditioner)

    def forward(self, z_x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        context = self.conditioner.compute_context(self.conditioner.space.decode(y))
        edge = Edge.create_bottom(self.triangle, context.features.to(y.device))
        x = context.start.inverse(edge.generate(z_x, self.solver).cpu())
        return x, self.compute_residual(x, y)

    def inverse(self, x: Tensor, z_y: Tensor) -> tuple[Tensor, Tensor]:
        y = self.simulate(x, z_y)
        context = self.conditioner.compute_context(self.conditioner.space.decode(y))
        edge = Edge.create_bottom(self.triangle, context.features.to(x.device))
        return edge.invert(context.start.whiten(x.cpu()).to(x.device), self.solver), y

    def compute_residual(self, x: Tensor, y: Tensor) -> Tensor:
        return self.triangle.y.sigma * self.residual_map.compute_residual(x.cpu(), y.cpu())

    def simulate(self, x: Tensor, z_y: Tensor) -> Tensor:
        return self.residual_map.simulate(x.cpu(), z_y.cpu() / self.triangle.y.sigma)


@dataclass(frozen=True)
class _LearnedResidualMap:
    likelihood: LikelihoodModel
    y_space: Space

    def compute_residual(self, x: Tensor, y: Tensor) -> Tensor:
        return self.likelihood.whiten(x, self.y_space.decode(y))

    def simulate(self, x: Tensor, z: Tensor) -> Tensor:
        return self.y_space.encode(self.likelihood.unwhiten(x, z, self.y_space.decode(z)))


def _create_learned_map(conditioner: Conditioner) -> ResidualMap:
    if conditioner.likelihood is None:
        raise InputError(
            "This model has no y branch and no learned likelihood, so it has no reverse "
            "direction. That is so if x is a field, and either method is 'conditional' or y has "
            "missing entries or enters through an encoder."
        )
    return _LearnedResidualMap(conditioner.likelihood, conditioner.space)
