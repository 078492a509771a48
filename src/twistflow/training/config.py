"""The settings of one call of `train_module`, and of a flow's training."""

import math
from collections.abc import Callable
from dataclasses import dataclass


def warm_up_then_decay(progress: float) -> float:
    """Return the learning rate's multiplier: a 2% warm-up, and linear decay over the last 70%."""
    return min(0.05 + progress / 0.02, 1.0, (1 - progress) / 0.7)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The length of a training run, and the settings of its optimiser.

    Attributes:
        steps, max_seconds: Training ends at whichever limit it reaches first.
        optimizer: "adamw", "muon" or "soap".
        schedule: Maps the fraction of training that is done to the learning rate's multiplier.
        max_gradient_norm: The clipping threshold of AdamW and Muon, or None. The default is below
            most gradients' norm, so that no outlier batch dominates. SOAP clips adaptively.
        beta2: The decay of the squared gradient's running mean.
        average: Whether to validate and return a running average of the weights.
        stop_on_overfitting: Whether to stop once an early snapshot is significantly the best.
        min_gain: If given, the run is shortened once doubling it lowers the validation loss by
            less than this.
        global_seed: Seeds PyTorch's global generator, for a module that uses it (as dropout does).
        has_unused_parameters: Whether a distributed step may give some parameters no gradient.
        bfloat16: Whether Muon orthogonalises in bfloat16, on a device with fast bfloat16.
        compile: Whether to pass the loss through `torch.compile`.
        cuda_graphs: Whether to replay each step from a CUDA graph. SOAP cannot be captured.
    """

    steps: int
    learning_rate: float
    optimizer: str = "adamw"
    max_seconds: float = math.inf
    schedule: Callable[[float], float] = warm_up_then_decay
    weight_decay: float = 0.0
    max_gradient_norm: float | None = 0.1
    beta2: float = 0.99
    average: bool = True

    stop_on_overfitting: bool = False
    min_gain: float | None = None

    global_seed: int | None = None
    has_unused_parameters: bool = False
    bfloat16: bool = False
    compile: bool = False
    cuda_graphs: bool = False


@dataclass(frozen=True, kw_only=True)
class Plan(TrainingConfig):
    """The loop's settings, and those of the flow's batches.

    Attributes:
        y_interval: The y branch trains once in this many steps: a vector's is mostly overhead.
        selects_snapshot: Whether validation pairs choose the weights, or the last ones are kept.
    """

    batch_size: int
    y_batch_size: int = 0
    y_interval: int = 1
    selects_snapshot: bool = False

    @property
    def identity(self) -> object:
        """A representation of the plan that is equal across processes."""
        return vars(self) | {"schedule": [self.schedule(i / 17) for i in range(17)]}
