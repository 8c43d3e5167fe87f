"""The closed loop as graphs: one for each mode, with the controller and its limits inside."""

from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Ints
from lyapcert.core.builder import Builder, affine_graph
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import output_range
from lyapcert.core.problem import Controller, Problem
from lyapcert.core.sets import Box


@dataclass(frozen=True, eq=False)
class Flow:
    """Wherever every output of `guard` is <= 0, x' may be `field(x)`."""

    mode: int
    field: Graph
    guard: Graph

    def may_act_in(self, box: Box) -> bool:
        """False only if intervals show that no state of `box` meets the guard."""
        return bool((output_range(self.guard, box).lower <= 0).all())


def closed_loop(problem: Problem) -> tuple[Flow, ...]:
    """Return the flows of `problem`. Learned dynamics are one flow, whose guard has no rows."""
    flows = []
    for index, mode in enumerate(problem.modes or (None,)):
        builder = Builder(problem.states)
        arguments = builder.input
        if problem.controller is not None:
            arguments = np.concatenate([arguments, _control(builder, problem.controller)])
        if mode is not None:
            plant = affine_graph(np.hstack([mode.A, mode.B]), mode.c)
            guard = affine_graph(mode.domain.P, -mode.domain.q)
        elif problem.dynamics is not None:
            plant = problem.dynamics.graph
            guard = affine_graph(np.empty((0, problem.states)))
        flows.append(Flow(index, builder.finish(builder.call(plant, arguments)), guard))
    return tuple(flows)


def control_law(controller: Controller) -> Graph:
    """Return the graph from x to u, limits included."""
    builder = Builder(controller.network.graph.inputs)
    return builder.finish(_control(builder, controller))


def _control(builder: Builder, controller: Controller) -> Ints:
    """Add clip(u) = u + relu(lower - u) - relu(u - upper), whose units lie side by side."""
    u = builder.call(controller.network.graph, builder.input)
    terms: list[tuple[np.ndarray, Ints]] = [(np.ones(len(u)), u)]
    for sign, limit in ((-1.0, controller.lower), (1.0, controller.upper)):
        finite = np.isfinite(limit)
        if finite.any():
            bias = np.where(finite, -sign * limit, 0.0)
            excess = builder.combine((sign, u), bias=bias, left=0.0, right=finite)
            terms.append((np.full(len(u), -sign), excess))
    return builder.combine(*terms) if len(terms) > 1 else u
