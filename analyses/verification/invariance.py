"""How high a sublevel set of V can be, if it is to lie in the region and keep its states."""

import math

from lyapcert.analyses.system.centring import Centred
from lyapcert.core.budget import Budget
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.encoders.dynamics import Flow
from lyapcert.encoders.lyapunov.sublevel import depth, leaving, walls
from lyapcert.engines import search


def jumps(centred: Centred) -> tuple[Flow, ...]:
    """Return the flows that may jump over a wall: the recentred ones, and the stored ones too."""
    if not centred.problem.discrete:
        return ()
    return centred.flows + tuple(flow.stored for flow in centred.originals if flow.residual)


def exit_level(centred: Centred, box: Box, budget: Budget, tolerance: float) -> float:
    """Return a level below V at every state that is on a wall of `box` or jumps to or past one.

    It is proved, and within a relative `tolerance` of the highest unless the budget ran out.
    """
    graph = depth(centred.lyapunov, 0.0)
    found = search.maximize([Query(graph, wall) for wall in walls(box)], budget, 0.0, tolerance)
    queries = [Query(leaving(flow, box, centred.lyapunov), box) for flow in jumps(centred)]
    bound = search.maximize(queries, budget, 0.0, tolerance, floor=found.lower).upper
    return math.nextafter(-max(bound, found.upper), -math.inf)
