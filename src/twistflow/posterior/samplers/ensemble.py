"""An equal mixture of the posteriors of several models."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Generator, Tensor

from twistflow.arrays import Array
from twistflow.conditioning.conditioner import Context
from twistflow.posterior.samplers.sampler import FlowSampler, Sampler


@dataclass(frozen=True)
class EnsembleSampler(Sampler):
    """The members share x's space, and each has its own conditioner.

    Methods take the first member's context, and compute the others' from its rows.
    """

    members: tuple[Sampler, ...]
    _cached_contexts: list[Context] = field(default_factory=list)

    @property
    def flow(self) -> FlowSampler:
        return self.members[0].flow

    def sample(self, context: Context, index: Tensor, generator: Generator) -> Array:
        draws = np.empty((len(index), self.flow.x.size), self.flow.x.dtype)
        choices = torch.randint(len(self.members), index.shape, generator=generator)
        for member_index, member_context in enumerate(self.get_member_contexts(context)):
            is_chosen = choices == member_index
            if is_chosen.any():
                member = self.members[member_index]
                draws[is_chosen.numpy()] = member.sample(
                    member_context, index[is_chosen], generator
                )
        return draws

    def solve(self, noise: Tensor, context: Context, index: Tensor) -> Tensor:
        raise NotImplementedError("An ensemble's draws also depend on a random choice of member.")

    def log_prob(self, x: Tensor, context: Context, probes: Tensor) -> Tensor:
        # Many rows of the context repeat one observation, whose contexts are computed once.
        rows = np.ascontiguousarray(context.rows)
        keys = rows.view(f"V{rows[0].nbytes}")[:, 0]
        _, unique_index, index = np.unique(keys, return_index=True, return_inverse=True)
        contexts = self.get_member_contexts(context[unique_index])
        log_probs = [
            member.log_prob(x, member_context[index], probes)
            for member, member_context in zip(self.members, contexts, strict=True)
        ]
        return torch.stack(log_probs).logsumexp(dim=0) - math.log(len(self.members))

    def require_density(self, caller: str) -> None:
        for member in self.members:
            member.require_density(caller)

    def get_member_contexts(self, context: Context) -> list[Context]:
        """Return each member's context. The latest are cached, since sampling is in chunks."""
        if not self._cached_contexts or self._cached_contexts[0] is not context:
            others = [
                member.flow.conditioner.compute_context(context.rows) for member in self.members[1:]
            ]
            self._cached_contexts[:] = [context, *others]
        return self._cached_contexts
