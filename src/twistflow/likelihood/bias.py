"""The bias and the dispersion of estimates of x under the learned likelihood.

A pair's score gives the error of the estimate of x from that y. Noise is independent from pair to
pair, so what the errors at nearby x have in common is bias, which pooling does not average away.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from twistflow.stats.random_features import compute_features, sample_frequencies
from twistflow.stats.ridge import fit_ridge
from twistflow.tensors import TensorGroup, apply_affine

FEATURE_COUNT = 128
MAX_ERROR = 6.0  # in sds
PRIOR_PRECISION = 0.01  # keeps the estimate finite in directions that y says nothing about
# Fitting leaves a squared bias that the training pairs cannot show, of about this many degrees of
# freedom for each variable over the number of pairs.
DEGREES_OF_FREEDOM_PER_VARIABLE = 10


@dataclass(frozen=True)
class BiasModel(TensorGroup):
    """Errors are in the sds that the likelihood claims for one observation.

    Attributes:
        dispersion: (), the errors' variance, at least 1.
        frequencies, weights: A regression of the errors on random features of x.
        hidden_variance: (), the mean squared bias that the regression cannot show.
        entry_count: (), the mean number of entries in one observation.
    """

    dispersion: Tensor
    frequencies: Tensor
    weights: Tensor
    hidden_variance: Tensor
    entry_count: Tensor

    @classmethod
    def fit(
        cls, inputs: Tensor, score: Tensor, information: Tensor, pair_count: int, entry_count: float
    ) -> Self:
        """Fit to the `score` (n, D) and `information` (n, D, D) at the true x of validation pairs.

        Args:
            inputs: (n, I), from `compute_x_inputs`.
            pair_count: The number of pairs that the likelihood was trained on.
        """
        size = score.shape[1]
        inverse = torch.linalg.inv(information + PRIOR_PRECISION * torch.eye(size))
        nominal_variances = (inverse @ information * inverse).sum(dim=2)
        errors = (inverse @ score[..., None])[..., 0] * nominal_variances.rsqrt()
        errors = errors.nan_to_num(0, 0, 0).clamp(-MAX_ERROR, MAX_ERROR).float()
        squares = errors.square()
        variances = squares.mean(dim=0) - 2 * (squares - squares.mean(dim=0)).norm(dim=0) / len(
            errors
        )
        dispersion = torch.cat([variances, torch.ones(1)]).max()

        bandwidths = torch.logspace(-0.3, 0.7, FEATURE_COUNT)
        generator = torch.Generator().manual_seed(0)
        frequencies = sample_frequencies(inputs.shape[1], bandwidths, generator)
        weights = fit_ridge(compute_features(inputs, frequencies), errors)
        hidden_variance = torch.tensor(DEGREES_OF_FREEDOM_PER_VARIABLE * size / pair_count)
        return cls(dispersion, frequencies, weights, hidden_variance, torch.tensor(entry_count))

    def compute_inflation(self, inputs: Tensor, entry_count: int) -> float:
        """Return the factor on the variance given `entry_count` entries, near `inputs` (K, I)."""
        biases = apply_affine(compute_features(inputs, self.frequencies), self.weights)
        squared_bias = self.hidden_variance + max(biases.square().mean(dim=0), default=0)
        return float(self.dispersion + squared_bias * entry_count / self.entry_count.clamp(min=1))
