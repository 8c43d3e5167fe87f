"""What a proof claims, and the queries whose proofs add up to that.

A `Claim` is a list of conditions, and each condition becomes *obligations*, which are queries.
Positivity and decrease have a violation of zero at x*, where no bound on a box can decide them. So
a small box about x* is proved by other means, and up to 2 n boxes cover the rest:

- A piecewise linear condition is positively homogeneous in the small box. It is decided on
  directions, where a valid V has a margin. That obligation is its *cone*.
- Any other condition gets a `Neighbourhood` from `analyses.local`.

Without a region the whole problem must be homogeneous, and the small box stands for every state.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from lyapcert.analyses.local.neighbourhood import Neighbourhood
from lyapcert.analyses.system.centring import Centred
from lyapcert.core.arrays import Floats
from lyapcert.core.builder import Builder, affine_graph, compose
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.core.query import Query, Witness
from lyapcert.core.rational import box_within, rationals
from lyapcert.core.sets import Box, Directions, Polytope
from lyapcert.core.units import Smooth
from lyapcert.encoders.conditions.lyapunov import (
    Condition,
    Name,
    decrease,
    decrease_by_secants,
    distance,
    positivity,
)
from lyapcert.encoders.conditions.sublevel import confined, outflows, walls
from lyapcert.encoders.dynamics import Flow
from lyapcert.encoders.transforms.localise import localise

type Neighbourhoods = Mapping[tuple[Name, int | None], Neighbourhood]
"""By the name and the mode of their conditions."""

_SMALL_STEP = 0.2
"""The secant form pays where x' - x is under this share of x - x*."""


class NeedsRegion(InputError):
    """The problem has no region, and is not positively homogeneous about x*."""


@dataclass(frozen=True, eq=False)
class Claim:
    """A theorem about S, the states of `box` at which the V of `loop` is at most `level`.

    No trajectory leaves S, S meets no set of `avoid` and holds `initial`, and on S:

    - V >= eps1 |x - x*|_1^degree, unless `eps1` is None or V is under the loop's `handover`;
    - V(x') <= max(floor, (1 - eps2) V(x)) in discrete time;
    - dV <= -eps2 V wherever V >= floor, in continuous time.

    So every trajectory ends under `floor`, whether a disturbance or rounding keeps it from x*.

    Attributes:
        loop: The flows and V. It is `stored` if it is smooth or uncertain, and else recentred.
        box: None stands for every state.
        throughout: The inequalities hold on all of `box`, and not only on S.
        radius: Without a disturbance, trajectories end within this 1-norm distance of x*.
        neighbourhoods: The proofs next to x* of the conditions that are not piecewise linear.
    """

    loop: Centred
    eps1: float | None
    eps2: float
    box: Box | None
    level: float = math.inf
    throughout: bool = False
    floor: float = 0.0
    radius: float = 0.0
    avoid: tuple[Polytope, ...] = ()
    initial: Box | None = None
    neighbourhoods: Neighbourhoods = field(default_factory=dict)

    @property
    def degree(self) -> int:
        return self.loop.degree

    def obligations(self) -> list[Obligation]:
        """Return the queries that prove it, together with its `neighbourhoods`."""
        loop, box, near = self.loop, self.box, self.neighbourhoods
        inequalities = [] if self.eps1 is None else positivity_conditions(loop, box, self.eps1)
        inequalities += decrease_conditions(loop, box, self.eps2, loop.disturbed * self.floor)
        level = math.inf if self.throughout else self.level
        found = [o for c in inequalities for o in cover(loop, c, level, near)]
        if box is not None and 0 < self.level < math.inf:
            exits = exit_conditions(loop, box, self.avoid)
            found += [o for c in exits for o in cover(loop, c, self.level)]
        if self.initial is not None:
            found += cover(loop, initial_condition(loop, self.initial, self.level))
        return found


def stated_eps(problem: Problem) -> dict[Name, float | None]:
    """Return the eps that the problem states for each condition."""
    return {"positivity": problem.eps1, "decrease": problem.eps2}


def positivity_conditions(loop: Centred, box: Box | None, eps1: float | None) -> list[Condition]:
    """Return V(x) >= eps1 |x - x*|_1^degree or, if `eps1` is None, V(x) > 0 away from x*."""
    x, degree = loop.problem.equilibrium, loop.degree
    statement = f"Positivity, V(x) >= eps1 |x - x*|_1{'^2' if degree == 2 else ''},"
    graph = positivity(loop.lyapunov, x, eps1 or 0.0, degree)
    condition = Condition("positivity", statement, graph, box, degree=degree)
    if loop.handover:
        graph = confined(graph, loop.lyapunov, above=loop.handover)
        condition = replace(condition, graph=graph, degree=0)
    return [replace(condition, eps=eps1, scale=distance(x, degree), strict=eps1 is None)]


def decrease_conditions(
    loop: Centred, box: Box | None, eps2: float | None, floor: float = 0.0
) -> list[Condition]:
    """Return, for each mode, dV(x) <= -eps2 V(x) or, if `eps2` is None, dV(x) < 0 away from x*.

    With a `floor` they concern only the steps that end above it, which leaves x* out.
    """
    problem, lyapunov, conditions = loop.problem, loop.lyapunov, []
    for flow in loop.flows:
        whose = f" of mode {flow.mode}" if len(problem.modes) > 1 else ""
        graph, secant = decrease(lyapunov, flow, problem.discrete, eps2 or 0.0), None
        if problem.discrete and _takes_small_steps(loop, flow, box):
            secant = decrease_by_secants(lyapunov, flow, eps2 or 0.0)
        if floor:
            height = landing(loop, flow)
            graph = confined(graph, height, above=floor)
            secant = secant and confined(secant, height, above=floor)
        conditions.append(
            Condition(
                "decrease",
                f"The decrease condition{whose}, dV(x) <= -eps2 V(x),",
                graph,
                box,
                flow.uncertainty,
                flow.mode,
                degree=0 if floor else loop.degree,
                eps=eps2,
                scale=lyapunov,
                strict=eps2 is None,
                secant=secant,
            )
        )
    return conditions


def landing(loop: Centred, flow: Flow) -> Graph:
    """Return the V that a floor is compared with: at x' in discrete time, and else at x."""
    if loop.problem.discrete:
        return compose(flow.field, loop.lyapunov)
    return compose(affine_graph(np.eye(loop.problem.states, flow.field.inputs)), loop.lyapunov)


def definedness_conditions(loop: Centred, box: Box | None) -> list[Condition]:
    """Return conditions that hold wherever the fields have a value, for those that may have none.

    Elsewhere the decrease reads them, but under a floor, or in a state that V ignores, it need not.
    """
    conditions = []
    for flow in loop.flows:
        units = (stage.unit for stage in flow.field.stages)
        if any(isinstance(unit, Smooth) and unit.function.partial for unit in units):
            builder = Builder(flow.field.inputs)
            field = builder.call(flow.field, builder.input)
            guard = builder.call(flow.guard, builder.input[: flow.guard.inputs])
            graph = builder.finish(builder.affine(field, np.zeros((1, len(field))), -1.0), guard)
            statement = "Whether the dynamics have a value"
            conditions.append(Condition("decrease", statement, graph, box, flow.uncertainty))
    return conditions


def _takes_small_steps(loop: Centred, flow: Flow, box: Box | None) -> bool:
    """Whether x' is close to x, in a problem where bounds on V(x') and V(x) apart then lose much.

    They lose nothing on a quadratic V, and little on a piecewise linear problem in the plane.
    """
    problem, units = loop.problem, (stage.unit for stage in loop.lyapunov.stages)
    curved = any(isinstance(unit, Smooth) and unit.function.name != "square" for unit in units)
    if not (curved or loop.lyapunov.kinks) or (problem.states < 3 and not loop.stored):
        return False
    unit = np.ones(problem.states) if box is None else 0.5 * (box.upper - box.lower)
    offsets = np.random.default_rng(0).uniform(-unit, unit, (16, problem.states))
    states = problem.equilibrium + offsets
    with np.errstate(all="ignore"):
        steps = flow.at(flow.uncertainty.centre).field(states) - states
        return bool(np.abs(steps / unit).sum() < _SMALL_STEP * np.abs(offsets / unit).sum())


def exit_conditions(loop: Centred, box: Box, avoid: Iterable[Polytope] = ()) -> list[Condition]:
    """Return the conditions under which a state does not leave `box`, and is in no set of `avoid`.

    In discrete time x' must lie in the box. In continuous time the velocity on each wall must point
    inwards (Nagumo). It may run along the wall only if it is Lipschitz: one piecewise linear mode.
    """
    discrete, conditions = loop.problem.discrete, []
    # It is the stored field that must not leave: on the proof's domain, and on its own if wider.
    flows = [
        replace(f, field=o.stored.field) for f, o in zip(loop.flows, loop.originals, strict=False)
    ]
    flows += [original.stored for original in loop.originals if (original.offsets < 0).any()]
    for flow in flows or loop.flows:
        lipschitz = not flow.field.smooth and not len(flow.guard.outputs) and len(loop.flows) == 1
        subject = f"mode {flow.mode}" if len(loop.problem.modes) > 1 else "the system"
        for wall, (graph, face) in enumerate(
            zip(outflows(flow, box, discrete), walls(box), strict=True)
        ):
            name = loop.problem.state_names[wall // 2]
            limit = f"<= {box.upper[wall // 2]}" if wall % 2 == 0 else f">= {box.lower[wall // 2]}"
            statement = f"Invariance, that {subject} keeps {name} {limit},"
            domain = box if discrete else face
            condition = Condition("invariance", statement, graph, domain, flow.uncertainty)
            strict = not (discrete or lipschitz)
            conditions.append(replace(condition, mode=flow.mode, wall=wall, strict=strict))
    for index, hazard in enumerate(avoid):
        # A state that meets all the other rows must break the first.
        signs = np.append(-1.0, np.ones(len(hazard.q) - 1))
        graph = affine_graph(signs[:, None] * hazard.P, -signs * hazard.q)
        statement = f"Keeping clear of avoid[{index}]"
        conditions.append(Condition("avoid", statement, graph, box, wall=index, strict=True))
    return conditions


def wall_conditions(box: Box) -> list[Condition]:
    """Return conditions that every state on a wall of `box` breaks."""
    broken = affine_graph(np.zeros((1, len(box.lower))), 1.0)
    return [Condition("invariance", "Keeping off the walls", broken, face) for face in walls(box)]


def initial_condition(loop: Centred, initial: Box, level: float) -> Condition:
    """Return the condition that V is at most `level` on `initial`."""
    graph = compose(loop.lyapunov, affine_graph(np.ones((1, 1)), -level))
    return Condition("initial", "Covering `initial`", graph, initial)


@dataclass(frozen=True, eq=False)
class Obligation:
    """One query of the condition with this name, mode and wall.

    A direction d of the query stands for the state `origin + scale * d`, where the violation is
    `scale` times the objective. A point of a box stands for itself.
    """

    condition: Name
    mode: int | None
    wall: int | None
    query: Query
    origin: Floats | None = None
    scale: float = 1.0

    def locate(self, witness: Witness) -> Witness:
        """Return the state and the violation that a witness of the query stands for."""
        if self.origin is None:
            return witness
        scale = Fraction(self.scale) / max(abs(witness.x))
        return Witness(rationals(self.origin) + scale * witness.x, scale * witness.value)


def obligations(loop: Centred, eps1: float | None, eps2: float | None) -> list[Obligation]:
    """Return the obligations of both conditions on the region of a piecewise linear loop."""
    (positive,) = positivity_conditions(loop, loop.problem.region, eps1)
    return cover(loop, positive) + decrease_obligations(loop, eps2)


def decrease_obligations(loop: Centred, eps2: float | None) -> list[Obligation]:
    """Return those of the decrease condition alone."""
    conditions = decrease_conditions(loop, loop.problem.region, eps2)
    return [found for condition in conditions for found in cover(loop, condition)]


def needs_neighbourhood(loop: Centred, condition: Condition) -> bool:
    """Whether `condition` vanishes at x*, and is not positively homogeneous next to it."""
    return condition.degree > 0 and loop.stored and not (condition.mode is None and loop.conic)


def cover(
    loop: Centred,
    condition: Condition,
    level: float = math.inf,
    neighbourhoods: Neighbourhoods | None = None,
    above: float = 0.0,
) -> list[Obligation]:
    """Return the obligations of `condition` at the states with `above` <= V <= `level`.

    A cone is not confined, since V(x*) = 0, and it belongs to the lowest level. The box of a
    neighbourhood is left out.
    """
    cones: list[Obligation] = []
    region = condition.domain
    if not condition.degree:
        boxes = [required_region(loop.problem, region)]
    elif needs_neighbourhood(loop, condition):
        whole = searched_box(loop, region)
        found = (neighbourhoods or {}).get((condition.name, condition.mode))
        boxes = boxes_outside(whole, found.box) if found and found.box else [whole]
        boxes = [] if region is None else boxes
    else:
        cones, boxes = _cone_and_boxes(loop.problem, condition)
    cones, graph, secant = [] if above else cones, condition.graph, condition.secant
    if boxes and (above or level < math.inf):
        graph = confined(graph, loop.lyapunov, level, above)
        secant = secant and confined(secant, loop.lyapunov, level, above)
    queries = (
        Query(graph, b.times(condition.uncertainty), condition.strict, secant) for b in boxes
    )
    return cones + [Obligation(condition.name, condition.mode, condition.wall, q) for q in queries]


def searched_box(loop: Centred, region: Box | None) -> Box:
    """Return `region` or, for a global claim about a homogeneous loop, any box about x*."""
    if region is None and loop.homogeneous:
        return first_box(loop.problem)
    return required_region(loop.problem, region)


def first_box(problem: Problem) -> Box:
    """Return the region or, if there is none, the box about x* that is tried first."""
    size = max(1.0, float(np.abs(problem.equilibrium).max()))
    return problem.region or Box(problem.equilibrium - size, problem.equilibrium + size)


def required_region(problem: Problem, region: Box | None) -> Box:
    """Return `region`, or refuse a problem that has none."""
    if region is None:
        raise NeedsRegion(
            f"{problem.name}: a global claim needs a problem that is positively homogeneous about "
            "the equilibrium, as a linear loop with a quadratic V and no disturbance is. Add a "
            "`region`, such as `region: {lower: -1, upper: 1}`."
        )
    return region


def _cone_and_boxes(problem: Problem, condition: Condition) -> tuple[list[Obligation], list[Box]]:
    """Return the cone of a piecewise linear condition, if it has one, and the boxes beyond it."""
    x, region, secant = problem.equilibrium, condition.domain, condition.secant
    shape = np.ones(len(x)) if region is None else np.maximum(x - region.lower, region.upper - x)
    shape = np.maximum(shape / shape.max(), np.finfo(float).tiny)
    local = localise(condition.graph, x, shape)
    boxes, scale = [], 1.0
    if region is not None:
        # A witness is placed a power of two from x*, well within both the cone and the region.
        clearance = min((x - region.lower).min(), (region.upper - x).min())
        reach = 0.75 * min(local.radius * shape.min(), clearance)
        scale = math.ldexp(0.5, math.frexp(reach)[1])
        if local.radius < math.inf:
            if (hole := box_within(x, Fraction(local.radius) * rationals(shape))) is None:
                raise InputError(
                    f"{problem.name}: a kink lies closer to the equilibrium than float64 can "
                    "resolve there. Shift the coordinates so that the equilibrium is the origin."
                )
            boxes = boxes_outside(region, hole)
    elif local.radius < math.inf:
        subject = "V" if condition.mode is None else f"mode {condition.mode}"
        raise NeedsRegion(
            f"{problem.name}: a global claim needs a problem that is positively homogeneous about "
            f"the equilibrium, but {subject} has a kink or a boundary that misses it, as a bias "
            "or a limit causes. Add a `region`, such as `region: {lower: -1, upper: 1}`."
        )
    if local.cone is None:
        return [], boxes
    cone = Query(
        local.cone, Directions(len(x)), condition.strict, secant and localise(secant, x).cone
    )
    return [Obligation(condition.name, condition.mode, None, cone, x, scale)], boxes


def boxes_outside(region: Box, hole: Box) -> list[Box]:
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
