"""The map between y and standard normal residuals under a `StudentLikelihood`."""

import numpy as np
import torch
from torch import Tensor

from twistflow.storage.legacy.student_likelihood import StudentLikelihood


def compute_normal_residuals(likelihood: StudentLikelihood, v: Tensor, y: Tensor) -> Tensor:
    """Return the residuals (n, R) of the responses of y (n, M), given normal scores v (n, D)."""
    from scipy import special

    noise, columns = likelihood.noise, likelihood.columns
    z, covariates = columns.encode(y)
    mean, log_sd_offset, lag_weights = noise.unpack(likelihood.regressor(v, covariates))
    r = (z - mean).nan_to_num()
    e = noise.decorrelate(r - noise.predict_from_lags(columns, r, lag_weights))
    t = (e * noise.compute_variance(log_sd_offset).rsqrt()).double()
    tail = special.stdtr(noise.dof.numpy(), -t.abs().numpy()).clip(min=1e-300)
    return torch.from_numpy(special.ndtri(tail)).copysign(t).where(z.isfinite(), torch.nan).float()


def compute_responses(
    likelihood: StudentLikelihood, v: Tensor, residuals: Tensor, y: Tensor
) -> Tensor:
    """Return the responses (n, R) that have these normal `residuals`, with the covariates of y."""
    from scipy import special

    noise, columns = likelihood.noise, likelihood.columns
    covariates = columns.encode(y)[1]
    mean, log_sd_offset, lag_weights = noise.unpack(likelihood.regressor(v, covariates))
    normal = residuals.nan_to_num().double()
    t = special.stdtrit(noise.dof.numpy(), special.ndtr(-normal.abs().numpy()))
    e = torch.from_numpy(t).copysign(normal).float() * noise.compute_variance(log_sd_offset).sqrt()
    if len(noise.mixing):
        e = torch.linalg.solve(noise.mixing, e, left=False)
    return columns.decode(mean + _solve_autoregression(likelihood, e, lag_weights))


def _solve_autoregression(likelihood: StudentLikelihood, e: Tensor, lag_weights: Tensor) -> Tensor:
    """Return r (n, R) with r[t] = e[t] + Σₖ Aₖ r[t − k] within each series."""
    lags = likelihood.noise.lags
    if not len(lags):
        return e
    all_series, remaining_columns = likelihood.columns.split(e)
    weight_counts = [len(lags) * series.shape[1] ** 2 for series in all_series]
    max_lag, positive_lags = int(lags[-1]), lags[lags > 0].numpy()
    solutions = []
    for series, weights in zip(all_series, lag_weights.split(weight_counts, dim=1), strict=True):
        row_count, channel_count, length = series.shape
        matrices = weights.view(row_count, len(lags), channel_count, channel_count)
        instantaneous = matrices[:, lags == 0].sum(dim=1).tril(-1)
        inverse = torch.linalg.inv(torch.eye(channel_count) - instantaneous)
        gains = (inverse[:, None] @ matrices[:, lags > 0]).permute(0, 2, 3, 1).flatten(2).numpy()
        r = np.pad((inverse @ series).numpy(), [(0, 0), (0, 0), (max_lag, 0)])
        for t in range(max_lag, max_lag + length):
            forecast = gains @ r[:, :, t - positive_lags].reshape(row_count, -1, 1)
            r[:, :, t] = (r[:, :, t] + forecast[..., 0]).clip(-1e6, 1e6)
        solutions.append(torch.from_numpy(r[:, :, max_lag:]).flatten(1))
    return torch.cat([*solutions, remaining_columns], dim=1)
