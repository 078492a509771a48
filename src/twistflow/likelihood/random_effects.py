"""A linear random-effects model of the records of one group, in closed form.

    response = its mean given x + regressors · w + noise,    w ~ N(0, noise variance · P⁻¹)

Each group has its own w. The earlier records of a group give a Gaussian posterior of w, and so the
mean and variance of the next record. That is exact for a linear mixed model. For any other, the
entry network corrects it.
"""

import torch
from torch import Tensor

MAX_REGRESSOR_COUNT = 3  # beside the intercept
MAX_LOG_PRECISION = 5.0


def list_products(values: Tensor, regressors: tuple[int, ...]) -> Tensor:
    """Return the terms (2 + len(regressors), n, C, G, T) whose sums over a group are sufficient.

    They are 1, each channel of encoded `values` (n, C, G, T), and its product with each channel in
    `regressors`. A record with a missing entry gives zeros.
    """
    is_complete = values.isfinite().all(dim=1, keepdim=True)
    filled = values.nan_to_num().clamp(-100, 100) * is_complete
    products = [filled * filled[:, index, None] for index in regressors]
    return torch.stack([is_complete.expand_as(filled), filled, *products])


def count_weights(regressor_count: int, channel_count: int) -> int:
    """Return the number of weights that `predict_effects` takes for each response."""
    size = 1 + regressor_count
    return size * (size + channel_count)


def predict_effects(
    weights: Tensor,
    regressors: tuple[int, ...],
    values: Tensor,
    sums: Tensor,
    slopes: Tensor,
    intercept: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return what a group's w adds to the mean, and the factor on the variance, (R, n, K, E).

    Args:
        weights: (`count_weights`, R, n, K). They give a root of P, and the dependence of w's mean
            on the covariates.
        values: (C, n, E), each record's covariates, and then zeros for its R responses.
        sums: (2 + len(regressors), C, n, E), of `list_products` over the group's earlier records.
        slopes, intercept: (C, R, n, K) and (R, n, K, 1). A response's residual is
            Σ slopes · channels − intercept.
    """
    size, sums, values = 1 + len(regressors), sums[:, :, :, None], values[:, :, None]
    root, shifts = weights[..., None].tensor_split([size * size])
    root, shifts = root.unflatten(0, (size, size)), shifts.unflatten(0, (size, -1))
    lower = [
        [*root[i, :i], (2 * root[i, i]).clamp(-MAX_LOG_PRECISION, MAX_LOG_PRECISION).exp()]
        for i in range(size)
    ]
    basis = [values.new_ones(()), *(values[index] for index in regressors)]
    gram = [[sums[0, 0]], *(list(sums[1:, index]) for index in regressors)]
    matrix = [
        [gram[i][j] + sum(map(torch.mul, lower[i], lower[j])) for j in range(i + 1)]
        for i in range(size)
    ]
    totals = [
        (slopes[..., None] * sums[1 + i, :, None] + shifts[i] * values[:, None]).sum(dim=0)
        - intercept * gram[i][0]
        for i in range(size)
    ]

    # Gaussian elimination, on whole tensors: a batch of tiny matrices is far slower on a CPU.
    mean, factor = torch.zeros(()), torch.ones(())
    for i in range(size):
        pivot = matrix[i][i].clamp(min=1e-5)
        gain = basis[i] / pivot
        mean, factor = mean + gain * totals[i], factor + gain * basis[i]
        for j in range(i + 1, size):
            ratio = matrix[j][i] / pivot
            basis[j], totals[j] = basis[j] - ratio * basis[i], totals[j] - ratio * totals[i]
            for k in range(i + 1, j + 1):
                matrix[j][k] = matrix[j][k] - ratio * matrix[k][i]
    return mean, factor
