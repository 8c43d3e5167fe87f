"""Showing that linear inequalities have no solution, by summing them to 0 > 0."""

from collections.abc import Sequence

import numpy as np

from lyapcert.core.arrays import Rationals


def contradictory(weak: Sequence[Rationals], strict: Sequence[Rationals]) -> bool:
    """Whether no v has row @ v >= 0 for each `weak` row of integers, and > 0 for each `strict` one.

    True rests on the last two lines alone. False proves nothing, and callers never rely on it.
    """
    rows = np.array([*strict, *weak], object)
    y = _multipliers(rows, len(strict))
    sums_to_zero = (y >= 0).all() and not y.dot(rows).any()
    return bool(sums_to_zero and y[: len(strict)].any())


def _multipliers(rows: Rationals, strict: int) -> Rationals:
    """Search for y >= 0 with y @ rows = 0 whose first `strict` entries have a positive sum.

    This is phase one of the simplex method, with Bland's rule, on a tableau of integers that share
    one divisor. The tableau's last row is the sum of the equations that are still unmet.
    """
    count, size = rows.shape
    tableau = np.zeros((size + 2, count + 1), object)
    tableau[:size, :count] = rows.T
    tableau[size, :strict] = tableau[size, count] = 1
    tableau[-1] = tableau.sum(0)
    basis, divisor = list(range(-size - 1, 0)), 1
    while tableau[-1, -1] and (improving := _positive(tableau[-1, :-1])):
        column, values = tableau[:, improving[0]], tableau[:, -1]
        row, *others = sorted(_positive(column[:-1]), key=basis.__getitem__)
        for other in others:
            if values[other] * column[row] < values[row] * column[other]:
                row = other
        pivots = tableau[row]
        tableau = (tableau * column[row] - column[:, None] * pivots) // divisor
        tableau[row], basis[row], divisor = pivots, improving[0], column[row]
    y = np.zeros(count, object)
    for row, variable in enumerate(basis):
        if variable >= 0:
            y[variable] = tableau[row, -1]
    return y


def _positive(entries: Rationals) -> list[int]:
    return [index for index, entry in enumerate(entries.tolist()) if entry > 0]
