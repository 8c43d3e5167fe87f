"""The loss of eq. 21 of Dai et al. (2020): violations on pools of states, and the worst violations.

An engine only says which piece holds a worst violation, a piece being the states at which every
unit keeps its slope. The program on that piece then gives the maximiser to full precision, and the
multipliers that say how it moves with the parameters (their eq. 20).
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import minimize

from lyapcert.analyses.system.basin import simulated_basin
from lyapcert.analyses.training.conditions import Conditions
from lyapcert.analyses.verification.counterexamples import Counterexample
from lyapcert.analyses.verification.obligations import required_region
from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.derivatives import Linearisation, Trace, reverse_mode, weighted_gradient
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.core.query import Query
from lyapcert.core.sets import Box
from lyapcert.core.units import Gated, TwoSlope
from lyapcert.encoders.conditions.lyapunov import Name
from lyapcert.engines import search
from lyapcert.engines.pwl.milp.presolve import WarmSolver
from lyapcert.engines.pwl.pieces import climb, parameter_gradients

type EngineName = Literal["search", "milp"]

CAPACITY = 10_000
"""A full pool drops its oldest states."""
_ROUNDINGS = 64
"""A violation is beyond doubt if it is this many roundings of the largest signal."""
_NUDGE = 1e-11
"""As a share of the box, far enough to leave a kink and too little to show in a gradient."""
_ON_THE_EDGE = 1e-9
"""A constraint may be missed by this much, as a maximiser on its edge does."""
_SCOUTS, _RECENT, _KEPT = 768, 256, 8
"""For a smooth term, a step tries random states and the pool's last ones, moved, and keeps 8."""
_CANDIDATES, _ARRIVED = 1024, 0.02
"""So many states are simulated, until they come within this share of the region from x*."""
_SMOOTH_GAP = 1e-4
"""Second-order bounds close no smaller gap quickly. SLSQP does the rest."""


@dataclass(frozen=True, eq=False)
class Worst:
    """The largest `value` of a condition, at `x` in term number `index`, and its `gradient`."""

    index: int
    x: Floats
    value: float
    gradient: Floats


class Pools:
    """One array of `states` for each of `conditions.terms`, with any uncertain values appended."""

    def __init__(self, conditions: Conditions) -> None:
        self.conditions = conditions
        self.states = [np.empty((0, term.graph.inputs)) for term in conditions.terms]

    def add(self, index: int, states: Floats) -> None:
        """Add `states` to one pool."""
        self.states[index] = np.vstack([self.states[index], states])[-CAPACITY:]

    def add_samples(self, rng: np.random.Generator, count: int) -> None:
        """Add random states to each pool whose mode holds them."""
        states = self.conditions.sample(rng, count)
        for index in range(len(self.states)):
            self.add(index, self.conditions.points(index, states, rng))

    def add_counterexample(self, found: Counterexample | None) -> None:
        """Add what a failed proof found: a search with a gap can miss a shallow violation."""
        for index, term in enumerate(self.conditions.terms):
            if found is None or (term.name, term.mode) != (found.condition, found.mode):
                continue
            if term.wall is None or term.domain is None or term.domain.contains(found.x):
                self.add(index, np.append(found.x, found.w)[None, : term.graph.inputs])

    def violation(self, index: int, graph: Graph, count: int) -> tuple[float, Floats]:
        """Return the sum of the violations of `graph` on one pool, and its gradient."""
        values = _objectives(graph(self.states[index]))
        rows, values = self.states[index][values > 0], values[values > 0]
        emphasis = self._emphasis(index, rows)
        return float(emphasis @ values), _gradient(graph, rows, emphasis, count)

    def attack(self, index: int, graph: Graph) -> tuple[Floats, Floats]:
        """Return the few states that fail `graph` most, of random ones, and their violations.

        They depend on the pools alone, so that a loss that is resumed takes the same steps.
        """
        conditions, recent = self.conditions, self.states[index][-_RECENT:]
        if not conditions.boxes[index]:
            return recent[:0], np.empty(0)
        rng = np.random.default_rng(np.frombuffer(recent[-_KEPT:].tobytes(), np.uint32))
        (box,), size = conditions.boxes[index], conditions.problem.states
        distance = 1 / conditions.emphasis(recent[:, :size])[:, None]
        strides = distance * box.radius * 10 ** rng.uniform(-3, -0.5, distance.shape)
        moved = (recent + strides * rng.normal(size=recent.shape)).clip(box.lower, box.upper)
        scouts = conditions.points(index, conditions.sample(rng, _SCOUTS), rng)
        rows = np.vstack([recent, moved, scouts])
        values = _objectives(graph(rows))
        ranks = values * self._emphasis(index, rows)
        ranks[: len(recent)] = 0.0
        chosen = np.argsort(-ranks)[: min(_KEPT, int((ranks > 0).sum()))]
        if (values > 0).any():
            chosen = np.union1d(chosen, values.argmax())
        return rows[chosen], values[chosen]

    def clearly_fail(self, parameters: Floats, roundoff: float) -> bool:
        """Whether some state violates a condition by far more than rounding could explain."""
        for term, rows in zip(self.conditions.stated.terms[::-1], self.states[::-1], strict=True):
            _, values = term.graph.with_parameters(parameters).trace(rows)
            doubt = _ROUNDINGS * roundoff * np.abs(values).max(0)
            if (_objectives(values[term.graph.outputs].T) > doubt).any():
                return True
        return False

    def _emphasis(self, index: int, rows: Floats) -> Floats:
        states = rows[:, : self.conditions.problem.states]
        return self.conditions.emphasis(states, self.conditions.terms[index].degree)


def _objectives(outputs: Floats) -> Floats:
    """Return output 0 of each row, or -inf where it is undefined or a constraint fails."""
    counts = (outputs[:, 1:] <= _ON_THE_EDGE).all(1) & np.isfinite(outputs[:, 0])
    return np.where(counts, outputs[:, 0], -np.inf)


def _gradient(graph: Graph, rows: Floats, factors: Floats, count: int) -> Floats:
    """Return the gradient of output 0, summed over `rows` by `factors`."""
    if not len(rows):
        return np.zeros(count)
    return weighted_gradient(graph, rows, factors[:, None] * np.eye(1, len(graph.outputs)), count)


@dataclass(frozen=True)
class WorstCaseSearch:
    """How worst violations are found.

    Attributes:
        gap: The share by which the engine may fall short of the true maximum.
        solver, bounds: For the MILP engine, its solver and its method for big-M constants.
    """

    engine: EngineName = "search"
    gap: float = 1e-8
    solver: str = "highs"
    bounds: str = "auto"

    @cached_property
    def _solvers(self) -> dict[Name, WarmSolver]:
        return {}

    def find(
        self,
        conditions: Conditions,
        name: Name,
        parameters: Floats,
        budget: Budget,
        floor: float = -math.inf,
    ) -> Worst | None:
        """Return the worst violation at `parameters`, unless none above `floor` was found."""
        places = [(n, box) for n in conditions.numbers(name) for box in conditions.boxes[n]]
        graphs = {n: conditions.terms[n].graph.with_parameters(parameters) for n, _ in places}
        queries = [Query(graphs[number], box) for number, box in places]
        gap = max(self.gap, _SMOOTH_GAP * conditions.smooth)
        tolerances, sides = (gap * conditions.scale, gap), None
        if self.engine == "milp" and queries:
            solver = self._solvers.setdefault(name, WarmSolver(self.solver, self.bounds))
            optimum = solver.maximize(queries, budget, *tolerances, floor)
            value, x, index, sides = optimum.value, optimum.x, optimum.index, optimum.sides
        else:
            maximum = search.maximize(queries, budget, *tolerances, floor)
            value, x, index = maximum.lower, maximum.x, maximum.index
        if x is None or index is None or value <= floor:
            return None
        number, box = places[index]
        graph, x, count = graphs[number], x.clip(box.lower, box.upper), len(parameters)
        if graph.smooth:
            worst = Worst(number, *_smooth_peak(graph, box, x, count))
        else:
            worst = Worst(number, *_best_vertex(graph, box, x, sides, count))
        return worst if worst.value > floor else None


def _best_vertex(
    graph: Graph, box: Box, x: Floats, sides: Floats | None, count: int
) -> tuple[Floats, float, Floats]:
    """Return the maximiser on the linear piece of `x`, the maximum and its gradient."""
    starts = x[None]
    if sides is None and graph.gated:
        # A state on a kink touches several pieces, and dV jumps between them.
        nudges = np.diag(_NUDGE * (box.upper - box.lower))
        starts = np.vstack([x, x + nudges, x - nudges]).clip(box.lower, box.upper)
    vertices = climb(graph, starts, box.lower, box.upper, None if sides is None else sides[:, None])
    best = vertices[np.argmax(vertices.value, keepdims=True)]
    return best.x[0], float(best.value[0]), parameter_gradients(graph, best, count, summed=True)


def _smooth_peak(graph: Graph, box: Box, x: Floats, count: int) -> tuple[Floats, float, Floats]:
    """The same on a smooth piece, by SLSQP. The gradient is that of its Lagrangian."""
    before, values = (column[:, 0] for column in graph.trace(x[None]))
    negative, stages = before < 0, []
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        if isinstance(unit := stage.unit, TwoSlope | Gated):
            if unit.gates is not None:
                negative[span] = negative[unit.gates]
            slopes = np.where(negative[span], unit.left, unit.right)
            stage = replace(stage, unit=TwoSlope(slopes, slopes))
        stages.append(stage)
    piece, kinks, size = replace(graph, stages=tuple(stages)), graph.kink_signals, len(x)
    # Entry 0 is minimised and the others kept >= 0. Steps are in units of the box.
    unit_value = abs(values[graph.outputs[0]]) or 1.0
    signs = np.append(-np.ones(len(graph.outputs)), np.where(negative[kinks], -1.0, 1.0))
    signs[0] /= unit_value

    def forms(step: Floats) -> Floats:
        at = Linearisation(piece, np.tile(x + box.radius * step, (size, 1)))
        dz, slopes = at.forward(np.diag(box.radius))
        levels = np.append(at.outputs[:, 0], at.before[kinks, 0])
        return signs[:, None] * np.column_stack([levels, np.vstack([slopes, dz[kinks]])])

    rows = {"type": "ineq", "fun": lambda s: forms(s)[1:, 0], "jac": lambda s: forms(s)[1:, 1:]}
    radius = np.where(box.radius > 0, box.radius, 1.0)
    found = minimize(
        lambda step: (forms(step)[0, 0], forms(step)[0, 1:]),
        np.zeros(size),
        method="SLSQP",
        jac=True,
        bounds=np.column_stack([box.lower - x, box.upper - x]) / radius[:, None],
        constraints=[rows] * (len(signs) > 1),
        options={"ftol": 1e-15},
    )
    multipliers, reached = np.zeros(len(signs) - 1), forms(found.x)[:, 0]
    if reached[0] <= forms(np.zeros(size))[0, 0] and (reached[1:] >= -_ON_THE_EDGE).all():
        x, multipliers = x + box.radius * found.x, found.get("multipliers", multipliers)
    at = Linearisation(piece, x[None])
    on_values, on_inputs = np.zeros((2, graph.signals, 1))
    weights = unit_value * signs * np.append(-1.0, multipliers)
    np.add.at(on_values[:, 0], graph.outputs, weights[: len(graph.outputs)])
    on_inputs[kinks, 0] = weights[len(graph.outputs) :]
    trace = Trace(at.before, at.values, at.slopes, negative[:, None])
    gradient = reverse_mode(graph, trace, on_values, on_inputs, count, summed=True)
    return x, float(at.outputs[0, 0]), gradient


class Weights(NamedTuple):
    """w1 to w4: on the two pools' sums of violations, and on the two worst violations.

    Invariance takes those of decrease.
    """

    positivity_pool: float
    decrease_pool: float
    worst_positivity: float
    worst_decrease: float


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The loss, its gradient, the worst violation of each condition, and states for the pools."""

    value: float
    gradient: Floats
    worst: dict[Name, Worst]
    failing: list[tuple[int, Floats]]

    def add_to(self, pools: Pools) -> None:
        """Add the counterexamples to their pools."""
        for index, rows in self.failing:
            pools.add(index, rows)


def evaluate(
    pools: Pools,
    weights: Weights,
    parameters: Floats,
    worst_case: WorstCaseSearch | None,
    budget: Budget,
) -> Evaluation:
    """Return the loss at `parameters`. Without a `worst_case` it is eq. 22, the pools' terms alone.

    The paper's box holds x*, where the violation is zero. So its optimum is the larger of zero and
    the optimum on the box's boundary, which is far cheaper to find. Searching smooth graphs at each
    step would cost as much as a proof, so their worst violation is that of an attack.
    """
    conditions, count = pools.conditions, len(parameters)
    value, gradient, found, failing = 0.0, np.zeros(count), {}, []
    for name in dict.fromkeys(term.name for term in conditions.terms):
        on_pool, on_worst = weights[name != "positivity" :: 2]
        candidates = []
        for index in conditions.numbers(name):
            graph = conditions.terms[index].graph.with_parameters(parameters)
            if on_pool:
                total, slope = pools.violation(index, graph, count)
                value, gradient = value + on_pool * total, gradient + on_pool * slope
            if worst_case and conditions.smooth:
                rows, values = pools.attack(index, graph)
                failing.append((index, rows))
                if len(rows):
                    x = rows[values.argmax()]
                    slope = _gradient(graph, x[None], np.ones(1), count)
                    candidates.append(Worst(index, x, float(values.max()), slope))
        if worst_case and not conditions.smooth:
            candidates = list(
                filter(None, [worst_case.find(conditions, name, parameters, budget, 0)])
            )
            failing += [(worst.index, worst.x[None]) for worst in candidates]
        if candidates:
            found[name] = worst = max(candidates, key=lambda worst: worst.value)
            value, gradient = value + on_worst * worst.value, gradient + on_worst * worst.gradient
    return Evaluation(value, gradient, found, failing)


class Enlargement:
    """The mean of log(V / level) over those simulated converging states that lie outside the set.

    Descent on it draws them in, as the candidate states of Yang et al. (2024) are.
    """

    def __init__(
        self, problem: Problem, level: float, tunes_controller: bool, budget: Budget
    ) -> None:
        region, x = required_region(problem, problem.region), problem.equilibrium
        self._level, self._states = level, region.sample(np.random.default_rng(0), _CANDIDATES)
        if not tunes_controller:  # Otherwise any state may yet converge.
            nearby = Box(x - _ARRIVED * region.radius, x + _ARRIVED * region.radius)
            basin = simulated_basin(problem.nominal, region, nearby.contains, _CANDIDATES, budget)
            self._states = basin.inside

    def __call__(self, lyapunov: Graph, parameters: Floats) -> tuple[float, Floats]:
        """Return it in the units of V, and its gradient."""
        graph, weight = lyapunov.with_parameters(parameters), self._level / (len(self._states) or 1)
        values = graph(self._states)[:, 0]
        rows, values = self._states[values > self._level], values[values > self._level]
        gradient = _gradient(graph, rows, weight / values, len(parameters))
        return weight * float(np.log(values / self._level).sum()), gradient
