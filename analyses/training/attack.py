"""Finding where the conditions are worst, quickly and without a proof.

Both conditions are ratios, which mean the same at every distance from x*. A ratio peaks at a vertex
of a linear piece, so sampled states climb to vertices, and hop from there to adjacent pieces.
"""

from dataclasses import dataclass

import numpy as np

from lyapcert.analyses.training.conditions import Conditions
from lyapcert.analyses.training.design import Design, sample
from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.problem import Problem
from lyapcert.engines.pwl.pieces import Vertices, climb

_NUDGE = 1e-7
"""A move off a vertex, relative to its distance from x*, that only chooses an adjacent piece."""
_CLOSEST = 1e-7
"""Nearer to x* than this share of the region, float64 cannot evaluate a ratio."""
_STARTS = 80
_SAMPLES_PER_STATE = 512


@dataclass(frozen=True, eq=False)
class Peaks:
    """Distinct vertices of one ratio's `graph`, worst first."""

    graph: Graph
    vertices: Vertices


class VertexAttack:
    """Remembers the worst states of each ratio: -V / |x - x*|_1, then dV / V in each mode."""

    def __init__(self, design: Design, floor: float, rng: np.random.Generator) -> None:
        problem = design.problem
        self._problem, self._rng = problem, rng
        self.ratios = Conditions(design).ratios(floor)
        self._pools = [np.empty((0, problem.states)) for _ in self.ratios]
        self._hints = list(self._pools)
        self._nearest = _nearest(design)

    def remember(self, x: Floats, mode: int | None) -> None:
        """Start from the counterexample `x` in every later attack. Positivity has no mode."""
        problem, index = self._problem, 0 if mode is None else 1 + mode
        if not (offset := x - problem.equilibrium).any():
            return
        if problem.region is not None:
            share = np.abs(offset / (problem.region.upper - problem.region.lower)).max()
            x = problem.equilibrium + offset * max(1.0, min(self._nearest, _CLOSEST) / share)
        self._hints[index] = np.vstack([x, self._hints[index][:63]])

    def __call__(self, parameters: Floats, effort: int, budget: Budget) -> list[Peaks]:
        size = self._problem.states
        count = _STARTS * effort
        samples = sample(
            self._problem, self._rng, _SAMPLES_PER_STATE * size * effort, self._nearest
        )
        found = []
        for index, template in enumerate(self.ratios):
            graph = template.with_parameters(parameters)
            fresh, hints = self._worst(graph, samples, count), self._hints[index].repeat(4, 0)
            starts = np.vstack([fresh, self._pools[index], self._moved(graph, hints, -6)])
            if not len(starts):
                continue
            vertices = self._climb(graph, starts)
            for _ in range((size - 2) * effort // 2):
                if budget.expired:
                    break
                hops = self._climb(graph, self._moved(graph, vertices.x[:count]))
                vertices = _distinct(vertices.join(hops))
            worst = vertices[:count]
            inside = _confined(self._problem, 0.9 * worst.start + 0.1 * worst.x)
            self._pools[index] = np.vstack([inside, self._moved(graph, worst.x)])
            found.append(Peaks(graph, vertices))
        return found

    def _worst(self, graph: Graph, samples: Floats, count: int) -> Floats:
        """Return the `count` worst feasible samples, no two on the same piece."""
        before, values = graph.trace(samples)
        top, bottom, *_ = outputs = values[graph.outputs]
        order = np.argsort(-top / bottom)
        order = order[(outputs[2:, order] <= 0).all(0)]
        bending = graph.kink_signals
        labels = self._rng.random(len(bending)) @ (before[bending] < 0)
        return samples[order[_firsts(labels[order])[:count]]]

    def _moved(self, graph: Graph, x: Floats, decades: int = -1) -> Floats:
        """Return states in pieces adjacent to `x`, or up to 10**decades of its size away."""
        reach = np.abs(x - self._problem.equilibrium).max(1, keepdims=True)
        noise = self._rng.normal(size=x.shape) * reach
        far = x + noise * 10 ** self._rng.uniform(decades - 4, decades, (len(x), 1))
        feasible = (graph(far)[:, 2:] <= 0).all(1, keepdims=True)
        return _confined(self._problem, np.where(feasible, far, x + _NUDGE * noise))

    def _climb(self, graph: Graph, x: Floats) -> Vertices:
        lower, upper = _surroundings(self._problem, x, self._nearest)
        return _distinct(climb(graph, x, lower, upper, ratio=True))


def _nearest(design: Design) -> float:
    """Return the share of the region below which rounding would swamp the ratios."""
    problem = design.problem
    if problem.region is None:
        return 1.0
    networks = [design.parts[0].network, problem.dynamics]
    networks.append(problem.controller.network if problem.controller else None)
    roundoff = max(network.roundoff for network in networks if network is not None)
    offset = np.abs(problem.equilibrium) / (problem.region.upper - problem.region.lower)
    return min(0.1, max(1e-6, 1e4 * roundoff) * max(1.0, offset.max()))


def _confined(problem: Problem, x: Floats) -> Floats:
    if problem.region is not None:
        return x.clip(problem.region.lower, problem.region.upper)
    offsets = x - problem.equilibrium
    return problem.equilibrium + offsets / np.abs(offsets).max(1, keepdims=True)


def _surroundings(problem: Problem, x: Floats, nearest: float) -> tuple[Floats, Floats]:
    """Return for each state a box to climb in, which leaves x* out: a ratio there is 0 / 0."""
    centre, region = problem.equilibrium, problem.region
    lower, upper = (-1.0, 1.0) if region is None else (region.lower - centre, region.upper - centre)
    lower, upper = np.full(x.shape, lower), np.full(x.shape, upper)
    offsets = x - centre
    shares = np.maximum(offsets / lower, offsets / upper)
    leading = np.arange(len(x)), shares.argmax(1)
    inner = offsets[leading] * np.clip(nearest / shares[leading], 0.1, 1.0)
    lower[leading] = np.where(inner > 0, inner, lower[leading])
    upper[leading] = np.where(inner < 0, inner, upper[leading])
    return centre + lower, centre + upper


def _distinct(vertices: Vertices) -> Vertices:
    order = np.argsort(-vertices.value)
    labels = vertices.value + vertices.x @ np.sqrt(np.arange(2, 2 + vertices.x.shape[1]))
    return vertices[order[_firsts(labels[order].round(9))]]


def _firsts(labels: Floats) -> Ints:
    return np.sort(np.unique(labels, return_index=True)[1])
