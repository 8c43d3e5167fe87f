"""A-priori bounds on the rounding of float64 sums and products."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.core.arrays import ROUNDOFF, Floats, Matrix, entries, with_entries
from lyapcert.core.graph import Stage

FLOOR = 2.0**-480
"""The least nonzero magnitude. Its square times `ROUNDOFF` exceeds what an underflow loses."""


def growth(terms: int) -> float:
    """Bound the error of a sum of `terms` products, relative to the sum of their magnitudes.

    It holds for any order of summation, and is over twice the classical bound: the spare half pays
    for a few more operations on each term, and for computing the error bound in float64 too.
    """
    return 2 * (terms + 8) * ROUNDOFF


def magnitude(values: ArrayLike) -> Floats:
    """Return |values|, with those that are not zero raised to `FLOOR`.

    Relative error bounds on products of two magnitudes then cover underflow, and zero stays exact.
    """
    size = np.abs(np.asarray(values, float))
    return np.maximum(size, FLOOR * (size != 0))


def matrix_magnitude(matrix: Matrix) -> Matrix:
    """Return the `magnitude` of each entry."""
    return with_entries(matrix, magnitude(entries(matrix)))


def stage_magnitudes(stage: Stage) -> tuple[Matrix, Floats]:
    """Return magnitudes of the weight and bias that are zero only where the true numbers are."""
    sizes = {"weight": magnitude(entries(stage.weight)), "bias": magnitude(stage.bias)}
    for name, numbers in stage.exact.items():
        sizes[name] = np.maximum(sizes[name], FLOOR * (np.ravel(numbers) != 0))
    return with_entries(stage.weight, sizes["weight"]), sizes["bias"]


def longest_row(matrix: Matrix) -> int:
    """Return the most terms that one entry of `matrix @ x` sums."""
    if isinstance(matrix, np.ndarray):
        return matrix.shape[1]
    return int(np.diff(matrix.indptr).max(initial=0))


def orthogonality_error(rows: Floats) -> float:
    """Bound the 2-norm and the infinity-norm of rows @ rows.T - I, for rows of about length 1."""
    miss = np.abs(rows @ rows.T - np.eye(len(rows))).sum(1).max()
    return float(miss + len(rows) * growth(rows.shape[1]))


def upward(values: Floats) -> Floats:
    """Return an upper bound on results of one rounded operation. Overflow gives infinity."""
    return np.where(np.isfinite(values), np.nextafter(values, np.inf), np.inf)


def shortened(bound: float, digits: int, *, up: bool) -> float:
    """Round a bound to a few decimal `digits`, in the direction that keeps it true."""
    context = Context(digits, ROUND_CEILING if up else ROUND_FLOOR)
    return float(context.create_decimal_from_float(bound))
