"""The shortest step that satisfies linearised conditions, or comes closest within a radius."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import nnls

from lyapcert.core.arrays import Floats

_MOST_ROWS = 200
_LEAST_DAMPING, _MOST_DAMPING, _DAMPING_GROWTH = 1e-6, 1e12, 4.0
_OWN_SLACK = 1e-3


@dataclass(frozen=True, eq=False)
class Rows:
    """The conditions excess + gradients @ step <= 0, with `gradients` (rows, parameters)."""

    gradients: Floats
    excess: Floats

    def after(self, step: Floats) -> Rows:
        """Return the conditions on a further step."""
        return Rows(self.gradients, self.excess + self.gradients @ step)


def shortest_step(rows: Rows, radius: float, damping: float = 0.0) -> tuple[Floats, float]:
    """Return a step no longer than `radius`, and the damping that kept it so.

    It minimises |step|^2 + t^2 / damping, where t is the largest excess that remains. The dual of
    that program is a non-negative least-squares problem in as many unknowns as there are rows.
    `damping` is where the search for the least sufficient one starts.
    """
    lengths = np.linalg.norm(rows.gradients, axis=1)
    movable = np.flatnonzero(lengths > 1e-12 * lengths.max(initial=0.0))
    if not len(movable):
        return np.zeros(rows.gradients.shape[1]), damping
    nearest = movable[np.argsort(-rows.excess[movable] / lengths[movable])[:_MOST_ROWS]]
    lengths = lengths[nearest]
    normals, distances = rows.gradients[nearest] / lengths[:, None], rows.excess[nearest] / lengths
    gram, relief, ridge = normals @ normals.T, np.median(lengths) / lengths, np.eye(len(nearest))
    # Each row may also give way a little alone, so that a hopeless one does not excuse the rest.
    slack = np.outer(relief, relief) + _OWN_SLACK * np.diag(1 + relief**2)
    damping = max(damping, _LEAST_DAMPING)
    while True:
        factor = np.linalg.cholesky(gram + damping * slack + 1e-10 * ridge)
        target = solve_triangular(factor, distances, lower=True)
        step = -normals.T @ nnls(factor.T, target, maxiter=100 * len(target))[0]
        length = np.linalg.norm(step)
        if length <= radius:
            return step, damping
        if damping > _MOST_DAMPING:
            return step * radius / length, damping
        damping *= _DAMPING_GROWTH
