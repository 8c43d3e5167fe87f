"""Rigorous statements about the eigenvalues of a symmetric matrix that is known up to an error."""

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.rounding import FLOOR, growth, upward


@np.errstate(over="ignore", invalid="ignore")
def is_negative_definite(matrix: Floats, error: Floats | float = 0.0) -> bool:
    """Return True only if every symmetric matrix within `error` of `matrix` is negative definite.

    `error` bounds each entry. If Cholesky's method completes on A in float64, then A + E = R'R with
    |E| <= g |R'||R| for g of the order of n roundoffs, so that |E|_2 <= g trace(A) / (1 - g). The
    diagonal is shifted by that and by the norm of the error beforehand. Rows and columns are first
    scaled by powers of two, so units of very different sizes cost no accuracy.
    """
    size = len(matrix)
    diagonal = -np.diag(matrix)
    if not (diagonal > 0).all():
        return False
    scale = np.ldexp(1.0, np.clip(-np.frexp(diagonal)[1] // 2, -400, 400))
    scaling = np.outer(scale, scale)
    scaled = -matrix * scaling
    shift = _norm(error * scaling) + growth(size) * np.trace(scaled) + FLOOR
    shifted = scaled - shift * np.eye(size)
    try:
        return bool(np.isfinite(shifted).all() and np.isfinite(np.linalg.cholesky(shifted)).all())
    except np.linalg.LinAlgError:
        return False


@np.errstate(over="ignore", invalid="ignore")
def largest_eigenvalue(matrix: Floats, error: Floats | float = 0.0) -> float:
    """Bound from above the eigenvalues of every symmetric matrix within `error` of `matrix`."""
    if not np.isfinite(matrix).all():
        return np.inf
    size = len(matrix)
    estimate = np.linalg.eigvalsh(matrix)[-1]
    margin = growth(size) * (_norm(matrix) + abs(estimate)) + FLOOR
    for _ in range(16):
        shifted = matrix - (estimate + margin) * np.eye(size)
        if is_negative_definite(shifted, np.diag(growth(1) * np.abs(np.diag(shifted)))):
            return float(upward(estimate + margin + _norm(np.broadcast_to(error, matrix.shape))))
        margin *= 8
    return np.inf


def _norm(matrix: Floats) -> float:
    """Bound the 2-norm of any symmetric matrix with entries no larger than those of `matrix`."""
    return float(np.abs(matrix).sum(1).max(initial=0.0)) * (1 + growth(len(matrix)))
