"""A mixed-integer linear program as plain data, and what a solver says about it."""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

import numpy as np
from scipy.sparse import block_array, csc_array, csr_array, diags_array

from lyapcert.core.arrays import Bools, Floats, Ints, entry_rows
from lyapcert.core.errors import InputError

GAP = 1e-6
"""The relative gap between a solution and the bound at which a solver may stop."""
TOLERANCE = 1e-8
"""The integrality and absolute gap tolerances asked of a solver, on an equilibrated program."""
_TINY = 1e-9
"""By default HiGHS drops coefficients up to this, and Gurobi those below 1e-13."""
_LARGEST_EXPONENT = 56
"""The root of a scale up to this power of two, and its reciprocal, are not tiny."""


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

    def equilibrated(self) -> tuple[Program, Floats]:
        """Return the same program in v / scales, and the scales, which are powers of two.

        Solvers' tolerances are absolute, so each variable, and then each row, is brought to a size
        near 1. The objective keeps its value.
        """
        magnitudes = np.maximum(np.abs(self.lower), np.abs(self.upper))
        scales = power_of_two(magnitudes)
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

    def portable(self, named: Ints) -> tuple[Program, Ints]:
        """Return a program for solvers whose options are not ours, and each variable's place.

        It is equilibrated, and each named variable gets a copy in its own units. Solvers drop
        tiny coefficients unasked, so none is left: a tiny term widens its row instead, which
        loses no feasible point.
        """
        scaled, scales = self.equilibrated()
        copied = np.unique(named[scales[named] != 1])
        if (np.abs(np.log2(scales[copied])) > _LARGEST_EXPONENT).any():
            raise InputError(
                f"The MILP's named variables have sizes from {scales[named].min():.1g} to "
                f"{scales[named].max():.1g}, beyond what a solver holds. Scale the states and V "
                "to sizes near 1."
            )
        tiny = scaled.matrix.copy()
        tiny.data[np.abs(tiny.data) > _TINY] = 0.0
        slack = abs(tiny) @ np.maximum(np.abs(scaled.lower), np.abs(scaled.upper))
        # copy = scale * v, divided by the root of the scale so that neither coefficient is tiny.
        roots, zeros = power_of_two(np.sqrt(scales[copied])), np.zeros(len(copied))
        entries = scales[copied] / roots, (np.arange(len(copied)), copied)
        links = csr_array(entries, (len(copied), self.variables)), diags_array(-1 / roots)
        places, objective = np.arange(self.variables), scaled.objective.copy()
        places[copied], objective[copied] = self.variables + np.arange(len(copied)), 0.0
        program = Program(
            np.append(objective, self.objective[copied]),
            block_array([[scaled.matrix - tiny, None], links], format="csr"),
            np.append(scaled.row_lower - slack, zeros),
            np.append(scaled.row_upper + slack, zeros),
            np.append(scaled.lower, self.lower[copied]),
            np.append(scaled.upper, self.upper[copied]),
            np.append(scaled.binary, zeros.astype(bool)),
        )
        return program, places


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
