"""Building a relaxation layer by layer, each bounded through the layers before it."""

from collections.abc import Callable
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
from scipy.sparse import csr_array

from lyapcert.core.arrays import Floats, Ints, Matrix, entries, with_entries
from lyapcert.core.budget import Budget
from lyapcert.core.errors import InputError
from lyapcert.core.folding import Folded, compact, fold
from lyapcert.core.graph import Graph
from lyapcert.core.intervals import activation_range, affine_range, extent, intersection, part
from lyapcert.core.rounding import growth, matrix_magnitude, upward
from lyapcert.core.sets import Box
from lyapcert.encoders.relaxation import Layer, Layers, Relaxation, input_layer, links
from lyapcert.engines.crown.dual import beside, dual_bound, stored

Bounder = Callable[[Layers, Matrix, Budget], Floats]
"""Proves an upper bound on each row of an objective times the z of the last layer."""

BATCH_ENTRIES = 2**21
"""Rows times units in one backward pass. It caps memory, and the time between polls."""

_FOLDED: WeakKeyDictionary[Graph, Folded] = WeakKeyDictionary()


def crown(layers: Layers, objective: Matrix, budget: Budget) -> Floats:
    """Bound with CROWN's multipliers: each unit's chord on one side, its longer arm opposite."""

    def rule(index: int, a: Matrix) -> Matrix:
        layer = layers[index]
        arm = np.where(layer.share > 0.5, layer.right, layer.left)
        above = stored(a) * beside(a, layer.bend) > 0
        return with_entries(a, stored(a) * np.where(above, beside(a, layer.chord), beside(a, arm)))

    return dual_bound(layers, objective, rule).upper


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
def relax(
    graph: Graph,
    box: Box,
    budget: Budget,
    bounder: Bounder | None = crown,
    known: Box | None = None,
) -> Relaxation:
    """Relax `graph` on `box`. Units that intervals leave unstable are tightened by `bounder`.

    Once the budget ends, the remaining layers get interval bounds.

    Args:
        known: Bounds on each signal's z that hold already.
    """
    if graph.gated or any(stage.smooth for stage in graph.stages):
        raise InputError("these bounds need a continuous, piecewise linear network")
    if graph not in _FOLDED:
        _FOLDED[graph] = fold(graph)
    folded = _FOLDED[graph]
    unbounded = Box(np.full(graph.signals, -np.inf), np.full(graph.signals, np.inf))
    known = intersection(unbounded, known or unbounded)
    layers: Layers = (input_layer(box),)
    for stage, span in zip(folded.graph.stages[:-1], folded.graph.spans, strict=False):
        budget.progress(f"bounding layer {len(layers)} of {len(folded.graph.stages)}")
        signals = folded.signals[span]
        layer = _next_layer(folded, layers)
        layer = replace(layer, z=intersection(layer.z, part(known, signals)))
        z = layer.z
        if bounder is not None and max(layer.links, default=0) > 0:
            z = intersection(z, _tightened((*layers, layer), bounder, budget))
        known.lower[signals], known.upper[signals] = z.lower, z.upper
        layers = (*layers, replace(layer, z=z, values=activation_range(stage, z)))
    return Relaxation(graph, box, known, (*layers, _next_layer(folded, layers)))


def condensed(relaxation: Relaxation, budget: Budget) -> Relaxation:
    """Return the same relaxation with its stable units multiplied out."""
    graph, known = relaxation.graph, relaxation.known
    stages = []
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        right = np.where(known.upper[span] <= 0, stage.left, stage.right)
        left = np.where(known.lower[span] >= 0, right, stage.left)
        stages.append(replace(stage, left=left, right=right))
    return relax(replace(graph, stages=tuple(stages)), relaxation.box, budget, None, known)


def leanest(relaxation: Relaxation, budget: Budget) -> Relaxation:
    """Condense `relaxation`, unless that would fill in more weights than it has now."""
    layers = relaxation.layers
    weights = sum(len(entries(weight)) for layer in layers for weight in layer.links.values())
    unstable = relaxation.unstable
    widest = max(layer.size for layer in layers[1:])
    filled = max(unstable, widest // 2) * (layers[0].size + unstable // 2)
    return condensed(relaxation, budget) if filled <= weights else relaxation


def _next_layer(folded: Folded, layers: Layers) -> Layer:
    """Return the layer after `layers`, with interval bounds."""
    index = len(layers) - 1
    stage = folded.graph.stages[index]
    lower = np.concatenate([layer.values.lower for layer in layers])
    upper = np.concatenate([layer.values.upper for layer in layers])
    operand = part(Box(lower, upper), stage.reads)
    sizes = extent(operand)
    rounding = growth(2 * folded.graph.signals)
    error = folded.weight_errors[index] @ sizes + folded.bias_errors[index]
    error *= 1 + rounding
    z = affine_range(stage, operand)
    z = Box(-upward(error - z.lower), upward(z.upper + error))
    terms = matrix_magnitude(stage.weight) @ sizes + np.abs(stage.bias) + extent(z)
    slack = error + 2 * rounding * terms
    values = activation_range(stage, z)
    return Layer(links(stage, layers), stage.bias, stage.left, stage.right, z, values, slack)


def _tightened(layers: Layers, bounder: Bounder, budget: Budget) -> Box:
    """Bound the z of each unstable unit of the last layer from both sides."""
    size, units = layers[-1].size, np.flatnonzero(layers[-1].unstable)
    ends = np.full((size, 2), np.inf)
    ends[units] = in_batches(bounder, layers, _both_signs(units, size), budget).reshape(-1, 2)
    return Box(-ends[:, 1], ends[:, 0])


def _both_signs(units: Ints, size: int) -> csr_array:
    signs = np.tile([1.0, -1.0], len(units))
    return csr_array((signs, units.repeat(2), np.arange(len(signs) + 1)), (len(signs), size))
