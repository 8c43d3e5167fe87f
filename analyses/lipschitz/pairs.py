"""Pairs of inputs, and rigorous enclosures of how much the network changes between them."""

from dataclasses import dataclass

import numpy as np

from lyapcert.core.arrays import Floats, entries
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import intersection, output_range
from lyapcert.core.rational import evaluate_exactly, round_down, round_up
from lyapcert.core.rounding import growth, upward
from lyapcert.core.sets import Box
from lyapcert.engines.bounds.propagation import crown, relax

_EXACT_WEIGHTS = 50_000
_MOST_DIRECTIONS = 1024
_STEPS = np.outer([1, -1], 4.0 ** np.arange(-18, 4)).reshape(-1, 1)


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


def partners(graph: Graph, x: Floats, direction: Floats, box: Box | None) -> tuple[Floats, ...]:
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
    others, rises, noise = partners(graph, x, direction, box)
    slopes = (length(rises, norm) - length(noise, norm)) / length(others - x, norm)
    usable = np.isfinite(slopes)
    if not usable.any():
        origin, still = np.zeros(len(x)), np.zeros(len(graph.outputs))
        return Pair(np.array([x, x]), Box(origin, origin), Box(still, still))
    return Pair.of(graph, np.array([x, others[usable][slopes[usable].argmax()]]))


def _is_exact(graph: Graph) -> bool:
    weights = sum(len(entries(stage.weight)) for stage in graph.stages)
    smooth = graph.smooth
    return weights <= _EXACT_WEIGHTS and not smooth and not graph.irrational


def enclosed_outputs(graph: Graph, x: Floats) -> Box:
    """Enclose the true outputs at one input."""
    point, count = Box(x, x), len(graph.outputs)
    rough = output_range(graph, point)
    sharp = (rough.upper - rough.lower).max() <= 1e-5 * np.abs(rough.centre).max()
    if sharp or count > _MOST_DIRECTIONS or graph.smooth:
        return rough
    # Intervals amplify rounding at every layer. A backward pass weighs it by its true effect.
    directions = np.vstack([np.eye(count), -np.eye(count)])
    upper, against = np.split(crown(relax(graph, point, Budget()).layers, directions, Budget()), 2)
    return intersection(rough, Box(-against, upper))


def _difference(first: Box, second: Box) -> Box:
    return Box(-upward(first.upper - second.lower), upward(second.upper - first.lower))
