"""Looking for the input at which a network is steepest. Nothing here is trusted."""

import numpy as np

from lyapcert.analyses.lipschitz.pairs import length
from lyapcert.core.arrays import Floats, entries
from lyapcert.core.budget import Budget
from lyapcert.core.derivatives import Linearisation
from lyapcert.core.graph import Graph
from lyapcert.core.sets import Box
from lyapcert.core.units import Smooth

_WORK = 4e8
"""Products of a weight and a sample that one pass of every round may take together."""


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
    size = sum(len(entries(stage.weight)) for stage in graph.stages) + 30 * graph.signals
    count = int(np.clip(np.sqrt(_WORK / size), 4, 128))
    x = starting_points(graph.inputs, box, rng, 4 * count)
    if seeds is not None:
        near = seeds[np.arange(len(x)) % len(seeds)]
        x = near + (x - near) * 10 ** rng.uniform(-12, -2, (len(x), 1))
    free = np.full(graph.inputs, box is None or box.lower < box.upper, float)[:, None]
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
    """Return each slope's derivative in z, with a kink spread over a share of the stage's z."""
    bend = np.zeros_like(linear.slopes)
    for stage, span in zip(linear.graph.stages, linear.graph.spans, strict=True):
        z = linear.before[span]
        if not isinstance(stage.unit, Smooth):
            width = softness * np.abs(z).mean(0) + 1e-300
            bend[span] = (stage.unit.right - stage.unit.left)[:, None] / (width + z**2 / width)
        else:
            rate = 1.0 if stage.unit.function.name == "tanh" else 0.5
            bend[span] = -2 * rate * np.tanh(rate * z) * linear.slopes[span]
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
