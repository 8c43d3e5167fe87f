"""Lower bounds on a Lipschitz constant: two inputs between which the network is steep.

A population climbs the slope by gradient ascent, which is not trusted. The change of the network
between the two inputs that it finds is then enclosed rigorously.
"""

from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.budget import Budget
from lyapcert.core.derivatives import Linearisation
from lyapcert.core.graph import Graph
from lyapcert.core.rational import evaluate_exactly, round_down, round_up
from lyapcert.core.rounding import growth, upward
from lyapcert.core.sets import Box
from lyapcert.core.units import Smooth, TwoSlope
from lyapcert.engines.bounds.propagation import enclosed_outputs

_EXACT_WEIGHTS = 50_000
"""Up to this size, a piecewise linear network is evaluated in fractions."""
_WORK = 4e8
"""Products of a weight and a sample that one pass of every round may take together."""
_STEPS = np.outer([1, -1], 4.0 ** np.arange(-18, 4)).reshape(-1, 1)
"""The distances, relative to the box, that are tried for the second input."""


@dataclass(frozen=True, eq=False)
class Pair:
    """Two inputs (2, n), and enclosures of the differences of the inputs and of the outputs."""

    points: Floats
    run: Box
    rise: Box

    @classmethod
    def of(cls, graph: Graph, points: Floats) -> Pair:
        """Enclose the differences: exactly rounded where that is possible and affordable."""
        run = _difference(*(Box(x, x) for x in points))
        if not _is_exact(graph):
            return cls(points, run, _difference(*(enclosed_outputs(graph, x) for x in points)))
        rise = evaluate_exactly(graph, points[1]) - evaluate_exactly(graph, points[0])
        ends = (np.array([rounded(v) for v in rise]) for rounded in (round_down, round_up))
        return cls(points, run, Box(*ends))

    @classmethod
    def twice(cls, graph: Graph, x: Floats) -> Pair:
        """Return the pair of `x` with itself, which shows a slope of 0."""
        origin, still = np.zeros(len(x)), np.zeros(len(graph.outputs))
        return cls(np.array([x, x]), Box(origin, origin), Box(still, still))

    def slope(self, norm: float) -> float:
        """Return a proved lower bound on |rise| / |run|."""
        rise = length(np.clip(0.0, self.rise.lower, self.rise.upper), norm)
        run = length(np.maximum(-self.run.lower, self.run.upper), norm)
        rounding = growth(len(self.run.lower) + len(self.rise.lower))
        return float(np.nan_to_num(rise / run * (1 - rounding))) if rise else 0.0


def length(vectors: Floats, norm: float) -> Floats:
    """Return the norms along the last axis, without the overflow of squaring."""
    scale = np.abs(vectors).max(-1, keepdims=True) + 1e-300
    return np.linalg.norm(vectors / scale, norm, -1) * scale[..., 0]


def points_along(graph: Graph, x: Floats, direction: Floats, box: Box | None) -> tuple[Floats, ...]:
    """Return points at many distances along a line through `x`, with their changes of output.

    The third array is, for each output, how much of a change `Pair.of` may fail to confirm.
    """
    scale = (np.abs(x).max() or 1.0) if box is None else (box.upper - box.lower).max()
    others = x + scale * _STEPS * direction
    others = others if box is None else others.clip(box.lower, box.upper)
    value = graph(x)
    if _is_exact(graph):
        noise = growth(0) * np.abs(value) + growth(0) * np.abs(graph(x * (1 + 1e-6)) - value) * 1e6
    else:
        enclosure = enclosed_outputs(graph, x)
        noise = enclosure.upper - enclosure.lower
    return others, graph(others) - value, noise


def steepest_pair(graph: Graph, x: Floats, direction: Floats, norm: float, box: Box | None) -> Pair:
    """Return `x` and the point along `direction` with which it proves the largest slope."""
    others, rises, noise = points_along(graph, x, direction, box)
    slopes = (length(rises, norm) - length(noise, norm)) / length(others - x, norm)
    usable = np.isfinite(slopes)
    if not usable.any():
        return Pair.twice(graph, x)
    return Pair.of(graph, np.array([x, others[usable][slopes[usable].argmax()]]))


def _is_exact(graph: Graph) -> bool:
    return graph.weights <= _EXACT_WEIGHTS and not graph.smooth and not graph.irrational


def _difference(first: Box, second: Box) -> Box:
    return Box(-upward(first.upper - second.lower), upward(second.upper - first.lower))


def starting_points(inputs: int, box: Box | None, rng: np.random.Generator, count: int) -> Floats:
    """Return points of `box` or, without one, at distances from 0.001 to 1000."""
    if box is not None:
        return box.sample(rng, count)
    return rng.normal(size=(count, inputs)) * 10 ** rng.uniform(-3, 3, (count, 1))


def steepest(
    graph: Graph, norm: float, box: Box | None, budget: Budget, seeds: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return an input and a direction along which the network is steep.

    A population climbs a smoothed version of the slope, and its better half survives each round.
    `seeds` are inputs near which to start.
    """
    rng = np.random.default_rng(0)
    size = graph.weights + 30 * graph.signals
    count = int(np.clip(np.sqrt(_WORK / size), 4, 128))
    x = starting_points(graph.inputs, box, rng, 4 * count)
    if seeds is not None:
        near = seeds[np.arange(len(x)) % len(seeds)]
        x = near + (x - near) * 10 ** rng.uniform(-12, -2, (len(x), 1))
    free = np.full(graph.inputs, box is None or box.free, float)[:, None]
    kept = np.empty((0, 1 + 3 * graph.inputs))
    directions = rng.normal(size=x.shape)
    for _ in range(int(np.clip(_WORK / size / count / 2, 4, 60))):
        kept = np.vstack([kept, _measured(graph, x, directions, norm, free, rng)])
        kept = kept[np.argsort(-kept[:, 0], kind="stable")[: count // 2]]
        x, directions, ascent = np.split(np.tile(kept[:, 1:], (2, 1)), 3, axis=1)
        if budget.expired:
            break
        x = _moved(x, ascent, box, rng)
    x, direction, _ = np.split(kept[:1, 1:], 3, axis=1)
    for _ in range(0 if budget.expired else int(np.clip(_WORK / size / 64, 1, 8))):
        _, direction, _ = np.split(_measured(graph, x, direction, norm, free, rng)[:, 1:], 3, 1)
    return x[0], direction[0]


def _measured(
    graph: Graph, x: Floats, directions: Floats, norm: float, free: Floats, rng: np.random.Generator
) -> Floats:
    """Return rows of: the slope at x, x, a steeper direction, and a way to raise the slope."""
    linear = Linearisation(graph, x)
    dx, dual = free * directions.T, {1: np.inf, 2: 2, np.inf: 1}[norm]
    for _ in range(2):
        dz, dy = linear.forward(dx)
        gradient = linear.backward(_aligned(dy, dual))
        dx = free * _aligned(free * gradient[: graph.inputs], norm)
    slope = np.nan_to_num(length((free * gradient[: graph.inputs]).T, dual), posinf=0.0)
    bend = _curvature(linear, 10 ** rng.uniform(-1.5, 0, len(x)))
    ascent = linear.backward(np.zeros_like(dy), gradient * dz * bend)[: graph.inputs]
    return np.column_stack([slope, x, dx.T, _aligned(ascent, 2).T])


def _curvature(linear: Linearisation, softness: Floats) -> Floats:
    """Estimate each slope's derivative in z. A corner is spread over a share of the stage's z."""
    bend = np.zeros_like(linear.slopes)
    for stage, span in zip(linear.graph.stages, linear.graph.spans, strict=True):
        z = linear.before[span]
        if isinstance(unit := stage.unit, TwoSlope):
            width = softness * np.abs(z).mean(0) + 1e-300
            bend[span] = (unit.right - unit.left)[:, None] / (width + z**2 / width)
        elif isinstance(unit, Smooth):
            step = 1e-6 * (1 + np.abs(z))
            bend[span] = (unit.function.slope(z + step) - linear.slopes[span]) / step
    return bend


def _aligned(vectors: Floats, norm: float) -> Floats:
    """Return, for each column, the vector of unit `norm` with the largest product with it."""
    if norm == 2:
        return np.nan_to_num(vectors / length(vectors.T, 2))
    signs = np.where(vectors < 0, -1.0, 1.0)
    largest = np.arange(len(vectors))[:, None] == np.abs(vectors).argmax(0)
    return signs * largest if norm == 1 else signs


def _moved(x: Floats, ascent: Floats, box: Box | None, rng: np.random.Generator) -> Floats:
    """Step by a random length along the ascent or, for some rows, in a random direction."""
    noise = rng.normal(size=x.shape) / np.sqrt(x.shape[1])
    step = np.where(rng.random((len(x), 1)) < 0.3, noise, ascent)
    step *= 10 ** rng.uniform(-2.5, 0, (len(x), 1))
    if box is None:
        return x + step * length(x, 2)[:, None]
    # A margin leaves room for the second point of a pair.
    margin = 1e-6 * (box.upper - box.lower)
    return (x + step * length(box.upper - box.lower, 2)).clip(
        box.lower + margin, box.upper - margin
    )
