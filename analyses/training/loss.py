"""The loss of eq. 21 of Dai et al. (2020): violations on pools of states, and the worst violations.

An engine only says which linear piece holds a worst violation. The linear program on that piece
then gives the maximiser to full precision, and the duals that say how it moves with the parameters
(their eq. 20).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from lyapcert.analyses.training.conditions import Conditions
from lyapcert.analyses.verification.counterexamples import Counterexample
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.encoders.conditions.lyapunov import Name
from lyapcert.engines import search
from lyapcert.engines.pwl.milp.presolve import WarmSolver
from lyapcert.engines.pwl.pieces import Vertices, climb, held, linearise, parameter_gradients

CAPACITY = 10_000
"""A full pool drops its oldest states."""
_ROUNDINGS = 64
type Engine = Literal["search", "milp"]

_NUDGE = 1e-11
"""As a share of the box, far enough to leave a kink and too little to show in a gradient."""
CONDITIONS: tuple[Name, Name] = ("positivity", "decrease")


class Pools:
    """One array of `states` for each of `conditions.graphs`."""

    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self.states = [np.empty((0, graph.inputs)) for graph in conditions.graphs]

    def add(self, index: int, states: Floats) -> None:
        """Add `states` to one pool."""
        self.states[index] = np.vstack([self.states[index], states])[-CAPACITY:]

    def add_samples(self, states: Floats) -> None:
        """Add each state to the pool of positivity, and to that of every mode that holds it."""
        self.add(0, states)
        for index, flow in enumerate(self.conditions.design.flows, 1):
            self.add(index, states[(flow.guard(states) <= 0).all(1)])

    def add_counterexample(self, found: Counterexample | None) -> None:
        """Add what a failed proof found: a search with a gap can miss a shallow violation."""
        if found is not None:
            self.add(0 if found.mode is None else 1 + found.mode, found.x[None])

    def violation(self, condition: Name, parameters: Floats) -> tuple[float, Floats]:
        """Return the sum of one condition's violations, and its gradient."""
        graph, rows = self._batch(condition, parameters)
        failing = np.flatnonzero(graph(rows)[:, 0] > 0)
        if not len(failing):
            return 0.0, np.zeros(len(parameters))
        emphasis = self.conditions.emphasis(rows[failing, : self.conditions.problem.states])
        terms = held(graph, rows[failing], emphasis[:, None])
        gradient = parameter_gradients(graph, terms, len(parameters), summed=True)
        if condition == "decrease" and self.conditions.tunes_flows:
            forms = linearise(graph, rows[failing])[0][graph.outputs[0]]
            pulls = np.zeros((len(rows), self.conditions.problem.states))
            pulls[failing] = emphasis[:, None] * forms[:, -pulls.shape[1] :]
            gradient += self._through_flows(pulls, parameters)
        return float(terms.value.sum()), gradient

    def clearly_fail(self, parameters: Floats, roundoff: float) -> bool:
        """Whether some state violates a condition by far more than rounding could explain."""
        for condition in ("decrease", "positivity"):
            graph, rows = self._batch(condition, parameters)
            _, values = graph.trace(rows)
            if (values[graph.outputs[0]] > _ROUNDINGS * roundoff * np.abs(values).max(0)).any():
                return True
        return False

    def _batch(self, condition: Name, parameters: Floats) -> tuple[Graph, Floats]:
        """Return a graph and its inputs. All modes share one, which is handed x' beside x."""
        if condition == "positivity":
            return self.conditions.graphs[0].with_parameters(parameters), self.states[0]
        pairs = [np.hstack([states, field(states)]) for field, states in self._fields(parameters)]
        return self.conditions.paired.with_parameters(parameters), np.vstack(pairs)

    def _fields(self, parameters: Floats) -> list[tuple[Graph, Floats]]:
        fields = [flow.field for flow in self.conditions.design.flows]
        if self.conditions.tunes_flows:
            fields = [field.with_parameters(parameters) for field in fields]
        return list(zip(fields, self.states[1:], strict=True))

    def _through_flows(self, pulls: Floats, parameters: Floats) -> Floats:
        """Return the gradient of the sum of `pulls` times x', over the rows of the batch."""
        gradient, start = np.zeros(len(parameters)), 0
        for field, states in self._fields(parameters):
            own, start = pulls[start : start + len(states)], start + len(states)
            if (pulled := own.any(1)).any():
                terms = held(field, states[pulled], own[pulled])
                gradient += parameter_gradients(field, terms, len(parameters), summed=True)
        return gradient


@dataclass(frozen=True, eq=False)
class Worst:
    """The largest `value` of a condition, at `x` in graph number `index`, and its `gradient`."""

    index: int
    x: Floats
    value: float
    gradient: Floats


@dataclass(frozen=True)
class WorstCaseSearch:
    """How worst violations are found.

    Attributes:
        gap: The share by which the engine may fall short of the true maximum.
        solver, bounds: For the MILP engine, its solver and its method for big-M constants.
    """

    engine: Engine = "search"
    gap: float = 1e-8
    solver: str = "highs"
    bounds: str = "auto"

    @cached_property
    def _solvers(self) -> dict[Name, WarmSolver]:
        return {condition: WarmSolver(self.solver, self.bounds) for condition in CONDITIONS}

    def find(
        self,
        conditions: Conditions,
        condition: Name,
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
        tolerances = self.gap * conditions.scale, self.gap
        if self.engine == "milp":
            optimum = self._solvers[condition].maximize(queries, budget, *tolerances, floor)
            value, x, index, sides = optimum.value, optimum.x, optimum.index, optimum.sides
        else:
            maximum = search.maximize(queries, budget, *tolerances, floor)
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


class Weights(NamedTuple):
    """w1 to w4: on the two pools' sums of violations, and on the two worst violations."""

    positivity_pool: float
    decrease_pool: float
    worst_positivity: float
    worst_decrease: float


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The loss, its gradient, and the worst violation of each condition that has one."""

    value: float
    gradient: Floats
    worst: dict[Name, Worst]

    def add_to(self, pools: Pools) -> None:
        """Add the counterexamples to their pools."""
        for worst in self.worst.values():
            pools.add(worst.index, worst.x[None])


def evaluate(
    pools: Pools,
    weights: Weights,
    parameters: Floats,
    worst_case: WorstCaseSearch | None,
    budget: Budget,
) -> Evaluation:
    """Return the loss at `parameters`. Without a `worst_case` it is eq. 22, the pools' terms alone.

    The paper's box holds x*, where the violation is zero. So its optimum is the larger of zero and
    the optimum on the box's boundary, which is far cheaper to find.
    """
    value, gradient, found = 0.0, np.zeros(len(parameters)), {}
    for position, condition in enumerate(CONDITIONS):
        on_pool, on_worst = weights[position::2]
        if on_pool:
            total, slope = pools.violation(condition, parameters)
            value, gradient = value + on_pool * total, gradient + on_pool * slope
        if worst_case and (
            worst := worst_case.find(pools.conditions, condition, parameters, budget, 0.0)
        ):
            found[condition] = worst
            value, gradient = value + on_worst * worst.value, gradient + on_worst * worst.gradient
    return Evaluation(value, gradient, found)
