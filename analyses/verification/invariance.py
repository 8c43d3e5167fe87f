"""How high a sublevel set of V can be, if it is to lie in the region and keep its states."""

import math
from fractions import Fraction

from lyapcert.analyses.system.centring import Centred
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.intervals import output_range
from lyapcert.core.query import Query
from lyapcert.core.rational import round_down
from lyapcert.core.rounding import upward
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.sublevel import depth, leaving, walls
from lyapcert.encoders.dynamics import Flow
from lyapcert.engines import search

_SHRINKINGS = 400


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


def sure_level(centred: Centred, box: Box, eps1: float) -> float:
    """Return a cruder `exit_level` that needs no search, given V >= eps1 |x - x*|_1 on `box`.

    The states under it lie in a ball that intervals show to stay clear of the walls.
    """
    x = centred.problem.equilibrium
    radius = float(min((x - box.lower).min(), (box.upper - x).min()))
    for _ in range(_SHRINKINGS):
        radius *= 0.75
        ball = ball_around(x, radius)
        acting = [flow for flow in jumps(centred) if flow.may_act_in(ball)]
        reached = [ball, *(output_range(flow.field, ball) for flow in acting)]
        if all(((box.lower < r.lower) & (r.upper < box.upper)).all() for r in reached):
            return round_down(Fraction(eps1) * Fraction(radius))
    return 0.0


def ball_around(x: Floats, radius: float) -> Box:
    """Return a box that holds every state within `radius` of `x`."""
    return Box(-upward(radius - x), upward(x + radius))
