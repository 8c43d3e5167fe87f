"""Nodes on which every unit keeps one sign: a linear program finds their best multipliers."""

import numpy as np

from lyapcert.adapters.highs import solve_lp
from lyapcert.core.arrays import Bools, Floats
from lyapcert.core.budget import Budget
from lyapcert.core.rounding import FLOOR
from lyapcert.core.sets import Box
from lyapcert.encoders.milp.program import Status
from lyapcert.encoders.relaxation import Layers, hidden_spans
from lyapcert.engines.bounds.alpha_crown import Choice, estimate
from lyapcert.engines.bounds.crown import dual_bound, selector
from lyapcert.engines.pwl.branching.nodes import Nodes


def settle(
    layers: Layers, conditions: Floats, leaf: Nodes, budget: Budget
) -> tuple[bool, Floats | None]:
    """Return whether no state of `leaf` meets all `conditions`, and its most promising state.

    The solver only proposes multipliers. An empty leaf is proved so by a bound below zero on the
    objective 0.
    """
    layers, sides, box = leaf.restrict(layers), leaf.sides[0], layers[0].z
    walls = [
        _forms(layers[: index + 1], _signed_picks(sides[span]))
        for index, span in hidden_spans(layers).items()
    ]
    forms, split = np.vstack([*walls, _forms(layers, conditions)]), np.flatnonzero(sides)
    is_goal = np.arange(len(forms)) >= len(split)
    status, x, duals = _widest_margin(forms, is_goal, box, budget)
    if status == Status.INFEASIBLE:
        conditions = conditions[:0]
        _, _, duals = _widest_margin(forms[~is_goal], np.ones(len(split), bool), box, budget)
    if duals is None:
        return False, x
    push = np.zeros_like(leaf.sides)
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


def _widest_margin(
    forms: Floats, soft: Bools, box: Box, budget: Budget
) -> tuple[Status, Floats | None, Floats | None]:
    """Maximise t where the `soft` forms are at least t and the others at least 0.

    The solver's tolerances are absolute, so it sees the unit box and forms of size 1. The state and
    the duals come back in the original units.
    """
    radius = box.radius
    slopes, values = forms[:, :-1] * radius, forms[:, :-1] @ box.centre + forms[:, -1]
    sizes = np.abs(slopes).sum(1) + np.abs(values) + FLOOR
    matrix = np.column_stack([-slopes / sizes[:, None], soft])
    limits = np.append(np.ones(len(radius)), np.inf)
    found = solve_lp(
        np.isinf(limits), matrix, values / sizes, lower=-limits, upper=limits, budget=budget
    )
    if found.x is None or found.duals is None:
        return found.status, None, None
    x = box.centre + radius * found.x[:-1]
    return found.status, x.clip(box.lower, box.upper), found.duals.clip(0) / sizes
