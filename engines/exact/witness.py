"""Replaying a suspected counterexample in exact arithmetic."""

import numpy as np
from numpy.typing import ArrayLike

from lyapcert.core.arrays import Floats, Rationals
from lyapcert.core.budget import Budget
from lyapcert.core.graph import Graph, piecewise_linear
from lyapcert.core.query import Query, Witness
from lyapcert.core.rational import exact_trace, rationals
from lyapcert.core.sets import Box
from lyapcert.core.units import Sloped
from lyapcert.engines.exact.pieces import OutOfReach, best_vertex

_KINK_SECONDS = 1.0
"""How long to list the pieces that meet at one state."""


def replay(query: Query, x: ArrayLike) -> Witness | None:
    """Return the witness that `query` fails at the state `x`, or None if it is not shown to."""
    graph = piecewise_linear(query.graph, "Exact arithmetic")
    state = rationals(x) if np.isfinite(np.asarray(x, float)).all() else None
    if state is None or not _in_domain(query, state):
        return None
    before, values = exact_trace(graph, state)
    gates = [
        stage.unit.gates[stage.bends] for stage in graph.stages if stage.unit.gates is not None
    ]
    if any((before[signals] == 0).any() for signals in gates):
        try:
            return confirm(
                query, best_vertex(graph, Box(state, state), Budget().within(_KINK_SECONDS), 0)
            )
        except OutOfReach:
            return None
    if (values[graph.outputs[1:]] > 0).any():
        return None
    return confirm(query, Witness(state, values[graph.outputs[0]]))


def confirm(query: Query, vertex: Witness | None) -> Witness | None:
    """Return `vertex`, a feasible state with its exact objective, if it refutes `query`."""
    if vertex is None or vertex.value < 0 or (vertex.value == 0 and not query.strict):
        return None
    return (
        None
        if query.graph.irrational and _in_doubt(piecewise_linear(query.graph), vertex)
        else vertex
    )


def _in_domain(query: Query, state: Rationals) -> bool:
    return bool(query.domain.contains(state) if isinstance(query.domain, Box) else state.any())


def _in_doubt(graph: Graph[Sloped], vertex: Witness) -> bool:
    """Whether the last digits of a square root could change a sign that the witness rests on."""
    before, values = exact_trace(graph, vertex.x)
    sizes, doubt = np.abs(values.astype(float)), np.zeros(graph.signals)
    z_doubt: Floats = np.zeros(graph.signals)
    decisive = [graph.outputs[1:]]
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        terms = abs(stage.weight) @ sizes[stage.reads] + np.abs(stage.bias)
        z_doubt[span] = (
            2 * abs(stage.weight) @ doubt[stage.reads] + stage.irrational * 2.0**-190 * terms
        )
        doubt[span] = stage.unit.steepest * z_doubt[span]
        if stage.unit.gates is not None:
            decisive.append(stage.unit.gates)
    signals = np.concatenate(decisive)
    return bool(
        (abs(before[signals]) < z_doubt[signals]).any() or vertex.value < doubt[graph.outputs[0]]
    )
