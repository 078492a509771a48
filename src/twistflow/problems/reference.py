"""Reference posteriors of the toy problems: grid quadrature, and the paper's MALA."""

import math

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from twistflow.arrays import Array
from twistflow.problems.toy import NOISE, ToyProblem

EXTENT, CELL_COUNT = 4.5, 450
STEP_SIZE, BURN_IN_STEPS = 0.06, 100
CANDIDATE_COUNT = 1_000_000


class GridPosterior:
    """The exact posterior given `y`, on a square grid from −`EXTENT` to `EXTENT`.

    Attributes:
        axis: The coordinates of the cell centres.
        mass, region: Each cell's probability, and whether it is in the 99% highest-density region.
        modes, weights: The number of connected components of `region`, and their probabilities.
    """

    def __init__(self, toy: ToyProblem, y: float) -> None:
        self.cell_width = 2 * EXTENT / CELL_COUNT
        self.axis = (np.arange(CELL_COUNT) + 0.5) * self.cell_width - EXTENT
        points = torch.cartesian_prod(*[torch.from_numpy(self.axis)] * 2)
        log_joint = torch.cat([toy.log_joint(chunk, y) for chunk in points.split(4096)])
        self.log_evidence = float(log_joint.logsumexp(dim=0)) + 2 * math.log(self.cell_width)
        self.mass = log_joint.softmax(dim=0).view(CELL_COUNT, CELL_COUNT).numpy()
        ordered = np.sort(self.mass.ravel())
        self.region = self.mass > ordered[np.searchsorted(ordered.cumsum(), 0.01)]
        labels, self.modes = ndimage.label(self.region, structure=np.ones((3, 3)))
        nearest = ndimage.distance_transform_edt(
            ~self.region, return_distances=False, return_indices=True
        )
        self._mode_of_cell = labels[tuple(nearest)] - 1
        self.weights = np.bincount(self._mode_of_cell.ravel(), self.mass.ravel())

    def compute_outside_fraction(self, draws: Array) -> float:
        """Return the fraction of `draws` (N, 2) outside the 99% region."""
        return float(1 - self.region[self._locate_cells(draws)].mean())

    def compute_weight_error(self, draws: Array) -> float:
        """Return the largest error in a mode's weight, with each draw in its nearest mode."""
        counts = np.bincount(self._mode_of_cell[self._locate_cells(draws)], minlength=self.modes)
        return float(np.abs(counts / len(draws) - self.weights).max())

    def _locate_cells(self, draws: Array) -> tuple[Array, ...]:
        return tuple(np.clip((draws + EXTENT) // self.cell_width, 0, CELL_COUNT - 1).astype(int).T)


def sample_mala(toy: ToyProblem, y: float, n: int, seed: int = 0) -> Array:
    """Return the final states (n, 2) of n Metropolis-adjusted Langevin chains.

    One chain does not cross between modes, so each starts from a prior draw resampled by its
    likelihood. That gives every mode its weight, and the chains then mix within the modes.
    """
    rng = np.random.default_rng(seed)
    candidates = toy.sample_prior(rng, CANDIDATE_COUNT)
    weights = np.exp(-(((y - toy.forward(candidates)) / NOISE) ** 2) / 2)
    starts = torch.from_numpy(rng.choice(candidates, n, p=weights / weights.sum())).float()
    generator = torch.Generator().manual_seed(seed)
    return torch.cat(
        [_run_chains(toy, y, chunk, generator) for chunk in starts.split(2048)]
    ).numpy()


def _run_chains(toy: ToyProblem, y: float, x: Tensor, generator: torch.Generator) -> Tensor:
    def evaluate_point(x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log density at x, and the mean of the proposal from x."""
        with torch.enable_grad():
            point = x.clone().requires_grad_()
            log_density = toy.log_joint(point, y)
            (score,) = torch.autograd.grad(log_density.sum(), point)
        return log_density.detach(), x + STEP_SIZE**2 / 2 * score

    log_density, center = evaluate_point(x)
    for _ in range(BURN_IN_STEPS):
        noise = torch.randn(x.shape, generator=generator)
        proposal = center + STEP_SIZE * noise
        new_density, new_center = evaluate_point(proposal)
        log_proposal_ratio = (noise.square() - ((x - new_center) / STEP_SIZE).square()).sum(
            dim=1
        ) / 2
        accepted = (
            torch.rand(len(x), generator=generator).log()
            < new_density - log_density + log_proposal_ratio
        )
        x, center = (
            proposal.where(accepted[:, None], x),
            new_center.where(accepted[:, None], center),
        )
        log_density = new_density.where(accepted, log_density)
    return x
