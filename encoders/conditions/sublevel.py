"""Sublevel sets of V: confining a query to one, and the ways out of a box."""

import numpy as np

from lyapcert.core.arrays import Floats
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.core.sets import Box, Directions
from lyapcert.encoders.conditions.lyapunov import add_distances
from lyapcert.encoders.dynamics import Flow


def confined(graph: Graph, height: Graph, level: float = np.inf, above: float = 0.0) -> Graph:
    """Return the query `graph` with the constraints height <= level and height >= above.

    Each is left out at its default. `height` reads the first inputs of `graph`.
    """
    builder = Builder(graph.inputs)
    rows = [builder.call(graph, builder.input)]
    value = builder.call(height, builder.input[: height.inputs])
    if level < np.inf:
        rows.append(builder.combine((1.0, value), bias=-level))
    if above:
        rows.append(builder.combine((-1.0, value), bias=above))
    return builder.finish(*rows)


def lowest_violation(graph: Graph, lyapunov: Graph) -> Graph:
    """Return -V(x), constrained to where the query `graph` has a violation of at least zero."""
    builder = Builder(graph.inputs)
    outputs = builder.call(graph, builder.input)
    value = builder.call(lyapunov, builder.input[: lyapunov.inputs])
    return builder.finish(builder.combine((-1.0, np.append(value, outputs[0]))), outputs[1:])


def walls(box: Box) -> list[Box]:
    """Return the 2 n faces of `box`, in the order of `Directions.faces`."""
    return [
        Box(*(np.where(end > 0, box.upper, box.lower) for end in (face.lower, face.upper)))
        for face in Directions(len(box.lower)).faces()
    ]


def outflows(flow: Flow, box: Box, discrete: bool) -> list[Graph]:
    """Return, for each of the `walls`, how far x' leads out through it, and the rows of the guard.

    That is the distance of x' beyond the wall in discrete time, and else the outward velocity.
    """
    builder = Builder(flow.field.inputs)
    successor = np.repeat(builder.call(flow.field, builder.input), 2)
    limits = np.column_stack([-box.upper, box.lower]).ravel() if discrete else 0.0
    excesses = builder.combine((np.resize([1.0, -1.0], len(successor)), successor), bias=limits)
    guard = builder.call(flow.guard, builder.input[: flow.guard.inputs])
    return [builder.finish(excess, guard) for excess in excesses[:, None]]


def widened(flow: Flow, equilibrium: Floats, angles: Floats) -> Flow:
    """Return `flow` with each row of its guard loosened by its angle times |x - x*|_1."""
    builder = Builder(len(equilibrium))
    rows = builder.call(flow.guard, builder.input)
    distances = add_distances(builder, equilibrium)
    weight = np.hstack([np.eye(len(rows)), -np.outer(angles, np.ones(len(distances)))])
    guard = builder.finish(builder.affine(np.concatenate([rows, distances]), weight))
    return Flow(flow.mode, flow.field, guard, flow.uncertainty)
