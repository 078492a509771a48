"""Dequantisation of atoms: whole numbers, categories, and point masses among continuous values.

A flow cannot learn a point mass. So each atom is spread over an interval, and a draw that falls in
the interval is that atom.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from twistflow.arrays import Array
from twistflow.spaces.transforms.base import SpaceTransform

MAX_DISCRETE_VALUES = 12  # a variable that takes no more values than this is discrete
MIN_ATOM_FRACTION, MIN_ATOM_COUNT = 0.005, 5
MIN_PROMINENCE = 5  # an atom's count over its neighbours', which rounding may repeat too
BETA_CONCENTRATION = 16.0  # of the noise in an interval that lies between other atoms' intervals
BETA_NODE_SCALE, UNIFORM_NODE_SCALE = 0.15, 2.0  # Cauchy scales of quadrature nodes, in intervals
MAX_NODE_COUNT = 256


@dataclass(frozen=True)
class Dequantizer(SpaceTransform):
    """v = x + the total width of the atoms below x, or that width alone if x is only ever an atom.

    Attributes:
        whole: (D,), whether a variable is a whole number. Then n fills [n − ½, n + ½].
        continuous: (D,), whether it takes values other than those listed.
        values, widths: (D, K), the atoms and their intervals' widths. A shorter list repeats its
            last entry.
        below: (D, K), the total width of the earlier atoms.
    """

    whole: Tensor
    continuous: Tensor
    values: Tensor
    widths: Tensor
    below: Tensor

    @classmethod
    def fit(cls, rows: Array, categorical: Sequence[int], excluded: Sequence[int]) -> Self | None:
        """Find the atoms of rows (n, D) outside the `excluded` columns. None if there are none."""
        variables = [
            _VariableAtoms()
            if index in excluded or column.min() == column.max()
            else _find_atoms(column.astype(np.float64), index in categorical)
            for index, column in enumerate(rows.T)
        ]
        if not any(atoms.whole or atoms.widths.any() for atoms in variables):
            return None
        return cls(
            whole=torch.tensor([atoms.whole for atoms in variables]),
            continuous=torch.tensor([atoms.continuous for atoms in variables]),
            values=_stack_padded([atoms.values for atoms in variables]),
            widths=_stack_padded([atoms.widths for atoms in variables]),
            below=_stack_padded([atoms.widths.cumsum() - atoms.widths for atoms in variables]),
        )

    @property
    def has_atoms(self) -> Tensor:
        """(D,)."""
        return self.whole | (self.widths[:, 0] > 0)

    def list_atoms(self, column: int) -> list[float]:
        """Return a variable's atoms, or none if they are the whole numbers."""
        return self.values[column, self.widths[column] > 0].unique().tolist()

    def apply(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Put each atom in the middle of its interval."""
        is_possible = (self._find_intervals(values)[1] > 0) | self._is_mixed
        return self._dequantize(values, 0.5), is_possible.double().log()

    def apply_for_training(self, values: Tensor, rng: np.random.Generator) -> Tensor:
        """Beta noise keeps mass off an interval's ends. Among continuous values it is uniform."""
        concentration = np.where(self._is_mixed, 1.0, BETA_CONCENTRATION)
        fractions = rng.beta(concentration, concentration, values.shape)
        return self._dequantize(values, torch.from_numpy(fractions))

    def inverse(self, values: Tensor) -> Tensor:
        starts = self.values * self.continuous[:, None] + self.below
        index = torch.searchsorted(starts, values.T.contiguous(), right=True) - 1
        atom, width, below = self._gather_atoms(index.clamp(min=0))
        mixed = (values - below).minimum(atom.maximum(values - below - width))
        return values.round().where(self.whole, mixed.where(self.continuous, atom)) + 0.0

    def transform_limits(self, limits: Tensor) -> Tensor:
        return self._dequantize(limits, limits.new_tensor([[0], [1]]))

    @property
    def preimage_count(self) -> int:
        return min(4 ** (1 + int(self.has_atoms.sum())), MAX_NODE_COUNT)

    def compute_preimages(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return a quadrature over the intervals of the atoms that each row lies on."""
        fractions, log_densities = self._make_quadrature()
        start, width = (part[:, None] for part in self._find_intervals(values))
        log_weights = (width.log() - log_densities).where(width > 0, 0.0).sum(dim=2)
        is_on_atom = (width > 0).any(dim=2)
        log_weights[:, 1:].masked_fill_(~is_on_atom, -math.inf)  # all nodes coincide
        log_weights -= is_on_atom * math.log(len(fractions))
        return start + fractions * width, log_weights + self.forward(values)[1][:, None]

    @property
    def _is_mixed(self) -> Tensor:
        return self.continuous & ~self.whole

    def _find_intervals(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return where each value's interval starts in v, and its width: 0 if it is no atom."""
        midpoints = (self.values[:, 1:] + self.values[:, :-1]) / 2
        nearest = torch.searchsorted(midpoints, values.T.contiguous())
        atom, width, below = self._gather_atoms(nearest)
        is_atom = (values == atom) | (values.float() == atom) | (values == atom.float())
        start = values.where(self.continuous, 0.0) + below + width * ((values > atom) & ~is_atom)
        width = (width * is_atom).where(~self.whole, (values == values.round()).double())
        return start - self.whole / 2, width

    def _dequantize(self, values: Tensor, fractions: Tensor | float) -> Tensor:
        """Return v, with each atom at that fraction of its interval."""
        start, width = self._find_intervals(values)
        return start + fractions * width.where(~self.whole, 1.0)

    def _make_quadrature(self) -> tuple[Tensor, Tensor]:
        """Return Sobol nodes (P, D) of a truncated Cauchy on [0, 1], and their log densities."""
        count = self.preimage_count
        scale = torch.where(self._is_mixed, UNIFORM_NODE_SCALE, BETA_NODE_SCALE).double()
        uniform = torch.full((count, len(self.whole)), 0.5, dtype=torch.float64)
        engine = torch.quasirandom.SobolEngine(int(self.has_atoms.sum()))
        uniform[:, self.has_atoms] = engine.draw(count, dtype=torch.float64) + 0.5 / count
        arc = 2 * (0.5 / scale).atan()
        cauchy = (arc * (uniform - 0.5)).tan()
        return 0.5 + scale * cauchy, -(arc * scale * (1 + cauchy**2)).log()

    def _gather_atoms(self, index: Tensor) -> list[Tensor]:
        return [table.gather(1, index).T for table in (self.values, self.widths, self.below)]


def is_whole(column: Array) -> bool:
    return bool((column == np.round(column)).all())


def find_point_masses(column: Array) -> Array:
    """Return, in ascending order, the values that many entries of `column` share exactly."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) <= min(MAX_DISCRETE_VALUES, len(column) / MIN_ATOM_COUNT):
        return values
    common = np.flatnonzero(counts >= max(MIN_ATOM_FRACTION * len(column), MIN_ATOM_COUNT))
    neighbors = [np.quantile(counts[max(index - 8, 0) : index + 9], 0.75) for index in common]
    return values[common[counts[common] >= MIN_PROMINENCE * np.array(neighbors)]]


@dataclass(frozen=True)
class _VariableAtoms:
    """One variable's entries in a `Dequantizer`. By default it has no atoms."""

    whole: bool = False
    continuous: bool = True
    values: Array = field(default_factory=lambda: np.zeros(1))
    widths: Array = field(default_factory=lambda: np.zeros(1))


def _find_atoms(column: Array, is_categorical: bool) -> _VariableAtoms:
    atoms = np.unique(column) if is_categorical else find_point_masses(column)
    others = column[~np.isin(column, atoms)]
    skips_integers = len(atoms) <= np.ptp(column)
    if not is_categorical and is_whole(column) and (len(others) or not skips_integers):
        return _VariableAtoms(whole=True)
    if not len(atoms):
        return _VariableAtoms()
    if not len(others):
        return _VariableAtoms(continuous=False, values=atoms, widths=np.ones(len(atoms)))
    widths = [_compute_width(atom, column, others) for atom in atoms]
    return _VariableAtoms(values=atoms, widths=np.array(widths))


def _compute_width(atom: float, column: Array, others: Array) -> float:
    """Return the width that makes an atom as dense as the `others` near it."""
    nearest = others[np.argsort(np.abs(others - atom))[: max(len(others) // 10, 4)]]
    width = np.ptp(nearest) * np.sum(column == atom) / len(nearest)
    return float(min(width, 2 * np.ptp(others)) or np.ptp(column))


def _stack_padded(arrays: list[Array]) -> Tensor:
    length = max(map(len, arrays))
    return torch.tensor(np.stack([np.pad(one, (0, length - len(one)), "edge") for one in arrays]))
