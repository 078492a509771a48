"""The defaults that suit each kind of space. Tune them on several problems, never on one."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from twistflow.nn.architecture import NetworkSize
from twistflow.spaces.field import Field
from twistflow.spaces.space import Space


@dataclass(frozen=True)
class Recipe:
    """The defaults for a vector, as x or as y. In a method, `other` is the other side's recipe."""

    space: Space
    device: torch.device

    # As x.
    optimizer: ClassVar[str] = "adamw"
    learning_rate: ClassVar[float] = 6e-3
    solver_steps: ClassVar[int] = 12
    max_scored_pair_count: ClassVar[int] = 256  # when the sampler's settings are selected
    learns_likelihood: ClassVar[bool] = True  # and tries a sparse linear fit
    samples_in_bfloat16: ClassVar[bool] = False
    schedule_power: ClassVar[int] = 0  # each variable matters, however tight

    # As the x of a distilled model.
    student_passes: ClassVar[int] = 1
    student_step_ratio: ClassVar[float] = 2.0  # to the teacher's steps
    student_learning_rate: ClassVar[float] = 6e-3
    draw_reuse_count: ClassVar[int] = 16  # how often each of the teacher's draws is used
    energy_weight: ClassVar[float] = 0.0  # of the energy distance in the loss

    # As y.
    vector_batch_size: ClassVar[int] = 496  # a stride of 512, a power of two, thrashes a cache
    y_batch_fraction: ClassVar[float] = 1 / 4  # of x's batch size
    noise_floor: ClassVar[float] = 0.0

    @property
    def context_size(self) -> int:
        """What it adds to the width of the other side's MLP."""
        return len(self.space.names)

    @property
    def y_interval(self) -> int:
        return 2 if self.device.type == "cpu" else 1

    @property
    def min_gain(self) -> float | None:
        """The loss is a mean over the variables, and a gain in any one of them counts."""
        return 0.005 / self.space.size

    def choose_size(self, other: "Recipe") -> NetworkSize:
        width = min(max(32 * math.ceil((self.space.size + other.context_size) / 24), 64), 512)
        return NetworkSize(width, blocks=4, marginals=self.space.size > 6)

    def choose_y_branch_size(self, other: "Recipe") -> NetworkSize | None:
        """For the default's y branch, if there can be one."""
        return replace(self.choose_size(other), blocks=2, marginals=False)

    def choose_batch_size(self, y: "Recipe") -> int:
        return y.vector_batch_size

    def choose_step_count(self, pair_count: int) -> int:
        return int(40 * pair_count**0.5)

    def choose_weight_decay(self, y: "Recipe", pair_count: int) -> float:
        return min(100 * (self.space.size + len(y.space.names)) / pair_count, 1.5)


class FieldRecipe(Recipe):
    """The defaults for a field on a grid."""

    optimizer = "muon"
    learning_rate = 4e-3
    solver_steps = 11
    learns_likelihood = False
    samples_in_bfloat16 = True
    schedule_power = 2  # a field's axes count by their error
    y_interval = 1
    min_gain = None

    student_passes = 2
    student_step_ratio = 2 / 3
    student_learning_rate = 2e-3
    draw_reuse_count = 4
    energy_weight = 2.0

    vector_batch_size = 128
    y_batch_fraction = 1 / 8
    context_size = 0
    # The variance, in model units, of rounding to 8 bits over a range of four sds. Trusting y
    # further would turn the rounding of a saved picture into errors larger than the picture.
    noise_floor = (4 / 255) ** 2 / 12

    def choose_size(self, other: Recipe) -> NetworkSize:
        grid, on_cpu = self.space.grid, self.device.type == "cpu"
        cell_count, rank = math.prod(grid), len(grid)
        target_patch_count = 1024 if on_cpu else 8192
        patch = 1 if cell_count <= 256 else 2
        while cell_count / patch**rank >= 2 * target_patch_count and patch < 4:
            patch *= 2
        level_count = min(max(math.ceil(math.log2(max(grid) / patch / 8)) + 1, 2), 6)
        # The first level must be wide enough to carry all the values of a patch.
        min_width = min(2 * len(self.space.names) * patch**rank // 16 * 16, 128)
        multipliers = tuple(min(level + 1, 4) for level in range(level_count))
        return NetworkSize(max(32 if on_cpu else 64, min_width), 1, multipliers, patch)

    def choose_y_branch_size(self, other: Recipe) -> NetworkSize | None:
        if not other.space.grid:  # y then enters through an encoder
            return None
        return replace(
            self.choose_size(other), width=16 if self.device.type == "cpu" else 32, blocks=1
        )

    def choose_batch_size(self, y: Recipe) -> int:
        return min(max(2**16 // math.prod(self.space.grid), 4), 32)

    def choose_step_count(self, pair_count: int) -> int:
        """A large field is worth many small ones to a convolution."""
        return int(30 * (pair_count * max(math.prod(self.space.grid) / 512, 1)) ** 0.5)

    def choose_weight_decay(self, y: Recipe, pair_count: int) -> float:
        return min(100 / pair_count, 0.3)


def create_recipe(space: Space, device: torch.device) -> Recipe:
    return (FieldRecipe if isinstance(space, Field) else Recipe)(space, device)
