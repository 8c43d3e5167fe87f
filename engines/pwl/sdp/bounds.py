"""Bounds by DeepSDP: solved by Clarabel or SCS, then proved from its multipliers."""

import numpy as np

from lyapcert.adapters.sdp import solve_lmi
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph, piecewise_linear
from lyapcert.core.sets import Box, Polytope
from lyapcert.encoders.relaxation import count_unstable
from lyapcert.encoders.sdp.deepsdp import abstraction
from lyapcert.engines.bounds.crown import condensed, crown
from lyapcert.engines.bounds.propagation import relax

LARGEST_ORDER = 256
"""A program of order n stores about n**3 numbers, and each step takes an eigendecomposition."""


@np.errstate(all="ignore")
def sdp_bounds(
    graph: Graph, box: Box, directions: Floats, budget: Budget, within: Polytope | None = None
) -> Floats:
    """Bound `directions @ graph(x)` from above, over the states of `box` that lie `within`.

    Units that are stable on the box are multiplied out first. No bound is looser than CROWN's on
    the box, which is also what a direction gets if the solver fails or the budget ends.
    """
    remedy = "Use the method 'search', which takes smooth units."
    layers = relax(piecewise_linear(graph, "The method 'sdp'", remedy), box, budget).layers
    upper = crown(layers, directions, budget)
    _refuse_large(1 + box.dimension + count_unstable(layers))
    layers = condensed(layers, budget)
    if budget.expired or not np.isfinite(upper).all():
        return upper
    constraints = abstraction(layers, within)
    for index, direction in enumerate(directions):
        budget.progress(f"semidefinite program {index + 1} of {len(directions)}")
        y = solve_lmi(constraints.lmi(direction), budget)
        if y is not None:
            upper[index] = min(upper[index], constraints.bound(direction, y))
    return upper


def _refuse_large(order: int) -> None:
    if order > LARGEST_ORDER:
        raise InputError(
            f"The inputs and unstable units make a semidefinite program of order {order}, and the"
            f" limit is {LARGEST_ORDER}. Use a smaller box, or another method."
        )
