"""The maximum of a query over its linear pieces, which lies at one of their vertices.

Splitting on the units' own hyperplanes ends even at ties and kinks, where halving never does.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from lyapcert.core.arrays import Ints, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.errors import LyapcertError
from lyapcert.core.graph import Graph, piecewise_linear
from lyapcert.core.query import Witness
from lyapcert.core.sets import Box, Directions
from lyapcert.core.units import Sloped
from lyapcert.engines.exact.cones import (
    Cone,
    Vector,
    dot,
    negated,
    over_box,
    scale_of,
    space,
    state_of,
)
from lyapcert.engines.exact.forms import Forms

MAX_FREE = 11
"""The most coordinates in which a box may have width: its corners are listed."""


class OutOfReach(LyapcertError):
    """The exact path could not finish. The message says why."""


def require_time(budget: Budget) -> None:
    """Raise `OutOfReach` once the budget has ended."""
    if budget.expired:
        raise OutOfReach(budget.reason)


@dataclass(frozen=True, eq=False)
class _Cell:
    """Part of the domain, on which the stages before `stage` are linear.

    Attributes:
        feasible: Its states that meet the constraints so far.
        piece: Where gates make the graph jump, a full-dimensional cone that next to `feasible` is
            the linear piece itself. It tells which slopes occur together.
        z, sides: The forms of the stage's inputs, and their signs; 0 where not yet known.
    """

    feasible: Cone
    piece: Cone | None
    stage: int = 0
    z: Rationals | None = None
    sides: Ints | None = None


def best_vertex(
    graph: Graph, domain: Box | Directions, budget: Budget, enough: float = np.inf
) -> Witness | None:
    """Return a feasible state of the largest objective, or None if no state is feasible.

    It returns early with the first whose objective is above `enough`. On `Directions` the sign of
    the objective is the largest, but its size need not be. A `Box` may hold fractions.
    """
    sloped, size = piecewise_linear(graph, "Exact arithmetic"), graph.inputs
    if isinstance(domain, Directions):
        start = space(size, size + 1)
    elif domain.dimension <= MAX_FREE:
        start = over_box(domain.lower, domain.upper)
    else:
        raise OutOfReach(f"the margin is within rounding, and more than {MAX_FREE} inputs vary")
    forms, best = Forms(sloped), None
    root = _Cell(start, space(size + 1, size + 1) if graph.gated else None)
    for cone in _pieces(sloped, forms, root, budget):
        objective = tuple(forms.values[graph.outputs[0]])
        denominator = forms.denominators[graph.outputs[0]]
        for vector in (*cone.rays, *cone.lines, *map(negated, cone.lines)):
            value = Fraction(dot(objective, vector), scale_of(vector) * denominator)
            if best is None or value > best.value:
                best = Witness(np.array(state_of(vector), object), value)
        if best is not None and best.value > enough:
            break
    return best


def _pieces(graph: Graph[Sloped], forms: Forms, root: _Cell, budget: Budget) -> Iterator[Cone]:
    """Yield the feasible part of each linear piece, while `forms` describes that piece.

    The order is depth first, so the forms of a waiting cell's earlier stages are still in place.
    """
    rows = graph.outputs[1:]
    constraints = [rows[(span.start <= rows) & (rows < span.stop)] for span in graph.spans]
    cells = [_constrained(root, forms, rows[rows < graph.inputs])]
    while cells:
        require_time(budget)
        cell = cells.pop()
        if cell.feasible.empty:
            continue
        if cell.stage == len(graph.stages):
            yield cell.feasible
            continue
        z, sides = cell.z, cell.sides
        if z is None or sides is None:
            stage, z = graph.stages[cell.stage], forms.inputs_of(cell.stage)
            sides = np.where(stage.bends & (stage.unit.gates is None), 0, 1)
        for unit in np.flatnonzero(sides == 0).tolist():
            sides[unit] = _side(cell, tuple(z[unit]))
            if sides[unit] == 0:
                cells += _split(replace(cell, z=z, sides=sides), unit, tuple(z[unit]))
                break
        else:
            forms.activate(cell.stage, z, sides)
            following = _Cell(cell.feasible, cell.piece, cell.stage + 1)
            cells.append(_constrained(following, forms, constraints[cell.stage]))


def _constrained(cell: _Cell, forms: Forms, rows: Ints) -> _Cell:
    for row in rows:
        cell = replace(cell, feasible=cell.feasible.halves(tuple(forms.values[row]))[0])
    return cell


def _side(cell: _Cell, form: Vector) -> int:
    """Return the sign of a unit's input on the cell, or 0 if the cell must be split."""
    if cell.piece is None:
        negative, positive = cell.feasible.signs(form)
    else:
        values = [dot(form, ray) for ray in cell.feasible.rays]
        if not cell.feasible.lines and (min(values) > 0 or max(values) < 0):
            return 1 if values[0] > 0 else -1
        negative, positive = cell.piece.signs(form)
    return 0 if negative and positive else -1 if negative else 1


def _split(cell: _Cell, unit: int, form: Vector) -> Iterator[_Cell]:
    pieces = (None, None) if cell.piece is None else cell.piece.halves(form)
    for side, feasible, piece in zip((-1, 1), cell.feasible.halves(form), pieces, strict=True):
        sides = np.array(cell.sides)
        sides[unit] = side
        yield replace(cell, feasible=feasible, piece=piece, sides=sides)
