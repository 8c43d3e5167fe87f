"""An interior-point method for LMIs whose terms are products of two linear forms.

Its Newton matrix comes from entrywise products of small matrices, so a step costs a few dozen
n**3 operations where a general conic solver needs n**6. It is Mehrotra's predictor-corrector on
the HKM direction, from a strictly feasible start. Its iterates are not trusted: callers check them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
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

    def moved(self, step: "_Point", length: float, dual_length: float) -> "_Point":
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
    return 80.0 * order**3


def descend(lmi: LMI, start: Floats, budget: Budget) -> Iterator[Floats]:
    """Yield feasible points from `start` on, until they converge, stall or the budget ends."""
    yield start
    try:
        slack = -_form(lmi, lmi.offset + lmi.weights @ start)
        weight = abs(lmi.cost @ start) / lmi.size
        signs = np.where(lmi.nonnegative, weight / start, 0.0)
        point = _Point(start, slack, weight * np.linalg.inv(slack), signs)
        for _ in range(_MOST_STEPS):
            if budget.expired or not point.gap > _TOLERANCE * abs(lmi.cost @ point.y):
                return
            point = _Newton(lmi, point).advance()
            yield point.y
    except np.linalg.LinAlgError:
        # Rounding has reached the boundary of the cone, so the earlier points are all there is.
        return


class _Newton:
    """The linearised optimality conditions at one point."""

    def __init__(self, lmi: LMI, point: _Point) -> None:
        self.lmi, self.point = lmi, point
        self.roots = [np.linalg.inv(np.linalg.cholesky(m)) for m in (point.slack, point.dual)]
        self.inverse = self.roots[0].T @ self.roots[0]
        self.reciprocals = np.where(lmi.nonnegative, 1 / point.y, 0.0)
        terms = _pairings(lmi, point.dual, self.inverse)
        matrix = lmi.weights.T @ terms @ lmi.weights + np.diag(point.signs * self.reciprocals)
        self.scale = np.diag(matrix) ** -0.5
        self.matrix = matrix * self.scale * self.scale[:, None]

    def advance(self) -> _Point:
        point = self.point
        guess = self._step(np.zeros_like(point.dual), np.zeros_like(point.signs))
        lengths = self._lengths(guess, 1.0)
        shrink = np.clip(point.moved(guess, *lengths).gap / point.gap, 0.0, 1.0)
        target = shrink ** max(1.0, 3 * min(lengths) ** 2) * point.gap
        target /= self.lmi.size + self.lmi.nonnegative.sum()
        # The second-order term of a guess that went nowhere would throw the point far off.
        trust = min(lengths)
        step = self._step(
            target * self.inverse - trust * guess.dual @ guess.slack @ self.inverse,
            (target - trust * guess.signs * guess.y) * self.reciprocals,
        )
        return point.moved(step, *self._lengths(step, 0.9 + 0.09 * trust))

    def _step(self, dual: Floats, signs: Floats) -> _Point:
        """Return the step whose duals would become `dual` and `signs` if y stood still."""
        lmi, point = self.lmi, self.point
        traces = np.einsum("ti,ti->t", lmi.first @ _symmetric(dual), lmi.second)
        residual = signs - lmi.cost - lmi.weights.T @ traces
        y = self.scale * np.linalg.solve(self.matrix, self.scale * residual)
        slack = -_form(lmi, lmi.weights @ y)
        dual = _symmetric(dual - point.dual @ slack @ self.inverse) - point.dual
        return _Point(y, slack, dual, signs - point.signs * (1 + self.reciprocals * y))

    def _lengths(self, step: _Point, share: float) -> tuple[float, float]:
        """Return how far the primal and the dual may go: `share` of the way to the boundary."""
        held = self.lmi.nonnegative
        ratios = step.y[held] / self.point.y[held], step.signs[held] / self.point.signs[held]
        primal, dual = (
            -ratio.min(initial=np.linalg.eigvalsh(root @ change @ root.T)[0])
            for root, change, ratio in zip(self.roots, (step.slack, step.dual), ratios, strict=True)
        )
        return share / max(primal, share), share / max(dual, share)


def _symmetric(matrix: Floats) -> Floats:
    return 0.5 * (matrix + matrix.T)


def _form(lmi: LMI, weights: Floats) -> Floats:
    return _symmetric(lmi.first.T @ (weights[:, None] * lmi.second))


def _pairings(lmi: LMI, left: Floats, right: Floats) -> Floats:
    """Return trace(A[s] @ left @ A[t] @ right) for the symmetric matrices A of all terms s, t."""
    a, b = lmi.first, lmi.second
    a_left, a_right = a @ left, a @ right
    mixed = (a_left @ b.T) * (b @ a_right.T)
    straight = (a_left @ a.T) * (b @ right @ b.T) + (b @ left @ b.T) * (a_right @ a.T)
    return 0.25 * (mixed + mixed.T + straight)
