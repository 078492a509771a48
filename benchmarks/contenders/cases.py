"""The pairs and metadata that every contender gets, and the observations that it is scored on."""

from dataclasses import dataclass

import numpy as np

from benchmarks.problems.sbibm import TASKS
from benchmarks.problems.sharp import PROBLEMS

LONG_CASES = {"oscillator": "series", "drift_diffusion": "trials"}
UNDECLARED = "slcp_undeclared"


@dataclass(frozen=True)
class Case:
    """`kind` is that of y: "vector", "series" or "trials". `bounds` are the prior's, as two rows.

    `offset` is what makes y positive, where the peers are to take its logarithm.
    """

    x: np.ndarray
    y: np.ndarray
    bounds: np.ndarray
    observations: np.ndarray
    kind: str = "vector"
    offset: float | None = None

    @property
    def is_long(self):
        return self.y[0].size > 256

    def transform_y(self, y):
        return y if self.offset is None else np.log(y + np.float32(self.offset))


def make_case(name, pairs, seed=0):
    if name in LONG_CASES:
        problem = PROBLEMS[name]
        x, y = map(np.float32, problem.simulate_pairs(pairs, seed))
        bounds = np.array([one.support() for one in problem.prior.values()]).T
        return Case(x, y, bounds, np.float32(problem.get_observations()), LONG_CASES[name])
    task = get_task(name)
    x, y = task.simulate_pairs(pairs, seed)
    bounds = np.outer(task.bounds or (-np.inf, np.inf), np.ones(task.size))
    observations = task.get_observations()
    if name == "slcp":
        return Case(x, y.reshape(-1, 4, 2), bounds, observations.reshape(-1, 4, 2), "trials")
    return Case(x, y, bounds, observations, offset={"lotka_volterra": 0, "sir": 1}.get(name))


def get_task(name):
    return TASKS["slcp" if name == UNDECLARED else name]
