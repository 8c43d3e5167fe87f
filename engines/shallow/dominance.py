"""Proving a shallow objective by writing each of its terms as a sum of its planes.

If terms = H @ planes, then with y = planes @ x the objective is at most the sum over l of |y[l]|
times column l of H, added up with the diagonal signed and the rest in magnitude. For a 1-norm under
a linear map this is the classical test by the matrix measure.
"""

import numpy as np
from flint import fmpq_mat, fmpz_mat
from scipy.linalg import qr
from scipy.sparse import block_array, csr_array, eye_array, kron

from lyapcert.adapters.highs import solve_lp
from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.rational import integers
from lyapcert.engines.exact import require_time
from lyapcert.engines.shallow.form import Shallow

MOST_SHARES = 2**17
_NEGLIGIBLE = 1e-9
_SOLVED_BITS = 2**22
"""The columns of one exact solve times the bits of its matrix. A solve cannot be stopped."""


def dominated(form: Shallow, shares: Floats, strict: bool, budget: Budget) -> bool:
    """Whether the objective is never positive, or with `strict` negative away from the origin.

    `shares` is only a guess at H, which exact least squares then mend. The planes must span.
    """
    normals, terms = _aligned(form)
    guess, scale = integers(shares)
    count, size = normals.shape
    planes = fmpz_mat(normals.tolist())
    residual = fmpz_mat(terms.tolist()) * scale - fmpz_mat(guess.tolist()) * planes
    # The normal equations double the bits, and a square matrix does without them.
    system = fmpq_mat(planes if count == size else planes.transpose() * planes)
    targets = np.eye(size, dtype=object) if count == size else normals.T
    step = max(1, _SOLVED_BITS // (size**2 * int(abs(terms).max()).bit_length()))
    for start in range(0, count, step):
        require_time(budget)
        columns = slice(start, start + step)
        inverse, divisor = system.solve(fmpq_mat(targets[:, columns].tolist())).numer_denom()
        exact = fmpz_mat(guess[:, columns].tolist()) * divisor + residual * inverse
        mended = np.array(exact.tolist(), object)
        costs = np.abs(mended)
        np.fill_diagonal(costs[columns], mended[columns].diagonal())
        highest = costs.sum(0).max()
        if highest >= 0 if strict else highest > 0:
            return False
    return True


class Sharing:
    """The linear program for the H with the widest margin. Nothing trusts its answer.

    Its coordinates are n of the planes, in which the terms of a modal norm are sparse.
    """

    def __init__(self, form: Shallow) -> None:
        aligned = _aligned(form)
        planes, terms = ((rows / abs(aligned[1]).max()).astype(float) for rows in aligned)
        self._sizes = np.abs(terms[: len(planes)]).max(1) / np.abs(planes).max(1)
        planes *= self._sizes[:, None]
        chosen = qr(np.linalg.qr(planes)[0].T, mode="r", pivoting=True)[1][: planes.shape[1]]
        turned = np.vstack([planes, terms]) @ np.linalg.inv(planes[chosen])
        turned[np.abs(turned) < _NEGLIGIBLE] = 0.0
        self._planes, self._terms = np.split(turned, [len(planes)])
        self._useful = (self._terms != 0) @ (self._planes != 0).T
        np.fill_diagonal(self._useful, True)

    @property
    def entries(self) -> int:
        """The size of the program's matrix."""
        return int(self._useful.sum(0) @ (self._planes != 0).sum(1))

    def solve(self, budget: Budget) -> Floats | None:
        """Return H, or None if none has a margin."""
        term, plane = np.nonzero(self._useful)
        count, places = len(term), np.flatnonzero(self._useful)
        sums = kron(eye_array(len(self._terms)), csr_array(self._planes.T), "csc")[:, places]
        rising, falling = (
            csr_array((costs, (plane, np.arange(count))))
            for costs in (np.ones(count), np.where(term == plane, -1.0, 1.0))
        )
        margin, targets = np.ones((len(self._planes), 1)), self._terms.ravel()
        solution = solve_lp(
            np.append(np.zeros(2 * count), 1.0),
            block_array([[sums, -sums, None], [rising, falling, margin]]),
            np.append(targets, np.zeros_like(margin)),
            row_lower=np.append(targets, np.full_like(margin, -np.inf)),
            lower=0.0,
            upper=np.append(np.full(2 * count, np.inf), 1.0),
            budget=budget,
        )
        if solution.x is None:
            return None
        shares = np.zeros(self._useful.shape)
        shares[term, plane] = solution.x[:count] - solution.x[count:-1]
        return shares * self._sizes


def _aligned(form: Shallow) -> tuple[Rationals, Rationals]:
    """Shift each plane, and the terms as one, until their largest entries have as many bits."""
    lengths = [int(abs(rows).max()).bit_length() for rows in (*form.planes, form.terms)]
    shifts = max(lengths) - np.array(lengths, object)
    return form.planes << shifts[:-1, None], form.terms << shifts[-1]
