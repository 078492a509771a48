"""The triangle: one velocity field for every noise level of x and of y.

    x_t = (1 − t)·z_x + t·x        y_s = (1 − s)·y + s·z_y        0 ≤ s ≤ t ≤ 1
    u(x_t, y_s, t, s) ≈ (x − z_x, z_y − y)

The bottom edge (s = 0) is the posterior, the right edge (t = 1) run backwards is the likelihood,
and the diagonal is the paper's flow. Times are float64 tensors shaped (n, 1) or (1, 1).
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from twistflow.flow.preconditioners import Frame, NoiseLevel, Preconditioner
from twistflow.flow.schedule import TimeSchedule
from twistflow.nn.network import BranchInputs, VelocityNetwork


@dataclass(frozen=True)
class Branch:
    """The probability path of x or of y, from noise of sd `sigma` (a = 0) to data (a = 1).

    Attributes:
        guidance: The network's output, its correction to the preconditioner, is multiplied by
            1 + guidance · a. This is autoguidance (Karras et al. 2024) with the Gaussian fit as
            the weaker model: a briefly trained network removes too little of that fit's grain.
    """

    preconditioner: Preconditioner
    schedule: TimeSchedule
    sigma: float = 1.0
    guidance: float = 0.0

    def apply_guidance(self, output: Tensor, level: NoiseLevel) -> Tensor:
        return output * (1 + self.guidance * level.a) if self.guidance else output

    def get_noise_level(self, a: Tensor) -> NoiseLevel:
        return NoiseLevel.from_time(a, self.sigma)


class Side(NamedTuple):
    """The values (n, D) of x_t or y_s, with their branch and noise level."""

    branch: Branch
    values: Tensor
    level: NoiseLevel

    def create_frame(self, context: "Side") -> Frame:
        return self.branch.preconditioner.create_frame(context.values, context.level)

    def create_inputs(self, features: Tensor, context: "Side") -> BranchInputs:
        times = [side.branch.preconditioner.encode_time(side.level) for side in (self, context)]
        return BranchInputs(
            features, context.values, torch.cat(torch.broadcast_tensors(*times), dim=1)
        )

    def prepare_inputs(self, context: "Side") -> tuple[Frame, Tensor, BranchInputs]:
        """Return this side's frame, its state in that frame, and the network's inputs."""
        frame = self.create_frame(context)
        state = frame.to_state(self.values, self.level)
        return frame, state, self.create_inputs(frame.compute_features(state, self.level), context)


@dataclass(frozen=True)
class Triangle:
    x: Branch
    y: Branch
    network: VelocityNetwork

    def compute_velocity(
        self, x_t: Tensor, y_s: Tensor, t: Tensor, s: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return (u_x, u_y)."""
        x = Side(self.x, x_t, self.x.get_noise_level(t))
        y = Side(self.y, y_s, self.y.get_noise_level(1 - s))
        x_frame, x_state, x_inputs = x.prepare_inputs(y)
        y_frame, y_state, y_inputs = y.prepare_inputs(x)
        x_output, y_output = self.network.predict_both(x_inputs, y_inputs)
        x_output = self.x.apply_guidance(x_output, x.level)
        u_y = -y_frame.compute_velocity(y_state, y_output, y.level)
        return x_frame.compute_velocity(x_state, x_output, x.level), u_y
