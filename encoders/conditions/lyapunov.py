"""The two Lyapunov conditions, as graphs whose output 0 is the violation.

Each takes a `lyapunov` graph that is zero at the equilibrium: see `vanishing_at`. A graph that
reads a flow has the inputs (x, w) of its field. For training, each also comes as a ratio of output
0 to output 1, which is free of the distance from x*.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.expressions import Expression
from lyapcert.core.graph import Graph
from lyapcert.core.sets import NO_AXES, Box
from lyapcert.encoders.dynamics import Flow
from lyapcert.encoders.transforms.tangent import call_with_secant, call_with_tangent

type Name = Literal["positivity", "decrease", "invariance", "avoid", "initial"]


@dataclass(frozen=True, eq=False)
class Condition:
    """An inequality: output 0 of `graph`, the violation, is <= 0 wherever the others are.

    Attributes:
        statement: How messages name it, at the start of a sentence.
        domain, uncertainty: The states x, or None for all, and the values w, that `graph` reads.
        mode, wall: The mode, and the wall of the box or the set of `avoid`, that it is about.
        degree: The power of |x - x*| with which the violation vanishes at x*. It is 0 if there is
            a margin at x*, or x* does not count.
        eps, scale: The violation holds the term eps * scale(x). An eps of None counts as 0.
        strict: A violation of zero fails too.
        secant: `graph` as a `Query.secant`.
    """

    name: Name
    statement: str
    graph: Graph
    domain: Box | None
    uncertainty: Box = NO_AXES
    mode: int | None = None
    wall: int | None = None
    degree: int = 0
    eps: float | None = None
    scale: Graph | None = None
    strict: bool = False
    secant: Graph | None = None


def vanishing_at(network: Graph, equilibrium: Floats) -> Graph:
    """Return network(x) - network(equilibrium). Both terms keep the origins of their weights."""
    builder = Builder(network.inputs)
    value = builder.call(network, builder.input)
    offset = builder.call(network, builder.constant(equilibrium))
    return builder.finish(builder.combine((1.0, value), (-1.0, offset)))


def distance(equilibrium: Floats, degree: int = 1) -> Graph:
    """Return |x - x*|_1 to the power `degree`."""
    builder = Builder(len(equilibrium))
    terms = _distance_terms(builder, equilibrium, degree)
    return builder.finish(builder.affine(terms, np.ones((1, len(terms)))))


def positivity(lyapunov: Graph, equilibrium: Floats, eps1: float, degree: int = 1) -> Graph:
    """Return eps1 |x - x*|_1^degree - V(x)."""
    builder = Builder(lyapunov.inputs)
    value = builder.call(lyapunov, builder.input)
    terms = _distance_terms(builder, equilibrium, degree)
    weight = np.append(np.full(len(terms), eps1), -1.0)[None]
    return builder.finish(builder.affine(np.concatenate([terms, value]), weight))


def add_distances(builder: Builder, equilibrium: Floats) -> Ints:
    """Add |x_i - x*_i| for each of the builder's inputs."""
    return builder.combine((1.0, builder.input), bias=-equilibrium, left=-1.0)


def _distance_terms(builder: Builder, equilibrium: Floats, degree: int) -> Ints:
    """Add signals whose sum is |x - x*|_1^degree."""
    sizes = add_distances(builder, equilibrium)
    if degree == 1:
        return sizes
    norm = Expression.of(builder, builder.affine(sizes, np.ones((1, len(sizes)))))
    return (norm**degree).signals


def decrease(lyapunov: Graph, flow: Flow, discrete: bool, eps2: float) -> Graph:
    """Return dV(x) + eps2 V(x) under `flow`, followed by the rows of its guard."""
    builder = Builder(flow.field.inputs)
    guard = builder.call(flow.guard, builder.input[: lyapunov.inputs])
    value, change = add_change(builder, lyapunov, flow, discrete)
    # V is read twice in discrete time because eps2 - 1 would round.
    violation = builder.combine(*change, (eps2, value))
    return builder.finish(violation, guard)


def decrease_by_secants(lyapunov: Graph, flow: Flow, eps2: float) -> Graph:
    """Return the discrete-time `decrease` as a `Query.secant`: the dV chain along x' - x.

    With a small time step V(x') and V(x) nearly cancel, which bounds on the two apart cannot see.
    """
    builder = Builder(flow.field.inputs)
    x = builder.input[: lyapunov.inputs]
    step = builder.combine((1.0, builder.call(flow.field, builder.input)), (-1.0, x))
    value, change = call_with_secant(builder, lyapunov, x, step)
    violation = builder.combine((1.0, change), (eps2, value))
    return builder.finish(violation, builder.call(flow.guard, x))


def add_change(
    builder: Builder, lyapunov: Graph, flow: Flow, discrete: bool
) -> tuple[Ints, list[tuple[float, Ints]]]:
    """Add V at the builder's state. Return it, and the terms that `combine` sums to dV."""
    x, successor = builder.input[: lyapunov.inputs], builder.call(flow.field, builder.input)
    if discrete:
        value = builder.call(lyapunov, x)
        return value, [(1.0, builder.call(lyapunov, successor)), (-1.0, value)]
    value, derivative = call_with_tangent(builder, lyapunov, x, successor)
    return value, [(1.0, derivative)]


def height_ratio(lyapunov: Graph, equilibrium: Floats) -> Graph:
    """Return -V(x) and |x - x*|_1. Positivity holds where their ratio is at most -eps1."""
    builder = Builder(lyapunov.inputs)
    value = builder.call(lyapunov, builder.input)
    norm = builder.call(distance(equilibrium), builder.input)
    return builder.finish(builder.combine((-1.0, value)), norm)


def decay_ratio(
    lyapunov: Graph, flow: Flow, discrete: bool, equilibrium: Floats, floor: float
) -> Graph:
    """Return dV(x), max(V(x), floor |x - x*|_1) and the rows of the guard of `flow`.

    The floor keeps the ratio finite where V is not yet positive. Above it, the decrease condition
    holds where the ratio is at most -eps2.
    """
    builder = Builder(lyapunov.inputs)
    value, change = add_change(builder, lyapunov, flow, discrete)
    distances = add_distances(builder, equilibrium)
    weight = np.append(np.full(len(distances), floor), -1.0)[None]
    shortfall = builder.affine(np.concatenate([distances, value]), weight, left=0.0)
    divisor = builder.combine((1.0, value), (1.0, shortfall))
    guard = builder.call(flow.guard, builder.input)
    return builder.finish(builder.combine(*change), divisor, guard)
