"""A mixed-integer linear program as plain data, and what a solver says about it."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np
from scipy.sparse import csc_array, csr_array

from lyapcert.core.arrays import Bools, Floats, Ints, entry_rows

GAP = 1e-6
"""The relative gap between a solution and the bound at which a solver may stop."""
TOLERANCE = 1e-8
"""The integrality and absolute gap tolerances asked of a solver, on an equilibrated program."""


@dataclass(frozen=True, eq=False)
class Program:
    """Maximise objective @ v where row_lower <= matrix @ v <= row_upper and lower <= v <= upper.

    The variables marked `binary` are 0 or 1. A missing bound is infinite.
    """

    objective: Floats
    matrix: csr_array
    row_lower: Floats
    row_upper: Floats
    lower: Floats
    upper: Floats
    binary: Bools

    @property
    def variables(self) -> int:
        return len(self.objective)

    @property
    def constraints(self) -> int:
        return len(self.row_upper)

    @property
    def binaries(self) -> int:
        return int(self.binary.sum())

    def relaxed(self) -> Program:
        """Return the linear program in which the binaries may be fractional."""
        return replace(self, binary=np.zeros_like(self.binary))

    def dual_bound(self, costs: Floats, duals: Floats) -> float:
        """Bound costs @ v from above, where every variable is bounded.

        For any y, c @ v = y @ (A v) + (c - y A) @ v, and both A v and v have bounds. So a solver's
        tolerances can loosen this bound, but not falsify it.
        """
        limits = np.where(duals > 0, self.row_upper, self.row_lower)
        finite = np.isfinite(limits)
        reduced = costs - self._columns @ np.where(finite, duals, 0.0)
        ends = np.where(reduced > 0, self.upper, self.lower)
        return float(duals[finite] @ limits[finite] + reduced @ ends)

    @cached_property
    def _columns(self) -> csc_array:
        return self.matrix.T

    def equilibrated(self, keep: Ints | None = None) -> tuple[Program, Floats]:
        """Return the same program in v / scales, and the scales, which are powers of two.

        Solvers' tolerances are absolute, so each bounded variable but those to `keep`, and then
        each row, is brought to a size near 1. The objective keeps its value.
        """
        magnitudes = np.maximum(np.abs(self.lower), np.abs(self.upper))
        scales = power_of_two(magnitudes)
        if keep is not None:
            scales[keep] = 1.0
        rows = entry_rows(self.matrix)
        columns, sizes = self.matrix.indices, np.zeros(self.constraints)
        np.maximum.at(sizes, rows, np.abs(self.matrix.data) * magnitudes[columns])
        sizes = power_of_two(sizes)
        values = np.where(magnitudes[columns] > 0, self.matrix.data * scales[columns], 0.0)
        scaled = Program(
            self.objective * scales,
            csr_array((values / sizes[rows], columns, self.matrix.indptr), self.matrix.shape),
            self.row_lower / sizes,
            self.row_upper / sizes,
            self.lower / scales,
            self.upper / scales,
            self.binary,
        )
        return scaled, scales


def power_of_two(sizes: Floats) -> Floats:
    """Return the greatest power of two that is not above each size, and 1 for a size of 0."""
    return np.where(sizes > 0, np.ldexp(0.5, np.frexp(sizes)[1]), 1.0)


class Status(StrEnum):
    """How a solve ended. `STOPPED` is any limit or interrupt, `FAILED` any other ending."""

    OPTIMAL = "optimal"
    INFEASIBLE = "infeasible"
    UNBOUNDED = "unbounded"
    STOPPED = "stopped"
    FAILED = "failed"


@dataclass(frozen=True, eq=False)
class Solution:
    """A solver's answer. Every number in it holds only within that solver's tolerances.

    Attributes:
        message: The solver's own name for its status.
        x: The best feasible values of the variables, if any were found.
        value: The objective at `x`; -inf without one.
        bound: The solver's upper bound on the optimum; -inf if the program is infeasible.
        duals: For a solved linear program, the derivative of the optimum with respect to each
            row's bound: >= 0 where the upper one binds, and <= 0 where the lower one does.
    """

    status: Status
    message: str
    x: Floats | None = None
    value: float = -np.inf
    bound: float = np.inf
    duals: Floats | None = None
    seconds: float = 0.0
