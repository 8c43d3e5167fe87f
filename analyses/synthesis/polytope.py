"""Maxima of linear forms, closed under the modes.

V = max(rows @ y) shrinks by a factor under a map if every row, composed with the map, stays below
that factor times V on the map's cone. One linear program tests that, and where it fails the image
becomes a new row. In continuous time the maps are Euler steps: V is convex, so a decrease over a
step implies one for every gradient. Unlike a 1-norm, V need not be even.
"""

from collections import deque
from collections.abc import Iterator

import numpy as np

from lyapcert.adapters.highs import solve_lp
from lyapcert.analyses.synthesis.candidates import Candidate, ConicSystem, RateGoal
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph

_MOST_FAILURES = 2
_MOST_PROGRAMS = 2000
_LONGEST_ROW = 1e3


def polytope_norms(system: ConicSystem, goal: RateGoal, budget: Budget) -> Iterator[Candidate]:
    """Yield a candidate for each rate, in a bisection of the goal, at which the rows close."""
    fastest = np.abs(np.linalg.eigvals(system.matrices)).max() or system.pace
    steps = [1.0] if system.discrete else np.array([1.0, 0.3]) / fastest
    low = goal.needed
    for step in steps:
        high, failures = min(goal.enough, 0.9 / step), 0
        while failures < _MOST_FAILURES and high - low > max(goal.precision, 0.03) * high:
            aim = low + (high - low) * (0.25 if failures or low == goal.needed else 0.7)
            rate = (low + aim) / 2
            rows = _closure(system, step, rate, aim, budget)
            if rows is None:
                high, failures = aim, failures + 1
            else:
                yield Candidate(maximum_network(rows), system.basis, rate)
                low = rate


def _closure(
    system: ConicSystem, step: float, rate: float, aim: float, budget: Budget
) -> Floats | None:
    """Return rows that decay at `rate`, or None if they keep growing.

    New rows are made for the faster rate `aim`, and that slack is what ends the process.
    """
    identity = np.eye(system.states)
    maps = identity + step * system.generators
    rows = np.vstack([identity, -identity])
    waiting = deque(rows)
    tidy_at, programs = 4 * len(rows), 0
    while waiting:
        row = waiting.popleft()
        if not (rows == row).all(1).any():
            continue
        for cone, image in zip(system.cones, row @ maps, strict=True):
            height, reduced = _support(image, rows, cone.P, budget)
            if height > 1 - step * rate:
                rows = np.vstack([rows, reduced / (1 - step * aim)])
                waiting.append(rows[-1])
        programs += len(maps)
        if len(rows) >= tidy_at:
            programs += len(rows)
            rows = _essential(rows, budget)
            tidy_at = len(rows) * 3 // 2 + 8
        budget.progress(f"closing a polytope at rate {rate:.4g}: {len(rows)} faces")
        if programs > _MOST_PROGRAMS or np.abs(rows).max() > _LONGEST_ROW or budget.expired:
            return None
    return _essential(rows, budget)


def _support(form: Floats, rows: Floats, guard: Floats, budget: Budget) -> tuple[float, Floats]:
    """Return the largest value of `form` on the cone where V <= 1, and a form that shows it.

    That form is no less than `form` on the cone, and nowhere above that value times V.
    """
    limits = np.append(np.ones(len(rows)), np.zeros(len(guard)))
    solution = solve_lp(form, np.vstack([rows, guard]), limits, budget=budget)
    if solution.duals is None:
        return np.inf, form
    return solution.value, form - solution.duals[len(rows) :] @ guard


def _essential(rows: Floats, budget: Budget) -> Floats:
    """Drop the rows that are nowhere the only largest."""
    kept = np.ones(len(rows), bool)
    for index, row in enumerate(rows):
        kept[index] = False
        kept[index] = _support(row, rows[kept], rows[:0], budget)[0] > 1 + 1e-9
    return rows[kept]


def maximum_network(rows: Floats) -> Graph:
    """Return max(rows @ y) as a tournament in which neighbouring rows meet first."""
    builder = Builder(rows.shape[1])
    signals, forms = builder.input, _ordered(rows)
    while len(forms) > 1:
        paired = len(forms) // 2
        first, second = forms[: 2 * paired : 2], forms[1::2]
        # max(a, b) = a + relu(b - a)
        leads = builder.affine(signals, second - first, left=0.0)
        signals = np.append(builder.affine(signals, forms[::2]), leads)
        remaining = len(signals) - paired
        forms = np.hstack([np.eye(remaining), np.eye(remaining, paired)])
    return builder.finish(builder.affine(signals, forms))


def _ordered(rows: Floats) -> Floats:
    """Sort the rows by halving them along their widest direction, again and again."""
    if len(rows) <= 2:
        return rows
    widest = np.linalg.svd(rows - rows.mean(0), full_matrices=False)[2][0]
    half = 1 << (len(rows) - 1).bit_length() - 1
    order = np.argsort(rows @ widest)
    return np.vstack([_ordered(rows[order[:half]]), _ordered(rows[order[half:]])])
