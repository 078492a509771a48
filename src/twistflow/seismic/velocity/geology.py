"""A broad prior of velocity models, for a survey of which little is known beforehand.

Lengths are fractions of the grid's depth, and velocities are in m/s.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from twistflow.arrays import Array
from twistflow.seismic.velocity.water import Sea

MIN_ROCK_VELOCITY, MAX_ROCK_VELOCITY = 1400.0, 5000.0
SALT_VELOCITY = 4500.0


@dataclass(frozen=True)
class Geology:
    """A generator of velocity sections, clipped at `min_velocity`.

    A section has up to four sequences of compacting beds between unconformities, each dipping,
    folded and possibly faulted. Some sections also have salt, channels or low-velocity zones.
    """

    shape: tuple[int, ...]
    seed: int
    sea: Sea = field(default_factory=Sea)
    min_velocity: float = 0.0

    def generate_model(self, region: str, number: int) -> Array:
        """Return the section (depth, lateral) that `seed`, `region` and `number` determine."""
        rng = np.random.default_rng([self.seed, number, *region.encode()])
        height, width = self.shape
        # Two samples a cell in depth, so that an interface can lie within a cell.
        depth, lateral = np.meshgrid(
            (np.arange(2 * height) + 0.5) / (2 * height), np.arange(width) / height, indexing="ij"
        )
        mean_floor = rng.uniform(*self.sea.depth)
        floor_relief = sample_relief(rng, lateral, _sample_log_uniform(rng, 0.002, 0.05))
        floor = (mean_floor + floor_relief).clip(*self.sea.depth)
        rock = _sample_sequences(rng, depth - floor, lateral)
        rock *= 1 + sample_relief(rng, lateral + rng.normal() * depth, rng.uniform(0, 0.04))
        for add_body, probability in (
            (_add_channels, 0.3),
            (_add_slow_zone, 0.25),
            (_add_salt, 0.15),
        ):
            if rng.random() < probability:
                rock = add_body(rng, rock, depth, lateral)
        rock = rock.clip(MIN_ROCK_VELOCITY, MAX_ROCK_VELOCITY)
        velocity = np.where(depth < floor, rng.uniform(*self.sea.velocity), rock)
        model = velocity.reshape(height, 2, width).mean(axis=1, dtype=np.float32)
        return model.clip(min=self.min_velocity)


def _sample_sequences(rng: Generator, burial: Array, lateral: Array) -> Array:
    """Return the rock's velocities. Each sequence is deformed as all younger ones, and more."""
    is_hard = rng.random() < 0.2
    top = rng.uniform(2000, 3200) if is_hard else rng.uniform(1550, 2000)
    compaction = rng.uniform(200, 2200) * burial.clip(min=0) ** rng.uniform(0.6, 1.2)
    velocity, age = np.zeros_like(burial), burial
    for start in [-np.inf, *np.sort(rng.uniform(0.05, 0.95, rng.integers(4)))]:
        if rng.random() < 0.45:
            age, lateral = _apply_faults(rng, age, lateral)
        is_first, older = start == -np.inf, age > start
        sheared = lateral + rng.normal(0, 0.3) * burial
        folds = sample_relief(rng, sheared, _sample_log_uniform(rng, 0.01, 0.16))
        age = age + folds * (burial + 0.15 if is_first else 1)
        if not is_first:
            top += rng.uniform(500, 1600) if rng.random() < 0.3 else rng.normal(100, 300)
        velocity = np.where(older, (max(top, 1500) + compaction) * _sample_beds(rng, age), velocity)
    return velocity


def _sample_beds(rng: Generator, age: Array) -> Array:
    """Return heavy-tailed velocity factors around 1, for thick beds and thin beds within them."""
    factor = np.ones_like(age)
    for thickness in (_sample_log_uniform(rng, 0.06, 0.3), _sample_log_uniform(rng, 0.012, 0.05)):
        tops = np.cumsum(rng.gamma(2, thickness / 2, round(4 / thickness))) - 1.5
        contrasts = _sample_log_uniform(rng, 0.012, 0.11) * rng.standard_t(5, len(tops) + 1)
        factor *= np.exp(contrasts.clip(-0.35, 0.5))[np.searchsorted(tops, age)]
    return factor


def _apply_faults(rng: Generator, age: Array, lateral: Array) -> tuple[Array, Array]:
    """Return the coordinates displaced by steep normal faults or by shallow thrusts."""
    is_thrust, side = rng.random() < 0.35, rng.choice([-1, 1])
    for _ in range(rng.integers(1, 5)):
        run = side * (rng.uniform(1, 2.5) if is_thrust else rng.uniform(0.2, 1))
        distance = side * (lateral - rng.uniform(lateral.min(), lateral.max()) - run * (age - 0.5))
        throw = _sample_log_uniform(rng, 0.02, 0.18) * (1 if is_thrust else -1)
        slip = throw * (distance > 0) * np.exp(-distance.clip(min=0) / rng.uniform(0.3, 3))
        age, lateral = age + slip, lateral + run * slip
    return age, lateral


def _add_channels(rng: Generator, rock: Array, depth: Array, lateral: Array) -> Array:
    for _ in range(rng.integers(1, 5)):
        top, thickness = rng.uniform(0.1, 0.8), rng.uniform(0.03, 0.12)
        dx = (lateral - rng.uniform(0, lateral.max())) / (thickness * rng.uniform(1.5, 5))
        inside = (depth > top) & (depth < top + thickness * (1 - dx**2))
        if inside.any():
            rock = np.where(inside, rock[inside].mean() * rng.lognormal(0, 0.15), rock)
    return rock


def _add_slow_zone(rng: Generator, rock: Array, depth: Array, lateral: Array) -> Array:
    """Return `rock` with a low-velocity zone, as of gas or overpressure."""
    dx = (lateral - rng.uniform(0, lateral.max())) / _sample_log_uniform(rng, 0.15, 1.5)
    dz = (depth - rng.uniform(0.2, 0.9)) / _sample_log_uniform(rng, 0.02, 0.15)
    return rock * (1 - rng.uniform(0.08, 0.3) * np.exp(-((dx**2 + dz**2) ** 2)))


def _add_salt(rng: Generator, rock: Array, depth: Array, lateral: Array) -> Array:
    """Return `rock` with a salt sheet or diapir."""
    dx = (lateral - rng.uniform(0, lateral.max())) / _sample_log_uniform(rng, 0.2, 1.5)
    dz = depth - rng.uniform(0.55, 1.05) - sample_relief(rng, lateral, 0.1)
    dz /= rng.uniform(0.07, 0.4)
    outline = 1 + sample_relief(rng, 3 * np.arctan2(dz, dx), 0.15)
    return np.where(np.hypot(dx, dz) < outline, rng.normal(SALT_VELOCITY, 80), rock)


def sample_relief(rng: Generator, lateral: Array, amplitude: float) -> Array:
    """Return a random surface: a dip plus three sinusoids, each scaled by its wavelength."""
    relief = rng.normal(0, 0.7) * (lateral - lateral.mean())
    for wavelength in rng.uniform(0.6, 5, 3):
        relief += (
            rng.random()
            * wavelength
            / 4
            * np.sin(2 * np.pi * (lateral / wavelength + rng.random()))
        )
    return amplitude * relief


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())
