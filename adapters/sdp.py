"""Solving a linear matrix inequality with Clarabel, or with SCS if it is large."""

import math

import clarabel
import numpy as np
import scs
from scipy.sparse import csc_matrix

from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.encoders.sdp.lmi import LMI

_LARGEST_INTERIOR_POINT = 40
"""Clarabel is the more accurate, but its time grows with the sixth power of the order."""


def solve_lmi(lmi: LMI, budget: Budget) -> Floats | None:
    """Return the solver's last variables, or None if it has none.

    They need not be optimal or even feasible, whatever the solver's status: check `lmi.matrix`.
    """
    if budget.expired:
        return None
    y = (_clarabel if lmi.size <= _LARGEST_INTERIOR_POINT else _scs)(lmi, budget)
    return y if np.isfinite(y).all() else None


def _clarabel(lmi: LMI, budget: Budget) -> Floats:
    # Its cone holds the upper triangle by columns, which is the lower one by rows.
    matrix, side = lmi.conic(*np.tril_indices(lmi.size))
    signs = int(lmi.nonnegative.sum())
    cones = [clarabel.NonnegativeConeT(signs), clarabel.PSDTriangleConeT(lmi.size)]
    settings = clarabel.DefaultSettings()
    settings.verbose, settings.max_threads = False, budget.threads
    quadratic = csc_matrix((len(lmi.cost), len(lmi.cost)))
    solver = clarabel.DefaultSolver(quadratic, lmi.cost, matrix, side, cones, settings)
    solver.set_termination_callback(lambda _: budget.expired)
    return np.array(solver.solve().x)


def _scs(lmi: LMI, budget: Budget) -> Floats:
    # Its cone holds the lower triangle by columns, and it reads a time limit of 0 as none.
    matrix, side = lmi.conic(*np.triu_indices(lmi.size))
    solution = scs.solve(
        {"A": matrix, "b": side, "c": lmi.cost},
        {"l": int(lmi.nonnegative.sum()), "s": [lmi.size]},
        verbose=False,
        eps_abs=1e-5,
        eps_rel=1e-5,
        max_iters=5000,
        time_limit_secs=0.0 if math.isinf(budget.remaining) else max(budget.remaining, 1e-3),
    )
    # SCS takes Ctrl-C for itself while it runs.
    if solution["info"]["status_val"] == scs.SIGINT:
        budget.interrupt.set()
    return solution["x"]
