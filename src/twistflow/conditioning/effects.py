"""The conditioner of one group's effects, given the population and that group's own data.

the group's data  →  its features, once for each group  ─┐
a draw of the population  →  its normal scores  ─────────┴→  a regressed Gaussian start
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from twistflow.arrays import Array
from twistflow.chunks import make_chunks
from twistflow.conditioning.conditioner import Conditioner, Context
from twistflow.conditioning.records import Records
from twistflow.conditioning.regression import GaussianRegression
from twistflow.conditioning.summaries import Standardization
from twistflow.likelihood.blocks import MAX_SCALAR_COUNT, has_ordered_groups
from twistflow.likelihood.learned import compute_x_inputs
from twistflow.nn.architecture import Summarizer
from twistflow.spaces.groups import Groups, GroupValues
from twistflow.spaces.normal_scores import NormalScores
from twistflow.spaces.space import Space
from twistflow.spaces.start import GaussianStart


@dataclass(frozen=True)
class GroupData:
    """The groups of some observations that have any record, each as an observation of its own.

    Attributes:
        row_indices, group_indices: (m,), the observation of each group, and its index there.
        parts: A batch of the m groups. "records" is a list of arrays, and "covariates", if there
            are any, holds each group's own values and y's short fixed parts.
        moments: (m, ·), from `Records`.
    """

    row_indices: Array
    group_indices: Array
    parts: dict[str, Any]
    moments: Tensor

    @classmethod
    def from_rows(cls, space: Space, rows: Array, is_selected: Array | None = None) -> "GroupData":
        """Return the groups of the flat `rows` of y, or only those that `is_selected` (n, G)."""
        parts = space.split_by_part(rows)
        grouped = [(part, own) for part, own in parts if isinstance(part, Groups)]
        groups = grouped[0][0].locate_records(grouped[0][1])[0]
        is_used = groups >= 0
        if is_selected is not None:
            is_used &= np.take_along_axis(is_selected, groups, axis=1)
        keys = np.column_stack([is_used.nonzero()[0], groups[is_used]])
        unique_keys, starts = np.unique(keys, axis=0, return_index=True)
        row_indices, group_indices = unique_keys.T
        records = np.hstack([part.to_sets(own).swapaxes(1, 2)[is_used] for part, own in grouped])

        covariates = [np.empty((len(starts), 0))]
        for part, own in parts:
            if isinstance(part, GroupValues):
                covariates.append(part.gather_entries(own, groups).swapaxes(1, 2)[is_used][starts])
            elif not part.trial_width and part.size <= MAX_SCALAR_COUNT:
                covariates.append(own[row_indices])
        batch: dict[str, Any] = {"records": np.split(records, starts[1:])}
        if len(covariates) > 1:
            batch["covariates"] = np.hstack(covariates)

        moments = []
        for chunk in make_chunks(len(rows), 16 * rows.shape[1]):
            is_inside = (row_indices >= chunk.start) & (row_indices < chunk.stop)
            described = Records(space, Groups).compute_records(rows[chunk])
            moments.append(
                described[row_indices[is_inside] - chunk.start, :, group_indices[is_inside]]
            )
        return cls(row_indices, group_indices, batch, torch.cat(moments).nan_to_num())

    @staticmethod
    def get_axes(space: Space) -> dict[str, str]:
        """Return the `y_axes` of `parts`, for the space of the whole y."""
        return {"records": "tc" if has_ordered_groups(space) else "sv"}


@dataclass(frozen=True, eq=False)
class GroupEncoder:
    """Computes the rows that `EffectConditioner` takes.

    Attributes:
        population, scores: The space of the population's variables, and their normal scores.
        conditioner: Estimates a group's effects from its data alone.
    """

    population: Space
    scores: NormalScores
    conditioner: Conditioner

    def encode_groups(self, groups: GroupData) -> Tensor:
        """Return each group's features (m, ·). Groups of like size share a batch, to pad little."""
        records, features = groups.parts["records"], []
        order = np.argsort([len(one) for one in records], kind="stable")
        size_classes = np.log2([len(records[index]) for index in order]).astype(int)
        for indices in np.split(order, np.flatnonzero(np.diff(size_classes)) + 1):
            batch = {name: [part[i] for i in indices] for name, part in groups.parts.items()}
            context = self.conditioner.compute_context(self.conditioner.space.to_rows(batch)[0])
            features.append(torch.cat([context.features, *_list_correlations(context)], dim=1))
        return torch.cat([groups.moments, torch.cat(features)[order.argsort().tolist()]], dim=1)

    def encode_population(self, rows: Array) -> Tensor:
        """Return the features (n, ·) of flat `rows` of the population's variables."""
        return compute_x_inputs(self.population, self.scores, self.population.encode(rows))


@dataclass(frozen=True, eq=False)
class EffectConditioner(Conditioner):
    """A row is the features of a draw of the population, and then those of a group.

    `scores` are those of the effects, which `regression` predicts.
    """

    encoder: GroupEncoder
    scores: NormalScores
    scale: Standardization
    regression: GaussianRegression

    keeps_y = False

    @torch.no_grad()
    def compute_context(self, rows: Array) -> Context:
        features = self.scale.apply(torch.from_numpy(rows))
        return Context(rows, features, GaussianStart(self.scores, *self.regression(features)))

    def compute_training_context(self, rows: Array, rng: np.random.Generator) -> Context:
        return self.compute_context(rows)

    @property
    def has_start(self) -> bool:
        return True

    def create_summarizer(self) -> Summarizer:
        return Summarizer(nn.Identity(), self.linear_size)


def _list_correlations(context: Context) -> list[Tensor]:
    """Return the shape of a Gaussian start, which its features omit."""
    if not isinstance(context.start, GaussianStart):
        return []
    root = context.start.root
    first, second = torch.tril_indices(root.shape[1], root.shape[1], -1)
    return [(root / root.norm(dim=2, keepdim=True))[:, first, second]]
