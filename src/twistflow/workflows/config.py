"""The less common settings of `fit`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from os import PathLike

from torch import nn

from twistflow.errors import InputError, require_choice, require_count
from twistflow.spaces.build import ByPart


@dataclass(frozen=True, kw_only=True)
class Config:
    """The less common settings of `fit`, which chooses any that is None from the data and device.

    Attributes:
        x_names/y_names/x_units/y_units: One for each variable, or for each channel of a field.
        x_axes/y_axes: A letter for each axis of one example: v for variables, c for channels, and
            d, h, w or t for a grid. "t" is a series, "ct" several, and "hwc" has channels last.
            A y that is a set of exchangeable trials is "s" or "sv"; NaN pads a smaller set.
            In a list, series ("t" or "tc") may differ in length. Groups are "ss", "ssv", "st" or
            "stc", and a part of x with one entry for each group is "s".
            If x or y is a dict, its axes, names and units are dicts too, and may omit parts.
        missing: Whether entries of y may be NaN, in training and afterwards.
        categorical: The names or column indices of the categorical variables of x.
        periodic: The names or column indices of the periodic variables of x, such as angles. The
            bounds of each must span one period.
        constraints: Whether to detect the linear constraints and signs that hold in all pairs, and
            enforce them in draws.
        summarise: Whether the network may receive summary statistics of y, and a Gaussian
            approximation of each posterior, if they score better on the validation set. A twist
            above 0 needs y itself.
        network: Your own module from (x_t, y_s, t, s) to the velocities (u_x, u_y), or to u_x.
        encoder: Your own module from a batch of y to summaries (n, k).
        width/blocks/multipliers/patch: The size of the built-in MLP or U-Net.
        batch_size: The number of pairs in one training step.
        optimizer: "muon", or "adamw" with PyTorch's defaults and no gradient clipping.
        learning_rate: The learning rate, which `schedule` multiplies.
        schedule: A function from the completed fraction of training to that multiplier.
        average: Whether to keep a running average of the weights.
        bfloat16: Whether U-Nets and encoders train in bfloat16, if the device supports it. A U-Net
            then samples in bfloat16 too. An MLP and the solver's state are always float32.
        compile: Whether to pass the loss through torch.compile, for long runs.
        cuda_graphs: Whether to replay each step from a CUDA graph, on one GPU.
        checkpoints: A directory for periodic checkpoints. Repeating the call resumes from them.
    """

    x_names: ByPart[Sequence[str]] = None
    y_names: ByPart[Sequence[str]] = None
    x_units: ByPart[Sequence[str]] = None
    y_units: ByPart[Sequence[str]] = None
    x_axes: ByPart[str] = None
    y_axes: ByPart[str] = None
    missing: bool = False
    categorical: Sequence[str | int] = ()
    periodic: Sequence[str | int] = ()
    constraints: bool = True

    summarise: bool = True
    network: nn.Module | None = None
    encoder: nn.Module | None = None
    width: int | None = None
    blocks: int | None = None
    multipliers: tuple[int, ...] | None = None
    patch: int | None = None

    batch_size: int | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    schedule: Callable[[float], float] | None = None
    average: bool = True
    bfloat16: bool | None = None
    compile: bool = False
    cuda_graphs: bool = False
    checkpoints: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        for name in ("width", "blocks", "patch", "batch_size"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), minimum=2 if name == "width" else 1)
        for name in ("categorical", "periodic"):
            if not isinstance(columns := getattr(self, name), list | tuple | range):
                raise InputError(f"{name} must be a list of names or columns, not {columns!r}.")
        for multiplier in self.multipliers or ():
            require_count("Each of multipliers", multiplier)
        if self.optimizer is not None:
            require_choice("optimizer", self.optimizer, ("adamw", "muon"))
        if self.learning_rate is not None and not self.learning_rate > 0:
            raise InputError(f"learning_rate must be positive, not {self.learning_rate!r}.")
        if self.network is not None and self.encoder is not None:
            raise InputError("Pass a network or an encoder, not both: put the encoder in network.")
