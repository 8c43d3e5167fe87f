"""Whether closed polyhedra cover a region. A gap is open, so only full-dimensional cells matter."""

from collections.abc import Sequence

import numpy as np

from lyapcert.core.arrays import Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.rational import integers, rationals
from lyapcert.core.sets import Box, Polytope
from lyapcert.engines.exact.cones import Cone, Vector, scale_of, space
from lyapcert.engines.exact.pieces import require_time


def uncovered_state(
    domains: Sequence[Polytope], region: Box | None, budget: Budget
) -> Rationals | None:
    """Return a state of `region` (or of the whole space) in none of `domains`, if there is one.

    The domains may hold fractions. The region must have an interior.
    """
    size = domains[0].P.shape[1]
    rows = sorted((_forms(domain) for domain in domains), key=len)
    walls = [] if region is None else _forms(region.polytope)
    cells = [(space(size + 1, size + 1).halves((0,) * size + (1,))[1], 0)]
    while cells:
        require_time(budget)
        cell, index = cells.pop()
        if index < len(rows):
            inside, outside = _divide(cell, rows[index])
            cells += [(part, index + 1) for part in (outside if inside else [cell])]
        elif gap := _divide(cell, walls)[0]:
            return _interior_state(gap)
    return None


def _forms(domain: Polytope) -> list[Vector]:
    return [tuple(integers(row)[0]) for row in np.column_stack([domain.P, -domain.q])]


def _divide(cell: Cone, rows: list[Vector]) -> tuple[Cone | None, list[Cone]]:
    """Return the full-dimensional part of `cell` with all `rows` <= 0, and the parts outside it."""
    outside = []
    for row in rows:
        negative, positive = cell.signs(row)
        if positive and not negative:
            return None, []
        if positive:
            cell, beyond = cell.halves(row)
            outside.append(beyond)
    return cell, outside


def _interior_state(cell: Cone) -> Rationals:
    """Any sum with a positive share of every ray is interior."""
    total = np.zeros(cell.dimension, object)
    for ray in cell.rays:
        total += rationals(np.array(ray, object)) / scale_of(ray)
    return total[:-1] / total[-1]
