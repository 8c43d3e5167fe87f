"""Carrying a change of the input through a graph: forward-mode derivatives, and exact differences.

Each stage gets a twin without the bias, which reads the changes of what the stage reads.
"""

from dataclasses import replace

import numpy as np

from lyapcert.core.arrays import Ints
from lyapcert.core.builder import Builder
from lyapcert.core.expressions import Expression, functions
from lyapcert.core.graph import Graph, Stage
from lyapcert.core.units import Gated, Product, Secant, Smooth, TwoSlope, Unit


def call_with_tangent(builder: Builder, graph: Graph, x: Ints, dx: Ints) -> tuple[Ints, Ints]:
    """Add `graph(x)` and its derivative along `dx`, and return both."""
    return _call_with_change(builder, graph, x, dx, finite=False)


def call_with_secant(builder: Builder, graph: Graph, x: Ints, dx: Ints) -> tuple[Ints, Ints]:
    """Add `graph(x)` and `graph(x + dx) - graph(x)`, and return both.

    The difference is carried unit by unit, so the error of a bound on it shrinks with `dx`.
    """
    return _call_with_change(builder, graph, x, dx, finite=True)


def _call_with_change(
    builder: Builder, graph: Graph, x: Ints, dx: Ints, finite: bool
) -> tuple[Ints, Ints]:
    primal = builder.inline(graph, x)
    change = np.empty_like(primal)
    change[: graph.inputs] = dx
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        twin = replace(stage.unbiased, reads=change[stage.reads])
        unit = stage.unit
        if isinstance(unit, TwoSlope):
            if unit.bends.any():
                kind = Secant if finite else Gated
                twin = replace(twin, unit=kind(unit.left, unit.right, primal[span]))
            change[span] = builder.add(twin)
            continue
        z, dz = _input(builder, replace(stage, reads=primal[stage.reads])), _input(builder, twin)
        if isinstance(unit, Product):
            w, dw = (Expression.of(builder, row[unit.factors]) for row in (primal, change))
            change[span] = (dz * (w + dw if finite else w) + z * dw).signals
        else:
            y = Expression.of(builder, primal[span])
            change[span] = _smooth_change(unit, z, dz, y, finite).signals
    return primal[graph.outputs], change[graph.outputs]


def _input(builder: Builder, stage: Stage) -> Expression:
    """Add the z of `stage` as signals."""
    return Expression.of(builder, builder.add(replace(stage, unit=TwoSlope.identity(stage.size))))


def _smooth_change(
    unit: Unit, z: Expression, dz: Expression, y: Expression, finite: bool
) -> Expression:
    if not isinstance(unit, Smooth):
        raise TypeError("A graph that already carries a change cannot carry another.")
    function, f = unit.function, functions(f"the change of {unit}")
    if not finite:
        return dz * function.derivative(f, z, y)
    if function.difference is None:
        return (z + dz).through(unit) - y
    return function.difference(f, z, dz, y)
