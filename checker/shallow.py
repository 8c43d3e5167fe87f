"""Closing a cone whose kinks read only the coordinates, as those of a 1-norm do.

Its objective is the sum of sign(plane @ x) * (term @ x) over distinct planes, plus a linear term.
"""

import math
from dataclasses import dataclass

import numpy as np
from flint import fmpq_mat, fmpz_mat

from lyapcert.checker.exact import Flat, Form, combine, integers
from lyapcert.checker.outcomes import require, require_time
from lyapcert.checker.reals import ONE, ZERO, exact
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget

_SOLVED_BITS = 2**22
"""The columns of one exact solve times the bits of its matrix. A solve cannot be stopped."""


@dataclass(frozen=True, eq=False)
class Shallow:
    """A positive multiple of the objective, in integers.

    Attributes:
        terms: One for each of the `planes`, then those that count as |term @ x|, then the linear.
        guards: Rows that are >= 0 at a violation.
    """

    planes: Rationals
    terms: Rationals
    guards: Rationals


def shallow_form(cone: Flat) -> Shallow | None:
    """Return the form of a homogeneous `cone`, or None if some kink reads another."""
    size, kinks = cone.size, cone.kinks
    objective, *constraints = cone.rows
    linear = {signal: weight for signal, weight in objective.items() if signal <= size}
    terms: dict[tuple[int, ...], Form] = {}
    for signal in objective.keys() - linear.keys():
        kink, half = kinks[signal], objective[signal] / 2
        gate = kink.switch
        if max([*kink.z, *gate]) > size:
            return None
        plane, sign = _plane(gate, size), 1 if gate[min(gate)] > 0 else -1
        bend = sign * half * (kink.right - kink.left)
        terms[plane] = combine((ONE, terms.get(plane, {})), (bend, kink.z))
        linear = combine((ONE, linear), (half * (kink.right + kink.left), kink.z))
    order = sorted(
        (term[min(term)] > 0 and _plane(term, size) == plane, plane)
        for plane, term in terms.items()
        if term
    )
    return Shallow(
        np.array([plane for convex, plane in order if not convex], object).reshape(-1, size),
        _whole([*(terms[plane] for _, plane in order), linear], size),
        _whole([row for row in constraints if row and max(row) <= size], size),
    )


def dominated(form: Shallow, shares: Floats, budget: Budget) -> bool:
    """Whether terms = H @ planes for an H near `shares` that bounds the objective by zero.

    With y = planes @ x, term j is at most the sum of |H[j, l] y[l]|, or H[j, j] |y[j]| for l = j.
    """
    shape = len(form.terms), len(form.planes)
    require(shares.size == math.prod(shape), "its shares have the wrong size")
    if not _spans(form.planes):
        return False
    lengths = [int(abs(rows).max()).bit_length() for rows in (*form.planes, form.terms)]
    shifts = max(lengths) - np.array(lengths, object)
    normals = form.planes << shifts[:-1, None]
    (count, size), planes = normals.shape, fmpz_mat(normals.tolist())
    guess, scale = integers(map(exact, shares.flat))
    missing = fmpz_mat((form.terms << shifts[-1]).tolist()) * scale
    missing -= fmpz_mat(*shape, guess) * planes
    system, targets = planes, np.eye(size, dtype=object)
    if count > size:
        system, targets = planes.transpose() * planes, normals.T
    step = max(1, _SOLVED_BITS // (size**2 * max(lengths)))
    for first in range(0, count, step):
        require_time(budget)
        right = fmpq_mat(targets[:, first : first + step].tolist())
        inverse, divisor = fmpq_mat(system).solve(right).numer_denom()
        for column, mends in enumerate((missing * inverse).transpose().tolist(), first):
            sums = [g * divisor + m for g, m in zip(guess[column::count], mends, strict=True)]
            if divisor <= 0 or sum(map(abs, sums)) - abs(sums[column]) + sums[column] > 0:
                return False
    return True


def holds_on_rays(form: Shallow, budget: Budget) -> bool:
    """Whether planes and guards cut out pointed cones, with no violation on any of their rays.

    The objective is convex and homogeneous on each cone, so it then has none inside.
    """
    known = set(map(tuple, form.planes))
    others = [row for row in form.guards if tuple(_least(row)) not in known]
    walls = np.array([*form.planes, *others], object)
    if not _spans(walls):
        return False
    ends = np.cumsum([len(walls), len(form.guards)])

    def holds(rows: Rationals, first: int, divisor: int) -> bool:
        """`rows` act on a basis of what lies on the walls chosen so far, all before `first`."""
        require_time(budget)
        if rows.shape[1] == 1:
            sides, guards, values = (part.tolist() for part in np.split(rows[:, 0], ends))
            return _holds_on_line(sides[: len(form.planes)], guards, values)
        for wall in range(first, len(walls) - rows.shape[1] + 2):
            for pivot in np.flatnonzero(rows[wall])[:1]:
                kept, column = np.delete(rows, pivot, 1), rows[:, pivot, None]
                # Bareiss's elimination, in which every division is exact.
                cut = kept * rows[wall, pivot] - column * kept[wall]
                if not holds(
                    cut // divisor if cut.shape[1] > 1 else cut, wall + 1, rows[wall, pivot]
                ):
                    return False
        return True

    return holds(np.vstack([walls, form.guards, form.terms]), 0, 1)


def _holds_on_line(sides: list[int], guards: list[int], values: list[int]) -> bool:
    """Test a ray and its opposite. On its own plane, a term may take either sign."""
    *bending, linear = values
    signed = (v if z > 0 else -v if z else abs(v) for z, v in zip(sides, bending, strict=False))
    even = sum(signed) + sum(map(abs, bending[len(sides) :]))
    return all(even + s * linear <= 0 or any(s * g < 0 for g in guards) for s in (1, -1))


def _spans(rows: Rationals) -> bool:
    return len(rows) > 0 and fmpz_mat(rows.tolist()).rank() == rows.shape[1]


def _whole(forms: list[Form], size: int) -> Rationals:
    """Return the least positive multiple of a matrix of forms that is whole."""
    entries = integers(form.get(1 + axis, ZERO) for form in forms for axis in range(size))[0]
    return np.array(entries, object).reshape(-1, size) // (math.gcd(*entries) or 1)


def _least(row: Rationals) -> Rationals:
    """Return the least whole multiple of `row` that starts positive."""
    return row // (math.gcd(*row) if next(filter(None, row)) > 0 else -math.gcd(*row))


def _plane(form: Form, size: int) -> tuple[int, ...]:
    return tuple(_least(_whole([form], size)[0]))
