"""The learned likelihood of format 2: a product of `StudentLikelihood` factors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array, to_float64_tensor
from twistflow.chunks import make_chunks
from twistflow.likelihood.protocol import LikelihoodModel
from twistflow.spaces.masked import Trials
from twistflow.spaces.normal_scores import NormalScores
from twistflow.spaces.space import Space
from twistflow.stats.mixture import GaussianMixture
from twistflow.storage.legacy.residuals import compute_normal_residuals, compute_responses
from twistflow.storage.legacy.student_likelihood import StudentLikelihood, compute_smooth_inputs
from twistflow.tensors import TensorGroup, apply_affine


class Pieces(NamedTuple):
    """Flat rows of y, split into the concatenated parts of fixed size and each set of trials."""

    fixed: Tensor  # (n, M), in the user's units
    sets: list[tuple[Trials, Array]]

    @classmethod
    def from_rows(cls, space: Space, rows: Array) -> Self:
        fixed, sets = [np.empty((len(rows), 0), np.float32)], []
        for part, part_rows in space.split_by_part(rows):
            if isinstance(part, Trials):
                sets.append((part, part_rows))
            else:
                fixed.append(part_rows)
        return cls(torch.from_numpy(np.concatenate(fixed, axis=1)), sets)

    @property
    def sizes(self) -> Tensor:
        """The number of trials in each set, shaped (n, sets)."""
        sizes = np.array([space.count_trials(rows) for space, rows in self.sets], np.float32)
        return torch.from_numpy(sizes.reshape(len(self.sets), len(self.fixed))).T


def flatten_trials(space: Trials, rows: Array) -> tuple[Tensor, Tensor]:
    """Return the trials that are present (m, V), and the row index of each (m,)."""
    sets = torch.from_numpy(np.array(space.to_sets(rows), dtype=space.dtype)).mT
    present = ~sets.isnan().all(dim=2)
    return sets[present], present.nonzero()[:, 0]


@dataclass(frozen=True)
class LikelihoodErrors(TensorGroup):
    """The error of the likelihood's estimate of x, in the sds that it gives for one observation.

    Attributes:
        dispersion: (), the estimate's measured variance, at least 1.
        frequencies, weights: (I + 1, F) and (F, D'). The measured bias of each continuous variable
            is cos([u, 1] · frequencies) · weights, where u is from `compute_smooth_inputs`.
        unmapped: (), the mean square of the remaining error that neighbouring pairs share.
        leverage: (2,), a and b. The squared bias that noise in the pairs causes, and that they
            cannot measure, is exp(a + b · the prior's log density).
        usual_rows: For each factor, the mean number of rows that one observation gives it.
    """

    dispersion: Tensor
    frequencies: Tensor
    weights: Tensor
    unmapped: Tensor
    leverage: Tensor
    usual_rows: Tensor

    def estimate_squared_bias(self, u: Tensor, prior_log_density: Tensor) -> float:
        """Return the largest squared bias of any variable, near the points u (K, I)."""
        measured = (apply_affine(u, self.frequencies).cos() @ self.weights).square().mean(dim=0)
        intercept, slope = self.leverage
        unmeasured = (intercept + slope * prior_log_density.median()).clamp(max=5).exp()
        return float(self.unmapped + unmeasured + max(measured, default=0))


@dataclass(frozen=True)
class ObservationModel(LikelihoodModel):
    """p(y | x) = p(parts of fixed size | x) · p(set sizes | x) · Π p(trial | x).

    Each factor takes x as its normal scores v. `sizes` is None if set sizes do not depend on x.
    """

    space: Space
    scores: NormalScores
    prior: GaussianMixture
    fixed: StudentLikelihood | None
    trials: tuple[StudentLikelihood, ...]
    sizes: StudentLikelihood | None = None
    errors: LikelihoodErrors | None = None

    def log_prob(self, x: Tensor, rows: Array) -> Tensor:
        v, pieces = self.scores.forward(x)[0].float(), Pieces.from_rows(self.space, rows)
        total = self.fixed.log_prob(v, pieces.fixed) if self.fixed else v.new_zeros(v.shape[:2])
        if self.sizes:
            total = total + self.sizes.log_prob(v, pieces.sizes)
        for factor, trial_set in zip(self.trials, pieces.sets, strict=True):
            total = total + _sum_log_prob(factor, v, *flatten_trials(*trial_set)).float()
        return total

    def compute_pooled_log_prob(self, x: Tensor, rows: Array) -> Tensor:
        factors = self.list_factors(Pieces.from_rows(self.space, rows))
        v = self.scores.forward(x)[0].float()
        total = torch.zeros(len(v), dtype=torch.float64)
        for factor, y, _ in factors:
            for chunk in make_chunks(len(v), 8 * factor.row_size):
                total[chunk] += _sum_log_prob(
                    factor, v[None, chunk], y, y.new_zeros(len(y)).long()
                )[0]
        return total

    def compute_variance_inflation(self, x: Tensor, rows: Array) -> float:
        assert self.errors is not None
        factors = self.list_factors(Pieces.from_rows(self.space, rows))
        row_counts = torch.tensor([len(y) for _, y, _ in factors])
        observation_count = (row_counts / self.errors.usual_rows.clamp(min=1)).max()
        return float(self.errors.dispersion + observation_count * self.estimate_squared_bias(x))

    def whiten(self, x: Tensor, rows: Array) -> Tensor:
        noise, y = self.space.encode(rows), to_float64_tensor(rows)
        for factor, v, chunk, columns in self._iter_chunks(x, rows.shape[1]):
            residuals = compute_normal_residuals(factor, v, y[chunk][:, columns].flatten(0, 1))
            responses = columns[:, factor.columns.responses].flatten()
            noise[chunk, responses] = residuals.view(-1, len(responses))
        return noise

    def unwhiten(self, x: Tensor, noise: Tensor, template_rows: Array) -> Array:
        y = to_float64_tensor(template_rows)
        for factor, v, chunk, columns in self._iter_chunks(x, y.shape[1]):
            responses = columns[:, factor.columns.responses]
            residuals = noise[chunk][:, responses].flatten(0, 1)
            values = compute_responses(factor, v, residuals, y[chunk][:, columns].flatten(0, 1))
            y[chunk, responses.flatten()] = values.view(-1, responses.numel())
        return np.where(np.isnan(template_rows), np.nan, y.numpy()).astype(self.space.dtype)

    def get_covariate_mask(self, column_count: int) -> Array:
        mask = np.zeros(column_count, bool)
        for factor, columns in self._locate_factors(column_count):
            mask[columns[:, factor.columns.covariates].numpy()] = True
        return mask

    def list_factors(self, pieces: Pieces) -> list[tuple[StudentLikelihood, Tensor, Tensor]]:
        """Return each factor, the rows that it scores, and the observation index of each row."""
        whole = (self.fixed, pieces.fixed), (self.sizes, pieces.sizes)
        factors = [(factor, y, torch.arange(len(y))) for factor, y in whole if factor]
        sets = zip(self.trials, pieces.sets, strict=True)
        return factors + [(factor, *flatten_trials(*trial_set)) for factor, trial_set in sets]

    def to_smooth_inputs(self, x: Tensor) -> Tensor:
        v = self.scores.forward(x)[0].float()
        return compute_smooth_inputs(v, self.scores.boxed, self.scores.periodic)

    def estimate_squared_bias(self, x: Tensor) -> float:
        """Return that of an estimate from one observation near x (K, D), over its variance."""
        assert self.errors is not None
        prior_log_density = self.compute_prior_log_density(self.scores.forward(x)[0])
        return self.errors.estimate_squared_bias(self.to_smooth_inputs(x), prior_log_density)

    def _locate_factors(self, column_count: int) -> list[tuple[StudentLikelihood, Tensor]]:
        """Return each factor, and the column indices (T, M) of its T uses in one row."""
        indices = Pieces.from_rows(self.space, np.arange(column_count)[None])
        factors = [(self.fixed, indices.fixed.long())] if self.fixed else []
        for factor, (trials, columns) in zip(self.trials, indices.sets, strict=True):
            factors.append((factor, torch.from_numpy(trials.to_sets(columns)[0].T)))
        return factors

    def _iter_chunks(
        self, x: Tensor, column_count: int
    ) -> Iterator[tuple[StudentLikelihood, Tensor, slice, Tensor]]:
        """Yield each factor with a chunk of rows: (factor, v for each use, chunk, columns)."""
        v = self.scores.forward(x)[0].float()
        for factor, columns in self._locate_factors(column_count):
            if not len(factor.columns.responses):
                continue
            for chunk in make_chunks(len(v), len(columns) * factor.row_size // 4):
                yield factor, v[chunk].repeat_interleave(len(columns), dim=0), chunk, columns


def _sum_log_prob(factor: StudentLikelihood, v: Tensor, y: Tensor, index: Tensor) -> Tensor:
    """Return (n, K) in float64: the sum of log p(y[j] | v[i, k]) over all j with index[j] = i."""
    total = v.new_zeros(v.shape[:2], dtype=torch.float64)
    if len(factor.columns.covariates):
        for chunk in make_chunks(len(y), v.shape[1] * v.shape[2]):
            terms = factor.log_prob(v[index[chunk]], y[chunk])
            total = total.index_add(0, index[chunk], terms.double())
        return total
    # Without covariates, all trials of one x share one evaluation of the regressor.
    chunks = make_chunks(len(v), v.shape[1] * factor.row_size)
    outputs = torch.cat([factor.regressor(v[chunk], v.new_zeros(0)) for chunk in chunks])
    z, log_jacobian = factor.columns.encode(y)[0], factor.columns.compute_log_jacobian(y)
    for chunk in make_chunks(len(y), v.shape[1] * max(z.shape[1], outputs.shape[2])):
        terms = factor.log_density(outputs[index[chunk]], z[chunk, None])
        total = total.index_add(0, index[chunk], (terms + log_jacobian[chunk, None]).double())
    return total
