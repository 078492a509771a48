"""Distances between two sets of draws, (n, D) and (m, D)."""

from scipy import stats

from twistflow.arrays import Array


def compute_marginal_ks(draws: Array, reference: Array) -> list[float]:
    return [float(value) for value in stats.ks_2samp(draws, reference, method="asymp").statistic]
