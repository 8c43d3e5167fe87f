"""Nodes on which every unit keeps one sign: a linear program finds their best multipliers."""

import numpy as np

from lyapcert.adapters.highs import solve_lp
from lyapcert.core.arrays import Bools, Floats
from lyapcert.core.budget import Budget
from lyapcert.core.sets import Box
from lyapcert.encoders.milp.program import Solution, Status
from lyapcert.encoders.relaxation import Layers, hidden_spans
from lyapcert.engines.branching.nodes import Nodes
from lyapcert.engines.crown.descent import Choice, estimate
from lyapcert.engines.crown.dual import dual_bound
from lyapcert.engines.crown.propagation import selector


def settle(
    layers: Layers, conditions: Floats, leaf: Nodes, budget: Budget
) -> tuple[bool, Floats | None]:
    """Return whether some condition is proved negative all over `leaf`, and else its best state.

    The solver only proposes multipliers. An empty leaf is proved so by a bound below zero on the
    objective 0.
    """
    layers, sides = leaf.restrict(layers), leaf.sides[0]
    walls = [
        _forms(layers[: index + 1], _signed_picks(sides[span]))
        for index, span in hidden_spans(layers).items()
    ]
    forms, split = np.vstack([*walls, _forms(layers, conditions)]), np.flatnonzero(sides)
    is_goal = np.arange(len(forms)) >= len(split)
    solution = _widest_margin(forms, is_goal, layers[0].z, budget)
    x = None if solution.x is None else solution.x[:-1].clip(layers[0].z.lower, layers[0].z.upper)
    if solution.status == Status.INFEASIBLE:
        conditions = conditions[:0]
        solution = _widest_margin(forms[~is_goal], ~is_goal[~is_goal], layers[0].z, budget)
    if solution.duals is None:
        return False, x
    duals, push = solution.duals.clip(0), np.zeros_like(leaf.sides)
    push[0, split] = sides[split] * duals[: len(split)]
    objective = duals[len(split) :] @ conditions
    choice = Choice(leaf.choice.mix, push, np.zeros((1, 1)))
    return bool(estimate(layers, objective[None, None], choice).upper[0] < 0), x


def _signed_picks(sides: Floats) -> Floats:
    units = np.flatnonzero(sides)
    return sides[units, None] * selector(units, len(sides)).toarray()


def _forms(layers: Layers, objective: Floats) -> Floats:
    """Return `objective` times the last z as affine functions of x, with the constant last."""
    dual = dual_bound(layers, objective, lambda index, a: a * layers[index].chord)
    return np.column_stack([dual.coefficients[0], dual.constant])


def _widest_margin(forms: Floats, soft: Bools, box: Box, budget: Budget) -> Solution:
    """Maximise t where the `soft` forms are at least t and the others at least 0."""
    matrix = np.column_stack([-forms[:, :-1], soft])
    lower, upper = np.append(box.lower, -np.inf), np.append(box.upper, np.inf)
    margin = np.arange(len(lower)) == len(box.lower)
    return solve_lp(margin, matrix, forms[:, -1], lower=lower, upper=upper, budget=budget)
