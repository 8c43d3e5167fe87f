"""The worst violation of a condition, with the gradient of that optimum (eq. 20 of Dai et al.).

An engine only says which linear piece holds the maximum. The linear program on that piece then
gives the maximiser to full precision, and the duals that say how it moves with the parameters.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lyapcert.analyses.descent.conditions import Conditions
from lyapcert.analyses.verification.obligations import Condition
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.engines import search
from lyapcert.engines.pwl.pieces import Vertices, climb, parameter_gradients

type Engine = Literal["search", "milp"]

_NUDGE = 1e-11
"""As a share of the box, far enough to leave a kink and too little to show in a gradient."""


@dataclass(frozen=True, eq=False)
class Worst:
    """The largest `value` of a condition, at `x` in graph number `index`, and its `gradient`."""

    index: int
    x: Floats
    value: float
    gradient: Floats


@dataclass(frozen=True)
class Seeker:
    """How worst violations are found.

    Attributes:
        gap: The share by which the search may fall short of the true maximum.
    """

    engine: Engine = "search"
    gap: float = 1e-8

    def find(
        self,
        conditions: Conditions,
        condition: Condition,
        parameters: Floats,
        budget: Budget,
        floor: float = -math.inf,
    ) -> Worst | None:
        """Return the worst violation at `parameters`, unless none above `floor` was found."""
        numbers: list[int] = []
        boxes: list[Box] = []
        queries: list[Query] = []
        for number in conditions.numbers(condition):
            graph = conditions.graphs[number].with_parameters(parameters)
            numbers += [number] * len(conditions.boxes[number])
            boxes += conditions.boxes[number]
            queries += [Query(graph, box) for box in conditions.boxes[number]]
        if self.engine == "milp":
            from lyapcert.engines.pwl import milp

            optimum = milp.maximize(queries, budget)
            value, x, index, sides = optimum.value, optimum.x, optimum.index, optimum.sides
        else:
            maximum = search.maximize(queries, budget, self.gap * conditions.scale, self.gap, floor)
            value, x, index, sides = maximum.lower, maximum.x, maximum.index, None
        if x is None or index is None or value <= floor:
            return None
        vertex = _best_vertex(queries[index].graph, boxes[index], x, sides)
        if vertex.value[0] <= floor:
            return None
        gradient = parameter_gradients(queries[index].graph, vertex, len(parameters), summed=True)
        return Worst(numbers[index], vertex.x[0], float(vertex.value[0]), gradient)


def _best_vertex(graph: Graph, box: Box, x: Floats, sides: Floats | None) -> Vertices:
    x = x.clip(box.lower, box.upper)
    if sides is not None or not graph.gated:
        return climb(
            graph, x[None], box.lower, box.upper, None if sides is None else sides[:, None]
        )
    # A state on a kink touches several pieces, and dV jumps between them.
    nudges = np.diag(_NUDGE * (box.upper - box.lower))
    starts = np.vstack([x, x + nudges, x - nudges]).clip(box.lower, box.upper)
    vertices = climb(graph, starts, box.lower, box.upper)
    return vertices[np.argmax(vertices.value, keepdims=True)]
