"""The stored settings of a model's sampler."""

from dataclasses import dataclass, field

from twistflow.flow.solvers import Solver


@dataclass(frozen=True)
class SamplerConfig:
    """How draws are made from a trained flow.

    Attributes:
        inflation: The factor by which draws are widened.
        consistent: Whether draws are moved to fit the observation through the operator.
        freedom: How far a conditioner's consistency step may move a value, in its sds.
        restart: The final fraction of the solve that is repeated after that step, to denoise it.
        guidance: See `Branch`.
    """

    twist: float = 0.0
    solver: Solver = field(default_factory=Solver)
    inflation: float = 1.0
    consistent: bool = False
    freedom: float = 1.0
    restart: float = 0.0
    guidance: float = 0.0
