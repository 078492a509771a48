"""A stored description of a model's networks, and building them from it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from twistflow.nn.encoder import Encoder
from twistflow.nn.fields import FieldNetwork, JointUNet
from twistflow.nn.mlp import MLP, JointMLP
from twistflow.nn.network import JointNetwork, SplitNetwork, VelocityNetwork

Layout = tuple[int, ...]
SUMMARY_SIZE = 64


class Summarizer(NamedTuple):
    """A module from a context's features to `size` values, which runs once for each observation."""

    module: nn.Module
    size: int

    @classmethod
    def from_layout(cls, encoder: nn.Module, layout: Layout, size: int) -> "Summarizer":
        return cls(nn.Sequential(nn.Unflatten(1, layout), encoder), size)


@dataclass(frozen=True)
class NetworkSize:
    """`multipliers` and `patch` concern U-Nets, and `marginals` and `truncated` MLPs."""

    width: int
    blocks: int
    multipliers: tuple[int, ...] = ()
    patch: int = 1
    marginals: bool = True
    truncated: bool = False

    @property
    def unet_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("width", "multipliers", "blocks", "patch")}


@dataclass(frozen=True)
class Architecture:
    """`kind` is "split" (a network a branch), "joint" (the paper's one network) or "custom".
    Any other is "split", and names the head of x's `FieldNetwork`.

    `y` is None where there is no y branch. `own_summary` is the output size of the user's encoder.
    """

    kind: str
    x: NetworkSize
    y: NetworkSize | None
    own_summary: int = 0

    def build(
        self,
        x: Layout,
        y: Layout,
        features_per_value: int,
        summarizer: Summarizer | None,
        network: nn.Module | None = None,
        encoder: nn.Module | None = None,
    ) -> VelocityNetwork:
        """Return an untrained network for the layouts (channels, *grid) of x and of its context.

        `summarizer` is the conditioner's. `network` and `encoder` are the user's.
        """
        if network is not None:
            return JointNetwork(network, (x, y), has_y_branch=self.y is not None)
        if self.kind == "joint":
            return JointNetwork(_build_joint(self.x, x, y), (x, y), has_y_branch=True)
        if encoder is not None:
            summarizer = Summarizer.from_layout(encoder, y, self.own_summary)
        head = "plain" if self.kind == "split" else self.kind
        return SplitNetwork(
            _build_branch(self.x, x, y, features_per_value, summarizer, head),
            _build_branch(self.y, y, x, features_per_value, None) if self.y else None,
        )


def _build_joint(size: NetworkSize, x: Layout, y: Layout) -> nn.Module:
    if len(x) > 1:
        return JointUNet(x, y, **size.unet_options)
    return JointMLP(x[0], y[0], size.width, size.blocks, size.marginals)


def _build_branch(
    size: NetworkSize,
    layout: Layout,
    context: Layout,
    features_per_value: int,
    summarizer: Summarizer | None,
    head: str = "plain",
) -> nn.Module:
    if summarizer is None and len(context) == 1:
        summarizer = Summarizer(nn.Identity(), context[0])
    elif summarizer is None and len(context) != len(layout):
        summarizer = Summarizer.from_layout(Encoder(context, SUMMARY_SIZE), context, SUMMARY_SIZE)
    encoder, summary_size = summarizer or (None, 0)
    if len(layout) > 1:
        return FieldNetwork(
            layout,
            features_per_value,
            context,
            encoder,
            summary_size,
            head=head,
            **size.unet_options,
        )
    return MLP(
        features=layout[0] * features_per_value,
        context=summary_size,
        outputs=layout[0],
        width=size.width,
        blocks=size.blocks,
        encoder=encoder,
        marginals=size.marginals,
        truncated=size.truncated,
    )
