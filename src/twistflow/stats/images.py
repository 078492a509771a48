"""Scores of fields (C, *grid) against the truth."""

import numpy as np

from twistflow.arrays import Array


def compute_psnr(estimate: Array, truth: Array, value_range: float) -> float:
    error = np.mean(np.square(estimate - truth, dtype=np.float64))
    return float(10 * np.log10(value_range**2 / error)) if error else np.inf


def compute_ssim_map(estimate: Array, truth: Array, value_range: float) -> Array:
    """Return the SSIM at each cell, over windows of up to 7 cells a side; NaN if 3 do not fit."""
    from skimage.metrics import structural_similarity

    window = min(7, (min(truth.shape[1:]) - 1) // 2 * 2 + 1)
    if window < 3:
        return np.full(truth.shape, np.nan)
    return structural_similarity(
        estimate, truth, win_size=window, data_range=value_range, channel_axis=0, full=True
    )[1]


def compute_pairwise_rmse(draws: Array) -> float:
    """Return the mean rms difference between distinct `draws` (n, ...): the paper's D."""
    from scipy.spatial.distance import pdist

    rows = draws.reshape(len(draws), -1)
    return float(pdist(rows).mean() / np.sqrt(rows.shape[1]))
