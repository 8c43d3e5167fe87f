"""The two Lyapunov conditions, as graphs whose output 0 is the violation.

Each takes a `lyapunov` graph that is zero at the equilibrium: see `vanishing_at`.
"""

import numpy as np

from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.encoders.dynamics import Flow
from lyapcert.encoders.transforms.tangent import call_with_secant, call_with_tangent


def vanishing_at(network: Graph, equilibrium: Floats) -> Graph:
    """Return network(x) - network(equilibrium). Both terms keep the origins of their weights."""
    builder = Builder(network.inputs)
    value = builder.call(network, builder.input)
    offset = builder.call(network, builder.constant(equilibrium))
    return builder.finish(builder.combine((1.0, value), (-1.0, offset)))


def positivity(lyapunov: Graph, equilibrium: Floats, eps1: float) -> Graph:
    """Return eps1 |x - x*|_1 - V(x)."""
    builder = Builder(lyapunov.inputs)
    value = builder.call(lyapunov, builder.input)
    distances = builder.combine((1.0, builder.input), bias=-equilibrium, left=-1.0)
    weight = np.append(np.full(len(distances), eps1), -1.0)[None]
    return builder.finish(builder.affine(np.concatenate([distances, value]), weight))


def decrease(lyapunov: Graph, flow: Flow, discrete: bool, eps2: float) -> Graph:
    """Return dV(x) + eps2 V(x) under `flow`, followed by the rows of its guard."""
    builder = Builder(lyapunov.inputs)
    guard = builder.call(flow.guard, builder.input)
    value, change = add_change(builder, lyapunov, flow, discrete)
    # V is read twice in discrete time because eps2 - 1 would round.
    violation = builder.combine(*change, (eps2, value))
    return builder.finish(violation, guard)


def decrease_by_secants(lyapunov: Graph, flow: Flow, eps2: float) -> Graph:
    """Return the discrete-time `decrease` as a `Query.secant`: the dV chain along x' - x.

    With a small time step V(x') and V(x) nearly cancel, which bounds on the two apart cannot see.
    """
    builder = Builder(lyapunov.inputs)
    x = builder.input
    step = builder.combine((1.0, builder.call(flow.field, x)), (-1.0, x))
    value, change = call_with_secant(builder, lyapunov, x, step)
    violation = builder.combine((1.0, change), (eps2, value))
    return builder.finish(violation, builder.call(flow.guard, x))


def add_change(
    builder: Builder, lyapunov: Graph, flow: Flow, discrete: bool
) -> tuple[Ints, list[tuple[float, Ints]]]:
    """Add V at the builder's input. Return it, and the terms that `combine` sums to dV."""
    successor = builder.call(flow.field, builder.input)
    if discrete:
        value = builder.call(lyapunov, builder.input)
        return value, [(1.0, builder.call(lyapunov, successor)), (-1.0, value)]
    value, derivative = call_with_tangent(builder, lyapunov, builder.input, successor)
    return value, [(1.0, derivative)]
