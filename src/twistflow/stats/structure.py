"""Statistics of a field's spatial structure, which the scores of single cells do not measure."""

import numpy as np
from scipy.fft import dctn
from torch import Tensor

from twistflow.arrays import Array
from twistflow.stats.ensemble import compute_standard_error

# Octave bands, by their wavelengths in cells.
BANDS = {"under 4": (0, 4), "4 to 8": (4, 8), "8 to 16": (8, 16), "over 16": (16, np.inf)}
BAND_PREFIX = "wavelengths"
THRESHOLDS = {"mean − sd": -1.0, "mean": 0.0, "mean + sd": 1.0}


def compute_shape_statistics(fields: Array, mask: Array) -> dict[str, Array]:
    """Return the total variation, the extremes and the areas above thresholds, each (N, m).

    Args:
        fields: (N, m, *grid), standardised by the prior's mean and sd.
        mask: True at the cells to include, (*grid).
    """
    steps = []
    for axis in range(-mask.ndim, 0):
        is_included = np.delete(mask, 0, axis) & np.delete(mask, -1, axis)
        steps.append(np.abs(np.diff(fields, axis=axis))[..., is_included])
    all_steps = np.concatenate(steps, axis=-1)
    statistics = {"total variation": all_steps.mean(axis=-1)} if all_steps.size else {}
    cells = fields[..., mask]
    statistics["maximum"] = cells.max(axis=-1)
    statistics["minimum"] = cells.min(axis=-1)
    for name, threshold in THRESHOLDS.items():
        statistics[f"area above {name}"] = (cells > threshold).mean(axis=-1)
    return statistics


def compute_band_amplitudes(fields: Array, mask: Array) -> dict[str, Array]:
    """Return each spectral band's amplitude as a fraction of the total, (N, m).

    The spectrum is that of each of the m `fields` (N, m, *grid) minus their mean, where `mask` is
    true. Without that subtraction, the structure that all m share would dominate it.
    """
    residuals = (fields - fields.mean(axis=1, keepdims=True)) * mask
    power = dctn(residuals, axes=range(2, fields.ndim), norm="ortho") ** 2
    frequencies = np.meshgrid(*(np.arange(size) / (2 * size) for size in mask.shape), indexing="ij")
    with np.errstate(divide="ignore"):
        wavelengths = 1 / np.linalg.norm(frequencies, axis=0)
    total = power[..., np.isfinite(wavelengths)].sum(axis=-1).clip(min=1e-30)
    amplitudes = {}
    for name, (low, high) in BANDS.items():
        in_band = (wavelengths >= low) & (wavelengths < high)
        if in_band.any():
            amplitudes[f"{BAND_PREFIX} {name}"] = np.sqrt(power[..., in_band].sum(axis=-1) / total)
    return amplitudes


def compute_absolute_steps(fields: Tensor) -> list[Tensor]:
    """Return the steps (N, m, ·) of `fields` (N, m, C, *grid) along each axis that has any."""
    axes = [axis for axis in range(3, fields.ndim) if fields.shape[axis] > 1]
    return [fields.diff(dim=axis).abs().flatten(2) for axis in axes]


def measure_roughness(steps: list[Tensor], groups: Array) -> tuple[float, float]:
    """Return the draws' mean absolute step over the truth's, and its standard error.

    It is that of the axis where it is farthest from 1.

    Args:
        steps: From `compute_absolute_steps`, of each pair's truth and then its draws.
        groups: A label for each pair.
    """
    means = [axis_steps.mean(dim=2).double() for axis_steps in steps]
    floor = 1e-3 * max(float(values[:, 0].mean()) for values in means) + 1e-6
    results = []
    for values in means:
        truth, drawn = values[:, 0] + floor, values[:, 1:].mean(dim=1) + floor
        ratio = drawn.mean() / truth.mean()
        error = compute_standard_error(drawn - ratio * truth, groups) / truth.mean()
        results.append((float(ratio), float(error.nan_to_num())))
    return max(results, key=lambda result: abs(np.log(result[0])))
