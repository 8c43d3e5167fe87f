"""An interior-point method for LMIs whose terms are products of two linear forms.

Its Newton matrix comes from entrywise products of small matrices, so a step costs a few dozen
n**3 operations where a general conic solver needs n**6. It is Mehrotra's predictor-corrector on
the HKM direction, from a strictly feasible start. Its iterates are not trusted: callers check them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from lyapcert.core.arrays import Floats, Matrix
from lyapcert.core.budget import Budget, checkpoint
from lyapcert.core.errors import OutOfTime
from lyapcert.encoders.sdp.lmi import LMI

TYPICAL_STEPS = 30
_MOST_STEPS = 120
_TOLERANCE = 1e-8


@dataclass(frozen=True, eq=False)
class _Point:
    """The variables `y`, minus the LMI's matrix, and the duals of the matrix and of y >= 0."""

    y: Floats
    slack: Floats
    dual: Floats
    signs: Floats

    def moved(self, step: _Point, length: float, dual_length: float) -> _Point:
        return _Point(
            self.y + length * step.y,
            self.slack + length * step.slack,
            self.dual + dual_length * step.dual,
            self.signs + dual_length * step.signs,
        )

    @property
    def gap(self) -> float:
        return float(np.vdot(self.slack, self.dual) + self.signs @ self.y)


def step_flops(order: int) -> float:
    """Return the rough cost of one step on a matrix of that order."""
    return 40.0 * order**3


def descend(lmi: LMI, start: Floats, budget: Budget) -> Iterator[Floats]:
    """Yield feasible points from `start` on, until they converge, stall or the budget ends."""
    yield start
    first = (
        csr_array(lmi.first) if np.count_nonzero(lmi.first) < 0.05 * lmi.first.size else lmi.first
    )
    try:
        slack = -_form(first, lmi.second, lmi.offset + lmi.weights @ start)
        weight = abs(lmi.cost @ start) / lmi.size
        signs = np.where(lmi.nonnegative, weight / start, 0.0)
        point = _Point(start, slack, weight * np.linalg.inv(slack), signs)
        for _ in range(_MOST_STEPS):
            if not point.gap > _TOLERANCE * abs(lmi.cost @ point.y):
                return
            with budget.applied():
                point = _Newton(lmi, first, point).advance()
            yield point.y
    except np.linalg.LinAlgError, OutOfTime:
        # The first means that rounding has reached the boundary of the cone.
        return


class _Newton:
    """The linearised optimality conditions at one point. `first` is the LMI's, perhaps sparse."""

    def __init__(self, lmi: LMI, first: Matrix, point: _Point) -> None:
        self.lmi, self.first, self.point = lmi, first, point
        _poll()
        root = np.linalg.inv(np.linalg.cholesky(point.slack))
        self.inverse = root.T @ root
        self.reciprocals = np.where(lmi.nonnegative, 1 / point.y, 0.0)
        _poll()
        terms = _pairings(first, lmi.second, point.dual, self.inverse)
        matrix = lmi.weights.T @ terms @ lmi.weights + np.diag(point.signs * self.reciprocals)
        self.scale = np.diag(matrix) ** -0.5
        self.matrix = matrix * self.scale * self.scale[:, None]

    def advance(self) -> _Point:
        point = self.point
        guess = self._step(np.zeros_like(point.dual), np.zeros_like(point.signs))
        lengths = self._lengths(guess, 1.0, 3)
        shrink = np.clip(point.moved(guess, *lengths).gap / point.gap, 0.0, 1.0)
        target = shrink ** max(1.0, 3 * min(lengths) ** 2) * point.gap
        target /= self.lmi.size + self.lmi.nonnegative.sum()
        # The second-order term of a guess that went nowhere would throw the point far off.
        trust = min(lengths)
        step = self._step(
            target * self.inverse - trust * guess.dual @ guess.slack @ self.inverse,
            (target - trust * guess.signs * guess.y) * self.reciprocals,
        )
        return point.moved(step, *self._lengths(step, 0.9 + 0.09 * trust, 5))

    def _step(self, dual: Floats, signs: Floats) -> _Point:
        """Return the step whose duals would become `dual` and `signs` if y stood still."""
        lmi, point = self.lmi, self.point
        _poll()
        traces = np.einsum("ti,ti->t", self.first @ _symmetric(dual), lmi.second)
        residual = signs - lmi.cost - lmi.weights.T @ traces
        y = self.scale * np.linalg.solve(self.matrix, self.scale * residual)
        slack = -_form(self.first, lmi.second, lmi.weights @ y)
        _poll()
        dual = _symmetric(dual - point.dual @ slack @ self.inverse) - point.dual
        return _Point(y, slack, dual, signs - point.signs * (1 + self.reciprocals * y))

    def _lengths(self, step: _Point, share: float, bisections: int) -> tuple[float, float]:
        """Return how far the primal and the dual may go: `share` of the way to the boundary."""
        point, held = self.point, self.lmi.nonnegative
        primal, dual = (
            share * _room(matrix, change, 1 / max(share, -ratios.min(initial=0.0)), bisections)
            for matrix, change, ratios in (
                (point.slack, step.slack, step.y[held] / point.y[held]),
                (point.dual, step.dual, step.signs[held] / point.signs[held]),
            )
        )
        return primal, dual


def _room(matrix: Floats, change: Floats, most: float, bisections: int) -> float:
    """Return about the largest t up to `most` that leaves matrix + t change positive definite.

    A few Cholesky factorisations cost far less than the eigenvalue that would give it exactly.
    """

    def inside(length: float) -> bool:
        _poll()
        try:
            np.linalg.cholesky(matrix + length * change)
        except np.linalg.LinAlgError:
            return False
        return True

    if inside(most):
        return most
    low = most / 2
    while not inside(low):
        if (low := low / 2) < _TOLERANCE:
            raise np.linalg.LinAlgError
    for gap in low * 0.5 ** np.arange(1, 1 + bisections):
        low += gap * inside(low + gap)
    return low


def _poll() -> None:
    """A step on a large matrix takes many seconds, so it may be abandoned half way."""
    checkpoint("solving a semidefinite program")


def _symmetric(matrix: Floats) -> Floats:
    return 0.5 * (matrix + matrix.T)


def _form(first: Matrix, second: Floats, weights: Floats) -> Floats:
    return _symmetric(first.T @ (weights[:, None] * second))


def _pairings(a: Matrix, b: Floats, left: Floats, right: Floats) -> Floats:
    """Return trace(A[s] @ left @ A[t] @ right) for the symmetric matrices A of all terms s, t."""
    left_b, right_b = left @ b.T, right @ b.T
    mixed = (a @ left_b) * (a @ right_b).T
    _poll()
    straight = (a @ (a @ left).T) * (b @ right_b) + (b @ left_b) * (a @ (a @ right).T)
    return 0.25 * (mixed + mixed.T + straight)
