"""The queries whose proofs add up to the Lyapunov conditions.

Next to x* every condition is positively homogeneous, so it is decided on directions, where a valid
V has a margin. With a region, boxes cover the rest, which keeps a margin because it leaves x* out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import Literal

import numpy as np

from lyapcert.analyses.system.centring import Centred
from lyapcert.core.arrays import Floats
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.core.query import Query, Witness
from lyapcert.core.rational import rationals, round_down, round_up
from lyapcert.core.sets import Box, Directions
from lyapcert.encoders.conditions.lyapunov import decrease, decrease_by_secants, positivity
from lyapcert.encoders.conditions.sublevel import confined, depth, overshoots, walls
from lyapcert.encoders.dynamics import Flow
from lyapcert.encoders.transforms.localise import localise

type Condition = Literal["positivity", "decrease"]
type Requirement = Condition | Literal["invariance"]

_SMALL_STEP = 0.2


class NeedsRegion(InputError):
    """The problem has no region, and is not positively homogeneous about x*."""


@dataclass(frozen=True, eq=False)
class Obligation:
    """One query of a condition.

    A point p of the query stands for the state `origin + scale * p`, where the violation is `scale`
    times the objective. For a box, origin is 0 and scale is 1.
    """

    condition: Requirement
    mode: int | None
    query: Query
    origin: Floats
    scale: float = 1.0

    def locate(self, witness: Witness) -> Witness:
        """Return the state and the violation that a witness of the query stands for."""
        scale = Fraction(self.scale)
        if isinstance(self.query.domain, Directions):
            scale /= max(abs(witness.x))
        return Witness(rationals(self.origin) + scale * witness.x, scale * witness.value)


def obligations(centred: Centred, eps1: float | None, eps2: float | None) -> list[Obligation]:
    """Return the obligations of both conditions. An eps of None asks for a strict inequality."""
    return positivity_obligations(centred, eps1) + decrease_obligations(centred, eps2)


def positivity_obligations(centred: Centred, eps1: float | None) -> list[Obligation]:
    """Return the obligations of V(x) >= eps1 |x - x*|_1, or of V(x) > 0 away from x*."""
    graph = positivity(centred.lyapunov, centred.problem.equilibrium, eps1 or 0.0)
    return _cover(centred.problem, graph, "positivity", None, eps1 is None)


def decrease_obligations(centred: Centred, eps2: float | None) -> list[Obligation]:
    """Return the obligations of dV(x) <= -eps2 V(x), or of dV(x) < 0 away from x*."""
    problem, found = centred.problem, []
    for flow in centred.flows:
        graph = decrease(centred.lyapunov, flow, problem.discrete, eps2 or 0.0)
        secant = None
        if problem.discrete and _takes_small_steps(problem, flow):
            secant = decrease_by_secants(centred.lyapunov, flow, eps2 or 0.0)
        found += _cover(problem, graph, "decrease", flow.mode, eps2 is None, secant)
    return found


def invariance_obligations(
    lyapunov: Graph, jumps: Sequence[Flow], box: Box, level: float
) -> list[Obligation]:
    """Return the obligations that V > level on the walls, and that none of `jumps` leaves `box`.

    The latter concern only the states with V <= level. Continuous flows make no jumps.
    """
    origin, gap = np.zeros(lyapunov.inputs), depth(lyapunov, level)
    queries: list[tuple[int | None, Query]] = [(None, Query(gap, w, True)) for w in walls(box)]
    for flow in jumps:
        graphs = (confined(graph, lyapunov, level) for graph in overshoots(flow, box))
        queries += [(flow.mode, Query(graph, box)) for graph in graphs]
    return [Obligation("invariance", mode, query, origin) for mode, query in queries]


def below(
    found: list[Obligation], lyapunov: Graph, level: float, above: float = 0.0
) -> list[Obligation]:
    """Confine obligations to the states with V <= level. Cones stay whole, since V(x*) = 0.

    Level 0 stands for the states next to x*, so only the cones remain. The states under the level
    `above`, if it is set, are left out.
    """
    if level == 0:
        return [o for o in found if isinstance(o.query.domain, Directions)]
    if level == math.inf:
        return found
    shorten = cache(lambda graph: graph and confined(graph, lyapunov, level, above))

    def lower(query: Query) -> Query:
        if isinstance(query.domain, Directions):
            return query
        return replace(query, graph=shorten(query.graph), secant=shorten(query.secant))

    return [replace(obligation, query=lower(obligation.query)) for obligation in found]


def _takes_small_steps(problem: Problem, flow: Flow) -> bool:
    """Whether x' is close to x, in a problem that is large enough for that to matter."""
    if problem.states < 3:
        return False
    rng, region = np.random.default_rng(0), problem.region
    unit = np.ones(problem.states) if region is None else 0.5 * (region.upper - region.lower)
    offsets = rng.uniform(-unit, unit, (16, problem.states))
    with np.errstate(all="ignore"):
        steps = flow.field(problem.equilibrium + offsets) - problem.equilibrium - offsets
        return bool(np.abs(steps / unit).sum() < _SMALL_STEP * np.abs(offsets / unit).sum())


def _cover(
    problem: Problem,
    graph: Graph,
    condition: Condition,
    mode: int | None,
    strict: bool,
    secant: Graph | None = None,
) -> list[Obligation]:
    x, region = problem.equilibrium, problem.region
    shape = np.ones(len(x)) if region is None else np.maximum(x - region.lower, region.upper - x)
    shape = np.maximum(shape / shape.max(), np.finfo(float).tiny)
    local = localise(graph, x, shape)
    boxes, scale = [], 1.0
    if region is not None:
        clearance = min((x - region.lower).min(), (region.upper - x).min())
        reach = 0.75 * min(local.radius * shape.min(), clearance)
        scale = math.ldexp(0.5, math.frexp(reach)[1])
        if local.radius < math.inf:
            boxes = _around(region, _hole(problem, local.radius, shape))
    elif local.radius < math.inf:
        subject = "V" if mode is None else f"mode {mode}"
        raise NeedsRegion(
            f"{problem.name}: a global claim needs a problem that is positively homogeneous about "
            f"the equilibrium, but {subject} has a kink or a boundary that misses it, as a bias "
            "or a limit causes. Add a `region`, such as `region: {lower: -1, upper: 1}`."
        )
    found = []
    if local.cone is not None:
        cone = Query(local.cone, Directions(len(x)), strict, secant and localise(secant, x).cone)
        found.append(Obligation(condition, mode, cone, x, scale))
    origin = np.zeros(len(x))
    queries = (Query(graph, box, strict, secant) for box in boxes)
    return found + [Obligation(condition, mode, query, origin) for query in queries]


def _hole(problem: Problem, radius: float, shape: Floats) -> Box:
    """Return a box with x* in its interior that lies within `radius * shape` of it."""
    x, reach = problem.equilibrium, Fraction(radius) * rationals(shape)
    lower = np.array([round_up(value) for value in rationals(x) - reach])
    upper = np.array([round_down(value) for value in rationals(x) + reach])
    if not ((lower < x) & (x < upper)).all():
        raise InputError(
            f"{problem.name}: a kink lies closer to the equilibrium than float64 can resolve "
            "there. Shift the coordinates so that the equilibrium is the origin."
        )
    return Box(lower, upper)


def _around(region: Box, hole: Box) -> list[Box]:
    """Return up to 2 n boxes that cover the region outside `hole`."""
    lower, upper, boxes = region.lower.copy(), region.upper.copy(), []
    for axis in range(len(lower)):
        if lower[axis] < hole.lower[axis]:
            boxes.append(Box(lower.copy(), upper.copy()))
            boxes[-1].upper[axis] = lower[axis] = hole.lower[axis]
        if upper[axis] > hole.upper[axis]:
            boxes.append(Box(lower.copy(), upper.copy()))
            boxes[-1].lower[axis] = upper[axis] = hole.upper[axis]
    return boxes
