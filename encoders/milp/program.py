"""A mixed-integer linear program as plain data, and what a solver says about it."""

from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np
from scipy.sparse import csr_array

from lyapcert.core.arrays import Bools, Floats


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

    def relaxed(self) -> "Program":
        """Return the linear program in which the binaries may be fractional."""
        return replace(self, binary=np.zeros_like(self.binary))

    def fixed(self, values: Floats) -> "Program":
        """Return the linear program in which the binaries are as in the solution `values`."""
        lower, upper = (np.where(self.binary, values.round(), b) for b in (self.lower, self.upper))
        return replace(self.relaxed(), lower=lower, upper=upper)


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
