"""The closed loop as graphs: one for each mode, with the controller and its limits inside."""

from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.balls import Undefined
from lyapcert.core.builder import Builder, affine_graph
from lyapcert.core.errors import InputError
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import output_range
from lyapcert.core.problem import Controller, Problem, with_last_inputs
from lyapcert.core.sets import NO_AXES, Box


@dataclass(frozen=True, eq=False)
class Flow:
    """Wherever every output of `guard(x)` is <= 0, x' may be `field(x, w)`.

    w is any point of `uncertainty`. A problem without ranges or a disturbance has no w.
    """

    mode: int
    field: Graph
    guard: Graph
    uncertainty: Box = NO_AXES

    def may_act_in(self, box: Box) -> bool:
        """False only if intervals show that no state of `box` meets the guard."""
        return bool((output_range(self.guard, box).lower <= 0).all())

    def at(self, w: Floats) -> Flow:
        """Return the flow with w fixed."""
        return Flow(self.mode, with_last_inputs(self.field, w), self.guard)


def uncertainty(problem: Problem) -> Box:
    """Return the box of w: the ranged parameters, then the disturbance of each disturbed state."""
    if (pushes := problem.disturbance) is None:
        return problem.ranges
    axes = disturbed_states(problem)
    return problem.ranges.times(Box(pushes.lower[axes], pushes.upper[axes]))


def with_names(error: Undefined, problem: Problem) -> Undefined:
    """Return an error of the search, which cannot tell x from w, with the entries of w named."""
    pushes = [f"disturbance of {problem.state_names[axis]}" for axis in disturbed_states(problem)]
    names = [*problem.range_names, *pushes][: len(error.x) - problem.states]
    return Undefined(error.unit, error.x, names)


def disturbed_states(problem: Problem) -> Ints:
    """Return the states whose disturbance is not always zero."""
    pushes = problem.disturbance or NO_AXES
    return np.flatnonzero((pushes.lower != 0) | (pushes.upper != 0))


def closed_loop(problem: Problem) -> tuple[Flow, ...]:
    """Return the flows of `problem`. `dynamics` is one flow, whose guard has no rows."""
    if problem.controls and problem.controller is None:
        raise InputError(f"{problem.name}: the controller has only limits, so the loop is open.")
    return _flows(problem, problem.controller)


def open_loop(problem: Problem) -> tuple[Flow, ...]:
    """Return the flows of the plant alone. Their fields read (x, u, w), and do not limit u."""
    return _flows(problem, None)


def _flows(problem: Problem, controller: Controller | None) -> tuple[Flow, ...]:
    box, axes = uncertainty(problem), disturbed_states(problem)
    sizes = [problem.states, 0 if controller else problem.controls, len(problem.range_names)]
    flows = []
    for index, (plant, domain) in enumerate(problem.plants):
        builder = Builder(sum(sizes) + len(axes))
        x, u, parameters, pushes = np.split(builder.input, np.cumsum(sizes))
        if controller is not None:
            u = _control(builder, controller, x)
        field = builder.call(plant, np.concatenate([x, u, parameters]))
        if len(axes):
            field[axes] = builder.combine((1.0, field[axes]), (1.0, pushes))
        flows.append(Flow(index, builder.finish(field), affine_graph(domain.P, -domain.q), box))
    return tuple(flows)


def control_law(controller: Controller) -> Graph:
    """Return the graph from x to u, limits included."""
    builder = Builder(controller.network.graph.inputs)
    return builder.finish(_control(builder, controller, builder.input))


def _control(builder: Builder, controller: Controller, x: Ints) -> Ints:
    """Add clip(u) = u + relu(lower - u) - relu(u - upper), whose units lie side by side."""
    u = builder.call(controller.network.graph, x)
    terms: list[tuple[np.ndarray, Ints]] = [(np.ones(len(u)), u)]
    for sign, limit in ((-1.0, controller.lower), (1.0, controller.upper)):
        finite = np.isfinite(limit)
        if finite.any():
            bias = np.where(finite, -sign * limit, 0.0)
            excess = builder.combine((sign, u), bias=bias, left=0.0, right=finite)
            terms.append((np.full(len(u), -sign), excess))
    return builder.combine(*terms) if len(terms) > 1 else u
