"""The best weights of a V that is linear in them: a linear program for each rate."""

import math

import numpy as np
from scipy.sparse import csr_array

from lyapcert.adapters.highs import solve_lp
from lyapcert.analyses.synthesis.system import Goal
from lyapcert.core.arrays import Floats, Matrix
from lyapcert.core.budget import Budget
from lyapcert.encoders.milp.program import Status

_HEAVIEST = 1e6
_ROUGHLY = 0.3


def best_weights(
    change: Matrix, value: Matrix, goal: Goal, budget: Budget, guess: float = -math.inf
) -> tuple[Floats, float]:
    """Return weights w >= 1 and the greatest rate found with change @ w <= -rate * value @ w.

    Each row is a state, with dV = change @ w and V = value @ w. Of the weights that reach a rate,
    the lightest are taken, which keeps V tame where the conditions leave it free. Rates are
    bisected, from the goal and the `guess`, on a scale that is logarithmic on both sides of zero.
    """
    change, value = csr_array(change), csr_array(value)
    weights = np.ones(value.shape[1])
    unit = goal.needed or goal.enough / 64
    rates = _rate(change, value, weights), goal.needed, goal.enough, guess
    low, needed, high, hint = (math.asinh(rate / unit) for rate in rates)
    probe = high
    while high - low > (goal.precision if high > needed else _ROUGHLY) and not budget.expired:
        target = unit * math.sinh(probe)
        rows = (change + target * value) / max(unit, abs(target))
        solution = solve_lp(-1.0, rows, 0.0, lower=1.0, upper=_HEAVIEST, budget=budget)
        if solution.status == Status.OPTIMAL and solution.x is not None:
            weights, low = solution.x, probe
        else:
            high = probe
        probe = hint if low < hint < high else (low + high) / 2
    return weights, _rate(change, value, weights)


def _rate(change: csr_array, value: csr_array, weights: Floats) -> float:
    return float(-((change @ weights) / (value @ weights)).max())
