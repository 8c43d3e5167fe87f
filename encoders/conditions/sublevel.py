"""Sublevel sets of V: confining a query to one, and the ways out of a box."""

import numpy as np

from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.sets import Box, Directions
from lyapcert.encoders.dynamics import Flow


def confined(graph: Graph, lyapunov: Graph, level: float, above: float = 0.0) -> Graph:
    """Return the query `graph` with the constraints V(x) <= level and, if set, V(x) >= above."""
    builder = Builder(graph.inputs)
    outputs = builder.call(graph, builder.input)
    value = builder.call(lyapunov, builder.input)
    rows = [builder.combine((1.0, value), bias=-level)]
    if above:
        rows.append(builder.combine((-1.0, value), bias=above))
    return builder.finish(outputs, *rows)


def depth(lyapunov: Graph, level: float) -> Graph:
    """Return level - V(x)."""
    builder = Builder(lyapunov.inputs)
    value = builder.call(lyapunov, builder.input)
    return builder.finish(builder.combine((-1.0, value), bias=level))


def walls(box: Box) -> list[Box]:
    """Return the 2 n faces of `box`, in the order of `Directions.faces`."""
    return [
        Box(*(np.where(end > 0, box.upper, box.lower) for end in (face.lower, face.upper)))
        for face in Directions(len(box.lower)).faces()
    ]


def overshoots(flow: Flow, box: Box) -> list[Graph]:
    """Return, for each of the `walls`, how far x' lies beyond it, and the rows of the guard."""
    builder = Builder(len(box.lower))
    excesses, guard = _excesses(builder, flow, box), builder.call(flow.guard, builder.input)
    return [builder.finish(excess, guard) for excess in excesses[:, None]]


def leaving(flow: Flow, box: Box, lyapunov: Graph) -> Graph:
    """Return -V(x), constrained to the states that `flow` takes to a wall of `box` or beyond."""
    builder = Builder(lyapunov.inputs)
    farthest = _excesses(builder, flow, box)
    while len(farthest) > 1:
        half = (len(farthest) + 1) // 2
        first, second = farthest[:half], farthest[-half:]
        lead = builder.combine((1.0, second), (-1.0, first), left=0.0)
        farthest = builder.combine((1.0, first), (1.0, lead))
    value = builder.call(lyapunov, builder.input)
    negated = builder.combine((-1.0, np.concatenate([value, farthest])))
    return builder.finish(negated, builder.call(flow.guard, builder.input))


def widened(flow: Flow, equilibrium: Floats, angles: Floats) -> Flow:
    """Return `flow` with each row of its guard loosened by its angle times |x - x*|_1."""
    builder = Builder(len(equilibrium))
    rows = builder.call(flow.guard, builder.input)
    distances = builder.combine((1.0, builder.input), bias=-equilibrium, left=-1.0)
    weight = np.hstack([np.eye(len(rows)), -np.outer(angles, np.ones(len(distances)))])
    guard = builder.finish(builder.affine(np.concatenate([rows, distances]), weight))
    return Flow(flow.mode, flow.field, guard)


def _excesses(builder: Builder, flow: Flow, box: Box) -> Ints:
    successor = np.repeat(builder.call(flow.field, builder.input), 2)
    limits = np.column_stack([-box.upper, box.lower]).ravel()
    return builder.combine((np.resize([1.0, -1.0], len(limits)), successor), bias=limits)
