"""Reverse-mode derivatives of a graph with respect to the parameters that its origins name."""

import numpy as np
from scipy.sparse import csc_array

from lyapcert.core.arrays import Floats, Ints, Matrix
from lyapcert.core.derivatives import pull_back
from lyapcert.core.graph import Graph
from lyapcert.engines.pwl.pieces.vertices import Vertices, held


def parameter_gradients(
    graph: Graph, vertices: Vertices, count: int, *, summed: bool = False
) -> Floats:
    """Return the gradient of each maximum in `count` parameters, (batch, count), or their sum.

    It is the gradient of the Lagrangian: eq. 20 of Dai et al., with the duals in place of a
    pseudo-inverse.
    """
    inputs, values = _replay(graph, vertices)
    on_values = vertices.on_values.copy()
    terms: list[tuple[Ints, Floats]] = []
    for stage, span in zip(graph.stages[::-1], graph.spans[::-1], strict=True):
        on_input = vertices.on_inputs[span] + on_values[span] * vertices.slopes[span]
        pull_back(stage, on_input, on_values)
        for name, origin in stage.origin.items():
            free = np.flatnonzero(origin >= 0)
            if name == "weight" and summed and isinstance(stage.weight, np.ndarray):
                term = (on_input @ values[stage.reads].T).reshape(-1, 1)[free]
            elif name == "weight":
                rows, columns = _places(stage.weight, free)
                term = on_input[rows] * values[stage.reads[columns]]
            elif name == "bias":
                term = on_input[free]
            else:
                taken = vertices.negative[span] == (name == "left")
                term = (on_values[span] * inputs[span] * taken)[free]
            terms.append((origin[free], term.sum(1, keepdims=True) if summed else term))
    gradients = _gathered(terms, count, 1 if summed else len(vertices.x))
    return gradients[0] if summed else gradients


def output_gradients(graph: Graph, x: Floats, count: int) -> Floats:
    """Return the gradient of each output at the one state `x`, (outputs, count)."""
    batch = len(graph.outputs)
    return parameter_gradients(graph, held(graph, np.tile(x, (batch, 1)), np.eye(batch)), count)


def _replay(graph: Graph, vertices: Vertices) -> tuple[Floats, Floats]:
    """Trace the graph with the slopes of the piece: on a kink, the signs of z are mere rounding."""
    inputs, values = np.empty_like(vertices.slopes), np.empty_like(vertices.slopes)
    values[: graph.inputs] = vertices.x.T
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        inputs[span] = stage.weight @ values[stage.reads] + stage.bias[:, None]
        values[span] = inputs[span] * vertices.slopes[span]
    return inputs, values


def _places(weight: Matrix, positions: Ints) -> tuple[Ints, Ints]:
    """Return the rows and columns of some of the `entries` of `weight`."""
    if isinstance(weight, np.ndarray):
        return np.divmod(positions, max(weight.shape[1], 1))
    return np.searchsorted(weight.indptr, positions, "right") - 1, weight.indices[positions]


def _gathered(terms: list[tuple[Ints, Floats]], count: int, batch: int) -> Floats:
    """Add up the terms of each parameter, which tied weights and copies of a network repeat."""
    if not terms:
        return np.zeros((batch, count))
    origins, products = (np.concatenate(part) for part in zip(*terms, strict=True))
    if batch == 1:
        return np.bincount(origins, products[:, 0], count)[None].astype(float, copy=False)
    size = len(origins)
    gather = csc_array((np.ones(size), origins, np.arange(size + 1)), shape=(count, size))
    return np.asarray(gather @ products).T
