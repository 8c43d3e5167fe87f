"""The Lyapunov conditions as ratios of output 0 to output 1, free of the distance from x*."""

import numpy as np

from lyapcert.core.arrays import Floats, Ints
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph
from lyapcert.encoders.conditions.lyapunov import add_change
from lyapcert.encoders.dynamics import Flow


def height_ratio(lyapunov: Graph, equilibrium: Floats) -> Graph:
    """Return -V(x) and |x - x*|_1. Positivity holds where their ratio is at most -eps1."""
    builder = Builder(lyapunov.inputs)
    value = builder.call(lyapunov, builder.input)
    distances = _distances(builder, equilibrium)
    norm = builder.affine(distances, np.ones((1, len(distances))))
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
    distances = _distances(builder, equilibrium)
    weight = np.append(np.full(len(distances), floor), -1.0)[None]
    shortfall = builder.affine(np.concatenate([distances, value]), weight, left=0.0)
    divisor = builder.combine((1.0, value), (1.0, shortfall))
    guard = builder.call(flow.guard, builder.input)
    return builder.finish(builder.combine(*change), divisor, guard)


def _distances(builder: Builder, equilibrium: Floats) -> Ints:
    return builder.combine((1.0, builder.input), bias=-equilibrium, left=-1.0)
