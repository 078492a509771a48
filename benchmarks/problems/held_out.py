"""Five problems from fields that no other benchmark uses."""

from functools import cache

import numpy as np
from scipy import special, stats

from benchmarks.problems.general import make_problem
from benchmarks.problems.problem import log_gaussian, make_log_normal, make_uniform, split_columns
from benchmarks.problems.references import DRAW_COUNT


def make_life_test(duration=3000):
    """Reliability: the hours to failure of 20 units at each of three temperatures.

    Lifetimes are Weibull with an Arrhenius scale. A unit that survives is recorded as `duration`.
    """
    kelvin = np.repeat([358.15, 378.15, 398.15], 20)
    stress = 11604.5 * (1 / kelvin - 1 / 378.15)  # per eV

    def compute_scale_and_shape(x):
        life, activation_energy, shape = split_columns(x)
        return life * np.exp(activation_energy * stress), shape

    def simulate_y(x, rng):
        scale, shape = compute_scale_and_shape(x)
        return np.minimum(scale * rng.weibull(shape, scale.shape), duration)

    def log_likelihood(x, y):
        scale, shape = compute_scale_and_shape(x)
        cumulative_hazard = (y / scale) ** shape
        return ((y < duration) * np.log(shape * cumulative_hazard / y) - cumulative_hazard).sum(1)

    prior = {
        "life": make_log_normal(2000, 0.6),
        "activation_energy": make_uniform(0.3, 1.1),
        "shape": make_log_normal(2, 0.35),
    }
    return make_problem(
        "life_test", prior=prior, simulate=simulate_y, log_likelihood=log_likelihood
    )


def make_allele_counts(copy_count=120, depth=50, line_count=4, sample_count=9, interval=5):
    """Population genetics: an evolve-and-resequence experiment on replicate Wright-Fisher lines.

    y is the allele's count among `depth` reads, every `interval` generations, in each line.
    """
    prior = {
        "selection": make_uniform(-0.15, 0.25),
        "dominance": make_uniform(0, 1),
        "initial_frequency": make_uniform(0.05, 0.6),
    }
    states = np.arange(copy_count + 1)

    def apply_selection(p, selection, dominance):
        homozygotes, heterozygotes = (
            p**2 * (1 + selection),
            p * (1 - p) * (1 + dominance * selection),
        )
        return (homozygotes + heterozygotes) / (homozygotes + 2 * heterozygotes + (1 - p) ** 2)

    def simulate_y(x, rng):
        selection, dominance, initial_frequency = split_columns(x)
        p = rng.binomial(copy_count, initial_frequency, (len(x), line_count)) / copy_count
        reads = []
        for _ in range(sample_count):
            reads.append(rng.binomial(depth, p))
            for _ in range(interval):
                p = rng.binomial(copy_count, apply_selection(p, selection, dominance)) / copy_count
        return np.stack(reads, axis=-1)

    cell_counts = np.array([60, 16, 100])
    grids = [
        each.ppf((np.arange(count) + 0.5) / count)
        for each, count in zip(prior.values(), cell_counts, strict=True)
    ]

    def compute_binomial_rows(p):
        p = p[..., None]
        log_choices = np.log(special.comb(copy_count, states))
        return np.exp(
            log_choices + special.xlogy(states, p) + special.xlog1py(copy_count - states, -p)
        )

    @cache
    def compute_transitions():
        """Return the transition matrices over `interval`, as (selection, dominance, from, to)."""
        p = apply_selection(states / copy_count, grids[0][:, None, None], grids[1][:, None])
        return np.linalg.matrix_power(compute_binomial_rows(p), interval)

    def sample_posterior(y, rng):
        """The backward algorithm on a grid of x, with a uniform position within each cell."""
        emissions = stats.binom.pmf(y.T[:, None], depth, states[:, None] / copy_count)
        backward = emissions[-1]
        for emission in emissions[-2::-1]:
            backward = emission * (compute_transitions() @ backward)
        weights = (compute_binomial_rows(grids[2]) @ backward).prod(-1).ravel()
        chosen = rng.choice(len(weights), DRAW_COUNT, p=weights / weights.sum())
        cells = np.column_stack(np.unravel_index(chosen, cell_counts))
        levels = (cells + rng.random(cells.shape)) / cell_counts
        return np.column_stack(
            [each.ppf(u) for each, u in zip(prior.values(), levels.T, strict=True)]
        )

    return make_problem(
        "allele_counts", prior=prior, simulate=simulate_y, sample_posterior=sample_posterior
    )


def make_catchment(day_count=120, autocorrelation=0.6):
    """Hydrology: daily rainfall, and the discharge of a quick and a slow linear reservoir, in mm.

    The slow reservoir starts at its mean flow. The error of the log discharge is AR(1).
    """
    wet_probability, mean_depth = 0.35, 8
    innovation_scale = np.sqrt(1 - autocorrelation**2)

    def compute_log_discharge(x, rain):
        runoff, quick_fraction, quick_days, slow_days, _ = x.T
        inflow = runoff * np.array([quick_fraction, 1 - quick_fraction])
        retention = np.exp(-1 / np.array([quick_days, slow_days]))
        flows = inflow * [[0], [wet_probability * mean_depth]]
        discharge = []
        for depth in rain.T:
            flows = retention * flows + (1 - retention) * inflow * depth
            discharge.append(flows.sum(0))
        return np.log(discharge).T

    def simulate_y(x, rng):
        shape = len(x), day_count
        rain = (rng.random(shape) < wet_probability) * rng.exponential(mean_depth, shape)
        errors = rng.normal(0, x[:, 4:], shape)
        for day in range(1, day_count):
            errors[:, day] = (
                autocorrelation * errors[:, day - 1] + innovation_scale * errors[:, day]
            )
        return {"rain": rain, "discharge": np.exp(compute_log_discharge(x, rain) + errors)}

    def log_likelihood(x, y):
        errors = np.log(y["discharge"]) - compute_log_discharge(x, y["rain"])
        innovations = (errors[:, 1:] - autocorrelation * errors[:, :-1]) / innovation_scale
        return log_gaussian(0, np.c_[errors[:, 0], innovations], x[:, 4:])

    prior = {
        "runoff_coefficient": make_uniform(0.2, 0.8),
        "quick_fraction": make_uniform(0.2, 0.8),
        "quick_days": make_log_normal(2, 0.4),
        "slow_days": make_log_normal(40, 0.4),
        "error_sd": make_log_normal(0.15, 0.3),
    }
    return make_problem(
        "catchment", prior=prior, simulate=simulate_y, log_likelihood=log_likelihood
    )


def make_occupancy(site_count=40, season_count=3, visit_count=3):
    """Wildlife surveys: detections at sites, under dynamic occupancy (MacKenzie et al. 2003)."""

    def simulate_y(x, rng):
        probability, colonization, extinction, detection = split_columns(x)
        seasons = []
        for _ in range(season_count):
            occupied = rng.random((len(x), site_count)) < probability
            visits = rng.random((len(x), site_count, visit_count))
            seasons.append(visits < (occupied * detection)[..., None])
            probability = np.where(occupied, 1 - extinction, colonization)
        return np.concatenate(seasons, axis=-1).astype(int)

    def log_likelihood(x, y):
        occupied, colonization, extinction, detection = split_columns(x)
        empty = 1 - occupied
        for hits in y.reshape(site_count, season_count, visit_count).sum(-1).T:
            occupied = occupied * detection**hits * (1 - detection) ** (visit_count - hits)
            empty = empty * (hits == 0)
            occupied, empty = (
                occupied * (1 - extinction) + empty * colonization,
                occupied * extinction + empty * (1 - colonization),
            )
        return np.log(occupied + empty).sum(1)

    prior = {
        "initial_occupancy": stats.beta(2, 2),
        "colonization": stats.beta(2, 5),
        "extinction": stats.beta(2, 5),
        "detection": stats.beta(3, 3),
    }
    return make_problem(
        "occupancy",
        prior=prior,
        simulate=simulate_y,
        log_likelihood=log_likelihood,
        config={"y_axes": "sv"},
    )


def make_message_bursts(event_count=200):
    """Social science: the hours between a group's messages, as an exponential Hawkes process."""

    def simulate_y(x, rng):
        """The exact method of Dassios and Zhao (2013). The process starts just after an event."""
        background, branching_ratio, memory = x.T
        excitation, intervals = branching_ratio / memory, []
        for _ in range(event_count):
            remainder = 1 - rng.exponential(size=len(x)) / (excitation * memory)
            triggered = -memory * np.log(np.maximum(remainder, 1e-300))
            triggered[remainder <= 0] = np.inf
            intervals.append(np.minimum(triggered, rng.exponential(1 / background)))
            excitation = excitation * np.exp(-intervals[-1] / memory) + branching_ratio / memory
        return np.column_stack(intervals)

    def log_likelihood(x, y):
        background, branching_ratio, memory = x.T
        excitation, total = branching_ratio / memory, -background * y.sum()
        for interval in y:
            decayed = excitation * np.exp(-interval / memory)
            total += np.log(background + decayed) - memory * (excitation - decayed)
            excitation = decayed + branching_ratio / memory
        return total

    prior = {
        "background_rate": make_log_normal(0.5, 0.5),
        "branching_ratio": make_uniform(0.2, 0.85),
        "memory": make_log_normal(0.25, 0.6),
    }
    return make_problem(
        "message_bursts", prior=prior, simulate=simulate_y, log_likelihood=log_likelihood
    )


HELD_OUT = {
    problem.name: problem
    for problem in (
        make_life_test(),
        make_allele_counts(),
        make_catchment(),
        make_occupancy(),
        make_message_bursts(),
    )
}
