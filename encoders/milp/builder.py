"""Assembling a program from blocks of variables and rows."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array

from lyapcert.core.arrays import Floats, Ints, Matrix, entry_rows
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.sets import Box
from lyapcert.core.units import Sloped
from lyapcert.encoders.milp.program import Program

type Term = tuple[Matrix | float, Ints]
"""`matrix @ variables`; with a scalar or a vector for the matrix, the elementwise product."""
type Bounder = Callable[[Graph[Sloped], Sequence[Box]], Sequence[Box]]
"""For each box of a graph's inputs, bounds on the input z of every signal. They may be infinite."""
type Tightener = Callable[[Program, Ints], Box]
"""Bounds on some variables over the feasible set of a program."""


class ProgramBuilder:
    """Collects a program. Every method takes and returns vectors of variable numbers.

    Each variable has finite bounds, and these are the big-M constants of whatever reads it. They
    come from interval arithmetic, and from the `bounder` and the `tightener` where given.
    """

    def __init__(self, bounder: Bounder | None = None, tightener: Tightener | None = None) -> None:
        self.bounder = bounder
        self.tightener = tightener
        self._lower, self._upper = np.empty(0), np.empty(0)
        self._binary = np.empty(0, bool)
        self._row_lower, self._row_upper = np.empty(0), np.empty(0)
        self._entries = [(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))]

    def variables(self, box: Box, *, binary: bool = False) -> Ints:
        """Add one variable for each coordinate of `box`."""
        if not (np.isfinite(box.lower).all() and np.isfinite(box.upper).all()):
            raise InputError(
                "A big-M constant of the MILP is not finite in float64. Use a smaller region, or "
                "scale the network's weights down."
            )
        start = len(self._lower)
        self._lower = np.append(self._lower, box.lower)
        self._upper = np.append(self._upper, box.upper)
        self._binary = np.append(self._binary, np.full(len(box.lower), binary))
        return np.arange(start, len(self._lower))

    def binaries(self, count: int) -> Ints:
        """Add variables that are 0 or 1."""
        return self.variables(Box(np.zeros(count), np.ones(count)), binary=True)

    def constrain(
        self, *terms: Term, lower: ArrayLike = -np.inf, upper: ArrayLike = np.inf
    ) -> None:
        """Add the rows lower <= sum(terms) <= upper."""
        count, rows, columns, values = _triplets(terms)
        self._entries.append((rows + len(self._row_upper), columns, values))
        self._row_lower = np.append(self._row_lower, np.full(count, lower, float))
        self._row_upper = np.append(self._row_upper, np.full(count, upper, float))

    def define(self, *terms: Term, bias: ArrayLike = 0.0) -> Ints:
        """Add variables that equal sum(terms) + bias."""
        lower = upper = offset = np.asarray(bias, float)
        with np.errstate(over="ignore", invalid="ignore"):
            for factor, variables in terms:
                image = _image(factor, self.box(variables))
                lower, upper = lower + image.lower, upper + image.upper
        defined = self.variables(Box(lower, upper))
        self.constrain(*terms, (-1.0, defined), lower=-offset, upper=-offset)
        return defined

    def box(self, variables: Ints) -> Box:
        """Return the present bounds of `variables`."""
        return Box(self._lower[variables], self._upper[variables])

    def narrow(self, variables: Ints, box: Box) -> None:
        """Intersect the bounds of `variables` with `box`, which the rows must already imply."""
        old = self.box(variables)
        self._lower[variables] = lower = np.fmin(np.fmax(box.lower, old.lower), old.upper)
        self._upper[variables] = np.fmax(np.fmin(box.upper, old.upper), lower)

    def tighten(self, variables: Ints) -> None:
        """Narrow the bounds of `variables` with the tightener, given the rows so far."""
        variables = variables[self._lower[variables] < self._upper[variables]]
        if self.tightener is not None and len(variables):
            self.narrow(variables, self.tightener(self.finish(), variables))

    def finish(self, objective: Ints | None = None) -> Program:
        """Return the program that maximises the sum of the variables `objective`."""
        rows, columns, values = (np.concatenate(part) for part in zip(*self._entries, strict=True))
        shape = len(self._row_upper), len(self._lower)
        matrix = csr_array((values, (rows, columns)), shape=shape)
        matrix.eliminate_zeros()
        costs = np.zeros(shape[1])
        if objective is not None:
            costs[objective] = 1.0
        bounds = self._row_lower, self._row_upper, self._lower.copy(), self._upper.copy()
        return Program(costs, matrix, *bounds, self._binary)


def _image(factor: Matrix | float, box: Box) -> Box:
    """Return the range of one term. Rounding is ignored: it is far below any solver's tolerance."""
    if np.ndim(factor) < 2:
        return Box(*np.sort([factor * box.lower, factor * box.upper], 0))
    rising = (factor + abs(factor)) * 0.5
    ends = np.column_stack([box.lower, box.upper])
    return Box(*(rising @ ends + (factor - rising) @ ends[:, ::-1]).T)


def _triplets(terms: Sequence[Term]) -> tuple[int, Ints, Ints, Floats]:
    """Return the number of rows of sum(terms), and the row, column and value of each entry."""
    parts = []
    for factor, variables in terms:
        if isinstance(factor, csr_array):
            count = factor.shape[0]
            parts.append((entry_rows(factor), variables[factor.indices], factor.data))
        elif isinstance(factor, np.ndarray) and factor.ndim == 2:
            count = len(factor)
            parts.append((entry_rows(factor), np.tile(variables, count), factor.ravel()))
        else:
            count = len(variables)
            parts.append((np.arange(count), variables, np.full(count, factor, float)))
    rows, columns, values = (np.concatenate(part) for part in zip(*parts, strict=True))
    return count, rows, columns, values
