"""The mode of a density, searched for from its draws."""

from collections.abc import Callable

import numpy as np

from twistflow.arrays import Array, to_float64_tensor
from twistflow.spaces.space import Space

MODE_SAMPLE_COUNT = 512
GENERATION_COUNT, CANDIDATE_COUNT, MIN_ELITE_COUNT = 8, 96, 16


def find_mode(
    space: Space, draws: Array, log_density: Callable[[Array], Array], rng: np.random.Generator
) -> Array:
    """Return the flat row (D,) of highest `log_density`, starting from `draws` (n, D).

    The search is by differential evolution, whose steps suit any scale and correlation.
    """
    points = _select_modal_atoms(space, draws)
    log_densities = log_density(points)
    low, high = space.limits.numpy()
    is_integer = space.discrete.numpy() & (points == points.round()).all(axis=0)
    for _ in range(GENERATION_COUNT):
        elite = np.argsort(-log_densities)[: max(MIN_ELITE_COUNT, 2 * space.size)]
        points, log_densities = points[elite], log_densities[elite]
        offsets = space.wrapping.unwrap(points, points[0]) - points[0].astype(np.float64)
        first, second = offsets[rng.integers(len(points), size=(2, CANDIDATE_COUNT))]
        contraction = rng.random((CANDIDATE_COUNT, 1)) * offsets.mean(axis=0)
        mutation = 2 ** rng.uniform(-3, 0.5, (CANDIDATE_COUNT, 1)) * (first - second)
        candidates = points[0] + contraction + mutation
        candidates = np.where(is_integer, candidates.round(), candidates)
        candidates = space.wrapping.wrap(to_float64_tensor(candidates)).numpy()
        candidates = candidates.clip(low, high).astype(points.dtype)
        # An atom's probability is not comparable with the density beside it.
        has_same_atoms = _extract_atoms(space, candidates) == _extract_atoms(space, points[:1])
        candidates = candidates[has_same_atoms.all(axis=1)]
        if len(candidates):
            points = np.concatenate([points, candidates])
            log_densities = np.concatenate([log_densities, log_density(candidates)])
    return points[log_densities.argmax()]


def _select_modal_atoms(space: Space, draws: Array) -> Array:
    """Return the draws that share the most frequent combination of labels and point masses."""
    combinations = np.unique(_extract_atoms(space, draws), axis=0, return_inverse=True)[1]
    return draws[combinations == np.bincount(combinations).argmax()]


def _extract_atoms(space: Space, rows: Array) -> Array:
    """Return `rows` with inf for each value that is neither a label nor a point mass."""
    atoms = [np.array(space.list_atoms(column), rows.dtype) for column in range(space.size)]
    return np.where(np.transpose(list(map(np.isin, rows.T, atoms))), rows, np.inf)
