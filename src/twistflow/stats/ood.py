"""Out-of-distribution (OOD) detection: whether an observation is like those in training."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from twistflow.arrays import Array
from twistflow.stats.ensemble import count_effective_groups, count_effective_pairs
from twistflow.stats.mixture import GaussianMixture
from twistflow.stats.principal_axes import compute_principal_axes
from twistflow.tensors import TensorGroup

FALSE_ALARM_RATE = 0.005
MAX_UNREDUCED_SIZE = 16  # a larger y is reduced to its leading scores and two norms of the rest
LEADING_SCORE_COUNT = 8
MAX_COMPONENT_COUNT, MAX_ROW_COUNT = 192, 30_000
MIN_VALIDATION_GROUP_COUNT = 100  # below this, the threshold is also cross-validated
FOLD_COUNT, MAX_FOLD_ROW_COUNT = 5, 5000
MIN_EXCEEDANCE_COUNT = 5  # for an empirical quantile to serve as the threshold
MIN_TAIL_SCALE = 0.3  # of the square root of the score: about that of a Gaussian's tail


@dataclass(frozen=True)
class OODDetector(TensorGroup):
    """A Gaussian mixture over features of y, and a threshold on its negative log density.

    Many components follow a curved manifold, so a new combination of ordinary values is detected
    too. Each component averages many rows, and none is stored.

    Attributes:
        centre: (M,), the mean of y in model units.
        axes, axis_sd: (M, r) and (r,), the principal axes of y. r is 0 where y is not reduced.
        coefficients: ((F + 1)², K), each component's log density as a quadratic form in the F
            features and a constant.
        threshold: (), the score that a fraction `FALSE_ALARM_RATE` of observations exceeds.
    """

    centre: Tensor
    axes: Tensor
    axis_sd: Tensor
    coefficients: Tensor
    threshold: Tensor

    @classmethod
    def fit(cls, y: Tensor, validation_y: Tensor, groups: tuple[Array, Array]) -> Self:
        """Return a detector fitted to shuffled rows `y` (n, M), and calibrated on `validation_y`.

        `groups` has the labels of the training pairs, of which `y` may be only the first n, and
        the labels of the validation pairs.
        """
        y = y[: min(MAX_ROW_COUNT, max(2**23 // y.shape[1], 512))]
        training_groups = np.unique(groups[0][: len(y)], return_inverse=True)[1]
        validation_groups = groups[1] - groups[1].min() + len(y)
        detector = cls._fit_density(y, training_groups)
        scores, labels = [detector.score(validation_y)], [validation_groups]
        min_group_count = min(len(validation_y), MIN_VALIDATION_GROUP_COUNT)
        if count_effective_groups(validation_groups) < min_group_count and training_groups.any():
            for fold in np.unique(training_groups % FOLD_COUNT):
                is_scored = training_groups % FOLD_COUNT == fold
                fitted_rows = np.flatnonzero(~is_scored)[:MAX_FOLD_ROW_COUNT]
                fold_detector = cls._fit_density(
                    y[torch.from_numpy(fitted_rows)], training_groups[fitted_rows]
                )
                scores.append(fold_detector.score(y[torch.from_numpy(is_scored)]))
                labels.append(training_groups[is_scored])
        threshold = _estimate_threshold(torch.cat(scores), np.concatenate(labels))
        return replace(detector, threshold=threshold)

    def score(self, y: Tensor) -> Tensor:
        """Return the negative log density (n,) of rows `y`, to be compared with `threshold`."""
        scores = []
        for rows in y.split(4096):
            features = pad(self._compute_features(rows), (0, 1), value=1.0)
            monomials = (features[:, :, None] * features[:, None]).flatten(1)
            scores.append(-(monomials @ self.coefficients).logsumexp(dim=1))
        return torch.cat(scores)

    @classmethod
    def _fit_density(cls, y: Tensor, groups: Array) -> Self:
        """Return a detector with no threshold yet."""
        center, axes, variance = y.mean(dim=0), y.new_zeros(y.shape[1], 0), y.new_zeros(0)
        if y.shape[1] > MAX_UNREDUCED_SIZE:
            # The mixture must see rows that the axes were not fitted to, as new observations are.
            is_basis = np.isin(groups, np.unique(groups)[::2])
            basis_rows = y[torch.from_numpy(is_basis)]
            if not is_basis.all():
                y, groups = y[torch.from_numpy(~is_basis)], groups[~is_basis]
            rank = max(min(len(basis_rows) // 4, y.shape[1], 64), 1)
            axes, variance = compute_principal_axes(basis_rows - center, rank)
        detector = cls(center, axes, (variance + 1e-6).sqrt(), y.new_zeros(0), y.new_zeros(()))
        features = detector._compute_features(y)
        # Each component spans many groups, since one fitted to a single group would not generalise.
        component_count = int(count_effective_groups(groups)) // (8 * features.shape[1] + 40)
        mixture = GaussianMixture.fit_components(
            features, min(max(component_count, 1), MAX_COMPONENT_COUNT), variance_floor=1e-6
        )
        return replace(detector, coefficients=mixture.to_quadratic_forms().flatten(1).T)

    def _compute_features(self, y: Tensor) -> Tensor:
        y = y[:, : len(self.centre)] - self.centre
        if not self.axes.shape[1]:
            return y.double()
        scores = y @ self.axes
        whitened, residuals = scores / self.axis_sd, y - scores @ self.axes.T
        powers = torch.stack([part.square().mean(dim=1) for part in (whitened, residuals)], dim=1)
        return torch.cat([whitened[:, :LEADING_SCORE_COUNT], (powers + 1e-6).log()], dim=1).double()


def _estimate_threshold(scores: Tensor, groups: Array) -> Tensor:
    """Return the score that an observation of a new group exceeds at `FALSE_ALARM_RATE`."""
    descending, count = scores.sort(descending=True).values, len(scores)
    effective_fraction = count_effective_pairs(scores, groups) / count
    exceedance_count = int(FALSE_ALARM_RATE * (count + 1))
    if exceedance_count * effective_fraction >= MIN_EXCEEDANCE_COUNT:
        return descending[exceedance_count - 1]

    # With too few scores for that quantile, an exponential tail is extrapolated. It is fitted to
    # the score's square root, a Mahalanobis distance, so that it holds for skewed features too.
    distances = (descending - descending[-1]).sqrt()
    tail_count = min(max(count // 5, 4), count - 1)
    excesses = distances[:tail_count] - distances[tail_count]
    tail_scale = excesses.mean().nan_to_num().clamp(min=MIN_TAIL_SCALE)
    log_odds = math.log(max(tail_count, 1) / count / FALSE_ALARM_RATE)
    safety_factor = 1 + 2 / math.sqrt(max(tail_count * effective_fraction, 1))
    distance = distances[tail_count] + tail_scale * log_odds * safety_factor
    return descending[-1] + distance.maximum(distances[0]).square()
