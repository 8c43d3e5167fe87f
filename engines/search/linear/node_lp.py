"""The linear program that the outputs' planes make on a box.

It maximises the objective's plane where the constraints' planes are >= 0, by the dual simplex
method. Nothing rests on its answer: any multipliers >= 0 give a bound, and that is computed anew.

In the `tableau`, row 0 is the objective, the next rows are the constraints, and the last ones are
each coordinate's share of the way to the objective's highest corner. Column 0 holds their values,
and the other columns their rates along the quantities that are now zero.
"""

import math

from lyapcert.engines.search.linear.layout import Shape, Workspace
from lyapcert.engines.search.simd import Pointer, at, inlined, kernel

_PIVOTS = 24
_NEGLIGIBLE = 1e-11


@inlined
def peak(work: Workspace, free: int, plane: Pointer) -> float:
    """Return the maximum of `plane` over the box."""
    total = plane[0]
    for axis in range(1, free + 1):
        total += plane[axis] * work.centre[axis] + abs(plane[axis]) * work.radius[axis]
    return total


@kernel
def solve_node_lp(work: Workspace, shape: Shape) -> float:
    """Bound the objective where the constraints hold; -inf if they cannot.

    The sum of planes that gives the bound is left in `lagrangian`.
    """
    for row in range(1, shape.outputs):
        if peak(work, shape.free, at(work.planes, shape.width * row)) < 0:
            return -math.inf
    _start(work, shape)
    blocked = _solve(work, shape)
    if blocked and _add_planes(work, shape, blocked) < 0:
        return -math.inf
    return _add_planes(work, shape, 0)


@inlined
def _start(work: Workspace, shape: Shape) -> None:
    """Start at the objective's highest corner, with each constraint scaled by its spread."""
    width, free = shape.width, shape.free
    for row in range(shape.outputs):
        plane, entries = at(work.planes, width * row), at(work.tableau, width * row)
        value, spread = plane[0], 2.0**-600
        for axis in range(1, free + 1):
            step = plane[axis] * (
                work.radius[axis] if work.planes[axis] > 0 else -work.radius[axis]
            )
            value += plane[axis] * work.centre[axis] + step
            spread += abs(step)
            entries[axis] = -2 * step
        entries[0] = value
        work.scales[row] = 1 / spread if row else 1.0
        for column in range(free + 1):
            entries[column] *= work.scales[row]
        work.owners[row] = row
    for axis in range(1, free + 1):
        entries = at(work.tableau, width * (shape.outputs + axis - 1))
        for column in range(free + 1):
            entries[column] = 0.0
        entries[0], entries[axis] = 1.0, -1.0
        work.owners[shape.outputs + axis] = -axis


@inlined
def _solve(work: Workspace, shape: Shape) -> int:
    """Pivot towards a feasible point. Return a row that can never be >= 0, or else 0."""
    width, free, rows = shape.width, shape.free, shape.outputs + shape.free
    for _ in range(_PIVOTS):
        worst, lowest, sign = 0, -_NEGLIGIBLE, 1.0
        for row in range(1, rows):
            value = work.tableau[width * row]
            if value < lowest:
                worst, lowest, sign = row, value, 1.0
            if row >= shape.outputs and 1 - value < lowest:
                worst, lowest, sign = row, 1 - value, -1.0
        if not worst:
            return 0
        pivot = at(work.tableau, width * rows)
        for column in range(free + 1):
            pivot[column] = sign * work.tableau[width * worst + column]
        pivot[0] = lowest
        entering, least = 0, math.inf
        for column in range(1, free + 1):
            if pivot[column] > _NEGLIGIBLE and -work.tableau[column] < least * pivot[column]:
                entering, least = column, -work.tableau[column] / pivot[column]
        work.owners[0] = worst if worst < shape.outputs else -1
        if not entering:
            return rows
        inverse = 1 / pivot[entering]
        for row in range(rows):
            entries = at(work.tableau, width * row)
            rate = entries[entering] * inverse
            for column in range(free + 1):
                entries[column] -= rate * pivot[column]
            entries[entering] = rate
        work.owners[shape.outputs + entering] = work.owners[0]
    return 0


@inlined
def _add_planes(work: Workspace, shape: Shape, row: int) -> float:
    """Sum the planes with the multipliers that a row of the tableau gives, and return its peak."""
    width, size = shape.width, 0.0
    for output in range(shape.outputs):
        work.multipliers[output] = 0.0
    if not row:
        work.multipliers[0] = 1.0
    elif work.owners[0] > 0:
        work.multipliers[work.owners[0]] = work.scales[work.owners[0]]
    for column in range(1, shape.free + 1):
        owner, rate = work.owners[shape.outputs + column], work.tableau[width * row + column]
        if owner > 0 and rate < 0:
            work.multipliers[owner] = -rate * work.scales[owner]
    for column in range(shape.free + 1):
        work.lagrangian[column] = 0.0
    for output in range(shape.outputs):
        if work.multipliers[output] > 0:
            for column in range(shape.free + 1):
                term = work.multipliers[output] * work.planes[width * output + column]
                work.lagrangian[column] += term
                size += abs(term) * work.sizes[column]
    work.lagrangian[0] += shape.gamma * size + 2.0**-600
    bound = peak(work, shape.free, work.lagrangian)
    return bound if size < math.inf else math.inf


@inlined
def optimum(work: Workspace, shape: Shape, axis: int, room: float) -> float:
    """Return a coordinate of the program's solution, moved `room` into its tight constraints."""
    entries = at(work.tableau, shape.width * (shape.outputs + axis - 1))
    share = entries[0]
    for column in range(1, shape.free + 1):
        if work.owners[shape.outputs + column] > 0:
            share += room * entries[column]
    reach = work.radius[axis] if work.planes[axis] > 0 else -work.radius[axis]
    return work.centre[axis] + (2 * share - 1) * reach
