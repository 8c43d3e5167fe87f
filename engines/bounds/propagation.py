"""Building a relaxation layer by layer, each bounded through the layers before it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, vstack

from lyapcert.core.arrays import Floats, Ints, Matrix, with_entries
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.folding import Folded, compact, fold
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import affine_range, extent, intersection, part, two_slope_range
from lyapcert.core.rounding import growth, upward
from lyapcert.core.sets import Box
from lyapcert.encoders.relaxation import (
    Layer,
    Layers,
    Relaxation,
    input_layer,
    links,
    with_rounding,
)
from lyapcert.engines.bounds.dual import beside, dual_bound, stored

Bounder = Callable[[Layers, Matrix, Budget], Floats]
"""Proves an upper bound on each row of an objective times the z of the last layer."""

BATCH_ENTRIES = 2**21
"""Rows times units in one backward pass. It caps memory, and the time between polls."""


def crown(layers: Layers, objective: Matrix, budget: Budget) -> Floats:
    """Bound with CROWN's multipliers: each unit's chord on one side, its longer arm opposite."""

    def rule(index: int, a: Matrix) -> Matrix:
        layer = layers[index]
        arm = np.where(layer.share > 0.5, layer.right, layer.left)
        above = stored(a) * beside(a, layer.bend) > 0
        return with_entries(a, stored(a) * np.where(above, beside(a, layer.chord), beside(a, arm)))

    return dual_bound(layers, objective, rule).upper


def interval(layers: Layers, objective: Matrix, budget: Budget) -> Floats:
    """Bound with multipliers of zero, which lets each unit range over its interval by itself."""
    return dual_bound(layers, objective, lambda _, a: with_entries(a, 0 * stored(a))).upper


def in_batches(bounder: Bounder, layers: Layers, objective: Matrix, budget: Budget) -> Floats:
    """Apply `bounder` to a few rows at a time. Rows that the budget does not reach get infinity."""
    upper = np.full(objective.shape[0], np.inf)
    step = batch_rows(layers)
    for start in range(0, len(upper), step):
        if budget.expired:
            break
        rows = slice(start, start + step)
        upper[rows] = bounder(layers, compact(objective[rows]), budget)
    return upper


def batch_rows(layers: Layers) -> int:
    """Return how many objectives one backward pass should take."""
    return max(2, BATCH_ENTRIES // sum(layer.size for layer in layers))


@np.errstate(over="ignore", invalid="ignore")
def relax(graph: Graph, box: Box, budget: Budget, bounder: Bounder | None = crown) -> Relaxation:
    """Relax `graph` on `box`. Units that intervals leave unstable are tightened by `bounder`.

    Once the budget ends, the remaining layers get interval bounds.
    """
    if graph.gated or graph.smooth:
        raise InputError("These bounds need a continuous, piecewise linear network.")
    folded = fold(graph)
    known = Box(np.full(graph.signals, -np.inf), np.full(graph.signals, np.inf))
    layers: Layers = (input_layer(box),)
    for stage, span in zip(folded.graph.stages[:-1], folded.graph.spans, strict=False):
        budget.progress(f"bounding layer {len(layers)} of {len(folded.graph.stages)}")
        layer = _next_layer(folded, layers)
        z = layer.z if bounder is None else _narrowed((*layers, layer), bounder, budget)
        known.lower[folded.signals[span]], known.upper[folded.signals[span]] = z.lower, z.upper
        layers = (*layers, replace(layer, z=z, values=two_slope_range(stage.unit, z)))
    return Relaxation((*layers, _next_layer(folded, layers)), known)


def tightened(layers: Layers, bounder: Bounder, budget: Budget) -> Layers:
    """Bound the z of every unstable unit again, from first to last, with `bounder`."""
    done = layers[:1]
    for layer in layers[1:-1]:
        budget.progress(f"tightening layer {len(done)} of {len(layers) - 2}")
        done = (*done, replace(layer, z=_narrowed((*done, layer), bounder, budget)))
    return (*done, layers[-1])


def selector(units: Ints, size: int) -> csr_array:
    """Return the objectives that pick `units` from a layer of `size`."""
    return csr_array((np.ones(len(units)), units, np.arange(len(units) + 1)), (len(units), size))


def _next_layer(folded: Folded, layers: Layers) -> Layer:
    """Return the layer after `layers`, with interval bounds."""
    index = len(layers) - 1
    stage = folded.graph.stages[index]
    lower = np.concatenate([layer.values.lower for layer in layers])
    upper = np.concatenate([layer.values.upper for layer in layers])
    operand = part(Box(lower, upper), stage.reads)
    error = folded.weight_errors[index] @ extent(operand) + folded.bias_errors[index]
    error *= 1 + growth(len(stage.reads))
    z = affine_range(stage, operand)
    z = Box(-upward(error - z.lower), upward(z.upper + error))
    values = two_slope_range(stage.unit, z)
    layer = Layer(
        links(stage, layers), stage.bias, stage.unit.left, stage.unit.right, z, values, error
    )
    return with_rounding(layer, layers, folded.graph.signals)


def _narrowed(layers: Layers, bounder: Bounder, budget: Budget) -> Box:
    """Return bounds on the z of the last layer. Intervals are exact if it reads only inputs."""
    layer = layers[-1]
    if not layer.links.keys() - {0}:
        return layer.z
    units = np.flatnonzero(layer.unstable)
    picks = selector(units, layer.size)
    ends = np.full((2, layer.size), np.inf)
    objective = vstack([picks, -picks], format="csr")
    ends[:, units] = in_batches(bounder, layers, objective, budget).reshape(2, -1)
    return intersection(layer.z, Box(-ends[1], ends[0]))
