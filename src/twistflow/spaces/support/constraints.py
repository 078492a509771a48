"""Detection of linear constraints between the variables of x, from draws of the prior.

A constraint is a row c of D + 1 numbers: c @ [x, 1] = 0 for an equality, or ≥ 0 for an inequality.
An equality must hold to within rounding. An inequality must be a flat, hard edge of the joint
density. Variables that are only correlated have neither.
"""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.spaces.support.edges import (
    MIN_EVIDENCE,
    compute_edge_evidence,
    locate_lower_edge,
    make_gaussian_pattern,
)
from twistflow.spaces.transforms.polytope import make_box_inequalities

MAX_TEST_ROWS, MAX_SEARCH_ROWS = 4000, 2000
MIN_INEQUALITY_ROWS = 200
MAX_EQUALITY_VARIABLES, MAX_INEQUALITY_VARIABLES = 256, 64
# In sds: an equality's residual is below this, and those of the variables that it uses are above.
RESIDUAL_THRESHOLD = 0.01
MIN_DEPENDENCE_SCORE = 4.0  # the z-score of a rank correlation
PARTNER_COUNT = 3  # of each variable: those most dependent on it give the initial directions
MAX_START_COUNT = 48
MAX_FACE_DISTANCE = 2.5  # from the mean, in sds; a face further out bounds only a tail
# Values of a, for a density proportional to distance^(a − 1). A curved boundary also has a
# vanishing density along a tangent, so that counts only for the simplest inequalities.
HARD_POWERS, VANISHING_POWERS = (0.3, 0.5, 0.7, 1.0), (1.5, 2.0)
EVIDENCE_PER_DIGIT = 4.0
MAX_CURVATURE = 0.2  # see `_compute_curvature`


def find_equalities(rows: Array) -> Array:
    """Return the equalities (E, D + 1) of `rows` (N, D), whose columns all vary.

    Each determines its last variable from earlier ones that no equality determines.
    """
    size, values = rows.shape[1], rows.astype(np.float64)
    equalities = np.zeros((0, size + 1))
    if size > MAX_EQUALITY_VARIABLES or _count_distinct_rows(rows) < 2 * size + 16:
        return equalities
    sample, mean, sd = _sample_rows(values, MAX_TEST_ROWS), values.mean(axis=0), values.std(axis=0)
    standard = (sample - sample.mean(axis=0)) / sd
    residual_sds = np.abs(np.linalg.qr(standard, "r").diagonal()) / len(sample) ** 0.5
    # Regression on nearly dependent variables would amplify the errors of their draws.
    is_free = residual_sds > RESIDUAL_THRESHOLD
    if is_free.all():
        return equalities

    resolutions = np.array([_estimate_resolution(column) for column in sample.T])
    for column in np.flatnonzero(~is_free):
        predictors = np.flatnonzero(is_free[:column])
        weights = np.zeros(size)
        weights[column] = 1
        weights[predictors] = -np.linalg.lstsq(standard[:, predictors], standard[:, column])[0]
        for candidate in _list_simplifications(weights / sd, sd):
            if not candidate[column] or np.count_nonzero(candidate) < 2:
                continue
            sums, tolerance = values @ candidate, np.abs(candidate) @ resolutions
            if np.ptp(sums) <= min(tolerance, RESIDUAL_THRESHOLD * abs(candidate * sd).max()):
                total = _round_within(float(mean @ candidate), np.ptp(sums) + tolerance / 100)
                equality = np.append(candidate, -total) * np.sign(candidate[column])
                equalities = np.vstack([equalities, equality])
                break
    return equalities


def find_inequalities(rows: Array) -> Array:
    """Return the inequalities (I, D + 1) of `rows` (N, D), whose columns are linearly independent.

    Each has two or more variables. Some may follow from others.
    """
    size, values = rows.shape[1], rows.astype(np.float64)
    inequalities = np.zeros((0, size + 1))
    if (
        not 2 <= size <= MAX_INEQUALITY_VARIABLES
        or _count_distinct_rows(rows) < MIN_INEQUALITY_ROWS
    ):
        return inequalities
    sample = _sample_rows(values, MAX_TEST_ROWS)
    simple = _list_pair_directions(sample)
    if not len(simple):
        return inequalities

    # A face of many variables reduces the variance along its normal.
    narrowest = np.linalg.eigh(np.corrcoef(sample.T))[1][:, :2].T
    starts = np.vstack([simple, narrowest, -narrowest]) / sample.std(axis=0)
    starts = starts[np.argsort(_compute_face_distances(sample, starts))[:MAX_START_COUNT]]
    faces = _descend_to_faces(_sample_rows(sample, MAX_SEARCH_ROWS), starts)
    faces = faces[_compute_face_distances(sample, faces) < MAX_FACE_DISTANCE]
    simple = simple[_compute_face_distances(sample, simple) < MAX_FACE_DISTANCE]
    simple = simple[np.argsort(_compute_face_distances(sample, simple))]

    centered, tested = sample - sample.mean(axis=0), np.zeros((0, len(sample)))
    for index, direction in enumerate([*simple, *faces]):
        projection = centered @ direction
        projection /= np.linalg.norm(projection)
        if (tested @ projection > 0.9995).any():
            continue
        weights = direction if index < len(simple) else _simplify_face(sample, direction)
        inequality = np.append(weights, -_locate_face(np.sort(values @ weights)))
        is_face = np.count_nonzero(weights) >= 2 and _is_hard_face(sample, inequality)
        if is_face:
            inequalities = np.vstack([inequalities, inequality])
        if is_face or index >= len(simple):
            tested = np.vstack([tested, projection])
    return inequalities


def remove_redundant(inequalities: Array, equalities: Array, limits: Array, rows: Array) -> Array:
    """Return the `inequalities` that do not follow from the others and from `limits` (2, D)."""
    if not len(inequalities):
        return inequalities
    from scipy.optimize import linprog

    # The solver's tolerances are absolute, so it works on standardised variables.
    mean, sd = rows.mean(axis=0, dtype=np.float64), rows.std(axis=0, dtype=np.float64)

    def to_standard_form(constraints: Array) -> tuple[Array, Array]:
        weights = constraints[:, :-1] * sd
        norms = np.linalg.norm(weights, axis=1)
        return -weights / norms[:, None], constraints @ np.append(mean, 1) / norms

    system = np.vstack([inequalities, make_box_inequalities(limits, np.ones(len(sd), bool))])
    matrix, offsets = to_standard_form(system)
    is_kept = np.ones(len(system), bool)
    for index in reversed(range(len(inequalities))):
        is_kept[index] = False
        others = matrix[is_kept], offsets[is_kept]
        result = linprog(
            -matrix[index], *others, *to_standard_form(equalities), bounds=(None, None)
        )
        is_kept[index] = not result.success or -result.fun > offsets[index] + 0.01
    return inequalities[is_kept[: len(inequalities)]]


def format_constraint(constraint: Array, names: Sequence[str], relation: str) -> str:
    """Return a constraint as text, such as 'a + 2·b ≤ 1'. `relation` is '≤' or '='."""
    signed = -constraint if relation == "=" else constraint
    left: list[str] = []
    right: list[str] = []
    for name, weight in zip([*names, ""], signed, strict=True):
        if not name:
            term = f"{abs(weight):.12g}"
        else:
            term = name if abs(weight) == 1 else f"{abs(weight):g}·{name}"
        if weight:
            (left if weight < 0 else right).append(term)
    return f"{' + '.join(left) or 0} {relation} {' + '.join(right) or 0}"


def _sample_rows(rows: Array, max_count: int) -> Array:
    """A random subset, since the rows may be sorted."""
    return rows[np.random.default_rng(0).permutation(len(rows))[:max_count]]


def _count_distinct_rows(rows: Array) -> int:
    """In a subsample. Few distinct rows satisfy many constraints, however often they repeat."""
    return len(np.unique(_sample_rows(rows, MAX_TEST_ROWS), axis=0))


def _estimate_resolution(column: Array) -> float:
    """Return the largest rounding error that a column's dtype or its decimal places allow."""
    is_float32 = np.array_equal(column, column.astype(np.float32))
    epsilon = float(np.finfo(np.float32 if is_float32 else np.float64).eps)
    resolution = max(8 * epsilon * np.abs(column).max(), 1e-5 * column.std())
    for digits in range(1, 8):
        if np.allclose(column, column.round(digits), rtol=epsilon, atol=0):
            return max(resolution, 10.0**-digits)
    return resolution


def _round_within(value: float, tolerance: float) -> float:
    """Return the number with the fewest significant digits within `tolerance` of `value`."""
    candidates = [0.0, *(float(f"{value:.{digits}g}") for digits in range(1, 18))]
    return next(number for number in candidates if abs(number - value) <= tolerance)


def _list_simplifications(weights: Array, sd: Array) -> list[Array]:
    """Return multiples of `weights` with few terms and round numbers, simplest first."""
    sizes, candidates = np.abs(weights * sd), []
    sparse = [weights * (sizes > fraction * sizes.max()) for fraction in (0.2, 0.03, 1e-3, 1e-6)]
    for terms in sparse:
        terms = terms / np.abs(terms[terms != 0]).min()
        for digits, multiple in [(1, 1), (1, 2), (1, 3), (2, 1), (3, 1), (17, 1)]:
            candidates.append(np.array([float(f"{multiple * w:.{digits}g}") for w in terms]))
    return candidates


def _list_pair_directions(rows: Array) -> Array:
    """Return ±x_i ± x_j (S, D) for the most dependent pairs of variables.

    Dependence is a correlation between ranks, or between their distances from the median.
    """
    count, size = rows.shape
    ranks = rows.argsort(axis=0, kind="stable").argsort(axis=0) - (count - 1) / 2
    features = np.hstack([ranks, np.abs(ranks)])
    correlations = np.abs(np.corrcoef(features.T)).reshape(2, size, 2, size).max(axis=(0, 2))
    np.fill_diagonal(correlations, 0)
    pairs = {
        (min(column, partner), max(column, partner))
        for column, row in enumerate(correlations)
        for partner in np.argsort(-row)[:PARTNER_COUNT]
        if row[partner] * count**0.5 > MIN_DEPENDENCE_SCORE
    }
    identity, signs = np.eye(size), list(itertools.product((1, -1), repeat=2))
    return np.array([a * identity[i] + b * identity[j] for i, j in sorted(pairs) for a, b in signs])


def _compute_face_distances(rows: Array, directions: Array) -> Array:
    """Return the distance (S,), in sds, from the mean to the minimum along each direction."""
    projections = (rows - rows.mean(axis=0)) @ directions.T
    return -projections.min(axis=0) / projections.std(axis=0)


def _descend_to_faces(rows: Array, directions: Array) -> Array:
    """Move each direction (S, D) to a local minimum of the face distance.

    This is gradient descent on the unit sphere of the whitened rows, with an annealed soft minimum.
    """
    sd = rows.std(axis=0)
    standard = (rows - rows.mean(axis=0)) / sd
    root = np.linalg.cholesky(standard.T @ standard / len(rows) + 1e-9 * np.eye(len(sd)))
    white = torch.from_numpy(np.linalg.solve(root, standard.T).T).float()
    normals = _normalize_rows(torch.from_numpy(directions * sd @ root).float())
    for temperature in np.geomspace(0.4, 0.001, 120):
        logits = normals @ white.T / -temperature
        logits = (logits - logits.amax(dim=1, keepdim=True)).clamp(min=-30)  # avoids subnormals
        nearest = logits.softmax(dim=1) @ white
        gradient = nearest - normals * (nearest * normals).sum(dim=1, keepdim=True)
        step = gradient / gradient.norm(dim=1, keepdim=True).clamp(min=1)
        normals = _normalize_rows(normals + temperature * step)
    return np.linalg.solve(root.T, normals.double().numpy().T).T / sd


def _normalize_rows(vectors: Tensor) -> Tensor:
    return vectors / vectors.norm(dim=1, keepdim=True)


def _simplify_face(rows: Array, direction: Array) -> Array:
    """Return the simplest weights whose face distance is within noise of `direction`'s."""
    projection = np.sort(rows @ direction)
    spacing = (projection[30] - projection[0]) / 30 / projection.std()
    candidates = np.array(_list_simplifications(direction, rows.std(axis=0)))
    distances = _compute_face_distances(rows, candidates)
    return candidates[np.argmax(distances <= distances.min() + (10 + 2 * len(direction)) * spacing)]


def _locate_face(ordered: Array) -> float:
    """Return the offset of a face: a nearby whole number, or else as for any hard edge."""
    whole, depth = np.floor(ordered[0] + 1e-6 * ordered.std()), ordered[30] - ordered[0]
    if ordered[0] - whole < depth and (whole == 0 or depth < 0.25):
        return float(whole)
    return locate_lower_edge(ordered)


def _is_hard_face(rows: Array, inequality: Array) -> bool:
    """Return whether the joint density of `rows` has a flat, hard edge at `inequality`.

    The inequality bounds its leading variable, given the others. Distances from that bound are
    measured in the variable's normal scores, where a marginal edge or skew looks like a tail.
    A search over many faces could fit noise, so the threshold rises with each significant digit.
    """
    is_used = inequality[:-1] != 0
    rows, weights = rows[:, is_used], inequality[:-1][is_used]
    leading, sums = np.argmax(np.abs(weights) * rows.std(axis=0)), rows @ weights
    bounds = rows[:, leading] - (sums - sums.min()) / weights[leading]
    scores = np.column_stack([_compute_normal_scores(column, column) for column in rows.T])
    distances = np.abs(scores[:, leading] - _compute_normal_scores(bounds, rows[:, leading]))
    skipped_count = len(weights)  # fitting the face puts one row on it for each variable
    order = np.argsort(distances)[skipped_count:]
    if _compute_curvature(np.delete(scores, leading, axis=1)[order]) > MAX_CURVATURE:
        return False

    digit_count = sum(map(_count_digits, inequality))
    threshold = MIN_EVIDENCE + EVIDENCE_PER_DIGIT * digit_count
    powers = HARD_POWERS + VANISHING_POWERS if digit_count <= 1 else HARD_POWERS
    build_patterns = partial(_build_patterns, powers)
    # The normal scores of a multimodal variable can make an edge that the raw sums do not have.
    return (
        compute_edge_evidence(distances[order], build_patterns) > threshold
        and compute_edge_evidence(np.sort(sums)[skipped_count:], build_patterns) > threshold / 2
    )


def _compute_normal_scores(values: Array, reference: Array) -> Array:
    """Return the normal scores of `values` under the smoothed distribution of `reference`."""
    knots = torch.linspace(-3.2, 3.2, 33, dtype=torch.float64)
    return np.interp(
        values, np.quantile(reference, torch.special.ndtr(knots).numpy()), knots.numpy()
    )


def _count_digits(number: float) -> int:
    """Return the number of significant digits, taking 0 and ±1 to need none."""
    mantissa = f"{abs(number):.5e}".partition("e")[0].replace(".", "")
    return 0 if abs(number) == 1 else len(mantissa.rstrip("0"))


def _compute_curvature(positions: Array) -> float:
    """Return a score that is about 0 for a flat face, and positive for a tangent to a curve.

    `positions` (n, K) along the face are in order of distance from it. The score is the rank
    correlation, over the nearest rows, between that distance and the distance from their centre.
    """
    layer = positions[: max(len(positions) // 10, 100)]
    radii = np.linalg.norm(layer - np.median(layer[:30], axis=0), axis=1)
    return float(np.corrcoef(radii.argsort().argsort(), np.arange(len(layer)))[0, 1])


def _build_patterns(
    powers: Sequence[float], ordered: Array, depth: int
) -> tuple[list[Array], list[Array]]:
    """An edge is a power law. A tail is that of a Gaussian, which may be only one cluster."""
    ranks = np.arange(1, depth + 1)
    edges = [ranks ** (1 / power - 1) for power in powers]
    counts = len(ordered), 4 * depth, 2 * depth, 1.2 * depth
    return edges, [make_gaussian_pattern(count, depth) for count in counts]
