"""Solving a linear matrix inequality with Clarabel's interior-point method."""

import clarabel
import numpy as np
from scipy.sparse import csc_array, diags_array, eye_array, vstack

from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.encoders.lmi import LMI


def solve_lmi(lmi: LMI, budget: Budget, tolerance: float = 1e-8) -> Floats | None:
    """Return the solver's last variables, of the right signs, or None if it has none.

    They need not be optimal or even feasible, whatever the solver's status: check `lmi.matrix`.
    """
    if budget.expired:
        return None
    constant, basis = lmi.entries()
    # Clarabel's cone holds the upper triangle by columns, with sqrt(2) off the diagonal.
    rows, columns = np.tril_indices(lmi.size)
    triangle, scale = rows * lmi.size + columns, np.where(rows == columns, 1.0, np.sqrt(2))
    count = len(lmi.cost)
    signs = -eye_array(count, format="csr")[lmi.nonnegative]
    matrix = csc_array(vstack([signs, diags_array(scale) @ basis[triangle]]))
    side = np.concatenate([np.zeros(signs.shape[0]), -scale * constant[triangle]])
    cones = [clarabel.NonnegativeConeT(signs.shape[0]), clarabel.PSDTriangleConeT(lmi.size)]

    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.max_threads = budget.threads
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = tolerance
    quadratic = csc_array((count, count))
    solver = clarabel.DefaultSolver(quadratic, lmi.cost, matrix, side, cones, settings)
    solver.set_termination_callback(lambda _: budget.expired)
    y = np.array(solver.solve().x)
    return np.where(lmi.nonnegative, y.clip(0), y) if np.isfinite(y).all() else None
