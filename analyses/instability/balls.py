"""Ball arithmetic on Arb, in which every result encloses the true one."""

from collections.abc import Callable

import numpy as np
from flint import arb, arb_mat, fmpq
from numpy.typing import ArrayLike

from lyapcert.core.arrays import Floats
from lyapcert.core.rational import rationals

PRECISION = 768
"""Bits. A product of hundreds of rotations may lose half a bit to each."""

type Equations = Callable[[list[arb]], tuple[arb_mat, arb_mat]]
"""Encloses a smooth F, as a column, and its Jacobian on a vector of balls."""

_NEWTON_STEPS = 14
_RADIUS = 2.0**-500


def balls(values: ArrayLike) -> arb_mat:
    """Enclose a matrix of floats or fractions."""
    exact = rationals(values)
    entries = [arb(fmpq(value.numerator, value.denominator)) for value in exact.ravel()]
    return arb_mat(exact.shape[0], exact.shape[1], entries)


def midpoints(matrix: arb_mat) -> Floats:
    """Return the entries in float64, row by row."""
    return np.array([float(entry.mid()) for entry in matrix.entries()])


def floor(value: arb) -> float:
    """Return a float64 that is not above anything in `value`."""
    nearest = float(value.lower())
    return nearest if value >= nearest else float(np.nextafter(nearest, -np.inf))


def enclose_root(equations: Equations, guess: Floats) -> list[arb] | None:
    """Return tiny balls that hold a root of `equations` near `guess`, or None.

    Newton's method finds the centre c. If c - J^-1 F(c) lies inside the balls for every J that the
    Jacobian takes on them, then by the mean value theorem and Brouwer's they hold a root.
    """
    centre = balls(guess[:, None])
    radius = _RADIUS * np.abs(guess).max()
    try:
        for _ in range(_NEWTON_STEPS):
            residual, jacobian = equations(centre.entries())
            step = jacobian.mid().solve(residual.mid())
            size = np.abs(midpoints(step)).max()
            if not size < 1e3 * np.abs(guess).max():
                return None
            centre = (centre - step).mid()
            if size < radius:
                break
        around = [entry + arb(0, radius) for entry in centre.entries()]
        step = equations(around)[1].solve(equations(centre.entries())[0])
    except ZeroDivisionError:
        return None
    return around if all(abs(entry) < radius for entry in step.entries()) else None
