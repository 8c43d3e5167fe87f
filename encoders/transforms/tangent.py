"""The dV chain: a direction carried through the same units as the state."""

from dataclasses import replace

import numpy as np

from lyapcert.core.arrays import Ints
from lyapcert.core.builder import Builder
from lyapcert.core.graph import Graph


def call_with_tangent(builder: Builder, graph: Graph, x: Ints, dx: Ints) -> tuple[Ints, Ints]:
    """Add `graph(x)` and its derivative along `dx`, and return both.

    Each stage gets a twin without the bias, whose slopes are gated by the original units.
    """
    primal = builder.inline(graph, x)
    tangent = np.empty_like(primal)
    tangent[: graph.inputs] = dx
    for stage, span in zip(graph.stages, graph.spans, strict=True):
        twin = replace(
            stage,
            reads=tangent[stage.reads],
            bias=np.zeros(stage.size),
            gates=primal[span] if stage.bends.any() else None,
            exact={name: array for name, array in stage.exact.items() if name != "bias"},
            origin={name: array for name, array in stage.origin.items() if name != "bias"},
        )
        tangent[span] = builder.add(twin)
    return primal[graph.outputs], tangent[graph.outputs]
